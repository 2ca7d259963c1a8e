"""Reductions, in tree order over the reduced dims flattened. `dim=None` reduces all of them.

Options, which combine freely:

- `keepdim`: keeps the reduced dims, with size 1.
- `dtype`: casts the input first. Without it, bool and integers become int64 in sums and products.
- `out`: receives the result; it may be strided.
- `weights`: a tensor that broadcasts to the input and multiplies it.
- `empty`: the result where nothing is kept.
- `mask`: a broadcastable tensor (nonzero keeps) or a `StaticMask`; the rest count as the identity.
- `offsets`: 1-D segment boundaries along `dim`; the result has one entry there for each segment.
- `groups`: a `Groups`, in place of `offsets` where the elements are not sorted.
- `accumulate`: the dtype of the running state; float32 for 16-bit floats unless given.
- `config`: a `Config` that overrides the per-GPU choice.
- `axis` and `keepdims`: other names for `dim` and `keepdim`, as in torch.
"""

from __future__ import annotations

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .config import Config
from .custom_loop import Loop
from .custom_operator import Operator, operator_form
from .docstrings import with_options
from .groups import Groups
from .masks import StaticMask
from .routing import arguments, numbers
from .routing.arguments import Dims, Mask
from .routing.entry import call

_with_options = with_options(__doc__)


# Every function spells out the options, so that editors show them and calls stay cheap.
# fmt: off
@_with_options
def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    groups: Groups | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: Dims = None, keepdims: bool | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """`x[0] + ... + x[n-1]` over `dim`, or over all dims, like `torch.sum`.

    >>> x = torch.tensor([1.0, 2.0, 3.0, 4.0])
    >>> gpuscan.sum(x).item()
    10.0
    >>> gpuscan.sum(x, offsets=torch.tensor([0, 1, 4]), weights=x).tolist()
    [1.0, 29.0]
    """
    inputs, operator = ((input,), "sum") if weights is None else ((weights, input), "weighted_sum")
    return call(
        operator, inputs, dim, axis, reduce=True, keepdim=keepdim, keepdims=keepdims, dtype=dtype,
        out=out, mask=mask, offsets=offsets, groups=groups, accumulate=accumulate, config=config,
    )[0]


@_with_options
def prod(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    groups: Groups | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: Dims = None, keepdims: bool | None = None,
) -> Tensor:
    """`x[0] * ... * x[n-1]` over `dim`, or over all dims, like `torch.prod`.

    >>> gpuscan.prod(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), 1).tolist()
    [2.0, 12.0]
    """
    return call(
        "prod", (input,), dim, axis, reduce=True, keepdim=keepdim, keepdims=keepdims, dtype=dtype,
        out=out, mask=mask, offsets=offsets, groups=groups, accumulate=accumulate, config=config,
    )[0]


@_with_options
def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    groups: Groups | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: Dims = None, keepdims: bool | None = None,
    empty: float | None = None, weights: Tensor | None = None,
) -> Tensor:
    """`sum(x) / n` of the kept elements, like `torch.mean`; or `sum(weights * x) / sum(weights)`.

    It is NaN where there are none, unless `empty` is given.

    >>> x = torch.tensor([[1.0, 3.0], [0.0, 0.0]])
    >>> gpuscan.mean(x, 1, mask=x > 0, empty=-1).tolist()
    [2.0, -1.0]
    """
    operator = "mean" if weights is None else "weighted_mean"
    inputs = (input,) if weights is None else (weights, input)
    return call(
        operator, inputs, dim, axis, reduce=True, keepdim=keepdim, keepdims=keepdims, dtype=dtype,
        out=out, mask=mask, offsets=offsets, groups=groups, accumulate=accumulate, config=config,
        scalars=None if empty is None else (empty,),
    )[0]


