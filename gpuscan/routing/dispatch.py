"""Routes a call. Plain eager ones go straight to a plan, since torch's dispatcher is slow."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from .. import _torch, backends, operators
from ..calls import arguments, numbers
from ..calls.context import is_plain, needs_gradient
from ..calls.request import Operands, Request, Results, changed, flat, kind_of
from . import out as out_rules


def dispatch(request: Request, operands: Operands, out: Any) -> Results:
    if out is not None:
        return _into(request, operands, arguments.tensors(out, "out"))
    if _torch.is_autocasting():
        request = _autocast(request, operands.inputs[-1])
    return run(request, operands)


def run(request: Request, operands: Operands) -> Results:
    tensors = flat(operands)
    if is_plain(tensors) and not needs_gradient(tensors):
        return backends.plan_for(request, operands)(operands)
    for each in tensors:
        if each.layout != torch.strided or each.is_nested:
            raise TypeError("gpuscan takes dense tensors; see .to_dense(), or offsets= for ragged")
    operands = numbers.on_one_device(operands)
    # Imported here because plain calls need none of it.
    if not torch.compiler.is_compiling() and "torch.distributed.tensor" in sys.modules:
        from . import dtensor

        if dtensor.is_among(tensors):
            return dtensor.run(request, operands, run)
    from . import autograd

    return autograd.run(request, operands)


def _autocast(request: Request, input: Tensor) -> Request:
    device = input.device.type
    applies = (
        (device, kind_of(request)) in operators.traits_of(request.operator).autocasts
        and torch.is_autocast_enabled(device)
        and request.dtype is None
        and input.dtype in (torch.float16, torch.bfloat16)
    )
    return changed(request, dtype=torch.float32) if applies else request


def _into(request: Request, operands: Operands, out: Results) -> Results:
    tensors = (*flat(operands), *out)
    if needs_gradient(tensors):
        raise RuntimeError("out= does not support gradients; drop it, or use torch.no_grad()")
    if request.dtype is None and operators.traits_of(request.operator).takes_dtype_of_out:
        request = changed(request, dtype=out[0].dtype)
    if is_plain(tensors):
        return out_rules.write(request, operands, out)
    return out_rules.copy(run(request, operands), out)
