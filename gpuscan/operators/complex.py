"""Complex arithmetic as real arithmetic, so that its derivatives follow torch's convention."""

from __future__ import annotations

from collections.abc import Callable

from ..expressions.nodes import Node, Nodes, apply, select

# Each operand is (real part, imaginary part).


def _multiply(a: Nodes, b: Nodes) -> Nodes:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _divide(a: Nodes, b: Nodes) -> Nodes:
    """Scaled first, so that the squares neither overflow nor vanish."""
    size = apply("stop", apply("maximum", apply("abs", b[0]), apply("abs", b[1])))
    real, imag = b[0] / size, b[1] / size
    norm = real * b[0] + imag * b[1]
    return tuple([each / norm for each in _multiply(a, (real, -imag))])


def _exp(z: Nodes) -> Nodes:
    size = apply("exp", z[0])
    return size * apply("cos", z[1]), size * apply("sin", z[1])


def _expm1(z: Nodes) -> Nodes:
    half = apply("sin", z[1] * 0.5)
    return apply("expm1", z[0]) * apply("cos", z[1]) - half * half * 2, _exp(z)[1]


def _log(z: Nodes) -> Nodes:
    return apply("log", apply("hypot", *z)), apply("atan2", z[1], z[0])


def _log1p(z: Nodes) -> Nodes:
    real, imag = _log((z[0] + 1, z[1]))
    near_zero = apply("log1p", z[0] * (z[0] + 2) + z[1] * z[1]) * 0.5
    return select(apply("lt", apply("stop", apply("hypot", *z)), 0.5), near_zero, real), imag


def _sqrt(z: Nodes) -> Nodes:
    size, angle = apply("sqrt", apply("hypot", *z)), apply("atan2", z[1], z[0]) * 0.5
    return size * apply("cos", angle), size * apply("sin", angle)


def _pow(a: Nodes, b: Nodes) -> Nodes:
    """The logarithm of 0 is infinite, so powers of 0 are spelled out."""
    base_is_zero, power_is_zero = (
        apply("eq", apply("stop", apply("hypot", *z)), 0) for z in (a, b)
    )
    is_zero = base_is_zero & apply("lt", 0, apply("stop", b[0]))
    is_one = base_is_zero & power_is_zero
    real, imag = _exp(_multiply(b, _log(a)))
    return select(is_zero, 0, select(is_one, 1, real)), select(is_zero | is_one, 0, imag)


def _cosh_and_sinh(x: Node) -> Nodes:
    up, down = apply("expm1", x), apply("expm1", -x)
    return (up + down) * 0.5 + 1, (up - down) * 0.5


def _sin(z: Nodes) -> Nodes:
    cosh, sinh = _cosh_and_sinh(z[1])
    return apply("sin", z[0]) * cosh, apply("cos", z[0]) * sinh


def _cos(z: Nodes) -> Nodes:
    cosh, sinh = _cosh_and_sinh(z[1])
    return apply("cos", z[0]) * cosh, -(apply("sin", z[0]) * sinh)


def _tanh(z: Nodes) -> Nodes:
    tanh, sin, cos = apply("tanh", z[0]), apply("sin", z[1]), apply("cos", z[1])
    return _divide((tanh * cos, sin), (cos, tanh * sin))


def _sigmoid(z: Nodes) -> Nodes:
    real, imag = _tanh((z[0] * 0.5, z[1] * 0.5))
    return real * 0.5 + 0.5, imag * 0.5


def _by_parts(op: str) -> Callable[..., Nodes]:
    return lambda *values: tuple([apply(op, *parts) for parts in zip(*values)])


# A result of one node is real or bool.
RULES: dict[str, Callable[..., Nodes]] = {
    **{op: _by_parts(op) for op in ("add", "sub", "neg", "stop", "like")},
    "mul": _multiply,
    "div": _divide,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "sqrt": _sqrt,
    "pow": _pow,
    "sin": _sin,
    "cos": _cos,
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "conj": lambda z: (z[0], -z[1]),
    "real": lambda z: z[:1],
    "imag": lambda z: z[1:],
    "abs": lambda z: (apply("hypot", *z),),
    "angle": lambda z: (apply("atan2", z[1], z[0]),),
    "eq": lambda a, b: (apply("eq", a[0], b[0]) & apply("eq", a[1], b[1]),),
    "ne": lambda a, b: (apply("ne", a[0], b[0]) | apply("ne", a[1], b[1]),),
    "isfinite": lambda z: (apply("isfinite", z[0]) & apply("isfinite", z[1]),),
}
