"""Loops on the CPU. A kernel takes any strides, and assumes only which inputs are constant."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from ...calls.problem import Problem
from ...jit.source import Source
from .. import loops, render
from ..backend import Plan
from ..view import Layout, View
from ..work import Variant, Work
from . import instructions

_LANES = 16  # lines that step together, in one or two vectors
_MAX_VECTORISED_STATEMENTS = 500  # a longer step takes too long to build twice

# Rough figures for one core. They only decide how soon a fallback kernel is replaced.
_BYTES_PER_MICROSECOND = 5000
_SLOWDOWN_OF_NARROWER_VECTORS = 1.5


@dataclasses.dataclass(frozen=True)
class CpuLoops(loops.LoopBackend):
    def arranged(self, problem: Problem, view: View) -> View:
        """The lanes lie along the rows."""
        fullest = max(loops.line_axes(view), key=lambda axis: min(axis.size, _LANES), default=None)
        return view.with_sides([], rows=loops.summed_axis(problem, view) or fullest)

    def best(self, problem: Problem, view: View) -> Variant:
        constant = [loops.is_constant(view, n) for n in range(len(view.operands))]
        return _variant(view, constant, instructions.best())

    def general(self, problem: Problem, view: View) -> Variant:
        constant = list(map(loops.is_once_a_segment, view.operands))
        return _variant(view, constant, instructions.PORTABLE)

    def estimate(self, plan: Plan) -> float:
        variant, operands = plan.kernel.variant, plan.view.operands
        moving = sum(
            o.itemsize for o, access in zip(operands, variant.accesses) if access.is_staged
        )
        time = math.prod(plan.problem.shape) * (1 + moving) / _BYTES_PER_MICROSECOND
        return (
            time
            if variant.settings == instructions.best()
            else time * _SLOWDOWN_OF_NARROWER_VECTORS
        )

    def render(self, work: Work, variant: Variant) -> Source:
        parameters = render.parameters(work, variant, shared_owners=range(len(work.operands)))
        is_short = render.statements_in_a_step(work.formula) <= _MAX_VECTORISED_STATEMENTS
        parameters["lanes"] = _LANES if is_short else 1
        flags = instructions.flags(variant.settings)
        return self.device.source(work.name, "loop.cpp.j2", parameters, flags=flags)

    def parse_settings(self, stored: Any) -> Any:
        return self.device.parse_settings(stored)


def _variant(view: View, constant: list[bool], instruction_set: str) -> Variant:
    layouts: list[Layout] = [
        "per_line" if is_constant else "along_rows" for is_constant in constant
    ]
    return loops.variant_of(view, layouts, instruction_set)
