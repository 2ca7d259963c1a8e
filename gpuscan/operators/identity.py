"""Keeps an operator's identity from being combined with itself, where that would give NaN.

Kernels pad lines with the identity, and put it in place of masked elements. A plain loop never
joins two of them, so many valid operators cannot: the online softmax takes exp(-inf - -inf), and
Welford's update divides by a count of 0.
"""

from __future__ import annotations

import functools
import math
import operator

from ..expressions.nodes import (
    FALSE,
    FLOATS,
    Node,
    Nodes,
    apply,
    number,
    rewritten,
    select,
    substituted,
)
from ..expressions.operations import OPERATIONS
from .formula import Formula


def _constant_folded(node: Node, args: list[Node]) -> Node | None:
    """Python may round these differently from the kernel, but we only ask if the result is NaN."""
    operation, values = OPERATIONS[node.op], [arg.value for arg in args]
    if operation.value:
        return operation.value(*args)
    if node.op == "rounded":  # it is NaN if and only if its argument is
        return args[0]
    if operation.is_modular:  # floats were folded as the node was made, and integers may wrap
        return None
    if operation.on_floats is None or None in values or any(map(math.isnan, values)):
        return None
    try:
        return number(operation.on_floats(*values), node.dtype)
    except (ArithmeticError, ValueError):  # where IEEE arithmetic gives an infinity or NaN
        return None


def _is_nan(node: Node) -> Node:
    return apply("ne", *[apply("stop_gradient", node)] * 2)


def _is_identity(state: Nodes, identity: Nodes) -> Node:
    def equals(field: Node, value: Node) -> Node:
        return apply("eq", apply("stop_gradient", field), value) | (_is_nan(field) & _is_nan(value))

    return functools.reduce(operator.and_, map(equals, state, identity))


def guarded(formula: Formula) -> Formula:
    """With a `combine` that gives the identity for two identities, in place of NaN.

    If constant folding proves that two identities give no NaN, the formula is returned unchanged.
    """
    a, b, identity = formula.state("a"), formula.state("b"), formula.identity
    at_identity = substituted(formula.combine, dict(zip(a + b, identity + identity)))
    folded = rewritten(at_identity, _constant_folded)
    makes_nan = FALSE
    for result, value, known in zip(formula.combine, identity, folded):
        if result.dtype in FLOATS:
            makes_nan |= _is_nan(known if known.op == "number" else result) & ~_is_nan(value)
    if makes_nan is FALSE:
        return formula
    use_identity = _is_identity(a, identity) & _is_identity(b, identity) & makes_nan
    # At the identity, `combine` has a derivative of 1 in each operand, as a sum does.
    substitutes = [apply("with_gradient_of", value, x + y) for value, x, y in zip(identity, a, b)]
    return formula._replace(
        combine=tuple([select(use_identity, *sides) for sides in zip(substitutes, formula.combine)])
    )
