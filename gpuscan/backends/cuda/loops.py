"""The backend for loops on a GPU. It chooses how each operand gets to its thread.

`include/loops/gpu/` has the kernel. A warp takes 32 lines, and walks along them a tile at a time.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from ...calls.problem import Problem
from ...jit.source import Source
from .. import loops, render
from ..backend import Kernel, Plan
from ..view import Layout, Operand, View
from ..work import Variant, Work
from .cards import Card
from .loop_tiles import ENOUGH_WARPS, LoopTiler, LoopTiling, shared_memory
from .tiles import WARP

# Rough figures. They only decide which fallback is used, and how soon it is replaced.
_LAUNCH_MICROSECONDS, _MICROSECONDS_A_STEP, _MICROSECONDS_OF_LATENCY = 3.0, 0.015, 0.7
_SECTOR_BYTES = 32


def _general_layout(operand: Operand) -> Layout:
    """One that takes any strides."""
    if loops.is_once_a_segment(operand):
        return "per_line"
    return "direct" if operand.role == "outputs" else "along_columns"


def _layout(view: View, n: int) -> Layout:
    if loops.is_constant(view, n):
        return "per_line"
    # Without columns, the lanes are segments.
    lane_stride = view.columns.strides[n] or view.rows.strides[n]
    lanes_are_apart = lane_stride > 1 or view.columns.size == 1
    is_contiguous = view.operands[n].indexing == "own" and view.positions[0].strides[n] == 1
    return (
        "along_positions"
        if is_contiguous and lanes_are_apart
        else _general_layout(view.operands[n])
    )


def has_long_strides(view: View) -> bool:
    return max(view.positions[0].strides) >= 2**31


def _resident_warps(problem: Problem, view: View, card: Card) -> int:
    """On a multiprocessor, if all run at once; rounded, so that many sizes share a kernel."""
    threads = view.rows.size * view.columns.size * view.batches * problem.segments
    warps = threads / WARP / card.multiprocessors
    return next((n for n in (ENOUGH_WARPS // 2, ENOUGH_WARPS) if warps <= n), 2 * ENOUGH_WARPS)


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
        tiler = LoopTiler(problem.formula, view.operands, layouts)
        resident = _resident_warps(problem, view, self.card)
        tiling = tiler.tiling(self.card, resident=resident, length=view.length)
        tiling = tiling._replace(long_strides=has_long_strides(view))
        return loops.variant_of(view, tiler.layouts, tiling)

    def general(self, problem: Problem, view: View) -> Variant:
        tiler = LoopTiler(problem.formula, view.operands, list(map(_general_layout, view.operands)))
        tiling = tiler.tiling(self.card, resident=ENOUGH_WARPS, length=view.length)
        return loops.variant_of(view, tiler.layouts, tiling._replace(long_strides=True))

    def adapt(self, best: Plan, kernel: Kernel) -> Plan | None:
        fits = kernel.variant.settings.long_strides or not has_long_strides(best.view)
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
