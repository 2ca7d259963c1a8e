"""The kernels that make up a call: usually one, and for two kinds of call a sequence.

Nothing here needs data or a GPU, so first use, `warm`, `render` and `tune` all share it.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from ..calls.problem import Problem, describe
from ..calls.request import Operands, Results, changed, flat, mapped, roles_of
from .cuda import tiling
from .cuda.cards import Card
from .kernel import Kernel, best_kernel
from .view import View, arrange

_SMALLEST_GROUP = 16


class Stage(NamedTuple):
    problem: Problem
    view: View
    kernel: Kernel
    # Where its operands are among the call's operands, then outputs, then temporary.
    places: tuple[int, ...]


class Route(NamedTuple):
    stages: tuple[Stage, ...]
    temporary: Tensor | None = None  # on the meta device
    ends_in_cast: bool = False  # of the temporary, into the output


def blank_results(problem: Problem) -> Results:
    shape = problem.result_shape
    return tuple([torch.empty(shape, dtype=each, device="meta") for each in problem.result_dtypes])


def _stage(
    problem: Problem, operands: Operands, outputs: Results, card: Card | None, *places: int
) -> Stage:
    view = arrange(problem, operands, outputs)
    return Stage(problem, view, best_kernel(problem, view, card), places)


def _wide_three_pass(problem: Problem, operands: Operands, card: Card) -> Route:
    """`three_pass` parks states in its output; if that is narrower, it runs wide and then casts."""
    wide, count = (
        dataclasses.replace(problem, result_dtypes=problem.field_dtypes),
        len(flat(operands)),
    )
    (temporary,) = blank_results(wide)
    stage = _stage(wide, operands, (temporary,), card, *range(count), count + 1)
    return Route((stage,), temporary, ends_in_cast=True)


def _group(view: View) -> int:
    """The largest node of the tree that never straddles two runs of the fastest reduced dim."""
    return view.positions[0].size & -view.positions[0].size


def _reads_against_memory(problem: Problem, view: View) -> bool:
    """Whether a reduction is worth regrouping, and keeps its bits that way."""
    steps = [axis.strides[0] for axis in view.positions]
    return (
        problem.request.reduce
        and problem.formula.regroups
        and not view.has("static_mask")
        and problem.cast_dtypes[0] in (view.operands[0].dtype, problem.field_dtypes[0])
        and steps[0] > 1
        and 1 in steps
        and _group(view) >= _SMALLEST_GROUP
        and tiling.size_class(problem) != "small"
    )


def _regrouped(direct: Stage, operands: Operands, output: Tensor, card: Card) -> Route:
    """A reduction over dims whose order is not memory's, such as all of a transposed matrix.

    Tiles that followed the tree would read one element of each sector. Totalling groups of the
    fastest dim first makes the other dims columns, and gives the same tree.
    """
    problem, view, group = direct.problem, direct.view, _group(direct.view)
    kept = [dim for dim in range(len(problem.shape)) if dim not in problem.dims]
    fastest, *slower = view.positions

    def in_groups(role: str, tensor: Tensor) -> Tensor:
        if role == "mask" and tensor.ndim == 0:
            return tensor
        n, whole = roles_of(operands).index(role), tensor.expand(problem.shape)
        sides = [(whole.shape[dim], whole.stride(dim)) for dim in kept]
        sides += [(axis.size, axis.strides[n]) for axis in reversed(slower)]
        sides += [(fastest.size // group, group * fastest.strides[n]), (group, fastest.strides[n])]
        sizes, strides = zip(*sides)
        return torch.empty_strided(sizes, strides, dtype=tensor.dtype, device="meta")

    def totalling(dims: tuple[int, ...], operands: Operands) -> Problem:
        state = problem.field_dtypes[0]
        request = changed(problem.request, dims=dims, keepdim=False, dtype=state, accumulate=state)
        return describe(request, operands)

    grouped, count = mapped(operands, in_groups), len(flat(operands))
    first = totalling((-1,), grouped)
    totals = blank_results(first)
    second = totalling(tuple(range(len(kept), totals[0].ndim)), Operands(totals))
    second = dataclasses.replace(second, result_dtypes=problem.result_dtypes)
    lines = output.squeeze(problem.dims) if problem.request.keepdim else output
    stages = (
        _stage(first, grouped, totals, card, *range(count), count + 1),
        _stage(second, Operands(totals), (lines,), card, count + 1, count),
    )
    return Route(stages, totals[0])


def routes(
    problem: Problem, operands: Operands, outputs: Results, card: Card | None
) -> list[Route]:
    """Ways to run a call on a GPU, or with None on the CPU; the quickest comes first.

    `outputs` says how the results are strided, if not densely.
    """
    request, outputs = problem.request, outputs or blank_results(problem)
    three_pass = request.strategy == "three_pass" and not request.reduce
    if three_pass and (
        len(problem.field_dtypes) > 1 or operands.resets is not None or operands.offsets is not None
    ):
        raise ValueError(
            "three_pass keeps its state in the output, so it takes neither segments nor an "
            "operator whose state is a tuple; choose another strategy"
        )
    if card and three_pass and problem.result_dtypes != problem.field_dtypes:
        return [_wide_three_pass(problem, operands, card)]
    direct = _stage(problem, operands, outputs, card, *range(len(flat(operands)) + len(outputs)))
    if card and 0 not in problem.shape and _reads_against_memory(problem, direct.view):
        return [_regrouped(direct, operands, outputs[0], card), Route((direct,))]
    return [Route((direct,))]
