"""The state of a backward scan: what a span of a line sends to the state in front of it.

That is its *pull*. Joining two spans adds the earlier's pull to the later's, carried back through
the earlier span. There are two ways to remember enough of a span to carry a pull through it.
"""

from __future__ import annotations

from typing import NamedTuple

from ..expressions.derivatives import has_corners, plus, pulled_back
from ..expressions.nodes import (
    FALSE,
    FLOATS,
    Node,
    Nodes,
    apply,
    cast,
    leaf,
    number,
    select,
    substituted,
)
from ..operators import Formula


class Spans(NamedTuple):
    """The fields of the backward scan, pulls first. Its state a is the later in the line."""

    identity: Nodes
    lift: Nodes
    combine: Nodes


def _leaves(letter: str, like: Nodes, first: int) -> Nodes:
    return tuple([leaf(letter, each.dtype, n) for n, each in enumerate(like, start=first)])


def stand_ins(state: Nodes) -> Nodes:
    """Leaves for a pull on this state, to be replaced later."""
    return _leaves("pull", state, 0)


def _zeros(like: Nodes) -> Nodes:
    return tuple([number(0, each.dtype) for each in like])


def _at(formula: Formula, graphs: Nodes, earlier: Nodes, later: Nodes) -> Nodes:
    return substituted(graphs, dict(zip(formula.state("a") + formula.state("b"), earlier + later)))


def _carried(formula: Formula, pull: Nodes, earlier: Nodes, later: Nodes) -> Nodes:
    """What a pull on combine(earlier, later) sends to `earlier`."""
    state = formula.state("a")
    pulls = stand_ins(state)
    sent = pulled_back(zip(formula.combine, pulls), state)
    known = zip(state + formula.state("b") + pulls, earlier + later + pull)
    return substituted(sent, dict(known))


def _by_totals(formula: Formula, before: Nodes, element: Nodes, pull: Nodes) -> Spans:
    """A span keeps the state in front of it, and its own total. So it is at most three states."""
    size = len(pull)
    later_pull, own_pull = _leaves("a", pull, 0), _leaves("b", pull, 0)
    own_before = _leaves("b", pull, size)
    later_total, own_total = _leaves("a", pull, 2 * size), _leaves("b", pull, 2 * size)
    carried = _carried(formula, later_pull, own_before, own_total)
    total = _at(formula, formula.combine, own_total, later_total)
    return Spans(
        _zeros(pull) + formula.identity + formula.identity,
        pull + before + element,
        (*map(plus, own_pull, carried), *own_before, *total),
    )


def _by_slopes(formula: Formula, before: Nodes, element: Nodes, pull: Nodes) -> Spans:
    """A span keeps its Jacobian, as a row for each field that a pull may act on."""
    size = len(pull)
    moving = [n for n, each in enumerate(pull) if each.dtype in FLOATS]
    units = [tuple([number(m == n, each.dtype) for m, each in enumerate(pull)]) for n in moving]
    later_pull, own_pull = _leaves("a", pull, 0), _leaves("b", pull, 0)
    later_rows, own_rows = (
        [_leaves(letter, pull, size * (1 + row)) for row in range(len(moving))] for letter in "ab"
    )

    def carried(vector: Nodes) -> Nodes:
        total = list(_zeros(pull))
        for n, row in zip(moving, own_rows):
            for m in moving:
                weight = cast(vector[n], row[m].dtype)
                total[m] = plus(total[m], apply("scale", weight, row[m]))
        return tuple(total)

    rows = [_carried(formula, each, before, element) for each in units]
    return Spans(
        sum(units, _zeros(pull)),
        sum(rows, pull),
        sum(map(carried, later_rows), tuple(map(plus, own_pull, carried(later_pull)))),
    )


def spans(formula: Formula, before: Nodes, element: Nodes, pull: Nodes, is_reset: Node) -> Spans:
    """`pull` is one element's own. Nothing is carried back past a reset."""
    a, b = formula.state("a"), formula.state("b")
    # How a tie shares its derivative depends on the bracketing, and slopes keep that of a loop.
    is_smooth = not has_corners(_carried(formula, stand_ins(a), a, b), a + b)
    pull = tuple([select(is_reset, 0, each) for each in pull])
    found = (_by_totals if is_smooth else _by_slopes)(formula, before, element, pull)
    later_cut, own_cut = (leaf(letter, "bool", len(found.lift)) for letter in "ab")
    pulls = [select(own_cut, *each) for each in zip(_leaves("b", pull, 0), found.combine)]
    return Spans(
        (*found.identity, FALSE),
        (*found.lift, is_reset),
        (*pulls, *found.combine[len(pull) :], later_cut | own_cut),
    )
