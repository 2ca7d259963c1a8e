"""Stores a launch that Python has just made, so that the native path can repeat it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch, dtypes, operators
from ..backends.launch import Launch
from ..backends.runner import Runner
from ..caches import CACHES
from ..calls.request import SEGMENT_ROLES, Operands, Results, flatten, roles_of
from ..context import WATCHERS, WATCHERS_IN_CXX
from . import extension, resizing
from .extension import LAUNCH_PARAMS, CachedLaunch

# The arguments of `extension.repeat`: a name for the caller, its operands, its `out`, its options.
NativeKey = tuple[str, Any, Any, Any]
_NUMBER_DTYPES = (torch.int64, torch.float32, torch.float64)  # that C++ can pack a number as


def _bits(flags: Sequence[bool]) -> int:
    return sum(flag << n for n, flag in enumerate(flags))


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


def _plain_integers(launch: Launch, operands: Operands) -> tuple[int, int]:
    """The range in which Python passes an integer `initial` on as it is."""
    problem, holders = launch.problem, [torch.int64]
    operator = problem.request.operator
    if not all(operators.wraps(operator, part) for part in range(len(operands.initial))):
        holders += [problem.input_dtype, *problem.field_dtypes]
    ranges = [dtypes.integer_range(dtype) for dtype in holders if not dtypes.is_inexact(dtype)]
    return max(low for low, _ in ranges), min(high for _, high in ranges)


def _launch_params(launch: Launch, operands: Operands) -> bytes:
    tensors, fallback, scans = flatten(operands), launch.fallback, not launch.problem.request.reduce
    lowest, highest = _plain_integers(launch, operands)
    return LAUNCH_PARAMS.pack(
        run=_address(launch.run),
        scratch_bytes_for=_address(launch.scratch_bytes_for),
        scratch_bytes=launch.scratch_bytes,
        gpu=launch.gpu % 2**64,
        lowest_integer=lowest % 2**64,
        highest_integer=highest,
        as_float32=_bits([tensor.dtype == torch.float32 for tensor in tensors]),
        as_float64=_bits([tensor.dtype == torch.float64 for tensor in tensors]),
        by_value=_bits([scalar and t.is_cpu for scalar, t in zip(launch.are_scalars, tensors)]),
        may_be_overwritten=_bits(
            [scans and role not in SEGMENT_ROLES for role in roles_of(operands)]
        ),
        alignments=launch.alignments + [1] * (extension.MAX_ITEMS - len(launch.alignments)),
        fallback_calls=ctypes.addressof(fallback.native_calls) if fallback else 0,
        max_fallback_calls=fallback.max_native_calls if fallback else 0,
    )


def _taking_numbers(
    attach: Callable[..., Results], tensors: Sequence[Tensor]
) -> Callable[..., Results]:
    """C++ passes on the user's own arguments, and autograd needs each of them as a tensor."""
    tensor_dtypes = [tensor.dtype for tensor in tensors]

    def as_tensor(item: Any, dtype: torch.dtype) -> Tensor:
        return item if isinstance(item, Tensor) else torch.full((), item, dtype=dtype, device="cpu")

    return lambda results, *items: attach(results, *map(as_tensor, items, tensor_dtypes))


def _reasons_to_decline(
    launch: Launch, last_input: Tensor, may_autocast: bool
) -> tuple[Callable[[], Any], ...]:
    """Functions that return true when torch's state no longer suits the launch."""
    reasons, gpu = list[Callable[[], Any]](), launch.gpu
    if not WATCHERS_IN_CXX:
        reasons += WATCHERS
    if may_autocast:
        reasons.append(_torch.is_autocasting)
    result_dtype = launch.problem.result_dtypes[0]
    if dtypes.is_inexact(result_dtype) and not dtypes.is_inexact(last_input.dtype):
        default = torch.get_default_dtype()  # it may have chosen the result's dtype
        reasons.append(lambda: torch.get_default_dtype() != default)
    if gpu >= 0 and torch.cuda.device_count() > 1:
        reasons.append(lambda: _torch.current_gpu() != gpu)
    return tuple(reasons)


def _are_the_operands(items: Sequence[Any], tensors: Sequence[Tensor]) -> bool:
    """Whether the user's arguments went to the kernel as they were, or as plain numbers."""
    return len(items) == len(tensors) and all(
        item is tensor
        if isinstance(item, Tensor)
        else tensor.dtype in _NUMBER_DTYPES and tensor.ndim == 0
        for item, tensor in zip(items, tensors)
    )


def add(
    key: NativeKey,
    launch: Runner,
    operands: Operands,
    *,
    out: Results,
    attach_gradient: Callable[..., Results] | None = None,
    may_autocast: bool = False,
) -> None:
    """Does nothing unless the call was one launch, on the very tensors that were passed."""
    if not (isinstance(launch, Launch) and launch.is_repeatable):
        return
    if len(launch.plan.view.operands) > 2 * extension.MAX_ITEMS:  # with the results, in `Buffers`
        return
    if not (identified := extension.identify(*key)):
        return
    (exact_key, pattern_key, items), tensors = identified, [*flatten(operands), *out]
    if not _are_the_operands(items, tensors):
        return
    if attach_gradient and not all(isinstance(item, Tensor) for item in items):
        attach_gradient = _taking_numbers(attach_gradient, tensors)

    cached = CACHES.native[exact_key] = CachedLaunch(
        params=_launch_params(launch, operands),
        geometry=launch.geometry,
        results=tuple(launch.allocations),
        products=b"",
        reasons_to_decline=_reasons_to_decline(launch, operands.inputs[-1], may_autocast),
        allocate=launch.empty,
        take_scratch=launch.take_scratch,
        attach_gradient=attach_gradient,
        owner=launch,
    )
    if resizing.can_resize(launch, tensors, out):
        products = resizing.for_any_sizes(launch, tensors)
        given = 2 * sum(tensor.ndim for tensor in tensors)
        if given + len(products.results + products.geometry) <= extension.MAX_VALUES:
            CACHES.native[pattern_key] = cached._replace(products=products.packed())
