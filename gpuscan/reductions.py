"""Reductions, in tree order over the reduced dims flattened. `dim=None` reduces all of them.

Options, which combine freely:

- `mask`: a broadcastable tensor (nonzero keeps) or a `StaticMask`; the rest count as the identity.
- `offsets`: 1-D segment boundaries along `dim`; the result has one entry there for each segment.
- `accumulate`: the dtype of the running state; float32 for 16-bit floats unless given.
- `config`: a `Config` that overrides the per-GPU choice.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .calls import arguments
from .calls.arguments import Dims, Mask
from .calls.request import Operands, Request, Results
from .config import Config
from .masks import StaticMask
from .operators import Operator
from .routing.dispatch import dispatch

# Every function spells out the options, so that editors show them and calls stay cheap.
# fmt: off


def _reduce(
    operator: str, inputs: tuple[Tensor, ...], dim: Dims, keepdim: bool, dtype: torch.dtype | None,
    out: Tensor | None, mask: Mask, offsets: Tensor | None, accumulate: torch.dtype | None,
    config: Config | None, empty: str = "nan",
) -> Results:
    tensor_mask, static_mask = arguments.mask(mask)
    request = Request(
        operator, arguments.dims(dim), reduce=True, keepdim=bool(keepdim), dtype=dtype,
        accumulate=accumulate, static_mask=static_mask, empty=empty, **arguments.config(config),
    )
    operands = Operands(inputs, tensor_mask, offsets=arguments.optional_tensor(offsets, "offsets"))
    return dispatch(request, operands, out)


def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    accumulate: torch.dtype | None = None, config: Config | None = None,
) -> Tensor:
    """The sum, like `torch.sum`. Options: see `gpuscan.reductions`."""
    return _reduce("sum", (arguments.tensor(input, "input"),), dim, keepdim, dtype, out,
                   mask, offsets, accumulate, config)[0]


def prod(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    accumulate: torch.dtype | None = None, config: Config | None = None,
) -> Tensor:
    """The product, like `torch.prod`. Options: see `gpuscan.reductions`."""
    return _reduce("prod", (arguments.tensor(input, "input"),), dim, keepdim, dtype, out,
                   mask, offsets, accumulate, config)[0]


def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    accumulate: torch.dtype | None = None, config: Config | None = None,
    empty: float | None = None,
) -> Tensor:
    """The mean of the kept elements, like `torch.mean`; `empty`, or NaN, where there are none."""
    nothing = "nan" if empty is None else str(float(empty))
    return _reduce("mean", (arguments.tensor(input, "input"),), dim, keepdim, dtype, out,
                   mask, offsets, accumulate, config, nothing)[0]


def amax(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    accumulate: torch.dtype | None = None, config: Config | None = None,
) -> Tensor:
    """The maximum, like `torch.amax`; the dtype's lowest value where nothing is kept."""
    return _reduce("amax", (arguments.tensor(input, "input"),), dim, keepdim, dtype, out,
                   mask, offsets, accumulate, config)[0]


def amin(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    accumulate: torch.dtype | None = None, config: Config | None = None,
) -> Tensor:
    """The minimum, like `torch.amin`; the dtype's highest value where nothing is kept."""
    return _reduce("amin", (arguments.tensor(input, "input"),), dim, keepdim, dtype, out,
                   mask, offsets, accumulate, config)[0]


def argmax(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    accumulate: torch.dtype | None = None, config: Config | None = None,
) -> Tensor:
    """The index of the first maximum, like `torch.argmax`; -1 where nothing is kept."""
    return _reduce("argmax", (arguments.tensor(input, "input"),), dim, keepdim, dtype, out,
                   mask, offsets, accumulate, config)[0]


def argmin(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    accumulate: torch.dtype | None = None, config: Config | None = None,
) -> Tensor:
    """The index of the first minimum, like `torch.argmin`; -1 where nothing is kept."""
    return _reduce("argmin", (arguments.tensor(input, "input"),), dim, keepdim, dtype, out,
                   mask, offsets, accumulate, config)[0]


def logsumexp(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None,
    out: Tensor | None = None, mask: Mask = None, offsets: Tensor | None = None,
    accumulate: torch.dtype | None = None, config: Config | None = None,
) -> Tensor:
    """`log(sum(exp(input)))` without overflow, like `torch.logsumexp`."""
    dtype = arguments.floating(arguments.tensor(input, "input"), dtype, out)
    return _reduce("logsumexp", (input,), dim, keepdim, dtype, out,
                   mask, offsets, accumulate, config)[0]


def reduce(
    input: Tensor | tuple[Tensor, ...], op: Operator, dim: Dims = None, keepdim: bool = False, *,
    mask: Mask = None, offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None,
) -> Any:
    """Reduces a tensor, or a tuple of them, with your own `Operator`; returns the same kind."""
    results = _reduce(arguments.operator_text(op), arguments.tensors(input, "input"), dim, keepdim,
                      None, None, mask, offsets, accumulate, config)
    return results[0] if isinstance(input, Tensor) else results


def masked_sum(input: Tensor, mask: Tensor | StaticMask, dim: Dims = 0) -> Tensor:
    """The sum along `dim` of what `mask` keeps. A NaN or an infinity that it drops stays hidden."""
    return _reduce("sum", (arguments.tensor(input, "input"),), dim, False, None, None,
                   mask, None, None, None)[0]
