"""Functions of each entry alone, casts and constants."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from ... import dtypes
from ...expressions.nodes import make
from ...expressions.operations import OPERATIONS
from ..symbols import (
    FUNCTIONS,
    DtypeOf,
    Function,
    Symbol,
    Untraceable,
    elementwise,
    named,
    of_constant,
    symbol,
)

_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16}
_CASTS |= {"bfloat16": torch.bfloat16, "bool": torch.bool, "long": torch.int64, "int": torch.int32}
_CASTS |= {"short": torch.int16, "char": torch.int8, "byte": torch.uint8}
_CASTS |= {"cfloat": torch.complex64, "cdouble": torch.complex128}

stop_gradient = functools.partial(elementwise, "stop_gradient")
with_gradient_of = functools.partial(elementwise, "with_gradient_of")


@named("where")
def where(condition: Any, input: Any, other: Any) -> Any:
    return elementwise("select", condition, input, other)


@named("to", "type", "type_as")
def to(x: Any, dtype: Any) -> Any:
    if isinstance(dtype, (Symbol, DtypeOf)):
        model = dtype.dtype if isinstance(dtype, Symbol) else dtype
        return elementwise("cast_like", x, Symbol((), [model.node]))
    if dtype not in dtypes.ALL:
        raise Untraceable(f"a value can be converted only to one of {', '.join(dtypes.BY_NAME)}")
    return elementwise("cast", x, detail=dtypes.name(dtype))


def of_one_dtype(x: Any) -> Any:
    """Before selects between its entries, which would round two Python floats to float32."""
    if isinstance(x, torch.Tensor):
        return to(x, x.dtype)
    model = functools.reduce(lambda a, b: make("add", (a, b)), dict.fromkeys(x.entries))
    return Symbol(x.shape, [make("cast_like", (entry, model)) for entry in x.entries])


@named("clamp", "clip", "clamp_min")
def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = symbol(x)
    x = x if min is None else where((x < min) | symbol(min).isnan(), min, x)
    return x if max is None else where((x > max) | symbol(max).isnan(), max, x)


@named("softplus")
def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    scaled = x if beta == 1 else x * beta
    smooth = scaled.exp().log1p()
    return where(scaled > threshold, x, smooth if beta == 1 else smooth / beta)


@named("lerp")
def _lerp(start: Any, end: Any, weight: Any) -> Any:
    """`start + weight * gap`, or the same measured from `end` where that form is inaccurate.

    That is at a weight of 1, and past 0.5 where cancellation would lose over ten bits.
    """
    weight, gap = symbol(weight), end - start
    from_start, from_end = start + weight * gap, end - (1 - weight) * gap
    is_accurate = stop_gradient(abs(from_start) * 1024) >= stop_gradient(abs(start))
    use_end = (stop_gradient(weight) == 1) | ((stop_gradient(weight.real) >= 0.5) & ~is_accurate)
    return where(use_end, from_end, from_start)


@named("masked_fill")
def _masked_fill(x: Any, mask: Any, value: Any) -> Any:
    """An infinity or a NaN, which torch would refuse for integers, promotes them."""
    fits = not isinstance(value, float) or math.isfinite(value)
    return where(mask, to(value, symbol(x)) if fits else value, x)


@named("nan_to_num")
def _nan_to_num(x: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    value, largest = stop_gradient(x), elementwise("largest", x)
    above = largest if posinf is None else to(posinf, x)
    below = (-largest.double()).to(x) if neginf is None else to(neginf, x)
    replacement = where(value.isnan(), to(nan or 0, x), where(value > 0, above, below))
    return where(value.isfinite(), x, replacement)


@named("full_like")
def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Any:
    fill = symbol(fill_value)  # `expand` makes tensors, which a built-in's trace must not
    return to(fill if fill.shape == x.shape else fill.expand(x.shape), dtype or x)


def _logical(op: str) -> Function:
    return lambda *values: elementwise(op, *[to(value, torch.bool) for value in values])


def _operation(op: str) -> Function:
    return lambda *values: elementwise(op, *values)


def _other_leg(x: Any) -> Any:
    """Of a right triangle with one leg x and a hypotenuse of 1."""
    return ((1 - x) * (1 + x)).sqrt()


FUNCTIONS |= {row.torch_name: _operation(op) for op, row in OPERATIONS.items() if row.torch_name}
FUNCTIONS |= {f"logical_{op}": _logical(op) for op in ("and", "or", "xor", "not")}
FUNCTIONS |= {name: functools.partial(to, dtype=dtype) for name, dtype in _CASTS.items()}
FUNCTIONS |= dict.fromkeys(("positive", "clone", "contiguous", "resolve_conj"), symbol)
FUNCTIONS |= {
    "gt": lambda a, b: elementwise("lt", b, a),
    "ge": lambda a, b: elementwise("le", b, a),
    "isnan": lambda x: x != x,
    "isinf": lambda x: ~x.isfinite() & (x == x),
    "sign": lambda x: (x > 0).to(x) - (x < 0).to(x),
    "fmax": lambda a, b: where((symbol(a) >= b) | symbol(b).isnan(), a, b),
    "fmin": lambda a, b: where((symbol(a) <= b) | symbol(b).isnan(), a, b),
    "addcmul": lambda x, tensor1, tensor2, value=1: x + symbol(value) * tensor1 * tensor2,
    "addcdiv": lambda x, tensor1, tensor2, value=1: x + symbol(value) * tensor1 / tensor2,
    "square": lambda x: x**2,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "exp2": lambda x: 2.0**x,
    "log2": lambda x: x.log() / math.log(2),
    "tan": lambda x: x.sin() / x.cos(),
    "atan": lambda x: x.atan2(1),
    "asin": lambda x: x.atan2(_other_leg(x)),
    "acos": lambda x: _other_leg(x).atan2(x),
    "relu": lambda x, inplace=False: where(x <= 0, 0, x),
    "silu": lambda x, inplace=False: x * x.sigmoid(),
    "log_sigmoid": lambda x: -(-x).logaddexp(0),
    "polar": lambda abs, angle: elementwise("complex", abs * angle.cos(), abs * angle.sin()),
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "detach": stop_gradient,
    "zeros_like": lambda x, dtype=None: full_like(x, 0, dtype),
    "ones_like": lambda x, dtype=None: full_like(x, 1, dtype),
    "new_zeros": lambda x, *shape: to(of_constant(torch.zeros(*shape)), x),
    "new_ones": lambda x, *shape: to(of_constant(torch.ones(*shape)), x),
    "new_full": lambda x, size, fill_value: to(symbol(fill_value).expand(size), x),
    "new_tensor": lambda x, data: to(of_constant(torch.tensor(data, dtype=torch.float64)), x),
}
