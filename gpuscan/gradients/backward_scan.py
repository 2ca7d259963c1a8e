"""The state of the scan that computes a scan's gradient.

With states h[i] = combine(h[i-1], x[i]), the cotangent of h[i-1] obeys

    c[i-1] = own[i] + J[i]^T c[i],    where J[i] is the derivative of h[i] in h[i-1],

and own[i] is what result i sends straight to h[i-1]. So a range of positions is an affine map from
the cotangent after it to the cotangent before it, and such maps can be scanned. The map's constant
term is the range's *cotangent*. There are two ways to hold its linear part.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from ..expressions.derivatives import add_gradients, is_discontinuous, vjp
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
    topological_order,
)
from ..operators import Formula

MAX_FIELDS = 256


class BackwardScan(NamedTuple):
    """A node for each field, with the cotangent's first. Its state `a` is the later in the line."""

    identity: Nodes = ()
    lift: Nodes = ()
    combine: Nodes = ()


class Step(NamedTuple):
    """One position of the forward scan. Each field has a node for each field of the state."""

    before: Nodes  # h[i-1]
    element: Nodes  # x[i]
    own: Nodes  # own[i]


def _leaves(op: str, like: Nodes, first: int) -> Nodes:
    return tuple([leaf(op, node.dtype, n) for n, node in enumerate(like, start=first)])


def cotangent_leaves(state: Nodes) -> Nodes:
    """Placeholders for the cotangent of this state, to be substituted later."""
    return _leaves("cotangent", state, 0)


def _zeros(like: Nodes) -> Nodes:
    return tuple([number(0, node.dtype) for node in like])


@functools.lru_cache(maxsize=16)
def _general_vjp(formula: Formula) -> Nodes:
    return vjp(zip(formula.combine, cotangent_leaves(formula.state("a"))), formula.state("a"))


def _vjp_of_combine(formula: Formula, cotangent: Nodes, earlier: Nodes, later: Nodes) -> Nodes:
    """The cotangent of `earlier`, from that of combine(earlier, later)."""
    a, b = formula.state("a"), formula.state("b")
    known = zip(a + b + cotangent_leaves(a), earlier + later + cotangent)
    return substituted(_general_vjp(formula), dict(known))


def check_fields(count: int) -> None:
    if count > MAX_FIELDS:
        raise ValueError(
            f"this Operator's gradient needs a state of {count} numbers, and {MAX_FIELDS} is the "
            "most. Its combine compares values, so the state holds a Jacobian. If a comparison "
            "only picks a scale or a pivot, .detach() what it compares; or else use a smaller "
            "state, or .detach() the inputs"
        )


def _sparsity(formula: Formula) -> set[tuple[int, int]]:
    """The rows and columns at which a product of any number of Js may be nonzero."""
    rows_read: dict[Node, frozenset[int]] = {}
    for node in topological_order(_general_vjp(formula)):
        own = frozenset(node.detail if node.op == "cotangent" else ())
        rows_read[node] = own.union(*[rows_read[arg] for arg in node.args])
    rows = [rows_read[node] | {column} for column, node in enumerate(_general_vjp(formula))]
    for middle in range(len(rows)):  # Warshall's transitive closure
        rows = [found | rows[middle] if middle in found else found for found in rows]
    return {(row, column) for column, found in enumerate(rows) for row in found}


def _with_totals(formula: Formula, step: Step) -> BackwardScan:
    """A range holds the state before it and its total. J is the derivative of combining the two."""
    like, size = step.own, len(step.own)
    later_cotangent, own_cotangent = _leaves("a", like, 0), _leaves("b", like, 0)
    own_before = _leaves("b", like, size)
    later_total, own_total = _leaves("a", like, 2 * size), _leaves("b", like, 2 * size)
    passed_back = _vjp_of_combine(formula, later_cotangent, own_before, own_total)
    operands = zip(formula.state("a") + formula.state("b"), own_total + later_total)
    total = substituted(formula.combine, dict(operands))
    return BackwardScan(
        identity=_zeros(like) + formula.identity + formula.identity,
        lift=step.own + step.before + step.element,
        combine=(*map(add_gradients, own_cotangent, passed_back), *own_before, *total),
    )


def _with_jacobians(formula: Formula, step: Step) -> BackwardScan:
    """A range holds J itself, as a row for each floating field."""
    like, size = step.own, len(step.own)
    floats = [n for n, node in enumerate(like) if node.dtype in FLOATS]
    units = [tuple([number(m == n, node.dtype) for m, node in enumerate(like)]) for n in floats]
    later_cotangent, own_cotangent = _leaves("a", like, 0), _leaves("b", like, 0)
    nonzero = _sparsity(formula)
    if len(nonzero) >= 2 * MAX_FIELDS:  # too many for simplifying to save, and it would take long
        check_fields(size + len(nonzero))

    def rows_of(op: str) -> list[Nodes]:
        """Only the entries that may be nonzero are read, so simplifying drops the others."""
        rows = [_leaves(op, like, size * (1 + row)) for row in range(len(floats))]
        return [
            tuple([x if (n, m) in nonzero else number(0, x.dtype) for m, x in enumerate(row)])
            for n, row in zip(floats, rows)
        ]

    later_rows, own_rows = rows_of("a"), rows_of("b")

    def times_own_jacobian(vector: Nodes) -> Nodes:
        total = list(_zeros(like))
        for n, row in zip(floats, own_rows):
            for m in floats if vector[n].value != 0 else ():
                weight = cast(vector[n], row[m].dtype)
                total[m] = add_gradients(total[m], apply("mul_zero_wins", weight, row[m]))
        return tuple(total)

    rows = [_vjp_of_combine(formula, unit, step.before, step.element) for unit in units]
    cotangent = tuple(map(add_gradients, own_cotangent, times_own_jacobian(later_cotangent)))
    return BackwardScan(
        identity=sum(units, _zeros(like)),
        lift=sum(rows, step.own),
        combine=sum(map(times_own_jacobian, later_rows), cotangent),
    )


def backward_scan(formula: Formula, step: Step, is_reset: Node) -> BackwardScan:
    """No cotangent passes back through a reset, so the last field says whether a range has one."""
    a, b = formula.state("a"), formula.state("b")
    step = step._replace(own=tuple([select(is_reset, 0, node) for node in step.own]))
    # Totals take fewer fields, and no error builds up in them. But how a tie shares its derivative
    # would depend on the bracketing, whereas a product of Jacobians shares it as a loop does.
    has_ties = is_discontinuous(_general_vjp(formula), a + b)
    scan = (_with_jacobians if has_ties else _with_totals)(formula, step)

    later_resets, own_resets = (leaf(op, "bool", len(scan.lift)) for op in "ab")
    own_cotangent = _leaves("b", step.own, 0)
    cotangent = [select(own_resets, *pair) for pair in zip(own_cotangent, scan.combine)]
    return BackwardScan(
        identity=(*scan.identity, FALSE),
        lift=(*scan.lift, is_reset),
        combine=(*cotangent, *scan.combine[len(cotangent) :], later_resets | own_resets),
    )
