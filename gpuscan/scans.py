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
- `offsets`: 1-D segment boundaries along `dim`, from 0 to its length.
- `carry` and `return_carry`: continue from the state that an earlier call returned.
- `accumulate`: the dtype of the running state; float32 for 16-bit floats unless given.
- `config`: a `Config` that overrides the per-GPU choice.
- `axis`: another name for `dim`, as in torch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import profiling
from .calls import arguments, numbers
from .calls.arguments import Initial, Mask
from .calls.problem import surely
from .calls.request import Operands, Request, Results
from .config import Config
from .docstrings import with_options
from .operators import Operator, texts
from .routing import carry as carrying
from .routing import dispatch
from .routing import out as out_rules

Carry = Initial | tuple[Initial, ...]
_with_options = with_options(__doc__)

# Every function spells out the options, so that editors show them and calls stay cheap.
# fmt: off


def _parse(
    given: Any, mask: Mask, resets: Tensor | None, offsets: Tensor | None, initial: Any,
    if_empty: None, out: Any, operator: str, dim: int, axis: int | None, dtype: torch.dtype | None,
    exclusive: bool, reverse: bool, include_initial: bool, accumulate: torch.dtype | None,
    config: Config | None, return_carry: bool = False,
) -> tuple[Request, Operands]:
    inputs, dtype = arguments.inputs(operator, given, accumulate), arguments.dtype(dtype)
    tensor_mask, static_mask = arguments.mask(mask)
    request = Request(
        operator, (arguments.dim(arguments.either("dim", dim, -1, "axis", axis)),),
        exclusive=bool(exclusive), reverse=bool(reverse), include_initial=bool(include_initial),
        dtype=dtype, accumulate=accumulate, static_mask=static_mask, return_carry=return_carry,
        **arguments.config(config),
    )
    operands = Operands(
        inputs, tensor_mask, arguments.optional_tensor(resets, "resets"),
        arguments.optional_tensor(offsets, "offsets"),
        numbers.initial(initial, operator, inputs, dtype, accumulate),
    )
    return request, operands


_scan = dispatch.repeatable(_parse, lambda operator: texts.function_name(operator, reduce=False))


def _with_carry(carry: Carry, return_carry: bool, given: tuple[Any, ...]) -> Results:
    """`given` is what `_parse` takes."""
    inputs, mask, resets, offsets, initial, _, out, operator, *options = given
    _, _, _, exclusive, _, include_initial, _, _ = options
    lead = inputs[-1] if isinstance(inputs, (tuple, list)) and inputs else inputs
    lead = arguments.tensor(lead, "input")
    if lead.is_nested:
        raise ValueError("carry does not go with a jagged tensor; pass its .values() and offsets=")
    # Without segments, a carry is an initial value, and a kernel's last state is the next one.
    is_simple = not return_carry or (out is None and not (exclusive or include_initial))
    if is_simple and resets is None and offsets is None and not surely(lead.numel() == 0):
        front = initial if carry is None else carry
        return _scan(inputs, mask, None, None, front, None, out, operator, *options, return_carry)
    request, operands = _parse(*given, return_carry)  # type: ignore[call-arg]
    out = () if out is None else arguments.tensors(out, "out")
    request = dispatch.with_dtype(request, operands, out)
    front = numbers.initial(carry, operator, operands.inputs, request.dtype, request.accumulate)
    with profiling.event(texts.function_name(operator, False)):
        results = carrying.scan(request, operands, dispatch.run, front or None)
    shown = len(results) - return_carry * len(texts.trailing_dims(operator)[1])
    return out_rules.copy(results[:shown], out) + results[shown:] if out else results


def _call(form: Callable[[Any], Any], carry: Carry, return_carry: bool, *given: Any) -> Any:
    """`form` makes what the caller gets of the results."""
    if carry is None and not return_carry:
        return form(_scan(*given))
    results = _with_carry(carry, bool(return_carry), given)
    if not return_carry:
        return form(results)
    operator, dim, axis = given[7:10]
    dim, trailing = arguments.dim(dim if axis is None else axis), texts.trailing_dims(operator)[1]
    shown = len(results) - len(trailing)
    state = [x.squeeze(dim - len(own) * (dim < 0)) for x, own in zip(results[shown:], trailing)]
    return form(results[:shown]), state[0] if len(state) == 1 else tuple(state)


def _only(results: Results) -> Tensor:
    return results[0]


@_with_options
def cumsum(
    input: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None, out: Tensor | None = None,
    exclusive: bool = False, reverse: bool = False, initial: Initial = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: int | None = None,
    carry: Carry = None, return_carry: bool = False,
) -> Any:
    """`y[i] = x[0] + ... + x[i]` along `dim`, like `torch.cumsum`.

    >>> x = torch.tensor([1.0, 2.0, 3.0, 4.0])
    >>> gpuscan.cumsum(x).tolist()
    [1.0, 3.0, 6.0, 10.0]
    >>> gpuscan.cumsum(x, exclusive=True, offsets=torch.tensor([0, 2, 4])).tolist()
    [0.0, 1.0, 0.0, 3.0]
    """
    return _call(_only, carry, return_carry, (input,), mask, resets, offsets, initial, None, out,
                 "sum", dim, axis, dtype, exclusive, reverse, include_initial, accumulate,
                 config)


