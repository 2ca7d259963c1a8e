"""Arranges any shapes and strides as batches of rows x positions x columns.

Positions run along the dims that are scanned or reduced. Every other axis numbers the lines.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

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


class Access(NamedTuple):
    """What a kernel may assume of an operand's strides. `include/view.h` explains each."""

    layout: Literal["along", "across", "shared", "per_line"]
    dense: bool
    folded: bool


_PER_LINE = Access("per_line", False, False)


class View(NamedTuple):
    operands: tuple[Operand, ...]
    rows: Axis
    columns: Axis
    batch: list[Axis]  # fastest first
    positions: list[Axis]  # fastest first
    # For each operand and each dim of the problem, the operand's own dim; None where it repeats.
    own_dims: tuple[list[int | None], ...]

    @property
    def unit_axis(self) -> Axis:
        return Axis(1, (0,) * len(self.operands))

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
        first, *later = self.positions
        real = [first, *[axis for axis in later if axis.size != 1]]
        return _merged([Axis(axis.size, (axis.strides[operand],)) for axis in real])


def lead_of(operands: Sequence[Operand]) -> int:
    """The place of the last input."""
    return [each.role for each in operands].count("inputs") - 1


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
    return View(described, rows, columns, others or [unit], positions, own_dims)


def _is_always_per_line(problem: Problem, view: View, n: int) -> bool:
    role, _, is_number, _, reach = view.operands[n]
    if reach in ("segment", "last"):
        return True
    if role == "outputs":
        return problem.request.reduce and not view.has("offsets")
    return is_number or role in ("offsets", "initial")


def _is_constant_along_lines(view: View, n: int) -> bool:
    is_read = view.operands[n].role not in ("outputs", "static_mask")
    return is_read and view.positions[0].size > 1 and not any(a.strides[n] for a in view.positions)


def _is_dense_along(view: View, n: int) -> bool:
    fastest = view.positions[0]
    return fastest.strides[n] == 1 or (fastest.strides[n] == 0 and fastest.size <= 1)


def best_access(problem: Problem, view: View, n: int) -> Access:
    """The most that can be assumed of operand n."""
    step, sideways = view.positions[0].strides[n], view.columns.strides[n]
    if _is_always_per_line(problem, view, n) or _is_constant_along_lines(view, n):
        return _PER_LINE
    folded = len(view.runs(n)) > 1
    if view.columns.size == 1 or 0 < step < sideways:
        return Access("along", _is_dense_along(view, n), folded)
    if sideways:
        return Access("across", sideways == 1, folded)
    return Access("shared", _is_dense_along(view, n), folded)


def any_access(problem: Problem, view: View, n: int, across: bool, folded: bool) -> Access:
    """One that takes any strides."""
    if _is_always_per_line(problem, view, n):
        return _PER_LINE
    return Access("across" if across else "along", False, folded)


def allows(problem: Problem, view: View, n: int, access: Access) -> bool:
    """Whether what `access` assumes is true of operand n."""
    layout, dense, folded = access
    if layout == "per_line":
        return _is_always_per_line(problem, view, n) or _is_constant_along_lines(view, n)
    columns, sideways = view.columns.size, view.columns.strides[n]
    is_dense = sideways == 1 or columns == 1 if layout == "across" else _is_dense_along(view, n)
    return (
        (is_dense or not dense)
        and (folded or len(view.runs(n)) == 1)
        and (layout != "shared" or (columns > 1 and sideways == 0))
    )


def homes(operands: Sequence[Operand], accesses: Sequence[Access]) -> list[int]:
    """For each operand, the one whose shared memory it uses: itself, or an input it overwrites."""
    kinds = [(each.dtype, each.entries, how.layout) for each, how in zip(operands, accesses)]
    # A shifted plane is read across the chunks of other threads.
    free = [n for n, each in enumerate(operands) if (each.role, each.reach) == ("inputs", "own")]
    found = list(range(len(operands)))
    for n, each in enumerate(operands):
        twins = [m for m in free if kinds[m] == kinds[n]]
        if each.role == "outputs" and twins:
            found[n] = twins[0]
            free.remove(twins[0])
    return found
