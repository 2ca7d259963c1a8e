"""The memory that a tensor's elements lie in."""

from __future__ import annotations

from torch import Tensor


def spanned_bytes(tensor: Tensor) -> int:
    """From its first byte to its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum([stride * (size - 1) for size, stride in zip(tensor.shape, tensor.stride())])
    return (last + 1) * tensor.itemsize


def check_is_allocated(tensor: Tensor, name: str) -> None:
    """A tensor keeps its shape when its storage is resized, and torch reads on regardless."""
    needed = tensor.storage_offset() * tensor.itemsize + spanned_bytes(tensor)
    available = tensor.untyped_storage().nbytes()
    if available < needed and tensor.numel():
        raise RuntimeError(
            f"{name} needs a storage of {needed} bytes, and has one of {available}. It was freed "
            "or resized, as FSDP does to a sharded parameter; gather or reallocate it first"
        )
