"""A call as two plain values: what is asked, and the tensors it is asked of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad


class Request(NamedTuple):
    """Only types that a torch operator's schema can hold. Warm-up lists store the field names."""

    operator: str  # a built-in's name, or Operator.text
    dims: tuple[int, ...]  # none means all
    reduce: bool = False
    keepdim: bool = False
    exclusive: bool = False
    reverse: bool = False
    include_initial: bool = False
    dtype: torch.dtype | None = None
    accumulate: torch.dtype | None = None
    static_mask: str | None = None  # StaticMask.text
    strategy: str | None = None
    block_size: int | None = None
    warps: int | None = None
    empty: str = "nan"  # the mean of nothing


class Operands(NamedTuple):
    inputs: tuple[Tensor, ...]
    mask: Tensor | None = None
    resets: Tensor | None = None
    offsets: Tensor | None = None
    initial: tuple[Tensor, ...] = ()

    def flat(self) -> tuple[Tensor | None, ...]:
        return (self.offsets, self.mask, self.resets, *self.inputs, *self.initial)

    @staticmethod
    def from_flat(flat: Sequence[Tensor | None], inputs: int) -> Operands:
        offsets, mask, resets, *others = flat
        rest = tuple([each for each in others if each is not None])
        return Operands(rest[:inputs], mask, resets, offsets, rest[inputs:])


Results = tuple[Tensor, ...]
Run = Callable[[Request, Operands], Results]


def changed(request: Request, **fields: object) -> Request:
    """`_replace`, in a form that torch.compile traces."""
    return Request(*[fields.get(name, old) for name, old in zip(Request._fields, request)])  # type: ignore[arg-type]


def resolved_dims(dims: Sequence[int], rank: int) -> tuple[int, ...]:
    """Sorted and non-negative. Like torch, treats a 0-d tensor as having one dim."""
    rank = max(rank, 1)
    for dim in dims:
        if not -rank <= dim < rank:
            raise IndexError(
                f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], "
                f"but got {dim})"
            )
    resolved = sorted([dim % rank for dim in dims])
    if len(set(resolved)) < len(resolved):
        raise RuntimeError(f"a dim appears multiple times in {tuple(dims)}; name each once")
    return tuple(resolved or range(rank))


_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_plain(tensors: Sequence[Tensor | None]) -> bool:
    """Whether the tensors' memory is their value, and nothing in torch is watching the call."""
    if (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    ):
        return False
    for each in tensors:
        if each is not None and (
            type(each) not in _PLAIN_TYPES
            or each.layout is not torch.strided
            or each.is_meta
            or each.is_nested
            or each.is_neg()
            or each._is_zerotensor()
        ):
            return False
    return True


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for each in tensors:
            if each is not None and each.requires_grad:
                return True
    # Forward mode leaves no mark on a tensor, and its tangents must not be dropped in silence.
    return forward_ad._current_level >= 0 and any(
        each is not None and forward_ad.unpack_dual(each).tangent is not None for each in tensors
    )
