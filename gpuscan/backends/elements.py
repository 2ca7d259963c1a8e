"""A part's trailing dims travel as one wide element, so its numbers must lie together in memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..calls import numbers
from ..operators import Formula, Port

_WIDEST_MOVE = 16  # bytes


def ports(formula: Formula, roles: Sequence[str]) -> list[Port]:
    """One for each tensor; a blank one for those that the formula does not see."""
    known = {"inputs": formula.inputs, "initial": formula.initials, "outputs": formula.outputs}
    return [
        known[role][roles[:n].count(role)] if role in known else Port("bool")
        for n, role in enumerate(roles)
    ]


def _distinct(tensor: Tensor, port: Port) -> Tensor:
    """Without the repeats of a broadcast."""
    steps = tensor.stride()[: tensor.ndim - len(port.shape)]
    return tensor[tuple([slice(None if step else 1) for step in steps])]


def _packed_strides(tensor: Tensor, port: Port) -> tuple[int, ...]:
    """Its own if its elements are whole, and otherwise those of the copy that is made."""
    cut, entries = tensor.ndim - len(port.shape), math.prod(port.shape)
    blank = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    steps = [step for size, step in zip(tensor.shape[:cut], tensor.stride()) if size > 1]
    element = blank.as_strided(port.shape, tensor.stride()[cut:])
    if element.is_contiguous() and not any(step % entries for step in steps):
        return tensor.stride()
    return _distinct(blank, port).contiguous().expand(tensor.shape).stride()


def as_elements(tensor: Tensor, port: Port) -> Tensor:
    """The shape and strides that a kernel sees."""
    if not port.shape:
        return tensor
    cut, entries = tensor.ndim - len(port.shape), math.prod(port.shape)
    steps = [step // entries for step in _packed_strides(tensor, port)[:cut]]
    return torch.empty_strided(tensor.shape[:cut], steps, dtype=tensor.dtype, device="meta")


def _packed(strides: tuple[int, ...], port: Port, tensor: Tensor) -> Tensor:
    size = tensor.itemsize * math.prod(port.shape)
    if tensor.stride() == strides and tensor.data_ptr() % min(size & -size, _WIDEST_MOVE) == 0:
        return tensor
    distinct = _distinct(tensor.detach(), port)
    return distinct.new_empty_strided(distinct.shape, strides).copy_(distinct)


def preparation(
    tensor: Tensor, port: Port, device: torch.device
) -> Callable[[Tensor], Tensor] | None:
    """What such an operand needs before each launch, if anything."""
    if port.shape:
        return functools.partial(_packed, _packed_strides(tensor, port), port)
    if tensor.is_complex() and tensor.device != device:  # too wide to go by value
        return lambda number: numbers.moved(number.detach(), device)
    return None
