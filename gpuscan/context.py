"""Whether torch needs to see a call, or it can go straight to a kernel."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _torch

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# Each says whether something in torch must see a call: torch.func, a dispatch mode, or a tracer.
WATCHERS = (_torch.is_transforming, _torch.dispatch_modes, _torch.is_tracing)
WATCHERS_IN_CXX = _torch.watchers_in_cxx()


def is_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether the tensors' memory is their value, and nothing in torch is watching the call."""
    if torch.compiler.is_compiling():
        return False
    for is_watching in WATCHERS:
        if is_watching():
            return False
    for tensor in tensors:
        if (
            type(tensor) not in PLAIN_TYPES
            or not _torch.has_storage(tensor)
            or tensor.is_meta
            or tensor.is_nested
            or tensor.is_neg()
            or tensor.is_conj()
            or _torch.is_zero_tensor(tensor)
        ):
            return False
    return True


def records_gradients() -> bool:
    """`enable_grad` inside `inference_mode` turns the flag on, and still records nothing."""
    return torch.is_grad_enabled() and (
        torch.compiler.is_dynamo_compiling() or not torch.is_inference_mode_enabled()
    )


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    for tensor in tensors:
        if tensor.requires_grad and records_gradients():
            return True
    # Forward mode leaves no mark on a tensor, and its tangents must not be dropped in silence.
    return _torch.is_in_forward_mode() and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )
