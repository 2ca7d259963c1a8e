"""Scans. Each result is the same, bit for bit, on every run, layout and device.

Options, which combine freely:

- `exclusive`: leave each element out of its own result.
- `reverse`: run from the last element.
- `initial`: a number, or a tensor without `dim`, combined in front of every segment.
- `include_initial`: n + 1 results; not with `exclusive` or segments.
- `mask`: a broadcastable tensor (nonzero keeps) or a `StaticMask`; the rest count as the identity.
- `resets`: broadcastable flags; the scan starts afresh at a flagged element.
- `offsets`: 1-D segment boundaries along `dim`, from 0 to its length.
- `accumulate`: the dtype of the running state; float32 for 16-bit floats unless given.
- `config`: a `Config` that overrides the per-GPU choice.
- `axis`: another name for `dim`, as in torch.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .calls import arguments, numbers
from .calls.arguments import Initial, Mask
from .calls.request import Operands, Request
from .config import Config
from .operators import Operator
from .routing.dispatch import repeatable

# Every function spells out the options, so that editors show them and calls stay cheap.
# fmt: off


@repeatable
def _scan(
    given: Any, mask: Mask, resets: Tensor | None, offsets: Tensor | None, initial: Any,
    if_empty: None, out: Any, operator: str, dim: int, axis: int | None, dtype: torch.dtype | None,
    exclusive: bool, reverse: bool, include_initial: bool, accumulate: torch.dtype | None,
    config: Config | None,
) -> tuple[Request, Operands]:
    inputs, dtype = arguments.inputs(operator, given, accumulate), arguments.dtype(dtype)
    tensor_mask, static_mask = arguments.mask(mask)
    request = Request(
        operator, (arguments.dim(arguments.either("dim", dim, -1, "axis", axis)),),
        exclusive=bool(exclusive), reverse=bool(reverse), include_initial=bool(include_initial),
        dtype=dtype, accumulate=accumulate, static_mask=static_mask, **arguments.config(config),
    )
    operands = Operands(
        inputs, tensor_mask, arguments.optional_tensor(resets, "resets"),
        arguments.optional_tensor(offsets, "offsets"),
        numbers.initial(initial, operator, inputs, dtype, accumulate),
    )
    return request, operands


def cumsum(
    input: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None, out: Tensor | None = None,
    exclusive: bool = False, reverse: bool = False, initial: Initial = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: int | None = None,
) -> Tensor:
    """Running sums along `dim`, like `torch.cumsum`. Options: see `gpuscan.scans`."""
    return _scan((input,), mask, resets, offsets, initial, None, out, "sum", dim, axis,
                 dtype, exclusive, reverse, include_initial, accumulate, config)[0]


def cumprod(
    input: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None, out: Tensor | None = None,
    exclusive: bool = False, reverse: bool = False, initial: Initial = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: int | None = None,
) -> Tensor:
    """Running products along `dim`, like `torch.cumprod`. Options: see `gpuscan.scans`."""
    return _scan((input,), mask, resets, offsets, initial, None, out, "prod", dim, axis,
                 dtype, exclusive, reverse, include_initial, accumulate, config)[0]


def logcumsumexp(
    input: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None, out: Tensor | None = None,
    exclusive: bool = False, reverse: bool = False, initial: Initial = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: int | None = None,
) -> Tensor:
    """`log(cumsum(exp(input)))` without overflow, like `torch.logcumsumexp`."""
    return _scan((input,), mask, resets, offsets, initial, None, out, "logsumexp", dim, axis,
                 dtype, exclusive, reverse, include_initial, accumulate, config)[0]


def cummax(
    input: Tensor, dim: int = -1, *, out: tuple[Tensor, Tensor] | None = None,
    exclusive: bool = False, reverse: bool = False, initial: Initial = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: int | None = None,
) -> torch.return_types.cummax:
    """Running maxima and their indices, like `torch.cummax`; -1 where no element is the maximum."""
    return torch.return_types.cummax(
        _scan((input,), mask, resets, offsets, initial, None, out, "cummax", dim, axis,
              None, exclusive, reverse, include_initial, accumulate, config))  # type: ignore[arg-type]


def cummin(
    input: Tensor, dim: int = -1, *, out: tuple[Tensor, Tensor] | None = None,
    exclusive: bool = False, reverse: bool = False, initial: Initial = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: int | None = None,
) -> torch.return_types.cummin:
    """Running minima and their indices, like `torch.cummin`; -1 where no element is the minimum."""
    return torch.return_types.cummin(
        _scan((input,), mask, resets, offsets, initial, None, out, "cummin", dim, axis,
              None, exclusive, reverse, include_initial, accumulate, config))  # type: ignore[arg-type]


def linear_recurrence(
    a: Tensor | complex, b: Tensor, dim: int = -1, *, out: Tensor | None = None,
    exclusive: bool = False, reverse: bool = False, initial: Initial = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: int | None = None,
) -> Tensor:
    """`h[t] = a[t] * h[t-1] + b[t]` from `initial` or 0. A masked step carries the state on."""
    return _scan((a, b), mask, resets, offsets, initial, None, out, "recurrence", dim, axis,
                 None, exclusive, reverse, include_initial, accumulate, config)[0]


def scan(
    input: Tensor | tuple[Tensor, ...], op: Operator, dim: int = -1, *,
    exclusive: bool = False, reverse: bool = False, initial: Initial | tuple[Initial, ...] = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: int | None = None,
) -> Any:
    """Scans a tensor, or a tuple of them, with your own `Operator`.

    Returns what its `finish` returns, or else the states: a tensor or a tuple.
    """
    operator, is_tuple = arguments.operator_form(op, input, False)
    results = _scan(input, mask, resets, offsets, initial, None, None, operator,
                    dim, axis, None, exclusive, reverse, include_initial, accumulate, config)
    return results if is_tuple else results[0]
