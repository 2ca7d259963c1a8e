"""Gradients for plain eager calls, attached to results that a kernel has already made."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch, gradients
from ..calls.request import Operands, Request, Results, Run, roles_of


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: gradients.Call, results: Results, *tensors: Tensor) -> Results:
        call.save(ctx, tensors, results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _, _, *wanted = ctx.needs_input_grad
        return None, None, *gradients.backward(ctx, grads[0], wanted)

    jvp = staticmethod(gradients.refuse_forward_mode)


_apply = _torch.bare_apply(_Attached)


def attacher(request: Request, operands: Operands, run: Run) -> Callable[..., Results]:
    """A function from the results and the call's tensors to results that have a gradient."""
    return functools.partial(_apply, gradients.Call(request, roles_of(operands), run))
