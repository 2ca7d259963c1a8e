"""Routes a call: to the native path, straight to a plan, or through torch's machinery."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _torch, backends, gradients, operators, profiling
from .._torch import is_profiling
from ..calls import arguments, numbers
from ..calls.request import Operands, Request, Results, changed, flat, kind_of
from ..context import is_plain, needs_gradient
from ..native import extension, learning
from . import jagged
from . import out as out_rules

Parser = Callable[..., tuple[Request, Operands]]


def repeatable(
    parser: Parser, name_of: Callable[[str], str] | None = None, autocasts: bool = True
) -> Callable[..., Results]:
    """Makes a function that runs the call which `parser` makes of its arguments.

    They are, unchecked: the fields of Operands, then `out`, then any options. The native path sees
    them first, so a repeated call is not even parsed. If there is a `name_of`, it turns the first
    option, which is the operator, into the name that the profiler shows.
    """

    def call(*given: Any) -> Results:
        if is_dynamo_compiling():
            return _route(parser, given, autocasts)
        if name_of and is_profiling():
            with profiling.event(name_of(given[len(Operands._fields) + 1])):
                return extension.repeat(parser, given) or _route(parser, given, autocasts)
        return extension.repeat(parser, given) or _route(parser, given, autocasts)

    return call


def _route(parser: Parser, given: tuple[Any, ...], autocasts: bool) -> Results:
    request, operands = parser(*given)
    out = given[len(Operands._fields)]
    has_out = out is not None
    out = arguments.tensors(out, "out") if has_out else ()
    tensors, lead = [*flat(operands), *out], operands.inputs[-1]
    may_autocast = autocasts and not has_out and _may_autocast(request, lead)
    is_autocast = may_autocast and torch.is_autocast_enabled(lead.device.type)
    if has_out or is_autocast:
        request = with_dtype(request, operands, out)
    if not is_plain(tensors):
        if has_out and jagged.is_among(tensors):
            raise ValueError("out= does not go with a jagged tensor; drop it, or pass .values()")
        results = _through_torch(request, operands)
        return out_rules.copy(results, out) if has_out else results

    can_remember = extension.is_ready() and not is_autocast and not _torch.is_in_forward_mode()
    can_remember &= operands.mask is None or not operands.mask.requires_grad  # that warns
    if has_out and not out_rules.can_write_directly(request, operands, out):
        return out_rules.copy(backends.plan_for(request, operands)(operands), out)
    call = attach = None
    if needs_gradient((*operands.inputs, *operands.initial)):
        call = gradients.call_for(request, operands, run)
        attach = gradients.attacher(call, is_eager=not _torch.is_in_forward_mode())
    plan = backends.plan_for(call.forward_request if call else request, operands, out)
    if has_out:
        torch.autograd.graph.increment_version(out)
    results = plan(operands, out)
    if can_remember and learning.can_repeat(plan):
        learning.remember(parser, given, plan, operands, out, attach, may_autocast)
    return attach(results, *tensors) if attach else results


def with_dtype(request: Request, operands: Operands, out: Results) -> Request:
    """The one that `out` or autocast asks for, unless the call names its own."""
    lead = operands.inputs[-1]
    if not out:
        is_autocast = _may_autocast(request, lead) and torch.is_autocast_enabled(lead.device.type)
        return changed(request, dtype=torch.float32) if is_autocast else request
    if needs_gradient([*flat(operands), *out]):
        raise RuntimeError("out= does not support gradients; drop it, or use torch.no_grad()")
    if request.dtype is None and operators.traits_of(request.operator).takes_dtype_of_out:
        return changed(request, dtype=out[0].dtype)
    return request


def _may_autocast(request: Request, input: Tensor) -> bool:
    return (
        input.dtype in (torch.float16, torch.bfloat16)
        and request.dtype is None
        and (input.device.type, kind_of(request)) in operators.traits_of(request.operator).autocasts
    )


def _through_torch(request: Request, operands: Operands) -> Results:
    if jagged.is_among(flat(operands)):
        return jagged.run(request, operands, run)
    for each in flat(operands):
        if each.layout != torch.strided or each.is_nested:
            raise TypeError(
                "gpuscan takes dense and jagged tensors; see .to_dense(), or layout=torch.jagged"
            )
    operands = numbers.on_one_device(operands)
    # Imported here because plain calls need none of it.
    if not torch.compiler.is_compiling() and "torch.distributed.tensor" in sys.modules:
        from . import dtensor

        if dtensor.is_among(flat(operands)):
            return dtensor.run(request, operands, run)
    from .. import library

    return library.run(request, operands)


def _already_parsed(*given: Any) -> tuple[Request, Operands]:
    *operands, _, request = given
    return request, Operands(*operands)


_run = repeatable(_already_parsed, autocasts=False)


def run(request: Request, operands: Operands) -> Results:
    """For the calls that gpuscan makes itself."""
    return _run(*operands, None, request)
