"""A call whose `dim` is split among the ranks of a process group, in rank order.

Each rank totals its shard, one all-gather exchanges the totals, and each rank scans from its carry.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import operators
from ..calls.problem import Problem, describe
from ..calls.request import Operands, Request, Results, Run, changed, kind_of


def can_shard(request: Request, operands: Operands) -> bool:
    """Whether a shard's total is an element that the same operator can combine."""
    if operands.offsets is not None or request.include_initial:
        return False
    return kind_of(request) in operators.traits_of(request.operator).shards


def _gather(group: Any, tensors: Results) -> Results:
    """Every rank's copy of each tensor, stacked; all of them travel as one message."""
    # Wide types first keeps each part aligned.
    order = sorted(range(len(tensors)), key=lambda n: -tensors[n].itemsize)
    dense = [tensors[n].flatten().clone(memory_format=torch.contiguous_format) for n in order]
    sent = torch.cat([each.view(torch.uint8) for each in dense])
    received = [torch.empty_like(sent) for _ in range(dist.get_world_size(group))]
    if sent.numel():
        dist.all_gather(received, sent, group=group)
    pieces = [each.split([tensors[n].nbytes for n in order]) for each in received]
    return tuple(
        torch.stack([parts[order.index(n)].view(like.dtype).view(like.shape) for parts in pieces])
        for n, like in enumerate(tensors)
    )


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Any, is_replicated: bool, *totals: Tensor) -> Results:
        ctx.group, ctx.is_replicated = group, is_replicated
        return _gather(group, totals)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # Every rank's loss depends on this rank's total, unless they are all one and the same loss.
        wanted = [each for each in grads if each.is_floating_point()]
        summed = torch.stack([each.to(torch.float64) for each in wanted])
        if not ctx.is_replicated and summed.numel():
            dist.all_reduce(summed, group=ctx.group)
        own = iter(summed[:, dist.get_rank(ctx.group)])
        return (
            None,
            None,
            *(next(own).to(g.dtype) if g.is_floating_point() else None for g in grads),
        )


def _totals(problem: Problem, operands: Operands, run: Run) -> Results:
    """The shard as one element of the same scan, in the dtype of the running state."""
    request = problem.request
    inputs = tuple(each.to(cast) for each, cast in zip(operands.inputs, problem.cast_dtypes))
    total = changed(request, reduce=True, exclusive=False, dtype=problem.field_dtypes[0])
    if problem.formula.is_custom and len(set(problem.field_dtypes)) > 1:
        inputs = tuple(each.to(state) for each, state in zip(inputs, problem.field_dtypes))
        total = changed(total, dtype=None)
    totals = run(total, Operands(inputs, operands.mask))
    if problem.formula.slope_total:
        slopes = Operands((inputs[0].expand(problem.shape),), operands.mask)
        totals = run(changed(total, operator=problem.formula.slope_total), slopes) + totals
    return totals


def reduce(
    request: Request, operands: Operands, group: Any, run: Run, is_replicated: bool = False
) -> Results:
    problem = describe(request, operands)
    totals = _Exchange.apply(group, is_replicated, *_totals(problem, operands, run))
    (result,) = run(Request(request.operator, (0,), True, dtype=totals[0].dtype), Operands(totals))
    return (result.to(problem.result_dtypes[0]),)


def scan(request: Request, operands: Operands, group: Any, run: Run) -> Results:
    problem = describe(request, operands)
    (dim,), rank = problem.dims, dist.get_rank(group)
    inputs, mask, resets, initial = (
        operands.inputs,
        operands.mask,
        operands.resets,
        operands.initial,
    )
    across = Request(request.operator, (0,), exclusive=True, reverse=request.reverse)
    if problem.formula.integers == "widen":
        across = changed(across, dtype=problem.field_dtypes[0])  # already promoted
    if resets is None:
        totals = _Exchange.apply(group, False, *_totals(problem, operands, run))
        carry = tuple(each[rank] for each in run(across, Operands(totals, initial=initial)))
        return run(request, operands._replace(initial=carry))

    # The carry reaches only the shard's first segment, and only its last one is handed on.
    flags = resets.bool()[(None,) * (len(problem.shape) - resets.ndim)]
    flags = flags.expand([size if d == dim else -1 for d, size in enumerate(problem.shape)])
    any_flag = Request("sum", (dim,), dtype=torch.bool)
    since_reset = run(changed(any_flag, reverse=request.reverse), Operands((flags,)))[0]
    until_reset = run(
        changed(any_flag, reverse=not request.reverse, exclusive=True), Operands((flags,))
    )[0]

    def without(dropped: Tensor) -> Tensor:
        return ~dropped if mask is None else mask.bool() & ~dropped

    last_segment = inputs
    if problem.formula.slope_total and not initial:
        # The slope at a reset multiplies nothing, so it must not reach the total: it may be NaN.
        last_segment = (torch.where(flags, torch.ones_like(inputs[0]), inputs[0]), *inputs[1:])
    own = _totals(problem, Operands(last_segment, without(until_reset)), run)
    has_reset = run(changed(any_flag, reduce=True), Operands((flags,)))[0].expand(own[0].shape)
    *gathered, restarts = _Exchange.apply(group, False, *own, has_reset)
    restarts[rank] = False  # this shard's own resets come after its carry
    carries = run(across, Operands(tuple(gathered), resets=restarts, initial=initial))
    carry = tuple(each[rank] for each in carries)
    continued = run(request, Operands(inputs, without(since_reset), initial=carry))
    restarted = run(request, operands)
    return tuple(torch.where(since_reset, *pair) for pair in zip(restarted, continued))
