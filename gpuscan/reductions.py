"""Reductions, in tree order over the reduced dims flattened. `dim=None` reduces all of them.

Options, which combine freely:

- `mask`: a broadcastable tensor (nonzero keeps) or a `StaticMask`; the rest count as the identity.
- `offsets`: 1-D segment boundaries along `dim`; the result has one entry there for each segment.
- `accumulate`: the dtype of the running state; float32 for 16-bit floats unless given.
- `config`: a `Config` that overrides the per-GPU choice.
- `axis` and `keepdims`: other names for `dim` and `keepdim`, as in torch.
"""

from __future__ import annotations

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from . import dtypes
from .calls import arguments, numbers
from .calls.arguments import Dims, Mask
from .calls.problem import check_broadcasts
from .calls.request import Operands, Request
from .config import Config
from .masks import StaticMask
from .operators import Operator, traits_of
from .routing.dispatch import repeatable

# Every function spells out the options, so that editors show them and calls stay cheap.
# fmt: off


@repeatable
def _reduce(
    given: Any, mask: Mask, resets: None, offsets: Tensor | None, initial: None,
    empty: float | None, out: Tensor | None, operator: str, dim: Dims, axis: Dims, keepdim: bool,
    keepdims: bool | None, dtype: torch.dtype | None, accumulate: torch.dtype | None,
    config: Config | None,
) -> tuple[Request, Operands]:
    if operator.startswith("weighted"):
        weights, input = arguments.tensor(given[0], "weights"), arguments.tensor(given[1], "input")
        if not input.is_nested:
            check_broadcasts("weights", weights.shape, input.shape)
    inputs, dtype = arguments.inputs(operator, given, accumulate), arguments.dtype(dtype)
    is_settled = dtype is not None or out is not None or dtypes.is_inexact(inputs[-1].dtype)
    if traits_of(operator).reduces_integers_as_floats and not is_settled:
        dtype = torch.get_default_dtype()
    tensor_mask, static_mask = arguments.mask(mask)
    request = Request(
        operator, arguments.dims(arguments.either("dim", dim, None, "axis", axis)), reduce=True,
        keepdim=bool(arguments.either("keepdim", keepdim, False, "keepdims", keepdims)),
        dtype=dtype, accumulate=accumulate, static_mask=static_mask, **arguments.config(config),
    )
    operands = Operands(
        inputs, tensor_mask, offsets=arguments.optional_tensor(offsets, "offsets"),
        if_empty=numbers.if_empty(empty, inputs[-1]),
    )
    return request, operands


def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    accumulate: torch.dtype | None = None, config: Config | None = None,
    axis: Dims = None, keepdims: bool | None = None, weights: Tensor | None = None,
) -> Tensor:
    """The sum, like `torch.sum`. Options: see `gpuscan.reductions`."""
    given, operator = ((input,), "sum") if weights is None else ((weights, input), "weighted_sum")
    return _reduce(given, mask, None, offsets, None, None, out, operator,
                   dim, axis, keepdim, keepdims, dtype, accumulate, config)[0]


def prod(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    accumulate: torch.dtype | None = None, config: Config | None = None,
    axis: Dims = None, keepdims: bool | None = None,
) -> Tensor:
    """The product, like `torch.prod`. Options: see `gpuscan.reductions`."""
    return _reduce((input,), mask, None, offsets, None, None, out, "prod",
                   dim, axis, keepdim, keepdims, dtype, accumulate, config)[0]


def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    accumulate: torch.dtype | None = None, config: Config | None = None,
    axis: Dims = None, keepdims: bool | None = None,
    empty: float | None = None, weights: Tensor | None = None,
) -> Tensor:
    """The mean of the kept elements, like `torch.mean`; `empty`, or NaN, where there are none."""
    given, operator = ((input,), "mean") if weights is None else ((weights, input), "weighted_mean")
    return _reduce(given, mask, None, offsets, None, empty, out, operator,
                   dim, axis, keepdim, keepdims, dtype, accumulate, config)[0]


def var(
    input: Tensor, dim: Dims = None, *, correction: float = 1, keepdim: bool = False,
    mask: Mask = None, offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: Dims = None, keepdims: bool | None = None,
) -> Tensor:
    """The variance."""
    return _reduce((input,), mask, None, offsets, None, _checked(correction), None, "var",
                   dim, axis, keepdim, keepdims, None, accumulate, config)[0]


