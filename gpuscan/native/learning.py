"""Teaches the native path a call that Python has just made."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch, dtypes, operators
from ..backends import Plan, planner
from ..backends.cuda import scratch
from ..backends.steps import Launch
from ..calls.request import Operands, Results, flat, roles_of
from ..context import WATCHERS, WATCHERS_IN_CXX
from . import extension, resizing
from .extension import RECIPE, Lesson

_NUMBER_DTYPES = (torch.int64, torch.float32, torch.float64)


def _bits(flags: Sequence[bool]) -> int:
    return sum(flag << n for n, flag in enumerate(flags))


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


def _plain_integers(plan: Plan, operands: Operands) -> tuple[int, int]:
    """The range in which an integer `initial` is passed on as it is."""
    problem, holders = plan.problem, [torch.int64]
    operator = problem.request.operator
    if not all(operators.wraps(operator, part) for part in range(len(operands.initial))):
        holders += [problem.lead_dtype, *problem.field_dtypes]
    ranges = [dtypes.integer_range(each) for each in holders if not dtypes.is_inexact(each)]
    return max(low for low, _ in ranges), min(high for _, high in ranges)


def _recipe(plan: Plan, launch: Launch, operands: Operands) -> bytes:
    roles, tensors = roles_of(operands), flat(operands)
    lowest, highest = _plain_integers(plan, operands)
    words = RECIPE.in_order(
        run=_address(launch.run),
        scratch_bytes_for=_address(launch.scratch_bytes_for),
        scratch_bytes=launch.scratch_bytes,
        gpu=-1 % 2**64 if plan.is_on_cpu else plan.device.index,
        result_rank=len(plan.results[0][0]),
        lowest_integer=lowest % 2**64,
        highest_integer=highest,
        as_float32=_bits([each.dtype == torch.float32 for each in tensors]),
        as_float64=_bits([each.dtype == torch.float64 for each in tensors]),
        by_value=_bits(
            [is_number and each.is_cpu for is_number, each in zip(launch.numbers, tensors)]
        ),
        may_be_overwritten=_bits(
            [r != "offsets" and not plan.problem.request.reduce for r in roles]
        ),
        uncounted_calls=ctypes.addressof(plan.uncounted_calls) if plan.most_uncounted else 0,
        most_uncounted=plan.most_uncounted,
    )
    return RECIPE.pack(words)


def _taking_numbers(
    attach: Callable[..., Results], tensors: Sequence[Tensor]
) -> Callable[..., Results]:
    kinds = [each.dtype for each in tensors]

    def as_tensor(item: Any, dtype: torch.dtype) -> Tensor:
        return item if isinstance(item, Tensor) else torch.full((), item, dtype=dtype, device="cpu")

    return lambda results, *items: attach(results, *map(as_tensor, items, kinds))


def _reasons_to_decline(
    plan: Plan, lead: Tensor, may_autocast: bool
) -> tuple[Callable[[], Any], ...]:
    reasons, gpu = [_torch.is_in_forward_mode], plan.device.index
    if not WATCHERS_IN_CXX:
        reasons += WATCHERS
    if may_autocast:
        reasons.append(_torch.is_autocasting)
    if dtypes.is_inexact(plan.problem.result_dtypes[0]) and not dtypes.is_inexact(lead.dtype):
        default = torch.get_default_dtype()  # it may have chosen the result's dtype
        reasons.append(lambda: torch.get_default_dtype() != default)
    if not plan.is_on_cpu and torch.cuda.device_count() > 1:
        reasons.append(lambda: _torch.current_gpu() != gpu)
    return tuple(reasons)


def can_repeat(plan: Plan) -> bool:
    is_one_launch = len(plan.steps) == 1 and isinstance(plan.steps[0], Launch)
    return is_one_launch and not plan.preparations


def remember(
    parser: Any,
    arguments: tuple[Any, ...],
    plan: Plan,
    operands: Operands,
    out: Results,
    attach_gradient: Callable[..., Results] | None,
    may_autocast: bool,
) -> None:
    """Does nothing unless the plan ran on the very tensors that were passed."""
    (launch,) = plan.steps
    assert isinstance(launch, Launch)
    if not (found := extension.identify(parser, arguments)):
        return
    (exact_key, pattern_key, items), tensors = found, [*flat(operands), *out]
    if len(items) != len(tensors) or not all(
        item is tensor if isinstance(item, Tensor) else tensor.dtype in _NUMBER_DTYPES
        for item, tensor in zip(items, tensors)
    ):
        return
    if operands.offsets is not None and not operands.offsets.is_contiguous():
        return

    if attach_gradient and not all(isinstance(each, Tensor) for each in items):
        attach_gradient = _taking_numbers(attach_gradient, tensors)
    lesson = Lesson(
        recipe=_recipe(plan, launch, operands),
        geometry=launch.geometry,
        results=tuple(plan.results),
        products=b"",
        reasons_to_decline=_reasons_to_decline(plan, operands.inputs[-1], may_autocast),
        allocate=_torch.empty_on_cpu if plan.is_on_cpu else _torch.empty_on_current_gpu,
        take_scratch=functools.partial(scratch.take, plan.device, not launch.needs_zeros),
        attach_gradient=attach_gradient,
        plan=plan,
    )
    planner.native_table[exact_key] = lesson
    if resizing.can_resize(launch, out):
        products = resizing.for_any_sizes(launch, tensors)
        if len(products) + 2 * sum(each.ndim for each in tensors) <= extension.MOST_VALUES:
            planner.native_table[pattern_key] = lesson._replace(products=resizing.packed(products))
