"""Sends a parsed call straight to a backend, or through torch's dispatcher if torch must see it."""

from __future__ import annotations

import sys

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _torch, backends, gradients, operators
from ..auxiliary import scalars
from ..calls.request import Operands, Request, Results, flatten, kind_of, replace
from ..context import is_plain, needs_gradient
from ..native import extension, launch_cache
from ..native.launch_cache import NativeKey
from . import jagged
from . import out as out_rules


def run(request: Request, operands: Operands) -> Results:
    """For gpuscan's own calls. Whatever takes several kernels is a chain of these."""
    if not is_dynamo_compiling() and (results := extension.repeat("run", operands, None, request)):
        return results
    return route(request, operands, (), native_key=("run", operands, None, request))


def route(
    request: Request,
    operands: Operands,
    out: Results,
    *,
    native_key: NativeKey,
    may_autocast: bool = False,
) -> Results:
    """`native_key` is what the native path has just declined, and will be taught if it can be."""
    tensors, last_input = [*flatten(operands), *out], operands.inputs[-1]
    has_out = len(out) > 0  # Dynamo cannot always trace `not` of a tuple
    may_autocast = may_autocast and not has_out
    is_autocast = may_autocast and torch.is_autocast_enabled(last_input.device.type)
    if has_out or is_autocast:
        request = with_dtype(request, operands, out)

    if not is_plain(tensors):
        if has_out and jagged.is_among(tensors):
            raise ValueError("out= does not go with a jagged tensor; drop it, or pass .values()")
        results = _through_torch(request, operands)
        return out_rules.copy(results, out) if has_out else results

    can_cache = extension.is_ready() and not is_autocast and not _torch.is_in_forward_mode()
    can_cache &= operands.mask is None or not operands.mask.requires_grad  # that warns each time
    if has_out and not out_rules.can_write_directly(request, operands, out):
        return out_rules.copy(backends.runner_for(request, operands)(operands), out)

    attach = None
    if needs_gradient((*operands.inputs, *operands.initial)):
        autograd = gradients.prepare(request, operands, run)
        attach = gradients.attacher(autograd, is_eager=not _torch.is_in_forward_mode())
        request = autograd.forward_request
    runner = backends.runner_for(request, operands, out)
    if has_out:
        torch.autograd.graph.increment_version(out)
    results = runner(operands, out)
    if can_cache:
        launch_cache.add(
            native_key, runner, operands, out=out, attach_gradient=attach, may_autocast=may_autocast
        )
    return attach(results, *tensors) if attach else results


def with_dtype(request: Request, operands: Operands, out: Results) -> Request:
    """With the dtype that `out` or autocast asks for, unless the call names its own."""
    input = operands.inputs[-1]
    if len(out) == 0:
        is_autocast = would_autocast(request, input) and torch.is_autocast_enabled(
            input.device.type
        )
        return replace(request, dtype=torch.float32) if is_autocast else request
    if needs_gradient([*flatten(operands), *out]):
        raise RuntimeError("out= does not support gradients; drop it, or use torch.no_grad()")
    if request.dtype is None and operators.traits_of(request.operator).takes_dtype_of_out:
        return replace(request, dtype=out[0].dtype)
    return request


def would_autocast(request: Request, input: Tensor) -> bool:
    """Whether autocast widens this call, when it is enabled."""
    return (
        input.dtype in (torch.float16, torch.bfloat16)
        and request.dtype is None
        and (input.device.type, kind_of(request)) in operators.traits_of(request.operator).autocasts
    )


def _through_torch(request: Request, operands: Operands) -> Results:
    if jagged.is_among(flatten(operands)):
        return jagged.run(request, operands, run)
    for tensor in flatten(operands):
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(
                "gpuscan takes dense and jagged tensors; see .to_dense(), or layout=torch.jagged"
            )
    operands = scalars.on_one_device(operands)
    # Imported here because plain calls need none of it.
    if not torch.compiler.is_compiling() and "torch.distributed.tensor" in sys.modules:
        from . import dtensor

        if dtensor.is_among(flatten(operands)):
            return dtensor.run(request, operands, run)
    from .. import library

    return library.run(request, operands)
