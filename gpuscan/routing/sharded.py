"""A call whose `dim` is split among the ranks of a process group, in rank order.

Each rank totals its shard, one all-gather exchanges the totals, and each rank scans from its carry.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch, operators
from ..calls.problem import input_shape
from ..calls.request import Operands, Request, Results, Run, kind_of, replace, resolved_dims
from ..operators import rewrites, texts
from ..operators.segmented import Flags, Segmenting, segmented
from .carry import with_dim
from .kinds import Kinds, flag_dtypes, formula_of_kinds, kinds_of


def can_shard(request: Request, operands: Operands) -> bool:
    """Whether a shard's total is an element that the same operator can combine."""
    if operands.offsets is not None or request.include_initial or request.return_carry:
        return False
    if texts.is_formula(request.operator):  # it may ask where a line begins
        return False
    if texts.uses_position(request.operator):
        return False
    return kind_of(request) in operators.traits_of(request.operator).shards


def _gather(group: Any, tensors: Results) -> Results:
    """Every rank's copy of each tensor, stacked; all of them travel as one message."""
    # Wide types first keeps each part aligned.
    order = sorted(range(len(tensors)), key=lambda n: -tensors[n].itemsize)
    dense = [tensors[n].flatten().clone(memory_format=torch.contiguous_format) for n in order]
    sent = torch.cat([tensor.view(torch.uint8) for tensor in dense])
    received = [torch.empty_like(sent) for _ in range(dist.get_world_size(group))]
    if sent.numel():
        dist.all_gather(received, sent, group=group)
    by_rank = [message.split([tensors[n].nbytes for n in order]) for message in received]
    return tuple(
        torch.stack([parts[order.index(n)].view(like.dtype).view(like.shape) for parts in by_rank])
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
        wanted = [grad for grad in grads if grad.is_floating_point()]
        summed = torch.stack([grad.to(torch.float64) for grad in wanted])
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
@_torch.cached
def _step_texts(
    request: tuple[Any, ...], inputs: Kinds, initial: Kinds, flags: tuple[Any, ...]
) -> tuple[str, ...]:
    formula = formula_of_kinds(request, inputs, initial)
    if flags:
        options = Segmenting(Flags(*flags), exclusive=Request(*request).exclusive)
        formula = segmented(formula, options, of_restarts=formula)
    formula = rewrites.simplified(formula)
    unstarted = formula._replace(initials=(), start=())
    steps = (
        rewrites.giving_states(unstarted),
        rewrites.taking_states(rewrites.giving_states(formula)),
        rewrites.starting_from_state(formula),
        rewrites.taking_states(unstarted),
    )
    return tuple([step.to_text() for step in steps])


def _steps(request: Request, operands: Operands) -> _Steps:
    flags = () if operands.resets is None else flag_dtypes((operands.mask, operands.resets))
    kinds = kinds_of(operands.inputs), kinds_of(operands.initial)
    return _Steps(*_step_texts(tuple(request), *kinds, flags))


def _totals(request: Request, steps: _Steps, operands: Operands, run: Run) -> Results:
    """The shard's state."""
    return run(replace(request, operator=steps.totals, reduce=True, exclusive=False), operands)


def reduce(
    request: Request, operands: Operands, group: Any, run: Run, *, is_replicated: bool = False
) -> Results:
    steps = _steps(request, operands)
    totals = _Exchange.apply(group, is_replicated, *_totals(request, steps, operands, run))
    return run(Request(steps.joined, (0,), reduce=True), Operands(totals))


def scan(request: Request, operands: Operands, group: Any, run: Run) -> Results:
    steps, inputs, initial = _steps(request, operands), operands.inputs, operands.initial
    mask, resets = operands.mask, operands.resets
    if resets is not None:  # then they are inputs of the operator, and a carry stops at the first
        rank = len(input_shape(request.operator, inputs))
        segment_start = with_dim(request, initial, resolved_dims(request.dims, rank)[0], rank)
        inputs = (
            *[flags for flags in (mask, resets) if flags is not None],
            *segment_start,
            *inputs,
        )
        mask = None
    totals = _Exchange.apply(group, False, *_totals(request, steps, Operands(inputs, mask), run))
    across = Request(steps.carries, (0,), exclusive=True, reverse=request.reverse)
    carries = run(across, Operands(totals, initial=initial))
    carry = tuple([carry[dist.get_rank(group)] for carry in carries])
    return run(replace(request, operator=steps.continued), Operands(inputs, mask, initial=carry))
