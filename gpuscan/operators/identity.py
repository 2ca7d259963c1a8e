"""Keeps an operator's identity from being combined with itself, where that would give NaN.

Kernels pad lines with the identity, and put it in place of masked elements. A plain loop never
joins two of them, so many valid operators cannot: the online softmax takes exp(-inf - -inf), and
Welford's update divides by a count of 0.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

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
from .formula import Formula


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def _logaddexp(a: float, b: float) -> float:
    return max(a, b) + math.log1p(math.exp(0 if a == b else -abs(a - b)))


_TRANSPARENT = ("stop", "like", "rounded")  # NaN if and only if their first argument is
_IN_MATH = "exp expm1 log1p sqrt pow hypot tanh sin cos atan2 erf floor ceil trunc fmod copysign"
_ON_NUMBERS: dict[str, Callable[..., float]] = {
    **{op: getattr(math, op) for op in _IN_MATH.split()},
    "div": _divide,
    "log": lambda x: math.log(x) if x else -math.inf,
    "logaddexp": _logaddexp,
    "maximum": max,
    "minimum": min,
    "quick_exp": math.exp,
    "scale": lambda a, b: a * b if a and b else 0.0,
}


def _constant_folded(node: Node, args: list[Node]) -> Node | None:
    """Python may round these differently from the kernel, but we only ask if the result is NaN."""
    values = [arg.value for arg in args]
    if node.op in _TRANSPARENT:
        return args[0]
    if node.op not in _ON_NUMBERS or None in values or any(map(math.isnan, values)):
        return None
    try:
        return number(_ON_NUMBERS[node.op](*values), node.dtype)
    except (ArithmeticError, ValueError):  # where IEEE arithmetic gives an infinity or NaN
        return None


def _is_nan(node: Node) -> Node:
    return apply("ne", *[apply("stop", node)] * 2)


def _is_identity(state: Nodes, identity: Nodes) -> Node:
    def equals(field: Node, value: Node) -> Node:
        return apply("eq", apply("stop", field), value) | (_is_nan(field) & _is_nan(value))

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
    substitutes = [apply("like", value, x + y) for value, x, y in zip(identity, a, b)]
    return formula._replace(
        combine=tuple([select(use_identity, *sides) for sides in zip(substitutes, formula.combine)])
    )
