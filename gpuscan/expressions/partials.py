"""The partial derivatives that are too long for a row of `operations.py`. Ties follow torch.

Each function takes the operation's result `y`, and then its arguments.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from .nodes import Node, apply, cast, number, select

# For one argument: its partial derivative, or a linear function of a change in it. None means 0.
Partial = Node | float | Callable[[Node], Node] | None
Partials = tuple[Partial, ...]


def _constant(x: Node) -> Node:
    return apply("stop_gradient", x)


def sign(x: Node) -> Node:
    return cast(apply("lt", 0, x), x.dtype) - cast(apply("lt", x, 0), x.dtype)


def of_select(y: Node, condition: Node, yes: Node, no: Node) -> Partials:
    return None, lambda d: select(condition, d, 0), lambda d: select(condition, 0, d)


def of_maximum(y: Node, a: Node, b: Node) -> Partials:
    share = select(apply("eq", a, b), 0.5, number(1, y.dtype))
    return select(apply("lt", a, b), 0, share), select(apply("lt", b, a), 0, share)


def of_logaddexp(y: Node, a: Node, b: Node) -> Partials:
    are_equal_infinities = apply("eq", _constant(a), _constant(b)) & ~apply(
        "isfinite", _constant(a)
    )
    gap = select(are_equal_infinities, 0, a - b)
    return apply("sigmoid", gap), apply("sigmoid", -gap)


def of_pow(y: Node, a: Node, b: Node) -> Partials:
    # As in torch, the derivative of 0 ** b in b is 0 for b >= 0, even at the jump at b = 0.
    is_flat = apply("eq", _constant(a), 0) & apply("le", 0, _constant(b))
    in_exponent = select(is_flat, 0, apply("mul_zero_wins", y, apply("log", a)))
    return apply("mul_zero_wins", b, apply("pow", a, b - 1)), in_exponent


def of_erf(y: Node, x: Node) -> Partials:
    return (apply("exp", -(x * x)) * (2 / math.sqrt(math.pi)),)


def of_atan2(y: Node, a: Node, b: Node) -> Partials:
    inverse = 1 / (a * a + b * b)
    return apply("mul_zero_wins", b, inverse), -apply("mul_zero_wins", a, inverse)


def of_hypot(y: Node, a: Node, b: Node) -> Partials:
    return apply("mul_zero_wins", a, 1 / y), apply("mul_zero_wins", b, 1 / y)


def of_copysign(y: Node, a: Node, b: Node) -> Partials:
    return sign(a) * apply("copysign", 1, b), None
