"""The CPU's backend. Its kernels read the strides as they run, so one serves every layout."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from ...calls.problem import Problem
from ...calls.request import Operands
from ...expressions.nodes import INDEX, Nodes, topological_order
from ...expressions.operations import OPERATIONS
from ...jit.source import Source, Target
from .. import render, two_passes
from ..backend import Backend, Kernel, Plan
from ..launch import Launch
from ..regroup import reads_against_memory
from ..runner import Chain
from ..view import View
from ..work import GENERAL_RANK, Variant, Work, general_variant, has_long_lines, view_for
from . import instructions, runtime
from .loops import CpuLoops

# Rough figures for one core. They only decide how soon a fallback kernel is replaced.
_ELEMENTS_PER_MICROSECOND = 1000
_SLOWDOWN_OF_NARROWER_VECTORS = 1.5
_SLOWDOWN_OF_64_BIT_INDICES = 1.25
_SLOWDOWN_AGAINST_MEMORY_ORDER = 8

_MAX_SIMPLE_NODES = 32


def _is_simple(nodes: Nodes) -> bool:
    """Whether they vectorise, and are few enough to be unrolled for a square (`cpu/square.h`)."""
    operations = [OPERATIONS[node.op] for node in topological_order(nodes)]
    return len(operations) <= _MAX_SIMPLE_NODES and all(each.vectorises for each in operations)


def _takes_two_passes(problem: Problem) -> bool:
    return problem.request.transform and problem.needs_totals


@dataclasses.dataclass(frozen=True)
class CpuBackend(Backend):
    checks_offsets_on_host = True

    @property
    def target(self) -> Target:
        return Target()

    def for_loops(self, is_wide: bool) -> Backend:
        return CpuLoops(self)

    def choose(self, problem: Problem, view: View) -> tuple[View, Variant]:
        variant = self._portable(problem, view)._replace(
            long_lines=has_long_lines(view), settings=instructions.best()
        )
        padded = view_for(variant, view)
        assert padded is not None
        return padded, variant

    def general(self, problem: Problem, view: View) -> Variant | None:
        return None if _takes_two_passes(problem) else self._portable(problem, view)

    def _portable(self, problem: Problem, view: View) -> Variant:
        """It runs on any processor of this architecture."""
        # Spare axes cost nothing here, so reductions over different numbers of dims share it.
        length_rank = max(len(problem.dims), GENERAL_RANK if problem.request.reduce else 1)
        variant = general_variant(problem, view, length_rank, has_columns=False)
        return variant._replace(settings=instructions.PORTABLE)

    def adapt(self, best: Plan, kernel: Kernel) -> Plan | None:
        view = view_for(kernel.variant, best.view)
        return Plan(best.problem, view, kernel) if view else None

    def estimate(self, plan: Plan) -> float:
        variant = plan.kernel.variant
        time = math.prod(plan.problem.shape) / _ELEMENTS_PER_MICROSECOND
        if variant.settings != instructions.best():
            time *= _SLOWDOWN_OF_NARROWER_VECTORS
        if variant.long_lines and INDEX in plan.problem.formula.fields:
            time *= _SLOWDOWN_OF_64_BIT_INDICES
        if reads_against_memory(plan.view):
            time *= _SLOWDOWN_AGAINST_MEMORY_ORDER
        return time

    def chain_for(self, plan: Plan) -> Chain | None:
        if _takes_two_passes(plan.problem):
            return two_passes.chain_of(plan.problem)
        return super().chain_for(plan)

    def render(self, work: Work, variant: Variant) -> Source:
        parameters = render.parameters(work, variant, shared_owners=range(len(work.operands)))
        parameters["vector_bytes"] = instructions.SETS[variant.settings].vector_bytes
        formula = work.formula
        parameters["has_simple_combine"] = _is_simple(formula.combine)
        finish = (node for output in formula.results for node in output)
        parameters["has_simple_lift_and_finish"] = _is_simple((*formula.lift, *finish))
        flags = instructions.flags(variant.settings)
        return self.source(work.name, "scan.cpp.j2", parameters, flags=flags)

    def parse_settings(self, stored: Any) -> str:
        if not instructions.runs_here(stored):
            raise ValueError(f"this processor lacks {stored}")
        return str(stored)

    def prepare(self) -> None:
        runtime.build_early()

    def launch(self, plan: Plan, operands: Operands) -> Launch:
        return Launch(plan, operands, machine={"runtime": runtime.address()})
