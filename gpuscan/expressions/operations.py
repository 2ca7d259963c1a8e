"""Every operation that a node can have, with all that is known of it.

To add one, add a row. Tracing, type promotion, differentiation, the C++ printer and the cost model
all read this table. A function that can be written with these belongs in `operators/functions/`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from . import complex, partials
from .nodes import Node, Nodes, apply, number
from .partials import Partial

# How the result's dtype follows from the arguments'. `operators/promotion.py` has the rules.
Promotion = Literal[
    "common",  # torch's promotion of all the arguments
    "floating",  # the same, but integers become floats
    "integer",  # the same, but floats are refused
    "signed",  # the same, but bools are refused
    "comparison",  # the same, and the result is a bool
    # Each of these is the rule of one operation.
    "cast", "cast_like", "widened", "select", "power", "complex", "with_gradient_of", "as_index",
    "largest", "invalid",
]  # fmt: skip


class Operation(NamedTuple):
    # A format string. {0}, {1}, ... are the arguments, {type} is the result's type, and {detail} is
    # the type that the node names. None if it is rewritten before it gets to a kernel.
    cxx: str | None = None
    # From the result and the arguments to a `Partial` for each argument.
    derivative: Callable[..., Sequence[Partial]] | None = None
    promotion: Promotion = "common"
    instructions: tuple[int, int] = (1, 1)  # on a GPU: for any other dtype, and for float64
    vectorises: bool = True  # on a CPU; false if it calls the scalar maths library
    is_polynomial_on_cpu: bool = False  # as exp is; such long arithmetic gains from wider vectors
    torch_name: str | None = None  # if users can call it

    # What it becomes for other kinds of argument, in terms of other operations.
    on_complex: Callable[..., Nodes] | None = None  # on (real, imaginary) pairs
    on_reals: Callable[..., Node] | None = None
    on_integers: Callable[..., Node] | None = None
    cxx_on_bools: str | None = None
    value: Callable[..., Node] | None = None  # if it exists only to steer derivatives

    on_floats: Callable[..., float] | None = None  # in Python, roughly, on floats and bools
    is_piecewise_constant: bool = False  # so its derivative is 0
    is_modular: bool = False  # on integers, it gives the same low bits whether they wrap or not
    is_never_zero: bool = False  # except by underflow

    # For those that act across a loop's wide dim.
    reducer: str | None = None  # the C++ that joins two entries, if it reduces that dim
    transpose: str | None = None  # if it is linear, the operation that is its VJP


def _same(x: Any, *others: Any) -> Any:
    return x


def _zero(x: Node) -> Node:
    return number(0, x.dtype)


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def _logaddexp(a: float, b: float) -> float:
    return max(a, b) + math.log1p(math.exp(0 if a == b else -abs(a - b)))


def _infix(name: str, sign: str, derivative: Any = None, **fields: Any) -> dict[str, Operation]:
    fields.setdefault("on_floats", getattr(operator, name, None))
    fields.setdefault("torch_name", name)
    return {name: Operation(f"{{0}} {sign} {{1}}", derivative, **fields)}


def _call(name: str, derivative: Any = None, **fields: Any) -> dict[str, Operation]:
    """torch's function of this name, which `include/functions.h` has too."""
    fields.setdefault("torch_name", name)
    return {name: Operation(f"math::{name}({{all}})", derivative, **fields)}


def _float_call(name: str, derivative: Any, cost: int = 0, **fields: Any) -> dict[str, Operation]:
    """It promotes integers. If it has a `cost` in instructions, float64 takes three times that."""
    defaults = {"promotion": "floating", "on_floats": getattr(math, name, None)}
    defaults |= {"instructions": (cost, 3 * cost)} if cost else {}
    return _call(name, derivative, **defaults | fields)


def _rounding(name: str, on_floats: Any) -> dict[str, Operation]:
    return _call(name, is_piecewise_constant=True, on_integers=_same, on_floats=on_floats)


def _bitwise(name: str, cxx: str, on_bools: str | None) -> dict[str, Operation]:
    fields: dict[str, Any] = {"torch_name": f"bitwise_{name}", "cxx_on_bools": on_bools}
    fields["on_floats"] = getattr(operator, f"__{name}__") if name != "not" else lambda x: x ^ True
    return {name: Operation(cxx, promotion="integer", is_modular=True, **fields)}


