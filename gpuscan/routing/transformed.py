"""Calls that torch is compiling, tracing or transforming, or whose tensors are not plain."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _torch, backends, gradients, library
from ..calls.context import is_plain, needs_gradient
from ..calls.request import Operands, Request, Results, Run, flat, gathered, roles_of


def run(request: Request, operands: Operands, run_backward: Run) -> Results:
    wanted = needs_gradient((*operands.inputs, *operands.initial))
    if wanted:
        gradients.rule_for(request.operator)  # refuses now, and not in the backward pass
    if torch.compiler.is_compiling() or _torch.is_tracing():
        return library.run(request, operands)
    if wanted or _torch.is_transforming():
        call = gradients.Call(request, roles_of(operands), run_backward)
        return _Differentiable.apply(call, *flat(operands))
    with torch.no_grad():
        return library.run(request, operands)


class _Differentiable(torch.autograd.Function):
    """The registered operator has the same gradient, but is slower and closed to torch.func."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: gradients.Call, *tensors: Tensor) -> Results:
        operands = gathered(call.roles, tensors)
        if is_plain(tensors):
            return backends.plan_for(call.request, operands)(operands)
        return library.run(call.request, operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        call, *tensors = inputs
        call.save(ctx, tensors, output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _, *wanted = ctx.needs_input_grad
        return None, *gradients.backward(ctx, grads[0], wanted)

    jvp = staticmethod(gradients.refuse_forward_mode)
