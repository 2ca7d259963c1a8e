"""Arranges any shapes and strides as batches of rows x positions x columns.

Positions run along the dims that are scanned or reduced. Every other axis numbers the lines.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .. import masks
from ..calls.problem import Problem
from ..calls.request import Operands, labelled
from ..operators.formula import Reach
from . import elements

_ENOUGH_ROWS = 64  # to fill a tile


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each operand
    dims: tuple[int, ...] = ()  # those of the problem that it joins, fastest first


class Operand(NamedTuple):
    role: str  # a field of Operands, "outputs" or "static_mask"
    dtype: torch.dtype
    is_number: bool  # it is 0-d, so it may come by value
    entries: int = 1  # of the tensor's, in one element
    reach: Reach = "own"

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize * self.entries


class View(NamedTuple):
    operands: tuple[Operand, ...]
    rows: Axis
    columns: Axis
    batch: list[Axis]  # fastest first
    positions: list[Axis]  # fastest first
    # For each operand and each dim of the problem, the operand's own dim; None where it repeats.
    own_dims: tuple[list[int | None], ...]
    # If the columns join axes that some operands do not step through evenly: those, fastest first.
    joined: tuple[Axis, ...] = ()

    @property
    def unit_axis(self) -> Axis:
        return Axis(1, (0,) * len(self.operands))

    @property
    def column_axes(self) -> tuple[Axis, ...]:
        return self.joined or (self.columns,)

    @property
    def axes(self) -> list[Axis]:
        return [self.rows, *self.column_axes, *self.batch, *self.positions]

    @property
    def line_axes(self) -> list[Axis]:
        """Those that number the lines, the last input's fastest first."""
        real = [each for each in (self.rows, *self.column_axes, *self.batch) if each.size != 1]
        return _in_memory_order(self.operands, real)

    @property
    def sides(self) -> tuple[Axis, Axis, Axis]:
        """Those that a tile steps along."""
        return self.rows, self.positions[0], self.columns

    @property
    def batches(self) -> int:
        return math.prod(axis.size for axis in self.batch)

    @property
    def length(self) -> int:
        return math.prod(axis.size for axis in self.positions)

    @property
    def longest_stride(self) -> int:
        return max(max(side.strides) for side in self.sides)

    def has(self, role: str) -> bool:
        return any(each.role == role for each in self.operands)

    def batch_alignment(self, operand: int) -> int:
        """Each of its rows and batches starts at a multiple of this many bytes from the first."""
        steps = [axis.strides[operand] for axis in (self.rows, *self.batch)]
        return math.gcd(*steps) * self.operands[operand].itemsize

    def is_even(self, operand: int) -> bool:
        """Whether one stride takes the operand through all the columns."""
        return len(_merged([Axis(a.size, (a.strides[operand],)) for a in self.joined])) <= 1

    def with_sides(self, columns: Sequence[Axis], rows: Axis | None = None) -> View:
        """Of the line axes, these are the columns and the rows. The rest are the batch."""
        unit, others = self.unit_axis, [each for each in self.line_axes if each not in columns]
        # A tile spans rows but not batches, so rows should be near each other, and many.
        rows = rows or max(others, key=lambda axis: min(axis.size, _ENOUGH_ROWS), default=unit)
        first, *later = columns or [unit]
        return self._replace(
            rows=rows,
            columns=first._replace(size=math.prod(each.size for each in columns)),
            batch=[each for each in others if each != rows] or [unit],
            joined=tuple(columns) if later else (),
        )

    def padded(self, batch_rank: int, length_rank: int) -> View:
        """With axes of size 1, up to so many."""
        batch = self.batch + [self.unit_axis] * (batch_rank - len(self.batch))
        positions = self.positions + [self.unit_axis] * (length_rank - len(self.positions))
        return self._replace(batch=batch, positions=positions)

    def runs(self, operand: int) -> list[Axis]:
        """The positions as one operand alone sees them."""
        first, *later = self.positions
        real = [first, *[axis for axis in later if axis.size != 1]]
        return _merged([Axis(axis.size, (axis.strides[operand],)) for axis in real])