@_with_options
def var(
    input: Tensor, dim: Dims = None, *, correction: float = 1, keepdim: bool = False,
    mask: Mask = None, offsets: Tensor | None = None, groups: Groups | None = None,
    accumulate: torch.dtype | None = None, config: Config | None = None,
    axis: Dims = None, keepdims: bool | None = None,
) -> Tensor:
    """`sum(abs(x - mean(x)) ** 2) / (n - correction)` of the kept elements, like `torch.var`.

    It takes one pass, and is accurate however far the mean is from zero. It is infinite if the sum
    of squares overflows, which in float32 is past 3e38; `accumulate=torch.float64` cures that.

    >>> gpuscan.var(1e7 + torch.tensor([1.0, 3.0, 5.0])).item()
    4.0
    """
    return call(
        "var", (input,), dim, axis, reduce=True, keepdim=keepdim, keepdims=keepdims, mask=mask,
        offsets=offsets, groups=groups, accumulate=accumulate, config=config,
        scalars=(_checked(correction),),
    )[0]


@_with_options
def var_mean(
    input: Tensor, dim: Dims = None, *, correction: float = 1, keepdim: bool = False,
    mask: Mask = None, offsets: Tensor | None = None, groups: Groups | None = None,
    accumulate: torch.dtype | None = None, config: Config | None = None,
    axis: Dims = None, keepdims: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """`(var(x), mean(x))` in one pass, like `torch.var_mean`. `var` divides by `n - correction`.

    >>> gpuscan.var_mean(torch.tensor([1.0, 3.0]), correction=0)
    (tensor(1.), tensor(2.))
    """
    variance, mean = call(
        "var_mean", (input,), dim, axis, reduce=True, keepdim=keepdim, keepdims=keepdims, mask=mask,
        offsets=offsets, groups=groups, accumulate=accumulate, config=config,
        scalars=(_checked(correction),),
    )
    return variance, mean


def _checked(correction: Any) -> float:
    if correction is not None and not isinstance(correction, (int, float, Real)):
        raise TypeError(f"correction must be a number, not {type(correction).__name__}")
    return 1.0 if correction is None else float(correction)


def _check_empty(empty: Any, input: Tensor, dtype: Any) -> None:
    dtype = arguments.dtype(dtype) or arguments.tensor(input, "input").dtype
    numbers.check_empty_fits(empty, dtype)


@_with_options
def amax(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    groups: Groups | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: Dims = None, keepdims: bool | None = None,
    empty: float | None = None,
) -> Tensor:
    """`max(x[0], ..., x[n-1])`, like `torch.amax`. NaN wins.

    It is the dtype's lowest value where nothing is kept, unless `empty` is given.

    >>> x = torch.tensor([1.0, 3.0, 2.0])
    >>> gpuscan.amax(x, offsets=torch.tensor([0, 3, 3]), empty=0).tolist()
    [3.0, 0.0]
    """
    if empty is not None:
        _check_empty(empty, input, dtype)
    operator = "amax" if empty is None else "amax_or_empty"
    return call(
        operator, (input,), dim, axis, reduce=True, keepdim=keepdim, keepdims=keepdims, dtype=dtype,
        out=out, mask=mask, offsets=offsets, groups=groups, accumulate=accumulate, config=config,
        scalars=None if empty is None else (empty,),
    )[0]


@_with_options
def amin(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    groups: Groups | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: Dims = None, keepdims: bool | None = None,
    empty: float | None = None,
) -> Tensor:
    """`min(x[0], ..., x[n-1])`, like `torch.amin`. NaN wins.

    It is the dtype's highest value where nothing is kept, unless `empty` is given.

    >>> x = torch.tensor([1.0, 3.0, 2.0])
    >>> gpuscan.amin(x, offsets=torch.tensor([0, 3, 3]), empty=0).tolist()
    [1.0, 0.0]
    """
    if empty is not None:
        _check_empty(empty, input, dtype)
    operator = "amin" if empty is None else "amin_or_empty"
    return call(
        operator, (input,), dim, axis, reduce=True, keepdim=keepdim, keepdims=keepdims, dtype=dtype,
        out=out, mask=mask, offsets=offsets, groups=groups, accumulate=accumulate, config=config,
        scalars=None if empty is None else (empty,),
    )[0]


@_with_options
def argmax(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    groups: Groups | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: Dims = None, keepdims: bool | None = None,
) -> Tensor:
    """The first `i` with `x[i] == max(x)`, like `torch.argmax`; -1 where nothing is kept.

    >>> gpuscan.argmax(torch.tensor([2.0, 3.0, 1.0, 3.0, 1.0])).item()
    1
    """
    return call(
        "argmax", (input,), dim, axis, reduce=True, keepdim=keepdim, keepdims=keepdims, dtype=dtype,
        out=out, mask=mask, offsets=offsets, groups=groups, accumulate=accumulate, config=config,
    )[0]


@_with_options
def argmin(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    groups: Groups | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: Dims = None, keepdims: bool | None = None,
) -> Tensor:
    """The first `i` with `x[i] == min(x)`, like `torch.argmin`; -1 where nothing is kept.

    >>> gpuscan.argmin(torch.tensor([2.0, 3.0, 1.0, 3.0, 1.0])).item()
    2
    """
    return call(
        "argmin", (input,), dim, axis, reduce=True, keepdim=keepdim, keepdims=keepdims, dtype=dtype,
        out=out, mask=mask, offsets=offsets, groups=groups, accumulate=accumulate, config=config,
    )[0]


@_with_options
def logsumexp(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    groups: Groups | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: Dims = None, keepdims: bool | None = None,
) -> Tensor:
    """`log(exp(x[0]) + ... + exp(x[n-1]))` without overflow, like `torch.logsumexp`.

    >>> gpuscan.logsumexp(torch.tensor([1000.0, 1000.0])) - 1000
    tensor(0.6932)
    """
    return call(
        "logsumexp", (input,), dim, axis, reduce=True, keepdim=keepdim, keepdims=keepdims,
        dtype=dtype, out=out, mask=mask, offsets=offsets, groups=groups, accumulate=accumulate,
        config=config,
    )[0]


@_with_options
def reduce(
    input: Any, op: Operator | Loop, dim: Dims = None, keepdim: bool = False, *,
    mask: Mask = None, offsets: Tensor | None = None, groups: Groups | None = None,
    accumulate: torch.dtype | None = None, config: Config | None = None,
    axis: Dims = None, keepdims: bool | None = None,
    reverse: bool = False, initial: Any = None, resets: Tensor | None = None, carry: Any = None,
) -> Any:
    """Reduces a tensor, or a tuple of them, with your own `Loop` or `Operator`.

    A loop gives its state after the last step. It takes one dim, and also `reverse`, `initial`,
    `resets` and `carry`, as in `scan`. An operator gives `combine(x[0], ..., x[n-1])`, nested as
    the identity is, or what its `finish` makes of that.

    >>> norm = gpuscan.Operator(torch.add, 0, lift=torch.square, finish=torch.sqrt)
    >>> gpuscan.reduce(torch.tensor([3.0, 4.0]), norm).item()
    5.0
    """
    operator, input, structure = operator_form(op, input, reduce=True)
    if op.runs_in_order:
        initial, carry = op.state.flatten(initial, "initial"), op.state.flatten(carry, "carry")
    elif reverse or initial is not None or resets is not None or carry is not None:
        raise TypeError(
            "reduce takes reverse, initial, resets and carry only with a Loop; with an Operator, "
            "call scan with return_carry=True"
        )
    results = call(
        operator, input, dim, axis, op.runs_in_order, reduce=True, keepdim=keepdim,
        keepdims=keepdims, mask=mask, offsets=offsets, groups=groups, accumulate=accumulate,
        config=config, reverse=reverse, initial=initial, resets=resets, carry=carry,
    )
    return structure.unflatten(results)


def masked_sum(input: Tensor, mask: Tensor | StaticMask, dim: Dims = 0) -> Tensor:
    """`sum(where(mask, x, 0), dim)`, so a NaN or an infinity that `mask` drops stays hidden.

    `mask` is a broadcastable tensor, where nonzero keeps, or a `StaticMask`.

    >>> x = torch.tensor([1.0, torch.nan, 4.0])
    >>> gpuscan.masked_sum(x, ~x.isnan()).item()
    5.0
    """
    return call("sum", (input,), dim, reduce=True, mask=mask, profile_as="masked_sum")[0]
