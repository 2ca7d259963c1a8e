"""Routes a call. Plain eager ones go straight to a plan, since torch's dispatcher is slow."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from . import arguments, backends, outputs
from .call import Operands, Request, Results, changed, is_plain, needs_gradient

# What torch's autocast runs in float32, as (operator, reduce), by device.
_FULL_PRECISION = {
    "cuda": (("sum", False), ("sum", True), ("prod", False), ("prod", True), ("logsumexp", True)),
    "cpu": (("prod", True),),
}


def dispatch(fields: tuple[Any, ...], tensors: tuple[Any, ...], out: Any) -> Results:
    """Takes a Request and Operands as bare tuples: the commonest calls never build either."""
    inputs, mask, resets, offsets, initial = tensors
    autocasts = torch._C._is_any_autocast_enabled()
    has_extras = mask is not None or resets is not None or offsets is not None or out is not None
    is_bare = len(inputs) + len(initial) == 1 and not has_extras and not autocasts
    if is_bare and is_plain(inputs) and not needs_gradient(inputs):
        return backends.execute_on(inputs[0], fields)
    request, operands = Request(*fields), Operands(*tensors)
    if out is not None:
        return _into(request, operands, arguments.tensors(out, "out"))
    return run(_autocast(request, inputs[-1]) if autocasts else request, operands)


def run(request: Request, operands: Operands) -> Results:
    tensors = operands.flat()
    if is_plain(tensors) and not needs_gradient(tensors):
        return backends.execute(request, operands)
    for name, each in (("resets", operands.resets), ("offsets", operands.offsets)):
        if each is not None:
            arguments.tensor(each, name)
    for each in tensors:
        if each is not None and (each.layout != torch.strided or each.is_nested):
            raise TypeError("gpuscan takes dense tensors; see .to_dense(), or offsets= for ragged")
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
        (request.operator, request.reduce) in _FULL_PRECISION.get(device, ())
        and torch.is_autocast_enabled(device)
        and request.dtype is None
        and input.dtype in (torch.float16, torch.bfloat16)
    )
    return changed(request, dtype=torch.float32) if applies else request


def _into(request: Request, operands: Operands, out: Results) -> Results:
    tensors = (*operands.flat(), *out)
    is_direct = is_plain(tensors)
    if needs_gradient([each for each in tensors if isinstance(each, Tensor)]):
        raise RuntimeError("out= does not support gradients; drop it, or use torch.no_grad()")
    if request.dtype is None and request.operator in ("sum", "prod", "mean", "logsumexp"):
        request = changed(request, dtype=out[0].dtype)
    if is_direct:
        return outputs.write(request, operands, out)
    return outputs.copy(run(request, operands), out)
