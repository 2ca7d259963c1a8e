"""Roughly how many instructions a formula takes on a GPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ...expressions.nodes import Node, in_order
from ...expressions.storage import nodes_in
from ...operators import Formula
from ..view import View

_INSTRUCTIONS = {"scale": 5, "div": 8, "sqrt": 8, "exp": 8, "sigmoid": 16, "erf": 20, "pow": 60}
_INSTRUCTIONS |= dict.fromkeys(("log", "log1p", "expm1", "logaddexp", "tanh", "sin", "cos"), 20)
_IN_FLOAT64 = {op: 3 * count for op, count in _INSTRUCTIONS.items()}
_IN_FLOAT64 |= {"quick_exp": 40, "quick_log1p": 50, "select": 2}
_LOOK_UP_INSTRUCTIONS = 12
_MASK_INSTRUCTIONS = 3
_SEGMENT_INSTRUCTIONS = 8

_CHUNK_INSTRUCTIONS = 2800
_SHORT_CHUNK = 16  # below it, joining the chunks costs more than the misses
_MOST_INSTRUCTIONS = 6400


class Arithmetic(NamedTuple):
    lift: int
    combine: int
    finish: int
    bare_combine: int  # without segments
    has_exponentials: bool  # in the combine
    has_guards: bool  # against 0 x infinity, as derivatives do

    def an_element(self, scans: bool, joins: bool = True, keeps_totals: bool = False) -> int:
        """A scan whose chunks must be joined passes over them twice."""
        if not scans:
            return max(self.lift + self.combine, 1)
        combines = 3 if joins and not keeps_totals else 2
        return max((1 + joins) * self.lift + combines * self.combine + self.finish, 1)

    def longest_chunk(self, scans: bool) -> int:
        """A chunk is unrolled. A long one misses the instruction cache, and builds slowly."""
        each = self.an_element(scans)
        return max(_CHUNK_INSTRUCTIONS // each, min(_SHORT_CHUNK, _MOST_INSTRUCTIONS // each), 1)


def _instructions(roots: Sequence[Node]) -> int:
    def of(node: Node) -> int:
        table = _IN_FLOAT64 if node.dtype == "float64" else _INSTRUCTIONS
        return _LOOK_UP_INSTRUCTIONS if node.op == "x" else table.get(node.op, 1)

    return sum(of(each) for each in in_order(roots) if each.args)


@functools.lru_cache(256)
def _of_formula(formula: Formula) -> Arithmetic:
    combine = _instructions(formula.combine)
    return Arithmetic(
        lift=_instructions(formula.lift),
        combine=combine,
        finish=_instructions(nodes_in(formula.results)),
        bare_combine=combine,
        has_exponentials=any(each.op == "quick_exp" for each in in_order(formula.combine)),
        has_guards=any(each.op == "scale" for each in in_order(nodes_in(formula))),
    )


def arithmetic_of(formula: Formula, view: View, reduces: bool) -> Arithmetic:
    found = _of_formula(formula)
    restarts = bool(formula.fields) and not reduces and (view.has("resets") or view.has("offsets"))
    return found._replace(
        lift=found.lift + _MASK_INSTRUCTIONS * view.has("mask"),
        combine=found.combine + restarts * (_SEGMENT_INSTRUCTIONS + 2 * len(formula.fields)),
    )