def lead_of(operands: Sequence[Operand]) -> int:
    """The place of the last input."""
    return [each.role for each in operands].count("inputs") - 1


def last_output_of(operands: Sequence[Operand]) -> int:
    return max(n for n, each in enumerate(operands) if each.role == "outputs")


def _in_memory_order(operands: Sequence[Operand], axes: list[Axis]) -> list[Axis]:
    lead, output = lead_of(operands), last_output_of(operands)
    return sorted(axes, key=lambda axis: (axis.strides[lead] or axis.strides[output], axis.dims))


def _own_dims(tensor: torch.Tensor, rank: int, missing: Sequence[int]) -> list[int | None]:
    own = [None if size == 1 else dim for dim, size in enumerate(tensor.shape)]
    dims = [None] * (rank - len(missing) - len(own)) + own
    for dim in missing:
        dims.insert(dim, None)
    return dims


def _merged(axes: list[Axis]) -> list[Axis]:
    """Joins neighbours, given fastest first, that every operand steps through evenly."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and axis.strides == tuple([merged[-1].size * s for s in merged[-1].strides]):
            merged[-1] = Axis(
                merged[-1].size * axis.size, merged[-1].strides, merged[-1].dims + axis.dims
            )
        else:
            merged.append(axis)
    return merged


def _tensors(
    problem: Problem, operands: Operands, outputs: Sequence[torch.Tensor]
) -> Iterator[tuple[Operand, list[int | None], list[int]]]:
    """The call's own in their usual order, then the outputs, then a static mask."""
    rank, given, lead = len(problem.shape), labelled(operands), len(operands.inputs) - 1
    tensors = given + [("outputs", each) for each in outputs]
    if problem.request.static_mask is not None:
        shape = masks.parse(problem.request.static_mask)[0]
        tensors.append(("static_mask", torch.empty(shape, dtype=torch.bool, device="meta")))
    lacks_dims = {"initial": True, "outputs": len(problem.result_shape) < rank}
    ports = elements.ports(problem.formula, [role for role, _ in tensors])
    for n, ((role, tensor), port) in enumerate(zip(tensors, ports)):
        is_number = tensor.ndim == 0 and n != lead and n < len(given) and not tensor.is_complex()
        tensor = elements.as_elements(tensor, port)
        dims = _own_dims(tensor, rank, problem.dims if lacks_dims.get(role) else ())
        dims, steps = [None] * rank if role == "offsets" else dims, tensor.stride()
        operand = Operand(role, tensor.dtype, is_number, math.prod(port.shape), port.reach)
        yield operand, dims, [0 if dim is None else steps[dim] for dim in dims]


def arrange(problem: Problem, operands: Operands, outputs: Sequence[torch.Tensor]) -> View:
    described, own_dims, strides = zip(*_tensors(problem, operands, outputs))
    axes = [Axis(problem.shape[dim], steps, (dim,)) for dim, steps in enumerate(zip(*strides))]
    unit = Axis(1, (0,) * len(described))
    along = [axes[dim] for dim in reversed(problem.dims)]
    positions = _merged([axis for axis in along if axis.size != 1]) or along[:1]

    others = [axis for dim, axis in enumerate(axes) if dim not in problem.dims and axis.size != 1]
    lines = _merged(_in_memory_order(described, others))
    return usual(problem, View(described, unit, unit, lines, positions, own_dims))


def usual(problem: Problem, view: View) -> View:
    """The last input and a scan's last output are what moves most, so they choose the columns."""
    lead, output, lines = lead_of(view.operands), last_output_of(view.operands), view.line_axes
    for n in [lead] if problem.request.reduce else [lead, output]:
        fastest = min(view.positions + lines, key=lambda axis: axis.strides[n] or math.inf)
        if fastest in lines:
            return view.with_sides([fastest])
    return view.with_sides([])
