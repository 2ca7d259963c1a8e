"""The backend for loops with a wide dim on a GPU. `include/loops/wide/` has the kernel.

A block takes neighbouring rows, which should be lines that share their wide inputs.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from ...calls.problem import Problem
from ...jit.source import Source
from .. import loop_code, loops, render
from ..backend import Kernel, Plan
from ..view import Layout, View
from ..work import Variant, Work
from . import wide_phases
from .cards import Card
from .loops import has_long_strides
from .wide_tiles import WideTiler, WideTiling, padded, phases_of

# Rough figures. They only decide which fallback is used, and how soon it is replaced.
_LAUNCH_MICROSECONDS, _STATEMENTS_A_MICROSECOND, _MICROSECONDS_A_STEP = 3.0, 150_000, 0.03
_SLOWDOWN_BY_LAYOUT = {"direct": 0.5, "along_columns": 0.05}  # for each operand that moves


def _general_layouts(problem: Problem, view: View) -> list[Layout]:
    """Those that take any strides."""
    layouts: list[Layout] = []
    for operand, is_wide in zip(view.operands, loops.are_wide(problem, view)):
        is_staged = operand.indexing == "own" and not is_wide
        moving: Layout = "along_columns" if is_staged else "direct"
        layouts.append("per_line" if loops.is_once_a_segment(operand) else moving)
    return layouts


def _layout(problem: Problem, view: View, n: int, general: Layout) -> Layout:
    if loops.is_constant(view, n):
        return "per_line"
    if loops.is_shared_by_rows(problem, view, n):
        return "broadcast"
    starts = [axis.strides[n] * view.operands[n].itemsize for axis in view.line_axes]
    is_aligned = view.positions[0].strides[n] == 1 and math.gcd(*starts) % 16 == 0
    return "along_positions" if general == "along_columns" and is_aligned else general


@dataclasses.dataclass(frozen=True)
class CudaWideLoops(loops.LoopBackend):
    card: Card

    def arranged(self, problem: Problem, view: View) -> View:
        rows = loops.summed_axis(problem, view) or loops.fullest_axis(problem, view, enough=32)
        others = [axis for axis in loops.line_axes(view) if axis != rows]
        return view.with_sides(others[:1], rows=rows)

    def best(self, problem: Problem, view: View) -> Variant:
        general = _general_layouts(problem, view)
        layouts = [_layout(problem, view, n, layout) for n, layout in enumerate(general)]
        tiler = WideTiler(problem.formula, view.operands, layouts, self.card)
        lines = view.rows.size * view.columns.size * view.batches * problem.segments
        tiling = tiler.tiling(rows=view.rows.size, lines=lines)
        tiling = tiling._replace(long_strides=has_long_strides(view))
        return loops.variant_of(view, tiler.layouts, tiling)

    def general(self, problem: Problem, view: View) -> Variant:
        layouts = _general_layouts(problem, view)
        tiler = WideTiler(problem.formula, view.operands, layouts, self.card)
        tiling = tiler.tiling(rows=2**20, lines=2**20)._replace(long_strides=True)
        return loops.variant_of(view, tiler.layouts, tiling)

    def adapt(self, best: Plan, kernel: Kernel) -> Plan | None:
        fits = kernel.variant.settings.long_strides or not has_long_strides(best.view)
        return super().adapt(best, kernel) if fits else None

    def estimate(self, plan: Plan) -> float:
        problem, view, kernel = plan
        assert problem.formula.body is not None
        tiling, width = kernel.variant.settings, padded(problem.formula.body.width)
        layouts = [access.layout for access in kernel.variant.accesses]
        slowdown = 1 + sum(_SLOWDOWN_BY_LAYOUT.get(layout, 0) for layout in layouts)
        rows = -(-view.rows.size // tiling.lines) * tiling.lines
        entries = rows * view.columns.size * view.batches * view.length * (width + tiling.lanes)
        statements = entries * loop_code.statements_in_a_step(problem.formula) / 4
        issue = statements / _STATEMENTS_A_MICROSECOND / self.card.multiprocessors
        steps = view.length / max(problem.segments, 1)
        latency = steps * _MICROSECONDS_A_STEP * math.sqrt(width / tiling.lanes)
        return _LAUNCH_MICROSECONDS + slowdown * max(issue, latency)

    def render(self, work: Work, variant: Variant) -> Source:
        parameters = render.parameters(work, variant, shared_owners=range(len(work.operands)))
        layouts = [access.layout for access in variant.accesses]
        phases = phases_of(work.formula, layouts, variant.settings.splits)
        parameters |= wide_phases.parameters(work.formula, phases) | variant.settings._asdict()
        return self.device.source(work.name, "wide_loop.cu.j2", parameters)

    def parse_settings(self, stored: Any) -> WideTiling:
        return WideTiling(*stored)
