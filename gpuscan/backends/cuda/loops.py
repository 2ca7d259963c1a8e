"""Loops on a GPU: how each operand gets to its thread, and how far ahead it is fetched.

`include/loops/gpu/` has the kernel. A warp takes 32 lines, and walks along them a tile at a time.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...calls.problem import Problem
from ...jit.source import Source
from ...operators import Formula
from .. import loops, render
from ..backend import Kernel, Plan
from ..view import Layout, Operand, View
from ..work import Variant, Work
from .cards import KB, Card
from .tiles import WARP

_CHUNK = 16  # positions, unless checkpoints are closer or the step is too long to unroll
_MAX_UNROLLED_STATEMENTS = 2400  # more would overflow the instruction cache
_MAX_HELD_BYTES = 640  # of a chunk's elements and replayed states, in a thread's registers
_ROW_BYTES = 256  # memory is quickest when a line is read at least so much at a time
_MAX_POSITIONS = 128
_COLUMN_POSITIONS, _COLUMN_WARPS = 32, 4  # of a tile and a block, where no operand is in rows
_MAX_SHARED_BYTES = 47 * KB  # of a warp
_RESERVED_BYTES = KB  # for each block, by the driver
_ROW_TABLE_BYTES = 16 * WARP
# Memory has a latency of some 64 steps of a short loop.
_MAX_POSITIONS_AHEAD = 128
_ENOUGH_WARPS = 8  # on a multiprocessor, to keep memory busy

# Rough figures. They only decide which fallback is used, and how soon it is replaced.
_LAUNCH_MICROSECONDS, _MICROSECONDS_A_STEP, _MICROSECONDS_OF_LATENCY = 3.0, 0.015, 0.7
_SECTOR_BYTES = 32


class LoopTiling(NamedTuple):
    """A variant's settings, which are the parameters of `loop.cu.j2`."""

    positions: int  # in a tile
    chunk: int  # the positions between checkpoints, and those that are unrolled
    unrolls: bool
    stages: int  # tiles of each input in shared memory: the one in use, and those being fetched
    long_strides: bool  # strides along the line may reach 2^31
    warps: int = 1  # in a block


def _alignment(size: int) -> int:
    return min(size & -size, 16)


