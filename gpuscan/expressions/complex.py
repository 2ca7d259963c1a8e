"""Complex arithmetic as real arithmetic, so that its derivatives follow torch's convention."""

from __future__ import annotations

from collections.abc import Callable

from .nodes import Node, Nodes, apply, select

# Each operand is (real part, imaginary part).


def multiply(a: Nodes, b: Nodes) -> Nodes:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def divide(a: Nodes, b: Nodes) -> Nodes:
    """Scaled first, so that the squares neither overflow nor vanish."""
    size = apply("stop_gradient", apply("maximum", apply("abs", b[0]), apply("abs", b[1])))
    real, imag = b[0] / size, b[1] / size
    norm = real * b[0] + imag * b[1]
    return tuple([part / norm for part in multiply(a, (real, -imag))])


def exp(z: Nodes) -> Nodes:
    size = apply("exp", z[0])
    return size * apply("cos", z[1]), size * apply("sin", z[1])


def expm1(z: Nodes) -> Nodes:
    half = apply("sin", z[1] * 0.5)
    return apply("expm1", z[0]) * apply("cos", z[1]) - half * half * 2, exp(z)[1]


def log(z: Nodes) -> Nodes:
    return apply("log", apply("hypot", *z)), apply("atan2", z[1], z[0])


def log1p(z: Nodes) -> Nodes:
    real, imag = log((z[0] + 1, z[1]))
    near_zero = apply("log1p", z[0] * (z[0] + 2) + z[1] * z[1]) * 0.5
    return select(
        apply("lt", apply("stop_gradient", apply("hypot", *z)), 0.5), near_zero, real
    ), imag


def logaddexp(a: Nodes, b: Nodes) -> Nodes:
    """Its imaginary part lies between -pi and pi."""
    peak = apply("stop_gradient", apply("maximum", a[0], b[0]))
    shift = select(apply("isfinite", peak), peak, 0)
    real, imag = log(by_parts("add")(*[exp((z[0] - shift, z[1])) for z in (a, b)]))
    return real + shift, imag


def sqrt(z: Nodes) -> Nodes:
    size, half_angle = apply("sqrt", apply("hypot", *z)), apply("atan2", z[1], z[0]) * 0.5
    return size * apply("cos", half_angle), size * apply("sin", half_angle)


def power(a: Nodes, b: Nodes) -> Nodes:
    """The logarithm of 0 is infinite, so powers of 0 are spelled out."""
    base_is_zero, power_is_zero = (
        apply("eq", apply("stop_gradient", apply("hypot", *z)), 0) for z in (a, b)
    )
    is_zero = base_is_zero & apply("lt", 0, apply("stop_gradient", b[0]))
    is_one = base_is_zero & power_is_zero
    real, imag = exp(multiply(b, log(a)))
    return select(is_zero, 0, select(is_one, 1, real)), select(is_zero | is_one, 0, imag)


def _cosh_and_sinh(x: Node) -> Nodes:
    up, down = apply("expm1", x), apply("expm1", -x)
    return (up + down) * 0.5 + 1, (up - down) * 0.5


def sin(z: Nodes) -> Nodes:
    cosh, sinh = _cosh_and_sinh(z[1])
    return apply("sin", z[0]) * cosh, apply("cos", z[0]) * sinh


def cos(z: Nodes) -> Nodes:
    cosh, sinh = _cosh_and_sinh(z[1])
    return apply("cos", z[0]) * cosh, -(apply("sin", z[0]) * sinh)


def tanh(z: Nodes) -> Nodes:
    ratio, sine, cosine = apply("tanh", z[0]), apply("sin", z[1]), apply("cos", z[1])
    return divide((ratio * cosine, sine), (cosine, ratio * sine))


def sigmoid(z: Nodes) -> Nodes:
    real, imag = tanh((z[0] * 0.5, z[1] * 0.5))
    return real * 0.5 + 0.5, imag * 0.5


def by_parts(op: str) -> Callable[..., Nodes]:
    """For an operation that treats the real and the imaginary parts alike."""
    return lambda *values: tuple([apply(op, *parts) for parts in zip(*values)])


# These give one node, which is real or bool.


def magnitude(z: Nodes) -> Nodes:
    return (apply("hypot", *z),)


def angle(z: Nodes) -> Nodes:
    return (apply("atan2", z[1], z[0]),)


def equal(a: Nodes, b: Nodes) -> Nodes:
    return (apply("eq", a[0], b[0]) & apply("eq", a[1], b[1]),)


def not_equal(a: Nodes, b: Nodes) -> Nodes:
    return (apply("ne", a[0], b[0]) | apply("ne", a[1], b[1]),)


def isfinite(z: Nodes) -> Nodes:
    return (apply("isfinite", z[0]) & apply("isfinite", z[1]),)
