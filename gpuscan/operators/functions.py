"""torch's functions and Python's operators, for symbols."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from .. import dtypes
from ..expressions.operations import OPERATIONS
from .symbols import (
    FUNCTIONS,
    DtypeOf,
    Symbol,
    Untraceable,
    elementwise,
    of_constant,
    rearranged,
    symbol,
)

Function = Callable[..., Any]

_MOVES = (
    "transpose swapaxes swapdims t permute movedim reshape view flatten unflatten squeeze "
    "unsqueeze expand broadcast_to repeat tile flip roll narrow select diagonal unbind chunk split"
)
_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16}
_CASTS |= {"bfloat16": torch.bfloat16, "bool": torch.bool, "long": torch.int64, "int": torch.int32}
_CASTS |= {"short": torch.int16, "char": torch.int8, "byte": torch.uint8}
_CASTS |= {"cfloat": torch.complex64, "cdouble": torch.complex128}
_ALIASES = {"multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub"}
_ALIASES |= {"negative": "neg", "absolute": "abs", "concat": "cat", "special_expit": "sigmoid"}
_BINARY_SIGNS = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow"}
_BINARY_SIGNS |= {"floordiv": "floor_divide", "mod": "remainder", "matmul": "matmul"}
_BINARY_SIGNS |= {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
_BINARY_SIGNS |= {"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"}
_OTHER_SIGNS = {name: name for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs")}
_OTHER_SIGNS |= {"pos": "positive", "invert": "bitwise_not", "getitem": "getitem"}

stop_gradient = functools.partial(elementwise, "stop_gradient")
with_gradient_of = functools.partial(elementwise, "with_gradient_of")


def _named(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


@_named("where")
def where(condition: Any, input: Any, other: Any) -> Any:
    return elementwise("select", condition, input, other)


@_named("to", "type")
def _to(x: Any, dtype: Any) -> Any:
    if isinstance(dtype, (Symbol, DtypeOf)):
        model = dtype.dtype if isinstance(dtype, Symbol) else dtype
        return elementwise("cast_like", x, Symbol((), [model.node]))
    if dtype not in dtypes.ALL:
        raise Untraceable(f"a value can be converted only to one of {', '.join(dtypes.BY_NAME)}")
    return elementwise("cast", x, detail=dtypes.name(dtype))


@_named("clamp", "clip")
def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = symbol(x)
    x = x if min is None else where((x < min) | symbol(min).isnan(), min, x)
    return x if max is None else where((x > max) | symbol(max).isnan(), max, x)


@_named("softplus")
def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    scaled = x if beta == 1 else x * beta
    smooth = scaled.exp().log1p()
    return where(scaled > threshold, x, smooth if beta == 1 else smooth / beta)


@_named("lerp")
def _lerp(start: Any, end: Any, weight: Any) -> Any:
    """`start + weight * gap`, or the same measured from `end` where that form is inaccurate.

    That is at a weight of 1, and past 0.5 where cancellation would lose over ten bits.
    """
    weight, gap = symbol(weight), end - start
    from_start, from_end = start + weight * gap, end - (1 - weight) * gap
    is_accurate = stop_gradient(abs(from_start) * 1024) >= stop_gradient(abs(start))
    use_end = (stop_gradient(weight) == 1) | ((stop_gradient(weight.real) >= 0.5) & ~is_accurate)
    return where(use_end, from_end, from_start)


@_named("masked_fill")
def _masked_fill(x: Any, mask: Any, value: Any) -> Any:
    """An infinity or a NaN, which torch would refuse for integers, promotes them."""
    fits = not isinstance(value, float) or math.isfinite(value)
    return where(mask, _to(value, symbol(x)) if fits else value, x)


@_named("full_like")
def _full_like(x: Any, fill_value: Any, dtype: Any = None) -> Any:
    return _to(symbol(fill_value).expand(x.shape), dtype or x)


def _along(x: Any, dim: Any, keepdim: bool, total: Callable[[list[Any]], Any]) -> Any:
    """`total` gets the slices that lie along the dims."""
    x = symbol(x)
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    if x.ndim == 0:
        if dim is not None:
            raise Untraceable("this value has no dims; give its part of identity trailing dims")
        return total([x])
    slices = x.movedim(tuple(dims), tuple(range(len(dims)))).flatten(0, len(dims) - 1)
    found, gone = total(list(slices)), {dim % x.ndim for dim in dims}
    kept = [1 if n in gone else size for n, size in enumerate(x.shape)]
    return found.reshape(kept) if keepdim else found


def _reduction(total: Callable[[list[Any]], Any]) -> Function:
    return lambda x, dim=None, keepdim=False: _along(x, dim, keepdim, total)


def _folding(op: str) -> Callable[[list[Any]], Any]:
    return lambda terms: functools.reduce(functools.partial(elementwise, op), terms)


def _widening(op: str) -> Callable[[list[Any]], Any]:
    return lambda terms: _folding(op)([elementwise("widened", term) for term in terms])


def _extreme(op: str, terms: list[Any]) -> Any:
    """Ties share its derivative evenly."""
    best, add = _folding(op)(terms), _folding("add")
    ties = [(term == best).to(term) for term in terms]
    return with_gradient_of(
        best, add([elementwise("mul_zero_wins", *pair) for pair in zip(ties, terms)]) / add(ties)
    )


def _logsumexp(terms: list[Any]) -> Any:
    peak = stop_gradient(_folding("maximum")(terms))
    shift = where(peak.isfinite(), peak, 0)
    return _folding("add")([(term - shift).exp() for term in terms]).log() + shift


def _first_extreme(sign: str, terms: list[Any]) -> tuple[Any, Any]:
    best, index = terms[0], _full_like(terms[0], 0, torch.int64)
    for n, term in enumerate(terms[1:], start=1):
        wins = FUNCTIONS[sign](term, best) | (term.isnan() & ~best.isnan())
        best, index = where(wins, term, best), where(wins, n, index)
    return best, index


def _max_or_min(name: str, sign: str, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, (Symbol, torch.Tensor)):
        return elementwise(f"{name}imum", x, dim)
    if dim is None:
        return FUNCTIONS[f"a{name}"](x)
    pair = [_along(x, dim, keepdim, lambda t, n=n: _first_extreme(sign, t)[n]) for n in (0, 1)]  # type: ignore[misc]
    return getattr(torch.return_types, name)(pair)


@_named("matmul", "mm", "mv", "dot")
def _matmul(a: Any, b: Any) -> Any:
    a, b = symbol(a), symbol(b)
    if not (a.ndim and b.ndim and a.shape[-1] == b.shape[-min(b.ndim, 2)]):
        raise Untraceable(f"shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied")
    if b.ndim == 1:
        return _along(a * b, -1, False, _folding("add"))
    products = a[..., None] * (b if a.ndim == 1 else b[..., None, :, :])
    return _along(products, -2, False, _folding("add"))


def _move(name: str) -> Function:
    return lambda x, *args, **options: rearranged(lambda t: getattr(t, name)(*args, **options), x)


def _joining(join: Function) -> Function:
    return lambda tensors, dim=0: rearranged(lambda *places: join(places, dim), *tensors)


def _logical(op: str) -> Function:
    return lambda *values: elementwise(op, *[_to(value, torch.bool) for value in values])


def _primitive(op: str) -> Function:
    def function(*values: Any, **options: Any) -> Any:
        if options:
            raise Untraceable(f"{op} takes no {', '.join(options)}= in an Operator; spell it out")
        return elementwise(op, *values)

    return function


FUNCTIONS |= {row.torch_name: _primitive(op) for op, row in OPERATIONS.items() if row.torch_name}
FUNCTIONS |= {f"logical_{op}": _logical(op) for op in ("and", "or", "xor", "not")}
FUNCTIONS |= {name: _move(name) for name in _MOVES.split()}
FUNCTIONS |= {name: functools.partial(_to, dtype=dtype) for name, dtype in _CASTS.items()}
FUNCTIONS |= dict.fromkeys(("positive", "clone", "contiguous", "resolve_conj"), symbol)
FUNCTIONS |= {
    "gt": lambda a, b: elementwise("lt", b, a),
    "ge": lambda a, b: elementwise("le", b, a),
    "isnan": lambda x: x != x,
    "isinf": lambda x: ~x.isfinite() & (x == x),
    "sign": lambda x: (x > 0).to(x) - (x < 0).to(x),
    "square": lambda x: x**2,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "exp2": lambda x: 2.0**x,
    "log2": lambda x: x.log() / math.log(2),
    "relu": lambda x, inplace=False: where(x <= 0, 0, x),
    "silu": lambda x, inplace=False: x * x.sigmoid(),
    "log_sigmoid": lambda x: -(-x).logaddexp(0),
    "polar": lambda abs, angle: elementwise("complex", abs * angle.cos(), abs * angle.sin()),
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "detach": stop_gradient,
    "type_as": _to,
    "zeros_like": lambda x, dtype=None: _full_like(x, 0, dtype),
    "ones_like": lambda x, dtype=None: _full_like(x, 1, dtype),
    "new_zeros": lambda x, *shape: _to(of_constant(torch.zeros(*shape)), x),
    "new_ones": lambda x, *shape: _to(of_constant(torch.ones(*shape)), x),
    "sum": _reduction(_widening("add")),
    "prod": _reduction(_widening("mul")),
    "mean": _reduction(lambda terms: _folding("add")(terms) / len(terms)),
    "amax": _reduction(functools.partial(_extreme, "maximum")),
    "amin": _reduction(functools.partial(_extreme, "minimum")),
    "logsumexp": _reduction(_logsumexp),
    "all": _reduction(lambda terms: _folding("and")([term.bool() for term in terms])),
    "any": _reduction(lambda terms: _folding("or")([term.bool() for term in terms])),
    "max": functools.partial(_max_or_min, "max", "gt"),
    "min": functools.partial(_max_or_min, "min", "lt"),
    "argmax": _reduction(lambda terms: _first_extreme("gt", terms)[1]),
    "argmin": _reduction(lambda terms: _first_extreme("lt", terms)[1]),
    "outer": lambda a, b: symbol(a)[:, None] * b,
    "getitem": lambda x, key: rearranged(lambda t: t[key], x),
    "stack": _joining(torch.stack),
    "cat": _joining(torch.cat),
    "T": lambda x: x.permute(tuple(range(x.ndim))[::-1]),
    "mT": lambda x: x.transpose(-2, -1),
    "H": lambda x: x.T.conj(),
    "mH": lambda x: x.mT.conj(),
    "dim": lambda x: x.ndim,
    "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim],
}
FUNCTIONS |= {alias: FUNCTIONS[name] for alias, name in _ALIASES.items()}
FUNCTIONS |= {f"__{sign}__": FUNCTIONS[n] for sign, n in (_BINARY_SIGNS | _OTHER_SIGNS).items()}
FUNCTIONS |= {
    f"__r{sign}__": lambda a, b, name=name: FUNCTIONS[name](b, a)
    for sign, name in _BINARY_SIGNS.items()
}
for _name, _function in FUNCTIONS.items():
    if _name.startswith("__"):
        setattr(Symbol, _name, lambda *args, function=_function: function(*args))
# As a method, the condition comes second.
Symbol.where = lambda x, condition, other: where(condition, x, other)  # type: ignore[attr-defined]
