"""Backward formulas, written as scans: no division by an input, no sync, linear memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import operators
from ..calls import numbers
from ..calls.request import Request, Results, Run, gathered
from . import reductions, scans
from .forward import Forward, at_least_1d

# From the forward call, the result's gradient and which gradients are wanted, to those of the
# inputs and then of `initial`.
Backward = Callable[[Forward, Tensor, Sequence[bool]], list[Tensor | None]]


class Rule(NamedTuple):
    scan: Backward | None = None
    reduce: Backward | None = None
    # What is not read need not be saved, so it can be freed or changed in place.
    reads_last_input: bool = True
    reads_result: bool = False


_EXTREME_SCAN = Rule(scan=scans.extreme, reads_result=True)
_EXTREME = Rule(reduce=reductions.extreme, reads_result=True)
_INDEX = Rule()  # integers have no gradient
RULES = {
    "sum": Rule(scans.sum, reductions.sum, reads_last_input=False),
    "prod": Rule(scans.prod, reductions.prod),
    "mean": Rule(reduce=reductions.mean, reads_last_input=False),
    "logsumexp": Rule(scans.logsumexp, reductions.logsumexp),
    "recurrence": Rule(
        scans.recurrence, reductions.recurrence, reads_last_input=False, reads_result=True
    ),
    "cummax": _EXTREME_SCAN,
    "cummin": _EXTREME_SCAN,
    "amax": _EXTREME,
    "amin": _EXTREME,
    "argmax": _INDEX,
    "argmin": _INDEX,
}


def rule_for(operator: str) -> Rule:
    if operator not in RULES:
        traits = operators.traits_of(operator)
        raise RuntimeError(
            f"{'a custom Operator' if traits.is_custom else traits.name} has no gradient; "
            ".detach() its inputs, or wrap the call in your own torch.autograd.Function"
        )
    return RULES[operator]


def refuse_forward_mode(ctx: Any, *tangents: Tensor) -> Results:
    raise NotImplementedError("gpuscan has no forward-mode derivatives; use vjp or jacrev")


class Call:
    """A call without its tensors. It is no tuple, which torch.func would take apart."""

    def __init__(self, request: Request, roles: tuple[str, ...], run: Run) -> None:
        self.run = run  # makes the calls of the backward pass
        self.request, self.roles, self.lead = request, roles, roles.count("inputs") - 1
        rule = RULES.get(request.operator, Rule())
        # A reduction of several inputs scans them again.
        self.saves_lead = rule.reads_last_input or (request.reduce and self.lead > 0)
        self.saves_result = rule.reads_result
        self.differentiable = [n for n, role in enumerate(roles) if role in ("inputs", "initial")]

    def save(self, ctx: Any, tensors: Sequence[Tensor], results: Results) -> None:
        saved: list[Tensor | None] = [*tensors, results[-1] if self.saves_result else None]
        lead = tensors[self.lead]
        if not self.saves_lead:
            saved[self.lead] = None
        ctx.call, ctx.lead, ctx.result_dtype = self, (lead.shape, lead.dtype), results[0].dtype
        ctx.save_for_backward(*saved)


def backward(ctx: Any, grad: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    """One gradient for each of the call's tensors, as `wanted` has one flag."""
    call, (*tensors, result) = ctx.call, ctx.saved_tensors
    request, rule = call.request, rule_for(call.request.operator)
    formula = rule.reduce if request.reduce else rule.scan
    if formula is None:
        raise RuntimeError(f"this use of {request.operator} has no gradient; .detach() its inputs")
    kinds = [ctx.lead if each is None else (each.shape, each.dtype) for each in tensors]
    if not call.saves_lead:  # a stand-in of the same shape and dtype
        shape, dtype = ctx.lead
        tensors[call.lead] = torch.empty_strided(
            shape, [0] * len(shape), dtype=dtype, device=grad.device
        )
    operands = gathered(call.roles, tensors)
    if len(tensors) > 1:
        operands = numbers.on_one_device(operands)
    forward = Forward(request, operands, result, ctx.result_dtype, call.run)
    found = formula(forward, at_least_1d(grad), [wanted[n] for n in call.differentiable])
    gradients: list[Tensor | None] = [None] * len(tensors)
    for n, each in zip(call.differentiable, found):
        if wanted[n] and each is not None:
            shape, dtype = kinds[n]
            gradients[n] = each.sum_to_size(shape).to(dtype)
    return gradients
