"""The CPU's backend. Its kernels read the strides as they run, so one serves every layout."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

from ...calls.problem import Problem
from ...calls.request import Operands
from ...expressions.nodes import INDEX, topological_order
from ...expressions.operations import OPERATIONS
from ...expressions.storage import nodes_in
from ...jit.source import Source, Target
from .. import render, two_passes
from ..backend import Backend, Kernel, Plan
from ..launch import Launch
from ..regroup import reads_against_memory
from ..runner import Chain
from ..view import View
from ..work import GENERAL_RANK, Variant, Work, general_variant, has_long_lines, view_for, work_of
from . import instructions, runtime, squares
from .loops import CpuLoops

# Rough figures for one core. They only decide how soon a fallback kernel is replaced.
_ELEMENTS_PER_MICROSECOND = 1000
_SLOWDOWN_OF_OTHER_INSTRUCTION_SET = 1.5
_SLOWDOWN_OF_64_BIT_INDICES = 1.25
_SLOWDOWN_AGAINST_MEMORY_ORDER = 8


@functools.cache
def _is_quickest_with_avx2(work: Work, long_lines: bool) -> bool:
    """Only AVX2 kernels fuse `lift` and `finish` with the tree's lowest levels.

    That saves more than AVX-512's wider vectors do, unless arithmetic takes most of the time.
    """
    nodes = topological_order(nodes_in(work.formula))
    is_compute_bound = any(OPERATIONS[node.op].is_polynomial_on_cpu for node in nodes)
    return squares.suits_leaves(work, long_lines) and not is_compute_bound


def _quickest_instruction_set(work: Work, long_lines: bool) -> str:
    takes_avx2 = instructions.runs_here("AVX2") and _is_quickest_with_avx2(work, long_lines)
    return "AVX2" if takes_avx2 else instructions.best()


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
        long_lines = has_long_lines(view)
        settings = _quickest_instruction_set(work_of(problem, view), long_lines)
        variant = self._portable(problem, view)._replace(long_lines=long_lines, settings=settings)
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
        if variant.settings != _quickest_instruction_set(plan.kernel.work, variant.long_lines):
            time *= _SLOWDOWN_OF_OTHER_INSTRUCTION_SET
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
        parameters["suits_squares"] = squares.suits_squares(work, variant.long_lines)
        parameters["suits_leaves"] = squares.suits_leaves(work, variant.long_lines)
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
