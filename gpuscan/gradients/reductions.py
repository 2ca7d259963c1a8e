"""Gradients of reductions: the result's gradient, spread over its elements and weighted."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..calls.request import Operands
from . import scans
from .forward import Forward, softmax_weight


def _spread(call: Forward, reduced: Tensor) -> Tensor:
    """Gives each element the value of the result it went into."""
    offsets, dim = call.operands.offsets, call.dims[0]
    if offsets is None:
        shape = [1 if dim in call.dims else size for dim, size in enumerate(call.shape)]
        return reduced.reshape(shape).expand(call.shape)
    positions = torch.arange(call.shape[dim], device=call.device)
    return reduced.index_select(
        dim, torch.searchsorted(offsets[1:-1].contiguous(), positions, right=True)
    )


def _count(call: Forward, flags: Tensor) -> Tensor:
    operands = Operands((flags.expand(call.shape),), offsets=call.operands.offsets)
    return call.run("sum", operands, reduce=True, accumulate=None).clamp(min=1)


def _product_of_the_others(call: Forward) -> Tensor:
    last = tuple(range(-len(call.dims), 0))
    moved = call.kept(call.inputs[0], 1).movedim(call.dims, last)
    lines = Operands((moved.flatten(last[0]),), offsets=call.operands.offsets)
    before, after = (
        call.run("prod", lines, dims=(-1,), exclusive=True, reverse=reverse, dtype=call.wide)
        for reverse in (False, True)
    )
    return (before * after).reshape(moved.shape).movedim(last, call.dims)


def _rule(of_input: Callable[[Forward, Tensor], Tensor]) -> Callable[..., list[Tensor | None]]:
    return lambda call, grad, wanted: [call.kept(of_input(call, grad))]


sum = _rule(_spread)


@_rule
def mean(call: Forward, grad: Tensor) -> Tensor:
    if call.mask is None and call.operands.offsets is None:
        return _spread(call, grad / math.prod([call.shape[dim] for dim in call.dims]))
    count = _count(call, grad.new_ones((), dtype=torch.bool) if call.mask is None else call.mask)
    return _spread(call, grad.to(call.wide).reshape(count.shape) / count)


@_rule
def prod(call: Forward, grad: Tensor) -> Tensor:
    return _spread(call, grad) * _product_of_the_others(call)


@_rule
def logsumexp(call: Forward, grad: Tensor) -> Tensor:
    terms = call.kept(call.inputs[0].to(call.wide), -torch.inf)
    total = call.run("logsumexp", Operands((terms,), offsets=call.operands.offsets), reduce=True)
    return _spread(call, grad) * softmax_weight(terms, _spread(call, total))


@_rule
def extreme(call: Forward, grad: Tensor) -> Tensor:
    """Ties share evenly, as in torch."""
    assert call.result is not None
    x = call.inputs[0]
    ties = call.kept((x == _spread(call, call.result)) | x.isnan(), False)
    count = _count(call, ties)
    return torch.where(ties, _spread(call, grad.to(call.wide).reshape(count.shape) / count), 0)


def recurrence(call: Forward, grad: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    return scans.last_of_recurrence(call, _spread(call, grad), wanted)
