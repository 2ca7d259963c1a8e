"""Calls that need a gradient, or that torch is tracing or transforming."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import backends, gradients, library, operators
from .call import Operands, Request, Results, is_plain, needs_gradient


def run(request: Request, operands: Operands) -> Results:
    wanted = needs_gradient((*operands.inputs, *operands.initial))
    if wanted and not operators.is_built_in(request.operator):
        raise RuntimeError(
            "a custom Operator has no gradient; .detach() its inputs, or wrap the call in your own "
            "torch.autograd.Function"
        )
    if torch.compiler.is_compiling():
        return library.run(request, operands)
    if wanted or torch._C._are_functorch_transforms_active():
        return _Differentiable.apply(_Opaque(request, len(operands.inputs)), *operands.flat())
    with torch.no_grad():
        return _forward(request, operands)


def _forward(request: Request, operands: Operands) -> Results:
    return (backends.execute if is_plain(operands.flat()) else library.run)(request, operands)


class _Opaque:
    """Keeps torch.func from taking the request apart as a tuple."""

    def __init__(self, request: Request, inputs: int) -> None:
        self.request, self.inputs = request, inputs


class _Differentiable(torch.autograd.Function):
    """The registered operator has the same gradient, but is slower and closed to torch.func."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Opaque, *flat: Tensor | None) -> Results:
        return _forward(call.request, Operands.from_flat(flat, call.inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        call, *flat = inputs
        gradients.save(ctx, call.request, Operands.from_flat(flat, call.inputs), output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[4:]  # past the call, offsets, mask and resets
        return (None,) * 4 + gradients.backward(ctx, grads[0], wanted, run)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Results:
        raise NotImplementedError("gpuscan has no forward-mode derivatives; use vjp or jacrev")
