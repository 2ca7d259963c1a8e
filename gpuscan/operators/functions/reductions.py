"""Functions over a value's own dims."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from ..symbols import FUNCTIONS, Function, Symbol, Untraceable, current, elementwise, named, symbol
from .elementwise import full_like, stop_gradient, where, with_gradient_of

Total = Callable[[list[Any]], Any]  # of the slices that lie along some dims


def _along(x: Any, dim: Any, keepdim: bool, total: Total) -> Any:
    x = symbol(x)
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    if x.ndim == 0:
        if dim is not None:
            raise Untraceable(
                "this value has no dims; give trailing dims to its part of identity, or to its "
                "input with shapes="
            )
        return total([x])
    slices = x.movedim(tuple(dims), tuple(range(len(dims)))).flatten(0, len(dims) - 1)
    found, gone = total(list(slices)), {dim % x.ndim for dim in dims}
    kept = [1 if n in gone else size for n, size in enumerate(x.shape)]
    return found.reshape(kept) if keepdim else found


def _reduction(total: Total) -> Function:
    return lambda x, dim=None, keepdim=False: _along(x, dim, keepdim, total)


def _folding(op: str) -> Total:
    def total(terms: list[Any]) -> Any:
        trace = current.get()
        if not trace.is_loop or len(terms) == 1:
            return functools.reduce(functools.partial(elementwise, op), terms)
        trace.count((len(terms) - 2) * len(terms[0].entries))
        return elementwise("fold", *terms, detail=op)

    return total


def _widening(op: str) -> Total:
    return lambda terms: _folding(op)([elementwise("widened", term) for term in terms])


# A sum that keeps an integer's dtype, as torch's matrix products do.
add_along = _reduction(_folding("add"))


def _extreme(op: str, terms: list[Any]) -> Any:
    """Ties share its derivative evenly."""
    best, add = _folding(op)(terms), _folding("add")
    ties = [(term == best).to(term) for term in terms]
    return with_gradient_of(
        best, add([elementwise("mul_zero_wins", *pair) for pair in zip(ties, terms)]) / add(ties)
    )


def _peak(terms: list[Any]) -> Any:
    return stop_gradient(_folding("maximum")(terms))


def _logsumexp(terms: list[Any]) -> Any:
    peak = _peak(terms)
    shift = where(peak.isfinite(), peak, 0)
    return _folding("add")([(term - shift).exp() for term in terms]).log() + shift


@named("softmax", "special_softmax")
def _softmax(x: Any, dim: int) -> Any:
    weights = (x - _along(x, dim, True, _peak)).exp()
    return weights / weights.sum(dim, True)


@named("log_softmax", "special_log_softmax")
def _log_softmax(x: Any, dim: int) -> Any:
    shifted = x - _along(x, dim, True, _peak)
    return shifted - shifted.exp().sum(dim, True).log()


def _running(op: str, x: Any, dim: int) -> Any:
    terms = elementwise("widened", x).unbind(dim)
    totals = itertools.accumulate(terms, functools.partial(elementwise, op))
    return torch.stack(list(totals), dim)


def _first_extreme(sign: str, terms: list[Any]) -> tuple[Any, Any]:
    best, index = terms[0], full_like(terms[0], 0, torch.int64)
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


@named("linalg_vector_norm")
def _vector_norm(x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(ord, str):
        raise Untraceable(f"a vector has no {ord!r} norm in a kernel; pass a number")
    if ord == 2:
        return (x * x.conj()).real.sum(dim, keepdim).sqrt()
    sizes = x.abs()
    if math.isinf(ord):
        return (sizes.amax if ord > 0 else sizes.amin)(dim, keepdim)
    if ord in (0, 1):
        return (sizes if ord else (sizes != 0).to(sizes)).sum(dim, keepdim)
    return (sizes**ord).sum(dim, keepdim) ** (1 / ord)


@named("linalg_matrix_norm")
def _matrix_norm(x: Any, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False) -> Any:
    if ord == "fro":
        return _vector_norm(x, 2, dim, keepdim)
    if ord not in (1, -1, math.inf, -math.inf):
        raise Untraceable(
            f"a matrix's {ord!r} norm is not supported in a kernel; use 'fro', 1 or inf"
        )
    sums = x.abs().sum(dim[math.isinf(ord)], True)
    return (sums.amax if ord > 0 else sums.amin)(dim, keepdim)


@named("linalg_norm")
def _norm(x: Any, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Any:
    dims = tuple(range(x.ndim)) if dim is None else (dim,) if isinstance(dim, int) else dim
    if ord is not None and len(dims) > 2:
        raise Untraceable("a norm with ord= is over one dim or two; name them with dim=")
    if ord is not None and len(dims) == 2:
        return _matrix_norm(x, ord, dims, keepdim)
    return _vector_norm(x, 2 if ord is None else ord, dim, keepdim)


@named("normalize")
def _normalize(x: Any, p: float = 2, dim: int = 1, eps: float = 1e-12) -> Any:
    norm = _vector_norm(x, p, dim, True)
    return x / where(stop_gradient(norm) < eps, eps, norm)


FUNCTIONS |= {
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
    "cumsum": functools.partial(_running, "add"),
    "cumprod": functools.partial(_running, "mul"),
    "norm": lambda x, p="fro", dim=None, keepdim=False: _vector_norm(
        x, 2 if p in ("fro", None) else p, dim, keepdim
    ),
}
