"""A call whose `dim` is split among the ranks of a process group, in rank order.

Each rank totals its shard, one all-gather exchanges the totals, and each rank scans from its carry.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch, operators
from ..calls.problem import broadcast, formula_of, leading
from ..calls.request import (
    Operands,
    Request,
    Results,
    Run,
    changed,
    flat,
    gathered,
    kind_of,
    resolved_dims,
    roles_of,
)
from ..operators import rewrites, texts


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


class _Steps(NamedTuple):
    """The operator's texts for the steps of a sharded call, between which whole states travel."""

    totals: str  # from inputs to a state
    carries: str  # from states and initial values to states
    continued: str  # from inputs and a state to results
    joined: str  # from states to results


@_torch.constant_under_compile
def _step_texts(request: tuple[Any, ...], roles: tuple[str, ...], kinds: Any) -> tuple[str, ...]:
    tensors = [torch.empty((1,) * rank, dtype=dtype, device="meta") for rank, dtype in kinds]
    formula = rewrites.simplified(formula_of(Request(*request), gathered(roles, tensors)))
    unstarted = formula._replace(initials=(), start=())
    steps = (
        rewrites.giving_states(unstarted),
        rewrites.taking_states(rewrites.giving_states(formula)),
        rewrites.starting_from_state(formula),
        rewrites.taking_states(unstarted),
    )
    return tuple([each.to_text() for each in steps])


def _steps(request: Request, operands: Operands) -> _Steps:
    kinds = tuple([(each.ndim, each.dtype) for each in flat(operands)])
    return _Steps(*_step_texts(tuple(request), roles_of(operands), kinds))


def _totals(request: Request, steps: _Steps, operands: Operands, run: Run) -> Results:
    """The shard's state."""
    total = changed(request, operator=steps.totals, reduce=True, exclusive=False)
    return run(total, Operands(operands.inputs, operands.mask))


def reduce(
    request: Request, operands: Operands, group: Any, run: Run, is_replicated: bool = False
) -> Results:
    steps = _steps(request, operands)
    totals = _Exchange.apply(group, is_replicated, *_totals(request, steps, operands, run))
    return run(Request(steps.joined, (0,), True), Operands(totals))


def scan(request: Request, operands: Operands, group: Any, run: Run) -> Results:
    steps, rank = _steps(request, operands), dist.get_rank(group)
    inputs, mask, resets, _, initial, _ = operands
    across = Request(steps.carries, (0,), exclusive=True, reverse=request.reverse)
    onward = changed(request, operator=steps.continued)
    if resets is None:
        totals = _Exchange.apply(group, False, *_totals(request, steps, operands, run))
        carry = tuple(each[rank] for each in run(across, Operands(totals, initial=initial)))
        return run(onward, operands._replace(initial=carry))

    # The carry reaches only the shard's first segment, and only its last one is handed on.
    trailing = texts.trailing_dims(request.operator)[0]
    shape = broadcast([leading("an input", x.shape, own) for x, own in zip(inputs, trailing)])
    (dim,) = resolved_dims(request.dims, len(shape))
    flags = resets.bool()[(None,) * (len(shape) - resets.ndim)]
    flags = flags.expand([size if d == dim else -1 for d, size in enumerate(shape)])
    any_flag = Request("sum", (dim,), dtype=torch.bool)
    since_reset = run(changed(any_flag, reverse=request.reverse), Operands((flags,)))[0]
    until_reset = run(
        changed(any_flag, reverse=not request.reverse, exclusive=True), Operands((flags,))
    )[0]

    def without(dropped: Tensor) -> Tensor:
        return ~dropped if mask is None else mask.bool() & ~dropped

    last_segment = inputs
    if operators.traits_of(request.operator).first_input_is_a_gate and not initial:
        # The slope at a reset multiplies nothing, so it must not reach the total: it may be NaN.
        last_segment = (torch.where(flags, torch.ones_like(inputs[0]), inputs[0]), *inputs[1:])
    own = _totals(request, steps, Operands(last_segment, without(until_reset)), run)
    has_reset = run(changed(any_flag, reduce=True), Operands((flags,)))[0].expand(own[0].shape)
    *totals, restarts = _Exchange.apply(group, False, *own, has_reset)
    restarts[rank] = False  # this shard's own resets come after its carry
    carries = run(across, Operands(tuple(totals), resets=restarts, initial=initial))
    carry = tuple(each[rank] for each in carries)
    continued = run(onward, Operands(inputs, without(since_reset), initial=carry))
    restarted = run(request, operands)
    spread = [since_reset[(..., *[None] * (each.ndim - len(shape)))] for each in restarted]
    return tuple([torch.where(*each) for each in zip(spread, restarted, continued)])
