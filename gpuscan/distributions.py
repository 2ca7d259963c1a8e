"""From scores and weights to probabilities."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import dtypes, profiling
from .calls.request import Operands
from .groups import Groups
from .routing import arguments
from .routing import cdf as cdf_chain
from .routing.arguments import Mask, Options
from .routing.dispatch import run
from .routing.entry import call


def _normalise(function: str, input: Tensor, dim: int, **options: Any) -> Tensor:
    if not arguments.tensor(input, "input").is_floating_point():
        raise TypeError(
            f"{function} needs a floating dtype, not {input.dtype}; convert with .float()"
        )
    return call(function, (input,), dim, transform=True, **options)[0]


def softmax(
    input: Tensor,
    dim: int = -1,
    *,
    mask: Mask = None,
    offsets: Tensor | None = None,
    groups: Groups | None = None,
) -> Tensor:
    """`y[i] = exp(x[i]) / sum(exp(x))`, over the kept elements of each line, segment or group.

    `mask` is a broadcastable tensor or a `StaticMask`; what it drops gives 0. `offsets` are segment
    boundaries along `dim`, and elements past the last give 0 too. `groups` takes their place where
    the elements are not sorted. The result has the input's dtype, which must be floating.

    >>> x, keep = torch.zeros(5), torch.tensor([1, 1, 0, 1, 0])
    >>> gpuscan.softmax(x, mask=keep, offsets=torch.tensor([0, 3, 5])).tolist()
    [0.5, 0.5, 0.0, 1.0, 0.0]
    """
    return _normalise("softmax", input, dim, mask=mask, offsets=offsets, groups=groups)


def log_softmax(
    input: Tensor,
    dim: int = -1,
    *,
    mask: Mask = None,
    offsets: Tensor | None = None,
    groups: Groups | None = None,
) -> Tensor:
    """`y[i] = x[i] - log(sum(exp(x)))`, with the options of `softmax`. What they drop gives -inf.

    >>> gpuscan.log_softmax(torch.tensor([3.0, 9.0]), mask=torch.tensor([1, 0])).tolist()
    [0.0, -inf]
    """
    return _normalise("log_softmax", input, dim, mask=mask, offsets=offsets, groups=groups)


def cdf(
    weights: Tensor, dim: int = -1, *, mask: Mask = None, dtype: torch.dtype | None = None
) -> Tensor:
    """`y[i] = sum(weights[: i + 1]) / sum(weights)`, in a form that a sampler can trust.

    It never steps down, is flat over a weight that is zero or that `mask` drops, ends at exactly 1,
    and has the same bits everywhere. A line with a negative, infinite or NaN weight, or with none
    above zero, is NaN. It has no gradient.

    `dtype` is the result's: by default that of the weights, or the default floating dtype for
    integers. Ask for float32 with 16-bit weights. bfloat16 has only 128 values from 0.5 to 1, so
    most of a long line's steps would round away, and those entries could never be sampled.

    >>> steps = gpuscan.cdf(torch.tensor([1.0, 0.0, 3.0, 0.0]))
    >>> steps.tolist()
    [0.25, 0.25, 1.0, 1.0]
    >>> torch.searchsorted(steps, torch.tensor([0.0, 0.25, 0.99]), right=True).tolist()
    [0, 2, 2]
    """
    weights = arguments.tensor(weights, "weights").detach()
    if weights.is_complex():
        raise TypeError(f"cdf is not defined for {weights.dtype}; take .real or .abs()")
    dtype = arguments.dtype(dtype)
    if dtype is not None and dtype not in dtypes.FLOATING:
        raise TypeError(f"a cdf cannot be {dtype}; pass a floating dtype, such as torch.float32")
    if not weights.is_floating_point():
        weights = weights.to(dtypes.widened(dtype) if dtype else torch.get_default_dtype())
    options = Options("cdf_total", reduce=True, dim=arguments.one_dim(dim), keepdim=True)
    with profiling.event("cdf"):
        totalling = arguments.parse(Operands((weights,), mask), options)  # type: ignore[arg-type]
        return cdf_chain.cdf(*totalling, run, dtype=dtype)
