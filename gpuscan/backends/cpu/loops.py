"""Loops on the CPU. A kernel assumes only which inputs are constant, or shared by its rows."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from ...calls.problem import Problem
from ...jit.source import Source
from .. import loop_code, loops, render
from ..backend import Plan
from ..view import Layout, View
from ..work import Variant, Work
from . import instructions

_LANES = 16  # lines that step together, in one or two vectors
_MAX_VECTORISED_STATEMENTS = 500  # a longer step takes too long to build twice
_MAX_ENTRIES = 32_768  # of a step's wide values, which may lie on the stack for all the lanes

# Rough figures for one core. They only decide how soon a fallback kernel is replaced.
_BYTES_PER_MICROSECOND = 5000
_SLOWDOWN_OF_NARROWER_VECTORS = 1.5


@dataclasses.dataclass(frozen=True)
class CpuLoops(loops.LoopBackend):
    def arranged(self, problem: Problem, view: View) -> View:
        """The lanes lie along the rows."""
        fullest = loops.fullest_axis(problem, view, enough=_LANES)
        return view.with_sides([], rows=loops.summed_axis(problem, view) or fullest)

    def best(self, problem: Problem, view: View) -> Variant:
        layouts = [_layout(problem, view, n) for n in range(len(view.operands))]
        return loops.variant_of(view, layouts, instructions.best())

    def general(self, problem: Problem, view: View) -> Variant:
        layouts: list[Layout] = [
            "per_line" if loops.is_once_a_segment(operand) else "along_rows"
            for operand in view.operands
        ]
        return loops.variant_of(view, layouts, instructions.PORTABLE)

    def estimate(self, plan: Plan) -> float:
        variant, operands = plan.kernel.variant, plan.view.operands
        pairs = zip(operands, variant.accesses)
        moving = sum(o.itemsize for o, access in pairs if access.layout == "along_rows")
        time = math.prod(plan.problem.shape) * (1 + moving) / _BYTES_PER_MICROSECOND
        return (
            time
            if variant.settings == instructions.best()
            else time * _SLOWDOWN_OF_NARROWER_VECTORS
        )

    def render(self, work: Work, variant: Variant) -> Source:
        parameters = render.parameters(work, variant, shared_owners=range(len(work.operands)))
        assert work.formula.body is not None
        statements, width = loop_code.statements_in_a_step(work.formula), work.formula.body.width
        is_short = statements <= _MAX_VECTORISED_STATEMENTS and statements * width <= _MAX_ENTRIES
        parameters["lanes"] = _LANES if is_short else 1
        flags = instructions.flags(variant.settings)
        return self.device.source(work.name, "loop.cpp.j2", parameters, flags=flags)

    def parse_settings(self, stored: Any) -> Any:
        return self.device.parse_settings(stored)


def _layout(problem: Problem, view: View, n: int) -> Layout:
    if loops.is_constant(view, n):
        return "per_line"
    return "broadcast" if loops.is_shared_by_rows(problem, view, n) else "along_rows"
