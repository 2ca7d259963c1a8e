"""Arranges any shapes and strides as (batches, rows, length, columns). See `include/view.h`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from . import masks
from .call import Operands
from .problem import Problem


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each operand


class Operand(NamedTuple):
    role: str  # Input, Mask, Resets, Initial or Output
    dtype: torch.dtype
    layout: str
    dense: bool
    folded: bool
    grain: int


@dataclass(frozen=True)
class View:
    batch: list[Axis]  # fastest first
    rows: Axis
    positions: list[Axis]  # fastest first
    columns: Axis
    operands: list[Operand]
    results: int
    segments: int
    offset_dtype: torch.dtype | None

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

    def numbers(self) -> list[int]:
        """The fields of the C++ View, in order."""
        sizes = [self.rows.size, self.columns.size, self.results]
        sizes += [axis.size for axis in self.batch + self.positions]
        numbers = [self.batches, self.length, self.segments]
        numbers += [number for size in sizes for number in divisor(size)]
        for n, operand in enumerate(self.operands):
            axes = [self.rows, self.columns, *self.batch, *self.positions]
            extent = 1 + sum(max(axis.size - 1, 0) * axis.strides[n] for axis in axes)
            numbers += [*(axis.strides[n] for axis in axes), operand.grain, extent]
        return numbers


def divisor(value: int) -> tuple[int, int]:
    return value, (2**64 - 1) // max(value, 1)


def _spread(tensor: torch.Tensor, rank: int, missing: Sequence[int] = ()) -> list[int]:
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
        if merged and axis.strides == tuple(merged[-1].size * s for s in merged[-1].strides):
            merged[-1] = Axis(merged[-1].size * axis.size, merged[-1].strides)
        else:
            merged.append(axis)
    return merged


def _operands(
    problem: Problem, operands: Operands, outputs: Sequence[torch.Tensor]
) -> list[tuple[str, torch.dtype, list[int]]]:
    rank, mask = len(problem.shape), operands.mask
    if problem.request.static_mask is not None:
        shape = masks.parse(problem.request.static_mask)[0]
        mask = torch.empty(shape, dtype=torch.bool, device="meta")
    dropped = problem.dims if len(problem.result_shape) < rank else ()
    groups = [
        ("Mask", [mask], ()),
        ("Resets", [operands.resets], ()),
        ("Input", operands.inputs, ()),
        ("Initial", operands.initial, problem.dims),
        ("Output", outputs, dropped),
    ]
    return [
        (role, tensor.dtype, _spread(tensor, rank, missing))
        for role, tensors, missing in groups
        for tensor in tensors
        if tensor is not None
    ]


def arrange(problem: Problem, operands: Operands, outputs: Sequence[torch.Tensor]) -> View:
    request, offsets = problem.request, operands.offsets
    described = _operands(problem, operands, outputs)
    axes = [
        Axis(size, tuple(strides[dim] for _, _, strides in described))
        for dim, size in enumerate(problem.shape)
    ]
    unit = Axis(1, (0,) * len(described))
    along = [axes[dim] for dim in reversed(problem.dims)]
    positions = _merged([axis for axis in along if axis.size != 1]) or along[:1]

    # The last input and a scan's output are what moves most.
    lead = max(n for n, (role, _, _) in enumerate(described) if role == "Input")
    others = [axis for dim, axis in enumerate(axes) if dim not in problem.dims and axis.size != 1]
    others = _merged(sorted(others, key=lambda axis: axis.strides[lead] or axis.strides[-1]))
    columns = unit
    for n in [lead] if request.reduce else [lead, -1]:
        fastest = min(positions + others, key=lambda axis: axis.strides[n] or math.inf)
        if fastest is not positions[0] and any(fastest is axis for axis in others):
            columns = others.pop(others.index(fastest))
            break
    # A tile spans rows but not batches, so rows should be near each other, and many.
    rows = max(others, key=lambda axis: min(axis.size, 64), default=unit)
    if others:
        others.remove(rows)

    def operand(n: int, role: str, dtype: torch.dtype) -> Operand:
        own = _merged([Axis(axis.size, (axis.strides[n],)) for axis in positions])
        step, sideways = positions[0].strides[n], columns.strides[n]
        is_static = role == "Mask" and request.static_mask is not None
        is_constant = positions[0].size > 1 and not any(axis.strides[0] for axis in own)
        if role == "Output":
            per_line = request.reduce and offsets is None
        else:
            per_line = role == "Initial" or (is_constant and not is_static)
        if per_line:
            layout = "per_line"
        elif columns.size == 1 or 0 < step < sideways:
            layout = "along"
        else:
            layout = "across" if sideways else "shared"

        aligned = [axis.strides[n] for axis in [rows, *others]]
        aligned += [axis.strides[0] for axis in own[1:]]
        if layout == "across":
            aligned.append(step)
            dense = sideways == 1
        else:
            aligned += [sideways, own[0].size * (len(own) > 1)]
            dense = step == 1 or (step == 0 and positions[0].size <= 1)
        grain = functools.reduce(operator.or_, aligned)
        return Operand(role, dtype, layout, dense, len(own) > 1, grain)

    return View(
        batch=others or [unit],
        rows=rows,
        positions=positions,
        columns=columns,
        operands=[operand(n, role, dtype) for n, (role, dtype, _) in enumerate(described)],
        results=problem.result_length,
        segments=0 if offsets is None else offsets.shape[0] - 1,
        offset_dtype=None if offsets is None else offsets.dtype,
    )