# fmt: off
OPERATIONS: dict[str, Operation] = {
    # Leaves. `operators/formula.py` says what each stands for.
    "number": Operation(is_modular=True),
    "a": Operation(is_modular=True),
    "b": Operation(is_modular=True),
    "x": Operation(is_modular=True, instructions=(12, 12)),  # that is for a look-up in a table
    "initial": Operation(),
    "scalar": Operation(),
    "index": Operation("at.index"),
    "is_lowest": Operation("at.is_lowest"),
    "is_highest": Operation("at.is_highest"),
    "is_segment_lowest": Operation("at.is_segment_lowest"),
    "is_segment_highest": Operation("at.is_segment_highest"),
    "segment": Operation("at.segment"),
    "is_in_tail": Operation("at.is_in_tail"),
    "is_kept": Operation("at.is_kept"),
    "in_lowest_segment": Operation("at.in_lowest_segment"),
    "in_highest_segment": Operation("at.in_highest_segment"),
    "text": Operation(),  # a user's C++ expression
    "table": Operation(),  # a number for each entry of a wide dim

    # Arithmetic.
    **_infix("add", "+", lambda y, a, b: (1, 1), on_complex=complex.by_parts("add"),
             is_modular=True),
    **_infix("sub", "-", lambda y, a, b: (1, -1), on_complex=complex.by_parts("sub"),
             is_modular=True, promotion="signed"),
    **_infix("mul", "*", lambda y, a, b: (b, a), on_complex=complex.multiply, is_modular=True),
    **_infix("div", "/", lambda y, a, b: (1 / b, -(y / b)), on_complex=complex.divide,
             promotion="floating", instructions=(8, 24), on_floats=_divide),
    "neg": Operation("-{0}", lambda y, x: (-1,), "signed", torch_name="neg",
                     on_complex=complex.by_parts("neg"), is_modular=True, on_floats=operator.neg),
    **_call("abs", lambda y, x: (partials.sign(x),), on_complex=complex.magnitude, on_floats=abs),
    **_call("pow", partials.of_pow, on_complex=complex.power, promotion="power",
            instructions=(60, 180), on_floats=math.pow, vectorises=False),
    **_call("maximum", partials.of_maximum, on_floats=max),
    **_call("minimum", lambda y, a, b: partials.of_maximum(y, b, a), on_floats=min),
    **_call("remainder", lambda y, a, b: (1, -apply("floor_divide", a, b)), on_floats=operator.mod,
            vectorises=False),
    **_call("fmod", lambda y, a, b: (1, -apply("trunc", a / b)), on_floats=math.fmod,
            vectorises=False),
    **_call("floor_divide", is_piecewise_constant=True, on_floats=operator.floordiv,
            vectorises=False),
    **_rounding("floor", math.floor),
    **_rounding("ceil", math.ceil),
    **_rounding("trunc", math.trunc),
    **_rounding("round", round),

    # The maths library.
    **_float_call("sqrt", lambda y, x: (0.5 / y,), 8, on_complex=complex.sqrt),
    **_float_call("exp", lambda y, x: (y,), 8, on_complex=complex.exp, is_polynomial_on_cpu=True),
    **_float_call("expm1", lambda y, x: (apply("exp", x),), 20, on_complex=complex.expm1,
                  vectorises=False),
    **_float_call("log", lambda y, x: (1 / x,), 20, on_complex=complex.log, vectorises=False,
                  on_floats=lambda x: math.log(x) if x else -math.inf),
    **_float_call("log1p", lambda y, x: (1 / (x + 1),), 20, on_complex=complex.log1p,
                  vectorises=False),
    **_float_call("logaddexp", partials.of_logaddexp, 20, on_floats=_logaddexp,
                  on_complex=complex.logaddexp, is_polynomial_on_cpu=True),
    **_float_call("sigmoid", lambda y, x: (y * (1 - y),), 16, on_complex=complex.sigmoid,
                  on_floats=lambda x: 1 / (1 + math.exp(-x)), is_polynomial_on_cpu=True),
    **_float_call("tanh", lambda y, x: (1 - y * y,), 20, on_complex=complex.tanh, vectorises=False),
    # These three have long branches for rare arguments, which fill the instruction cache.
    **_float_call("sin", lambda y, x: (apply("cos", x),), 70, on_complex=complex.sin,
                  vectorises=False),
    **_float_call("cos", lambda y, x: (-apply("sin", x),), 70, on_complex=complex.cos,
                  vectorises=False),
    **_float_call("atan2", partials.of_atan2, 70, vectorises=False),
    **_float_call("hypot", partials.of_hypot, 40, vectorises=False),
    **_float_call("erf", partials.of_erf, 20, vectorises=False),
    **_float_call("copysign", partials.of_copysign),

    # Quicker forms, from `include/exponentials.h`. `operators/primitives.py` gives their ranges.
    **_float_call("quick_exp", lambda y, x: (y,), torch_name=None, instructions=(1, 40),
                  on_floats=math.exp, is_never_zero=True, is_polynomial_on_cpu=True),
    **_float_call("quick_exp2", lambda y, x: (apply("mul_zero_wins", y, math.log(2)),),
                  torch_name=None, instructions=(1, 40), on_floats=lambda x: 2.0**x,
                  is_polynomial_on_cpu=True),
    **_float_call("quick_sigmoid", lambda y, x: (y * (1 - y),), torch_name=None,
                  instructions=(4, 60), on_floats=lambda x: 1 / (1 + math.exp(-x)),
                  is_polynomial_on_cpu=True),
    **_float_call("quick_log1p", lambda y, x: (apply("quick_reciprocal", x + 1),), torch_name=None,
                  instructions=(1, 50), on_floats=math.log1p, is_polynomial_on_cpu=True),
    **_call("quick_reciprocal", lambda y, x: (-(y * y),), torch_name=None, is_never_zero=True),

    # Comparisons and logic. With & and | on bools, nvcc would move them out of predicate registers.
    **_infix("lt", "<", promotion="comparison"),
    **_infix("le", "<=", promotion="comparison"),
    **_infix("eq", "==", promotion="comparison", on_complex=complex.equal),
    **_infix("ne", "!=", promotion="comparison", on_complex=complex.not_equal),
    **_call("isfinite", on_complex=complex.isfinite, on_floats=math.isfinite),
    **_bitwise("and", "{0} & {1}", "{0} && {1}"),
    **_bitwise("or", "{0} | {1}", "{0} || {1}"),
    **_bitwise("xor", "{0} ^ {1}", None),
    **_bitwise("not", "~{0}", "!{0}"),
    **_call("shift_left", promotion="integer", torch_name="bitwise_left_shift"),
    **_call("shift_right", promotion="integer", torch_name="bitwise_right_shift"),
    "select": Operation("{0} ? {1} : {2}", partials.of_select, "select", instructions=(1, 2),
                        on_floats=lambda condition, yes, no: yes if condition else no),

    # Complex numbers, which are split into real nodes as soon as their dtypes are known.
    "complex": Operation(promotion="complex", torch_name="complex"),
    "real": Operation(torch_name="real", on_complex=lambda z: z[:1], on_reals=_same,
                      on_floats=_same),
    "imag": Operation(torch_name="imag", on_complex=lambda z: z[1:], on_reals=_zero),
    "conj": Operation(torch_name="conj", on_complex=lambda z: (z[0], -z[1]), on_reals=_same,
                      on_floats=_same),
    # Adding 0 turns -0.0, whose angle is 0 in torch, into 0.0.
    "angle": Operation(promotion="floating", torch_name="angle", on_complex=complex.angle,
                       on_reals=lambda x: apply("atan2", _zero(x), x + 0)),

    # Conversions.
    "cast": Operation("cast<{type}>({0})", lambda y, x: (1,), "cast"),
    "rounded": Operation("widen(cast<{detail}>({0}))", lambda y, x: (1,)),  # to 16 bits and back
    # Between integers, without wrapping round:
    "saturated": Operation("math::saturated<{detail}>({0})", is_piecewise_constant=True),
    # To the dtype of the second argument:
    "cast_like": Operation(promotion="cast_like", on_floats=lambda x, model: type(model)(x)),
    "widened": Operation(promotion="widened", on_floats=float),  # an integer to int64, as in sums
    "as_index": Operation(promotion="as_index"),  # an integer to int32 or int64; refuses others

    # Constants of their argument's dtype.
    "largest": Operation(promotion="largest"),  # that is finite
    "invalid": Operation(promotion="invalid"),  # NaN, or an integer that is hardly ever meant

    # A loop's sums and the like. Tracing makes one node of all the terms, and
    # `operators/rerolling.py` turns that into a tree of pairs, or into one of those below.
    "fold": Operation(),
    # From a scalar to a wide dim, and back. A kernel broadcasts wherever the two meet, so only
    # derivatives need to be told.
    "broadcast": Operation(value=_same, transpose="wide_sum", is_modular=True,
                           on_complex=complex.by_parts("broadcast")),
    "wide_sum": Operation(reducer="Sum", transpose="broadcast", is_modular=True,
                          on_complex=complex.by_parts("wide_sum")),
    # `amax` and its kin give these their derivatives, through `with_gradient_of`.
    "wide_maximum": Operation(reducer="Maximum", is_piecewise_constant=True),
    "wide_minimum": Operation(reducer="Minimum", is_piecewise_constant=True),

    # For derivatives. A sum from which a zero may be dropped, whatever its sign:
    **_infix("add_gradients", "+", lambda y, a, b: (1, 1), torch_name=None),
    # A product in which 0 times an infinity or a NaN is 0:
    **_call("mul_zero_wins", lambda y, a, b: (b, a), torch_name=None, instructions=(5, 15),
            on_integers=lambda a, b: a * b, on_floats=lambda a, b: a * b if a and b else 0.0),
    "stop_gradient": Operation(value=_same, is_piecewise_constant=True,
                               on_complex=complex.by_parts("stop_gradient")),
    # The value of the first argument, with the derivative of the second:
    "with_gradient_of": Operation(None, lambda y, a, b: (None, 1), "with_gradient_of", value=_same,
                                  on_complex=complex.by_parts("with_gradient_of")),
}
# fmt: on
