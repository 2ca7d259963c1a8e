"""Roughly how many instructions a formula takes on a GPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ...calls.problem import Problem
from ...expressions.nodes import FALSE, Node, topological_order
from ...expressions.operations import OPERATIONS
from ...expressions.storage import nodes_in
from ...operators import Formula, transforms
from ...operators.formula import IN_TAIL
from ..view import View

_MASK_INSTRUCTIONS = 3
_RESTART_INSTRUCTIONS, _RESTART_INSTRUCTIONS_PER_FIELD = 8, 2  # in each combine
# A chunk is unrolled, so a long one misses the instruction cache and builds slowly. It is kept to
# the first size, unless that leaves it so short that joining the chunks costs more than the misses.
_CHUNK_INSTRUCTIONS, _SHORT_CHUNK, _MAX_CHUNK_INSTRUCTIONS = 2800, 16, 6400
# A kernel has dozens of combines, so it calls a longer one. On an H100 that was up to 9% slower at
# 112 instructions, 12% quicker at 136, and up to 1.9 times as quick beyond 200.
_MAX_INLINED_INSTRUCTIONS = 128


class Arithmetic(NamedTuple):
    """The instructions of each of the formula's functions, with those for masks and segments."""

    lift: int
    combine: int
    finish: int
    bare_combine: int  # without segments
    combine_has_exponentials: bool
    is_derivative: bool  # it guards its products against 0 x infinity, which takes registers

    def per_element(self, scans: bool, two_sweeps: bool = True, keeps_totals: bool = False) -> int:
        """A scan sweeps each chunk twice, unless the chunk is a whole line."""
        if not scans:
            return max(self.lift + self.combine, 1)
        combines = 3 if two_sweeps and not keeps_totals else 2
        return max((1 + two_sweeps) * self.lift + combines * self.combine + self.finish, 1)

    def max_chunk(self, scans: bool) -> int:
        per_element = self.per_element(scans)
        if_short = min(_SHORT_CHUNK, _MAX_CHUNK_INSTRUCTIONS // per_element)
        return max(_CHUNK_INSTRUCTIONS // per_element, if_short, 1)


def _instructions(roots: Sequence[Node]) -> int:
    computed = [node for node in topological_order(roots) if node.args]
    return sum(OPERATIONS[node.op].instructions[node.dtype == "float64"] for node in computed)


def _uses(roots: Sequence[Node], op: str) -> bool:
    return any(node.op == op for node in topological_order(roots))


@functools.lru_cache(256)
def _of_formula(formula: Formula) -> Arithmetic:
    formula = formula.substituted({IN_TAIL: FALSE})  # kernels have other code for the tail
    combine = _instructions(formula.combine)
    return Arithmetic(
        lift=_instructions(formula.lift),
        combine=combine,
        finish=_instructions(nodes_in(formula.results)),
        bare_combine=combine,
        combine_has_exponentials=_uses(formula.combine, "quick_exp"),
        is_derivative=_uses(nodes_in(formula), "mul_zero_wins"),
    )


def outlines_combine(formula: Formula) -> bool:
    return _of_formula(formula).combine > _MAX_INLINED_INSTRUCTIONS


def arithmetic_of(problem: Problem, view: View) -> Arithmetic:
    formula, bare = problem.formula, _of_formula(problem.formula)
    if problem.request.transform and problem.needs_totals:  # it finishes all that it lifts
        finish = bare.finish - _instructions(transforms.summary_of(formula))
        bare = bare._replace(lift=bare.lift + finish)
    restarts = bool(formula.fields) and problem.is_scan and view.restarts(formula)
    to_restart = _RESTART_INSTRUCTIONS + _RESTART_INSTRUCTIONS_PER_FIELD * len(formula.fields)
    return bare._replace(
        lift=bare.lift + _MASK_INSTRUCTIONS * view.has("mask"),
        combine=bare.combine + restarts * to_restart,
    )
