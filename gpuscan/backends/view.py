"""Arranges any shapes and strides as batches of rows x positions x columns.

Positions run along the dims that are scanned or reduced. Every other axis numbers the lines.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import torch

from .. import masks
from ..calls.problem import Problem, lacks_dims
from ..calls.request import SEGMENT_ROLES, Operands, with_roles
from ..operators.formula import Formula, Indexing
from . import trailing_dims

ROWS, POSITIONS, COLUMNS = range(3)  # the sides of a tile
_ENOUGH_ROWS = 64  # to fill a tile

# `Layout` in include/view.h explains each.
Layout = Literal[
    "along_positions", "along_columns", "along_rows", "flat", "broadcast", "direct", "per_line"
]
_FASTEST_SIDES = {"along_rows": ROWS, "along_columns": COLUMNS, "flat": COLUMNS, "direct": COLUMNS}


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each operand
    dims: tuple[int, ...] = ()  # the problem's dims that it merges, fastest first


class Operand(NamedTuple):
    """One tensor of a call, without its sizes and strides."""

    role: str  # a field of `Operands`, or "outputs"
    dtype: torch.dtype
    is_scalar: bool  # it is 0-d, so it may be passed by value
    entries: int = 1  # the product of its trailing dims, which form one element
    indexing: Indexing = "own"
    is_in_memory: bool = True  # False for a static mask, which is compiled into the kernel

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize * self.entries


def has_role(operands: tuple[Operand, ...], role: str) -> bool:
    return any(operand.role == role for operand in operands)


def has_restart_flag(operands: tuple[Operand, ...], formula: Formula) -> bool:
    """Whether the kernel adds a flag to the state, and starts each segment afresh."""
    restarts_at_offsets = has_role(operands, "offsets") and not formula.restarts_itself
    return restarts_at_offsets or has_role(operands, "resets")


class Access(NamedTuple):
    """What a kernel assumes of one operand's strides. `Operand` in include/view.h has the same."""

    layout: Layout
    dense: bool = False  # its stride along the layout's fastest side is 1
    multi_stride: bool = False  # one stride does not step through all its positions
    swapped: bool = False  # the tile's two slower sides lie in the other order
    unaligned: bool = False  # its contiguous runs may start anywhere within a 16-byte vector

    @property
    def is_staged(self) -> bool:
        """Whether it passes through a buffer, which on a GPU is in shared memory."""
        return self.layout not in ("direct", "per_line")

    @property
    def order(self) -> tuple[int, ...]:
        """The sides of a tile in the order that threads copy them, fastest first."""
        fastest = _FASTEST_SIDES.get(self.layout, POSITIONS)
        others = [side for side in (POSITIONS, COLUMNS, ROWS) if side != fastest]
        return fastest, *(others[::-1] if self.swapped else others)


class View(NamedTuple):
    """Operands are named by their index in `operands`, which the methods call `n`."""

    operands: tuple[Operand, ...]
    rows: Axis
    columns: Axis
    batch: list[Axis]  # fastest first
    positions: list[Axis]  # fastest first
    # For each operand and each dim of the problem, the operand's own dim; None where it broadcasts.
    own_dims: tuple[list[int | None], ...]
    # The axes that the columns are made of, fastest first, if there are several.
    joined: tuple[Axis, ...] = ()
    accesses: tuple[Access, ...] = ()  # one for each operand, once a backend has chosen them

    @property
    def unit_axis(self) -> Axis:
        return Axis(1, (0,) * len(self.operands))

    @property
    def column_axes(self) -> tuple[Axis, ...]:
        return self.joined or (self.columns,)

    @property
    def axes(self) -> list[Axis]:
        """In the order of a kernel's `Geometry`."""
        return [self.rows, *self.column_axes, *self.batch, *self.positions]

    @property
    def line_axes(self) -> list[Axis]:
        """The axes that number the lines, fastest first in the last input's memory."""
        axes = [axis for axis in (self.rows, *self.column_axes, *self.batch) if axis.size != 1]
        return self.in_memory_order(axes)

    @property
    def sides(self) -> tuple[Axis, Axis, Axis]:
        """The axes that a tile spans."""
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

    @property
    def last_input(self) -> int:
        return [operand.role for operand in self.operands].count("inputs") - 1

    @property
    def last_output(self) -> int:
        return max(n for n, operand in enumerate(self.operands) if operand.role == "outputs")

    @property
    def is_all_in_memory(self) -> bool:
        """If not, the kernel holds a table, and serves only the layout that it was made for."""
        return all(operand.is_in_memory for operand in self.operands)

    def has(self, role: str) -> bool:
        return has_role(self.operands, role)

    def restarts(self, formula: Formula) -> bool:
        return has_restart_flag(self.operands, formula)

    def in_memory_order(self, axes: list[Axis]) -> list[Axis]:
        """Fastest first in the last input, or in the last output where that input broadcasts."""
        input, output = self.last_input, self.last_output
        return sorted(
            axes, key=lambda axis: (axis.strides[input] or axis.strides[output], axis.dims)
        )

    def batch_alignment(self, n: int) -> int:
        """Each of the operand's rows and batches starts at a multiple of this many bytes."""
        strides = [axis.strides[n] for axis in (self.rows, *self.batch)]
        return math.gcd(*strides) * self.operands[n].itemsize

    def has_one_column_stride(self, n: int) -> bool:
        return len(_merged([Axis(axis.size, (axis.strides[n],)) for axis in self.joined])) <= 1

    def position_axes(self, n: int) -> list[Axis]:
        """The positions, merged as far as this one operand's strides allow."""
        first, *later = self.positions
        axes = [first, *[axis for axis in later if axis.size != 1]]
        return _merged([Axis(axis.size, (axis.strides[n],)) for axis in axes])

    def has_one_position_stride(self, n: int) -> bool:
        """With groups no operand has, since its positions are looked up in their order."""
        return len(self.position_axes(n)) == 1 and not self.has("order")

    def with_sides(self, columns: Sequence[Axis], rows: Axis | None = None) -> View:
        """With these line axes as the columns and the rows. The rest become the batch."""
        unit, others = self.unit_axis, [axis for axis in self.line_axes if axis not in columns]
        # A tile spans rows but not batches, so rows should be near each other, and many.
        rows = rows or max(others, key=lambda axis: min(axis.size, _ENOUGH_ROWS), default=unit)
        first, *later = columns or [unit]
        return self._replace(
            rows=rows,
            columns=first._replace(size=math.prod(axis.size for axis in columns)),
            batch=[axis for axis in others if axis != rows] or [unit],
            joined=tuple(columns) if later else (),
            accesses=(),
        )

    def padded(self, batch_rank: int, length_rank: int) -> View:
        """With axes of size 1 added, up to these ranks."""
        batch = self.batch + [self.unit_axis] * (batch_rank - len(self.batch))
        positions = self.positions + [self.unit_axis] * (length_rank - len(self.positions))
        return self._replace(batch=batch, positions=positions)


