"""The two halves of a kernel's description: what it computes, and what it assumes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .. import dtypes
from ..calls.problem import Problem
from ..operators import Formula
from .view import Access, Operand, View, is_always_per_line

GENERAL_RANK = 4  # tensors of up to this many dims share one general kernel


class Work(NamedTuple):
    """What a kernel computes. It has no sizes or strides, and it alone decides the results."""

    name: str
    formula: Formula
    reduce: bool
    transform: bool
    reverse: bool
    exclusive: bool
    static_mask: str | None
    operands: tuple[Operand, ...]


class Variant(NamedTuple):
    """What a kernel assumes of sizes and strides, to be quick."""

    accesses: tuple[Access, ...]
    column_rank: int  # how many axes of each kind it takes
    batch_rank: int
    length_rank: int
    long_lines: bool  # it takes lines of 2^31 elements or more
    settings: Any  # the backend's own: a `Tiling` for CUDA, an instruction set for the CPU


def work_of(problem: Problem, view: View) -> Work:
    request = problem.request
    return Work(
        name=problem.name,
        formula=problem.formula,
        reduce=request.reduce,
        transform=request.transform,
        reverse=request.reverse,
        # The n + 1 exclusive results are the initial value and the n inclusive ones.
        exclusive=request.exclusive or request.include_initial,
        static_mask=request.static_mask,
        operands=view.operands,
    )


def has_long_lines(view: View) -> bool:
    return view.length >= 2**31


def field_dtypes(formula: Formula, long_lines: bool) -> list[torch.dtype]:
    """The state's. Indices and counts are int32 where they fit, which halves such a state."""
    count = torch.int64 if long_lines else torch.int32
    return [dtypes.BY_NAME.get(field, count) for field in formula.fields]


def general_variant(problem: Problem, view: View, length_rank: int, has_columns: bool) -> Variant:
    """One that takes any sizes and strides. The backend fills in its settings."""
    staged = Access(
        "along_columns" if has_columns else "along_positions",
        multi_stride=length_rank > 1 or view.has("order"),
    )
    accesses = [
        Access("per_line") if is_always_per_line(problem, operand) else staged
        for operand in view.operands
    ]
    return Variant(
        accesses=tuple(accesses),
        column_rank=1,
        batch_rank=max(len(problem.shape) - len(problem.dims) - 1, GENERAL_RANK - 2),
        length_rank=length_rank,
        long_lines=True,
        settings=None,
    )


def view_for(variant: Variant, view: View) -> View | None:
    """`view` with as many axes as the variant takes, or None if it has too many."""
    batch = [axis for axis in view.batch if axis.size != 1]
    fits = (
        len(view.column_axes) == variant.column_rank
        and len(batch) <= variant.batch_rank
        and len(view.positions) <= variant.length_rank
        and (variant.long_lines or not has_long_lines(view))
    )
    if not fits:
        return None
    view = view._replace(batch=batch, accesses=variant.accesses)
    return view.padded(variant.batch_rank, variant.length_rank)
