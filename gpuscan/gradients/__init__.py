"""Backward formulas, written as scans: no division by an input, no sync, linear memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import operators
from ..calls import numbers
from ..calls.problem import surely
from ..calls.request import Operands, Request, Results, Run, gathered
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
    is_own_transpose: bool = False  # with no options, the gradient is the same scan reversed


_EXTREME_SCAN = Rule(scan=scans.extreme, reads_result=True)
_EXTREME = Rule(reduce=reductions.extreme, reads_result=True)
_INDEX = Rule()  # integers have no gradient
RULES = {
    "sum": Rule(scans.sum, reductions.sum, reads_last_input=False, is_own_transpose=True),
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
        self.saves_anything = self.saves_lead or self.saves_result or len(roles) > 1
        self.differentiable = [n for n, role in enumerate(roles) if role in ("inputs", "initial")]
        # The commonest backward pass needs no formula, and costs only one more call.
        self.transpose = None
        is_bare = len(roles) == 1 and request.static_mask is None and not request.include_initial
        if rule.is_own_transpose and is_bare and not request.reduce:
            self.transpose = Request(
                request.operator,
                request.dims,
                exclusive=request.exclusive,
                reverse=not request.reverse,
                accumulate=request.accumulate,
            )

    def save(self, ctx: Any, tensors: Sequence[Tensor], results: Results) -> None:
        ctx.call, ctx.lead_shape = self, tensors[self.lead].shape
        if self.saves_anything:
            saved: list[Tensor | None] = [*tensors, results[-1] if self.saves_result else None]
            if not self.saves_lead:
                saved[self.lead] = None
            ctx.save_for_backward(*saved)


def backward(ctx: Any, grad: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    """One gradient for each of the call's tensors, as `wanted` has one flag.

    Autograd itself casts each to its tensor's dtype.
    """
    call = ctx.call
    if call.transpose:
        return list(call.run(call.transpose, Operands((grad,))))
    request, rule = call.request, rule_for(call.request.operator)
    formula = rule.reduce if request.reduce else rule.scan
    if formula is None:
        raise RuntimeError(f"this use of {request.operator} has no gradient; .detach() its inputs")
    *tensors, result = ctx.saved_tensors if call.saves_anything else (None, None)
    if not call.saves_lead:  # only its shape is read
        tensors[call.lead] = _shaped(ctx.lead_shape, grad)
    operands = gathered(call.roles, tensors)
    if len(tensors) > 1:
        operands = numbers.on_one_device(operands)
    forward = Forward(request, operands, result, grad.dtype, call.run)
    found = formula(forward, at_least_1d(grad), [wanted[n] for n in call.differentiable])
    gradients: list[Tensor | None] = [None] * len(tensors)
    for n, each in zip(call.differentiable, found):
        if wanted[n] and each is not None:
            shape = tensors[n].shape
            gradients[n] = each if _is_same(each.shape, shape) else each.sum_to_size(shape)
    return gradients


def _is_same(shape: torch.Size, other: torch.Size) -> bool:
    return len(shape) == len(other) and all([surely(a == b) for a, b in zip(shape, other)])


def _shaped(shape: torch.Size, like: Tensor) -> Tensor:
    if _is_same(like.shape, shape):
        return like
    return torch.empty_strided(shape, [0] * len(shape), dtype=like.dtype, device=like.device)