def var_mean(
    input: Tensor, dim: Dims = None, *, correction: float = 1, keepdim: bool = False,
    mask: Mask = None, offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: Dims = None, keepdims: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """The variance and the mean."""
    variance, mean = _reduce((input,), mask, None, offsets, None, _checked(correction), None,
                             "var_mean", dim, axis, keepdim, keepdims, None, accumulate, config)
    return variance, mean


def _checked(correction: Any) -> float:
    if correction is not None and not isinstance(correction, (int, float, Real)):
        raise TypeError(f"correction must be a number, not {type(correction).__name__}")
    return 1.0 if correction is None else float(correction)


def _or_empty(operator: str, empty: Any, input: Tensor, dtype: Any) -> str:
    dtype = arguments.dtype(dtype) or arguments.tensor(input, "input").dtype
    numbers.check_empty_fits(empty, dtype)
    return f"{operator}_or_empty"


def amax(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    accumulate: torch.dtype | None = None, config: Config | None = None,
    axis: Dims = None, keepdims: bool | None = None, empty: float | None = None,
) -> Tensor:
    """The maximum, like `torch.amax`; the dtype's lowest value where nothing is kept."""
    operator = "amax" if empty is None else _or_empty("amax", empty, input, dtype)
    return _reduce((input,), mask, None, offsets, None, empty, out, operator,
                   dim, axis, keepdim, keepdims, dtype, accumulate, config)[0]


def amin(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    accumulate: torch.dtype | None = None, config: Config | None = None,
    axis: Dims = None, keepdims: bool | None = None, empty: float | None = None,
) -> Tensor:
    """The minimum, like `torch.amin`; the dtype's highest value where nothing is kept."""
    operator = "amin" if empty is None else _or_empty("amin", empty, input, dtype)
    return _reduce((input,), mask, None, offsets, None, empty, out, operator,
                   dim, axis, keepdim, keepdims, dtype, accumulate, config)[0]


def argmax(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    accumulate: torch.dtype | None = None, config: Config | None = None,
    axis: Dims = None, keepdims: bool | None = None,
) -> Tensor:
    """The index of the first maximum, like `torch.argmax`; -1 where nothing is kept."""
    return _reduce((input,), mask, None, offsets, None, None, out, "argmax",
                   dim, axis, keepdim, keepdims, dtype, accumulate, config)[0]


def argmin(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    accumulate: torch.dtype | None = None, config: Config | None = None,
    axis: Dims = None, keepdims: bool | None = None,
) -> Tensor:
    """The index of the first minimum, like `torch.argmin`; -1 where nothing is kept."""
    return _reduce((input,), mask, None, offsets, None, None, out, "argmin",
                   dim, axis, keepdim, keepdims, dtype, accumulate, config)[0]


def logsumexp(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    accumulate: torch.dtype | None = None, config: Config | None = None,
    axis: Dims = None, keepdims: bool | None = None,
) -> Tensor:
    """`log(sum(exp(input)))` without overflow, like `torch.logsumexp`."""
    return _reduce((input,), mask, None, offsets, None, None, out, "logsumexp",
                   dim, axis, keepdim, keepdims, dtype, accumulate, config)[0]


def reduce(
    input: Tensor | tuple[Tensor, ...], op: Operator, dim: Dims = None, keepdim: bool = False, *,
    mask: Mask = None, offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None,
    axis: Dims = None, keepdims: bool | None = None,
) -> Any:
    """Reduces a tensor, or a tuple of them, with your own `Operator`.

    Returns what its `finish` returns, or else the total: a tensor or a tuple.
    """
    operator, is_tuple = arguments.operator_form(op, input, True)
    results = _reduce(input, mask, None, offsets, None, None, None, operator,
                      dim, axis, keepdim, keepdims, None, accumulate, config)
    return results if is_tuple else results[0]


def masked_sum(input: Tensor, mask: Tensor | StaticMask, dim: Dims = 0) -> Tensor:
    """The sum along `dim` of what `mask` keeps. A NaN or an infinity that it drops stays hidden."""
    return _reduce((input,), mask, None, None, None, None, None, "sum",
                   dim, None, False, None, None, None, None)[0]
