"""Finds the `AutogradCall` for a call, from which of its operands need gradients."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from .. import dtypes
from ..calls.problem import formula_of
from ..calls.request import DIFFERENTIABLE_ROLES, Operands, Request, Run, roles_of, with_roles
from .autograd_call import AutogradCall, ReverseCall, inexact_outputs
from .loops import LoopCall
from .reverse import Key, Options

_reverse_call = functools.lru_cache(maxsize=1024)(ReverseCall)
_loop_call = functools.lru_cache(maxsize=1024)(LoopCall)


def _dtype_name(flags: torch.Tensor | None) -> str | None:
    return None if flags is None else dtypes.name(flags.dtype)


def _wanted(operands: Operands, roles: Sequence[str]) -> tuple[Key, ...]:
    return tuple(
        [
            Key(role, roles[:n].count(role))
            for n, (role, tensor) in enumerate(with_roles(operands))
            if tensor.requires_grad and role in DIFFERENTIABLE_ROLES
        ]
    )


def prepare(request: Request, operands: Operands, run: Run) -> AutogradCall:
    """`run` makes the calls of the derivatives."""
    roles = roles_of(operands)
    if not (torch.is_grad_enabled() and (wanted := _wanted(operands, roles))):
        return AutogradCall(request, roles, run)
    formula = formula_of(request, operands)
    if not (given := inexact_outputs(formula)):
        return AutogradCall(request, roles, run)
    if formula.body:
        return _loop_call(request, roles, run, formula=formula, wanted=wanted)
    options = Options(
        wanted=wanted,
        given=given,
        reduce=request.reduce,
        transform=request.transform,
        reverse=request.reverse,
        exclusive=request.exclusive,
        include_initial=request.include_initial,
        mask="bool" if request.static_mask else _dtype_name(operands.mask),
        resets=_dtype_name(operands.resets),
        has_offsets=operands.offsets is not None and not formula.restarts_itself,
    )
    return _reverse_call(request, roles, run, formula=formula, options=options)
