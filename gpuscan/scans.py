"""Scans. Each result is the same, bit for bit, on every run, layout and device.

Options, which combine freely:

- `dtype`: casts the input first. Without it, bool and integers become int64 in sums and products.
- `out`: receives the result; it may be strided, or the input itself.
- `exclusive`: leave each element out of its own result.
- `reverse`: run from the last element.
- `initial`: a number, or a tensor without `dim`, combined in front of every segment.
- `include_initial`: n + 1 results; not with `exclusive` or segments.
- `mask`: a broadcastable tensor (nonzero keeps) or a `StaticMask`; the rest count as the identity.
- `resets`: broadcastable flags; the scan starts afresh at a flagged element.
- `offsets`: 1-D segment boundaries along `dim`, from 0. Elements past the last are as if masked.
- `groups`: a `Groups`, in place of `offsets` where the elements are not sorted.
- `carry` and `return_carry`: continue from the state that an earlier call returned.
- `return_carry`: may be "segments" with those two; such a carry keeps `dim`, with one entry each.
- `sequential`: run from left to right, with a plain loop's bits however the sequence is cut.
- `accumulate`: the dtype of the running state; float32 for 16-bit floats unless given.
- `config`: a `Config` that overrides the per-GPU choice.
- `axis`: another name for `dim`, as in torch.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .config import Config
from .custom_loop import Loop
from .custom_operator import Operator, operator_form
from .docstrings import with_options
from .groups import Groups
from .routing.arguments import Initial, Mask
from .routing.entry import call

Carry = Initial | tuple[Initial, ...]

_with_options = with_options(__doc__)


def _with_carry(result: Any, carries: tuple[Tensor, ...]) -> tuple[Any, Any]:
    return result, carries[0] if len(carries) == 1 else carries


# Every function spells out the options, so that editors show them and calls stay cheap.
# fmt: off
@_with_options
def cumsum(
    input: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None, out: Tensor | None = None,
    exclusive: bool = False, reverse: bool = False, initial: Initial = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    groups: Groups | None = None, config: Config | None = None, axis: int | None = None,
    carry: Carry = None, return_carry: bool | str = False, sequential: bool = False,
) -> Any:
    """`y[i] = x[0] + ... + x[i]` along `dim`, like `torch.cumsum`.

    >>> x = torch.tensor([1.0, 2.0, 3.0, 4.0])
    >>> gpuscan.cumsum(x).tolist()
    [1.0, 3.0, 6.0, 10.0]
    >>> gpuscan.cumsum(x, exclusive=True, offsets=torch.tensor([0, 2, 4])).tolist()
    [0.0, 1.0, 0.0, 3.0]
    """
    results = call(
        "sum", (input,), dim, axis, sequential, groups, dtype=dtype, out=out, mask=mask,
        resets=resets, offsets=offsets, initial=initial, include_initial=include_initial,
        exclusive=exclusive, reverse=reverse, accumulate=accumulate, config=config, carry=carry,
        return_carry=return_carry,
    )
    return _with_carry(*results) if return_carry else results[0]


@_with_options
def cumprod(
    input: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None, out: Tensor | None = None,
    exclusive: bool = False, reverse: bool = False, initial: Initial = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    groups: Groups | None = None, config: Config | None = None, axis: int | None = None,
    carry: Carry = None, return_carry: bool | str = False, sequential: bool = False,
) -> Any:
    """`y[i] = x[0] * ... * x[i]` along `dim`, like `torch.cumprod`.

    >>> gpuscan.cumprod(torch.tensor([2.0, 3.0, 4.0]), reverse=True).tolist()
    [24.0, 12.0, 4.0]
    """
    results = call(
        "prod", (input,), dim, axis, sequential, groups, dtype=dtype, out=out, mask=mask,
        resets=resets, offsets=offsets, initial=initial, include_initial=include_initial,
        exclusive=exclusive, reverse=reverse, accumulate=accumulate, config=config, carry=carry,
        return_carry=return_carry,
    )
    return _with_carry(*results) if return_carry else results[0]


@_with_options
def logcumsumexp(
    input: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None, out: Tensor | None = None,
    exclusive: bool = False, reverse: bool = False, initial: Initial = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    groups: Groups | None = None, config: Config | None = None, axis: int | None = None,
    carry: Carry = None, return_carry: bool | str = False, sequential: bool = False,
) -> Any:
    """`y[i] = log(exp(x[0]) + ... + exp(x[i]))` without overflow, like `torch.logcumsumexp`.

    A complex result's imaginary part lies between -pi and pi; torch's may differ by whole turns.

    >>> gpuscan.logcumsumexp(torch.tensor([1000.0, 1000.0])) - 1000
    tensor([0.0000, 0.6932])
    """
    results = call(
        "logsumexp", (input,), dim, axis, sequential, groups, dtype=dtype, out=out, mask=mask,
        resets=resets, offsets=offsets, initial=initial, include_initial=include_initial,
        exclusive=exclusive, reverse=reverse, accumulate=accumulate, config=config, carry=carry,
        return_carry=return_carry,
    )
    return _with_carry(*results) if return_carry else results[0]


@_with_options
def cummax(
    input: Tensor, dim: int = -1, *, out: tuple[Tensor, Tensor] | None = None,
    exclusive: bool = False, reverse: bool = False, initial: Initial = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    groups: Groups | None = None, config: Config | None = None, axis: int | None = None,
    carry: Carry = None, return_carry: bool | str = False, sequential: bool = False,
) -> Any:
    """`y[i] = max(x[0], ..., x[i])` and its last index, like `torch.cummax`.

    NaN wins. The index is -1 where no element is the maximum.

    >>> values, indices = gpuscan.cummax(torch.tensor([1.0, 3.0, 2.0]))
    >>> values.tolist(), indices.tolist()
    ([1.0, 3.0, 3.0], [0, 1, 1])
    """
    results = call(
        "cummax", (input,), dim, axis, sequential, groups, out=out, mask=mask, resets=resets,
        offsets=offsets, initial=initial, include_initial=include_initial, exclusive=exclusive,
        reverse=reverse, accumulate=accumulate, config=config, carry=carry,
        return_carry=return_carry,
    )
    pair = torch.return_types.cummax(results[:2])
    return _with_carry(pair, results[-1]) if return_carry else pair


@_with_options
def cummin(
    input: Tensor, dim: int = -1, *, out: tuple[Tensor, Tensor] | None = None,
    exclusive: bool = False, reverse: bool = False, initial: Initial = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    groups: Groups | None = None, config: Config | None = None, axis: int | None = None,
    carry: Carry = None, return_carry: bool | str = False, sequential: bool = False,
) -> Any:
    """`y[i] = min(x[0], ..., x[i])` and its last index, like `torch.cummin`.

    NaN wins. The index is -1 where no element is the minimum.

    >>> values, indices = gpuscan.cummin(torch.tensor([3.0, 1.0, 2.0]))
    >>> values.tolist(), indices.tolist()
    ([3.0, 1.0, 1.0], [0, 1, 1])
    """
    results = call(
        "cummin", (input,), dim, axis, sequential, groups, out=out, mask=mask, resets=resets,
        offsets=offsets, initial=initial, include_initial=include_initial, exclusive=exclusive,
        reverse=reverse, accumulate=accumulate, config=config, carry=carry,
        return_carry=return_carry,
    )
    pair = torch.return_types.cummin(results[:2])
    return _with_carry(pair, results[-1]) if return_carry else pair


@_with_options
def linear_recurrence(
    a: Tensor | complex, b: Tensor, dim: int = -1, *, out: Tensor | None = None,
    exclusive: bool = False, reverse: bool = False, initial: Initial = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    groups: Groups | None = None, config: Config | None = None, axis: int | None = None,
    carry: Carry = None, return_carry: bool | str = False, sequential: bool = False,
) -> Any:
    """`h[t] = a[t] * h[t-1] + b[t]` along `dim`, from `initial` or 0.

    `a` is a number, or broadcasts against `b`. A masked step carries the state on.

    >>> gpuscan.linear_recurrence(0.5, torch.tensor([4.0, 0.0, 1.0])).tolist()
    [4.0, 2.0, 2.0]
    """
    results = call(
        "recurrence", (a, b), dim, axis, sequential, groups, out=out, mask=mask, resets=resets,
        offsets=offsets, initial=initial, include_initial=include_initial, exclusive=exclusive,
        reverse=reverse, accumulate=accumulate, config=config, carry=carry,
        return_carry=return_carry,
    )
    return _with_carry(*results) if return_carry else results[0]


@_with_options
def scan(
    input: Any, op: Operator | Loop, dim: int = -1, *,
    exclusive: bool = False, reverse: bool = False, initial: Any = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    groups: Groups | None = None, config: Config | None = None, axis: int | None = None,
    carry: Any = None, return_carry: bool | str = False, sequential: bool = False,
) -> Any:
    """Runs your own `Loop` or `Operator` along `dim`, on a tensor or a tuple of them.

    A loop gives the outputs of its steps. An operator gives `y[i] = combine(x[0], ..., x[i])`, or
    what its `finish` makes of that. States, `initial` and carries are nested as a loop's initial
    state or an operator's identity is; for an operator without a `lift`, so is `input`.

    >>> either = gpuscan.Operator(lambda p, q: p + q - p * q, identity=0)
    >>> gpuscan.scan(torch.tensor([0.5, 0.5, 0.5]), either).tolist()
    [0.5, 0.75, 0.875]
    """
    operator, input, structure = operator_form(op, input, reduce=False)
    if not op.state.is_flat:
        initial, carry = op.state.flatten(initial, "initial"), op.state.flatten(carry, "carry")
    results = call(
        operator, input, dim, axis, sequential or op.runs_in_order, groups, mask=mask,
        resets=resets, offsets=offsets, initial=initial, include_initial=include_initial,
        exclusive=exclusive, reverse=reverse, accumulate=accumulate, config=config, carry=carry,
        return_carry=return_carry,
    )
    if not return_carry:
        return structure.unflatten(results)
    return structure.unflatten(results[:-1]), op.state.unflatten(results[-1])