def is_always_per_line(problem: Problem, operand: Operand) -> bool:
    """Whether, whatever its strides, it is not read or written at every position."""
    if operand.indexing in ("segment", "last", "line"):
        return True
    if operand.role == "outputs":
        return problem.request.reduce
    return operand.is_scalar or operand.role in (*SEGMENT_ROLES, "initial")


def _merged(axes: list[Axis]) -> list[Axis]:
    """Merges neighbours, given fastest first, wherever one stride serves every operand."""
    merged: list[Axis] = []
    for axis in axes:
        inner = merged[-1] if merged else None
        if inner and axis.strides == tuple([inner.size * stride for stride in inner.strides]):
            merged[-1] = Axis(inner.size * axis.size, inner.strides, inner.dims + axis.dims)
        else:
            merged.append(axis)
    return merged


def _own_dims(tensor: torch.Tensor, rank: int, missing: Sequence[int]) -> list[int | None]:
    """Its dims are aligned from the right with the problem's dims that are not `missing`."""
    own = [None if size == 1 else dim for dim, size in enumerate(tensor.shape)]
    dims = [None] * (rank - len(missing) - len(own)) + own
    for dim in missing:
        dims.insert(dim, None)
    return dims


def _described(
    problem: Problem, operands: Operands, outputs: Sequence[torch.Tensor]
) -> Iterator[tuple[Operand, list[int | None], list[int]]]:
    """Each tensor with its own dims and its strides: the operands, the outputs, a static mask."""
    rank, given, last_input = len(problem.shape), with_roles(operands), len(operands.inputs) - 1
    tensors = given + [("outputs", output) for output in outputs]
    in_memory = len(tensors)
    if (text := problem.request.static_mask) is not None:
        tensors.append(("mask", torch.empty(masks.parse(text)[0], dtype=torch.bool, device="meta")))
    specs = problem.formula.specs_of([role for role, _ in tensors])
    for n, ((role, tensor), spec) in enumerate(zip(tensors, specs)):
        may_be_scalar = n != last_input and n < len(given) and not tensor.is_complex()
        operand = Operand(
            role=role,
            dtype=tensor.dtype,
            is_scalar=may_be_scalar and tensor.ndim == 0,
            entries=math.prod(spec.shape),
            indexing=spec.indexing,
            is_in_memory=n < in_memory,
        )
        elements = trailing_dims.as_elements(tensor, spec)
        is_reduced = role == "outputs" and len(problem.result_shape) < rank
        missing = problem.dims if is_reduced or lacks_dims(role, spec) else ()
        dims = _own_dims(elements, rank, missing)
        if role in SEGMENT_ROLES:  # it lies along none of the problem's dims
            dims = [None] * rank
        yield operand, dims, [0 if dim is None else elements.stride(dim) for dim in dims]


def view_of(problem: Problem, operands: Operands, outputs: Sequence[torch.Tensor]) -> View:
    described, own_dims, strides = zip(*_described(problem, operands, outputs))
    axes = [Axis(problem.shape[dim], along, (dim,)) for dim, along in enumerate(zip(*strides))]
    scanned = [axes[dim] for dim in reversed(problem.dims)]
    positions = _merged([axis for axis in scanned if axis.size != 1]) or scanned[:1]
    others = [axis for dim, axis in enumerate(axes) if dim not in problem.dims and axis.size != 1]

    unit = Axis(1, (0,) * len(described))
    view = View(described, unit, unit, batch=[], positions=positions, own_dims=own_dims)
    # A loop's partial sums divide the index of their dim, so that one stays an axis of its own.
    body = problem.formula.body
    summed = [axes[body.summed_dim]] if body and body.summed_dim else []
    merged = _merged(view.in_memory_order([axis for axis in others if axis not in summed]))
    return with_default_sides(problem, view._replace(batch=merged + summed))


def with_default_sides(problem: Problem, view: View) -> View:
    """A line axis is the columns if the last input, or a scan's output, is fastest along it."""
    lines = view.line_axes
    for n in [view.last_input] if problem.request.reduce else [view.last_input, view.last_output]:
        fastest = min(view.positions + lines, key=lambda axis: axis.strides[n] or math.inf)
        if fastest in lines:
            return view.with_sides([fastest])
    return view.with_sides([])
