"""Calls fall into four classes of size, which share default tiles and tuning results."""

from __future__ import annotations

import math

from ..calls.problem import Problem

NAMES = ("small", "medium", "large", "huge")
MAX_SMALL, MAX_MEDIUM, MAX_LARGE = 2**21, 2**23, 2**26  # real numbers in the widest input


def of_count(count: int) -> str:
    return NAMES[(count > MAX_SMALL) + (count > MAX_MEDIUM) + (count > MAX_LARGE)]


def of_problem(problem: Problem) -> str:
    components = max(spec.components for spec in problem.formula.inputs)
    return of_count(math.prod(problem.shape) * components)
