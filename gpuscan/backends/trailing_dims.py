"""A kernel loads a tensor's trailing dims as one wide element, so they must be contiguous."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..auxiliary import scalars
from ..operators import TensorSpec

_MAX_ALIGNMENT = 16  # bytes; that of the widest load


def _distinct(tensor: Tensor, spec: TensorSpec) -> Tensor:
    """Without the repeats of a broadcast."""
    strides = tensor.stride()[: tensor.ndim - len(spec.shape)]
    return tensor[tuple([slice(None if stride else 1) for stride in strides])]


def _packed_strides(tensor: Tensor, spec: TensorSpec) -> tuple[int, ...]:
    """Its own strides if each element is contiguous, and otherwise those of the copy to be made."""
    cut, entries = tensor.ndim - len(spec.shape), math.prod(spec.shape)
    meta = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    strides = [stride for size, stride in zip(tensor.shape[:cut], tensor.stride()) if size > 1]
    element = meta.as_strided(spec.shape, tensor.stride()[cut:])
    if element.is_contiguous() and not any(stride % entries for stride in strides):
        return tensor.stride()
    return _distinct(meta, spec).contiguous().expand(tensor.shape).stride()


def as_elements(tensor: Tensor, spec: TensorSpec) -> Tensor:
    """A tensor with the shape and strides that a kernel sees, which count whole elements."""
    if not spec.shape:
        return tensor
    cut, entries = tensor.ndim - len(spec.shape), math.prod(spec.shape)
    strides = [stride // entries for stride in _packed_strides(tensor, spec)[:cut]]
    return torch.empty_strided(tensor.shape[:cut], strides, dtype=tensor.dtype, device="meta")


def alignment(tensor: Tensor, spec: TensorSpec) -> int:
    """A kernel takes its address to be a multiple of this, because of its trailing dims."""
    size = tensor.itemsize * math.prod(spec.shape)
    return min(size & -size, _MAX_ALIGNMENT) if spec.shape else 1


def is_packed(tensor: Tensor, spec: TensorSpec) -> bool:
    """Whether it has trailing dims, and needs no copy as long as its address is aligned."""
    return bool(spec.shape) and tensor.stride() == _packed_strides(tensor, spec)


def _packed(strides: tuple[int, ...], spec: TensorSpec, tensor: Tensor) -> Tensor:
    if tensor.stride() == strides and tensor.data_ptr() % alignment(tensor, spec) == 0:
        return tensor
    distinct = _distinct(tensor.detach(), spec)
    return distinct.new_empty_strided(distinct.shape, strides).copy_(distinct)


def preparation(
    tensor: Tensor, spec: TensorSpec, device: torch.device
) -> Callable[[Tensor], Tensor] | None:
    """A function to apply to such an operand before each launch, if it needs one."""
    if spec.shape:
        return functools.partial(_packed, _packed_strides(tensor, spec), spec)
    if tensor.is_complex() and tensor.device != device:  # too wide to go by value
        return lambda scalar: scalars.to_device(scalar.detach(), device)
    return None