def _pitch(operand: Operand, layout: Layout, tiling: LoopTiling) -> int:
    """The bytes between lanes in shared memory: an odd multiple, to spread them over banks."""
    size = operand.itemsize
    if layout == "along_positions":
        return (tiling.positions * size // 16 + 1 | 1) * 16
    # Copies move aligned words, so there must be room for any that an element can touch.
    unit = max(_alignment(size), 4)
    return (-(-(size + unit - min(_alignment(size), unit)) // unit) | 1) * unit


def shared_memory(
    operands: Sequence[Operand], layouts: Sequence[Layout], tiling: LoopTiling
) -> tuple[list[dict[str, int]], int]:
    """Each operand's place and pitch in a warp's shared memory, and the size of that."""
    places, size = [], _ROW_TABLE_BYTES * ("along_positions" in layouts)
    for operand, layout in zip(operands, layouts):
        pitch = _pitch(operand, layout, tiling) * layout.startswith("along")
        places.append({"at": size, "pitch": pitch})
        per_lane = 1 if layout == "along_positions" else tiling.positions
        per_lane //= tiling.chunk if operand.indexing == "checkpoint" else 1
        size += pitch * WARP * per_lane * (1 if operand.role == "outputs" else tiling.stages)
    return places, size


def _chunk_of(formula: Formula, moving_bytes: int) -> tuple[int, bool]:
    """Its positions, and whether they are unrolled."""
    body = formula.body
    assert body is not None
    held = moving_bytes + sum(8 if node.dtype.endswith("64") else 4 for node in body.restore)
    statements = render.statements_in_a_step(formula)
    for chunk in [body.interval] if body.interval else [_CHUNK, 8, 4]:
        if chunk * statements <= _MAX_UNROLLED_STATEMENTS and chunk * held <= _MAX_HELD_BYTES:
            return chunk, True
    return body.interval or 4, False


def _layout(view: View, n: int) -> Layout:
    operand, stride = view.operands[n], view.positions[0].strides[n]
    if loops.is_constant(view, n):
        return "per_line"
    lanes_are_apart = (
        view.columns.strides[n] or view.rows.strides[n]
    ) > 1 or view.columns.size == 1
    if operand.indexing == "own" and stride == 1 and lanes_are_apart:
        return "along_positions"
    return "direct" if operand.role == "outputs" else "along_columns"


def _has_long_strides(view: View) -> bool:
    return max(view.positions[0].strides) >= 2**31


def _warps_of(problem: Problem, view: View) -> int:
    lines = view.rows.size * view.columns.size * view.batches * problem.segments
    return -(-lines // WARP)


@dataclasses.dataclass(frozen=True)
class CudaLoops(loops.LoopBackend):
    card: Card

    def arranged(self, problem: Problem, view: View) -> View:
        """The lanes lie along the columns, and along the rows as far as those are summed."""
        summed = loops.summed_axis(problem, view)
        others = [axis for axis in loops.line_axes(view) if axis != summed]
        return view.with_sides(others[:1], rows=summed or next(iter(others[1:]), None))

    def best(self, problem: Problem, view: View) -> Variant:
        layouts = [_layout(view, n) for n in range(len(view.operands))]
        resident = min(-(-_warps_of(problem, view) // self.card.multiprocessors), 2 * _ENOUGH_WARPS)
        return self._fitted(
            problem,
            view,
            layouts,
            resident=1 << max(resident - 1, 3).bit_length(),
            long_strides=_has_long_strides(view),
        )

    def general(self, problem: Problem, view: View) -> Variant:
        layouts: list[Layout] = [
            "per_line"
            if loops.is_once_a_segment(operand)
            else "direct"
            if operand.role == "outputs"
            else "along_columns"
            for operand in view.operands
        ]
        return self._fitted(problem, view, layouts, resident=_ENOUGH_WARPS, long_strides=True)

    def _fitted(
        self,
        problem: Problem,
        view: View,
        layouts: list[Layout],
        *,
        resident: int,
        long_strides: bool,
    ) -> Variant:
        """With as much fetched ahead as lets so many warps share a multiprocessor."""
        operands = view.operands
        moving = [n for n, layout in enumerate(layouts) if layout != "per_line"]
        own = [n for n in moving if operands[n].indexing == "own"]
        held = [n for n in own if layouts[n] != "direct"]
        chunk, unrolls = _chunk_of(problem.formula, sum(operands[n].itemsize for n in held))

        def size(tiling: LoopTiling) -> int:
            return shared_memory(operands, layouts, tiling)[1]

        def rows() -> list[int]:
            return [operands[n].itemsize for n in own if layouts[n] == "along_positions"]

        def smallest() -> LoopTiling:
            whole_vectors = [16 // _alignment(itemsize) for itemsize in rows()]
            return LoopTiling(
                max([chunk, *whole_vectors]), chunk, unrolls, stages=2, long_strides=long_strides
            )

        # The widest operands skip shared memory, if it cannot hold them all.
        for n in sorted(moving, key=lambda n: (n not in own, -operands[n].itemsize)):
            if size(smallest()) > _MAX_SHARED_BYTES:
                layouts[n] = "direct"

        def budget(warps: int) -> int:
            return min(self.card.shared_bytes // warps - _RESERVED_BYTES, _MAX_SHARED_BYTES)

        tiling = smallest()
        wanted = min(_ROW_BYTES // max(rows()), _MAX_POSITIONS) if rows() else 0
        while tiling.positions < min(wanted, view.length):
            longer = tiling._replace(positions=2 * tiling.positions)
            if size(longer) > budget(min(resident, _ENOUGH_WARPS)):
                break
            tiling = longer
        longer = tiling._replace(positions=_COLUMN_POSITIONS, stages=3)
        if not rows() and size(longer) <= budget(resident):
            tiling = longer
        while held and tiling.stages * tiling.positions <= _MAX_POSITIONS_AHEAD:
            deeper = tiling._replace(stages=tiling.stages + 1)
            if size(deeper) > budget(resident):
                break
            tiling = deeper
        if not rows() and size(tiling) <= budget(2 * _COLUMN_WARPS):
            tiling = tiling._replace(warps=_COLUMN_WARPS)
        return loops.variant_of(view, layouts, tiling)

    def adapt(self, best: Plan, kernel: Kernel) -> Plan | None:
        fits = kernel.variant.settings.long_strides or not _has_long_strides(best.view)
        return super().adapt(best, kernel) if fits else None

    def estimate(self, plan: Plan) -> float:
        problem, view, kernel = plan
        moved, waits = 0, 0.0
        for n, (operand, access) in enumerate(zip(view.operands, kernel.variant.accesses)):
            if access.layout != "per_line" and operand.indexing == "own":
                is_scattered = access.layout != "along_positions" and view.columns.strides[n] > 1
                moved += max(operand.itemsize, _SECTOR_BYTES * is_scattered)
            if access.layout == "direct" and operand.role == "inputs":
                waits = _MICROSECONDS_OF_LATENCY
        tiling = kernel.variant.settings
        waits = max(waits, _MICROSECONDS_OF_LATENCY / (tiling.positions * (tiling.stages - 1)))
        latency = view.length / max(problem.segments, 1) * max(_MICROSECONDS_A_STEP, waits)
        transfer = math.prod(problem.shape) * moved / (1000 * self.card.gigabytes_per_second)
        return _LAUNCH_MICROSECONDS + max(latency, transfer)

    def render(self, work: Work, variant: Variant) -> Source:
        parameters = render.parameters(work, variant, shared_owners=range(len(work.operands)))
        layouts = [access.layout for access in variant.accesses]
        places, size = shared_memory(work.operands, layouts, variant.settings)
        parameters |= variant.settings._asdict() | {"places": places, "warp_bytes": size}
        return self.device.source(work.name, "loop.cu.j2", parameters)

    def parse_settings(self, stored: Any) -> LoopTiling:
        return LoopTiling(*stored)