@_with_options
def cumprod(
    input: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None, out: Tensor | None = None,
    exclusive: bool = False, reverse: bool = False, initial: Initial = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: int | None = None,
    carry: Carry = None, return_carry: bool = False,
) -> Any:
    """`y[i] = x[0] * ... * x[i]` along `dim`, like `torch.cumprod`.

    >>> gpuscan.cumprod(torch.tensor([2.0, 3.0, 4.0]), reverse=True).tolist()
    [24.0, 12.0, 4.0]
    """
    return _call(_only, carry, return_carry, (input,), mask, resets, offsets, initial, None, out,
                 "prod", dim, axis, dtype, exclusive, reverse, include_initial, accumulate,
                 config)


@_with_options
def logcumsumexp(
    input: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None, out: Tensor | None = None,
    exclusive: bool = False, reverse: bool = False, initial: Initial = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: int | None = None,
    carry: Carry = None, return_carry: bool = False,
) -> Any:
    """`y[i] = log(exp(x[0]) + ... + exp(x[i]))` without overflow, like `torch.logcumsumexp`.

    >>> gpuscan.logcumsumexp(torch.tensor([1000.0, 1000.0])) - 1000
    tensor([0.0000, 0.6932])
    """
    return _call(_only, carry, return_carry, (input,), mask, resets, offsets, initial, None, out,
                 "logsumexp", dim, axis, dtype, exclusive, reverse, include_initial, accumulate,
                 config)


@_with_options
def cummax(
    input: Tensor, dim: int = -1, *, out: tuple[Tensor, Tensor] | None = None,
    exclusive: bool = False, reverse: bool = False, initial: Initial = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: int | None = None,
    carry: Carry = None, return_carry: bool = False,
) -> Any:
    """`y[i] = max(x[0], ..., x[i])` and its last index, like `torch.cummax`.

    NaN wins. The index is -1 where no element is the maximum.

    >>> values, indices = gpuscan.cummax(torch.tensor([1.0, 3.0, 2.0]))
    >>> values.tolist(), indices.tolist()
    ([1.0, 3.0, 3.0], [0, 1, 1])
    """
    return _call(torch.return_types.cummax, carry, return_carry, (input,), mask, resets, offsets,
                 initial, None, out, "cummax", dim, axis, None, exclusive, reverse, include_initial,
                 accumulate, config)


@_with_options
def cummin(
    input: Tensor, dim: int = -1, *, out: tuple[Tensor, Tensor] | None = None,
    exclusive: bool = False, reverse: bool = False, initial: Initial = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: int | None = None,
    carry: Carry = None, return_carry: bool = False,
) -> Any:
    """`y[i] = min(x[0], ..., x[i])` and its last index, like `torch.cummin`.

    NaN wins. The index is -1 where no element is the minimum.

    >>> values, indices = gpuscan.cummin(torch.tensor([3.0, 1.0, 2.0]))
    >>> values.tolist(), indices.tolist()
    ([3.0, 1.0, 1.0], [0, 1, 1])
    """
    return _call(torch.return_types.cummin, carry, return_carry, (input,), mask, resets, offsets,
                 initial, None, out, "cummin", dim, axis, None, exclusive, reverse, include_initial,
                 accumulate, config)


@_with_options
def linear_recurrence(
    a: Tensor | complex, b: Tensor, dim: int = -1, *, out: Tensor | None = None,
    exclusive: bool = False, reverse: bool = False, initial: Initial = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: int | None = None,
    carry: Carry = None, return_carry: bool = False,
) -> Any:
    """`h[t] = a[t] * h[t-1] + b[t]` along `dim`, from `initial` or 0.

    `a` is a number, or broadcasts against `b`. A masked step carries the state on.

    >>> gpuscan.linear_recurrence(0.5, torch.tensor([4.0, 0.0, 1.0])).tolist()
    [4.0, 2.0, 2.0]
    """
    return _call(_only, carry, return_carry, (a, b), mask, resets, offsets, initial, None, out,
                 "recurrence", dim, axis, None, exclusive, reverse, include_initial, accumulate,
                 config)


@_with_options
def scan(
    input: Tensor | tuple[Tensor, ...], op: Operator, dim: int = -1, *,
    exclusive: bool = False, reverse: bool = False, initial: Initial | tuple[Initial, ...] = None,
    include_initial: bool = False, mask: Mask = None, resets: Tensor | None = None,
    offsets: Tensor | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None, axis: int | None = None,
    carry: Carry = None, return_carry: bool = False,
) -> Any:
    """`y[i] = combine(x[0], ..., x[i])` for your own `Operator`, on a tensor or a tuple of them.

    Returns what its `finish` returns, or else the states: a tensor or a tuple.

    >>> either = gpuscan.Operator(lambda p, q: p + q - p * q, identity=0)
    >>> gpuscan.scan(torch.tensor([0.5, 0.5, 0.5]), either).tolist()
    [0.5, 0.75, 0.875]
    """
    operator, is_tuple = arguments.operator_form(op, input, False)
    found = _call(tuple if is_tuple else _only, carry, return_carry, input, mask, resets, offsets,
                  initial, None, None, operator, dim, axis, None, exclusive, reverse,
                  include_initial, accumulate, config)
    if return_carry and isinstance(op.identity, (tuple, list)) and len(op.identity) == 1:
        return found[0], (found[1],)
    return found
