"""Arranges any shapes and strides as batches of rows x positions x columns.

Positions run along the dims that are scanned or reduced. Every other axis numbers the lines.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from .. import masks
from ..calls.problem import Problem
from ..calls.request import Operands, labelled

_ENOUGH_ROWS = 64  # to fill a tile


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each operand


class Operand(NamedTuple):
    role: str  # a field of Operands, "outputs" or "static_mask"
    dtype: torch.dtype
    is_number: bool  # it is 0-d, so it may come by value


class Access(NamedTuple):
    """What a kernel may assume of an operand's strides. `include/view.h` explains each."""

    layout: Literal["along", "across", "shared", "per_line"]
    dense: bool
    folded: bool


class View(NamedTuple):
    operands: tuple[Operand, ...]
    rows: Axis
    columns: Axis
    batch: list[Axis]  # fastest first
    positions: list[Axis]  # fastest first

    @property
    def axes(self) -> list[Axis]:
        return [self.rows, self.columns, *self.batch, *self.positions]

    @property
    def batches(self) -> int:
        return math.prod(axis.size for axis in self.batch)

    @property
    def length(self) -> int:
        return math.prod(axis.size for axis in self.positions)

    @property
    def longest_stride(self) -> int:
        """Of those that a tile steps by."""
        return max(*self.rows.strides, *self.columns.strides, *self.positions[0].strides)

    def has(self, role: str) -> bool:
        return any(each.role == role for each in self.operands)

    def runs(self, operand: int) -> list[Axis]:
        """The positions as one operand alone sees them."""
        return _merged([Axis(axis.size, (axis.strides[operand],)) for axis in self.positions])


def lead_of(operands: Sequence[Operand]) -> int:
    """The place of the last input."""
    return [each.role for each in operands].count("inputs") - 1


def _strides(tensor: torch.Tensor, rank: int, missing: Sequence[int]) -> list[int]:
    """A tensor's stride in every dim of the problem; 0 where it repeats."""
    own = [stride * (size != 1) for size, stride in zip(tensor.shape, tensor.stride())]
    strides = [0] * (rank - len(missing) - len(own)) + own
    for dim in missing:
        strides.insert(dim, 0)
    return strides


def _merged(axes: list[Axis]) -> list[Axis]:
    """Joins neighbours, given fastest first, that every operand steps through evenly."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and axis.strides == tuple([merged[-1].size * s for s in merged[-1].strides]):
            merged[-1] = Axis(merged[-1].size * axis.size, merged[-1].strides)
        else:
            merged.append(axis)
    return merged


def _tensors(
    problem: Problem, operands: Operands, outputs: Sequence[torch.Tensor]
) -> list[tuple[Operand, list[int]]]:
    """The call's own in their usual order, then the outputs, then a static mask."""
    rank, tensors = len(problem.shape), labelled(operands)
    given = len(tensors)
    tensors += [("outputs", each) for each in outputs]
    if problem.request.static_mask is not None:
        shape = masks.parse(problem.request.static_mask)[0]
        tensors.append(("static_mask", torch.empty(shape, dtype=torch.bool, device="meta")))
    lacks_dims = {"initial": True, "outputs": len(problem.result_shape) < rank}
    lead = len(operands.inputs) - 1
    return [
        (
            Operand(role, tensor.dtype, tensor.ndim == 0 and n != lead and n < given),
            [0] * rank
            if role == "offsets"
            else _strides(tensor, rank, problem.dims if lacks_dims.get(role) else ()),
        )
        for n, (role, tensor) in enumerate(tensors)
    ]


def arrange(problem: Problem, operands: Operands, outputs: Sequence[torch.Tensor]) -> View:
    described, strides = zip(*_tensors(problem, operands, outputs))
    axes = [Axis(size, steps) for size, steps in zip(problem.shape, zip(*strides))]
    unit = Axis(1, (0,) * len(described))
    along = [axes[dim] for dim in reversed(problem.dims)]
    positions = _merged([axis for axis in along if axis.size != 1]) or along[:1]

    # The last input and a scan's last output are what moves most, so they choose the columns.
    lead = lead_of(described)
    output = max(n for n, each in enumerate(described) if each.role == "outputs")
    others = [axis for dim, axis in enumerate(axes) if dim not in problem.dims and axis.size != 1]
    others = _merged(sorted(others, key=lambda axis: axis.strides[lead] or axis.strides[output]))
    columns = unit
    for n in [lead] if problem.request.reduce else [lead, output]:
        fastest = min(positions + others, key=lambda axis: axis.strides[n] or math.inf)
        if fastest is not positions[0] and any(fastest is axis for axis in others):
            columns = others.pop(others.index(fastest))
            break
    # A tile spans rows but not batches, so rows should be near each other, and many.
    rows = max(others, key=lambda axis: min(axis.size, _ENOUGH_ROWS), default=unit)
    if others:
        others.remove(rows)
    return View(described, rows, columns, others or [unit], positions)


def best_access(problem: Problem, view: View, n: int) -> Access:
    """The most that can be assumed of operand n."""
    role, runs, fastest = view.operands[n].role, view.runs(n), view.positions[0]
    step, sideways, folded = fastest.strides[n], view.columns.strides[n], len(runs) > 1
    if role in ("inputs", "mask", "resets") and not view.operands[n].is_number:
        per_line = fastest.size > 1 and not any(run.strides[0] for run in runs)
    elif role == "outputs":
        per_line = problem.request.reduce and not view.has("offsets")
    else:
        per_line = role != "static_mask"
    is_dense_along = step == 1 or (step == 0 and fastest.size <= 1)
    if per_line:
        return Access("per_line", False, False)
    if view.columns.size == 1 or 0 < step < sideways:
        return Access("along", is_dense_along, folded)
    if sideways:
        return Access("across", sideways == 1, folded)
    return Access("shared", is_dense_along, folded)


def homes(operands: Sequence[Operand], accesses: Sequence[Access]) -> list[int]:
    """For each operand, the one whose shared memory it uses: itself, or an input it overwrites."""
    kinds = [(operand.dtype, access.layout) for operand, access in zip(operands, accesses)]
    free = [n for n, each in enumerate(operands) if each.role == "inputs"]
    found = list(range(len(operands)))
    for n, each in enumerate(operands):
        twins = [m for m in free if kinds[m] == kinds[n]]
        if each.role == "outputs" and twins:
            found[n] = twins[0]
            free.remove(twins[0])
    return found
