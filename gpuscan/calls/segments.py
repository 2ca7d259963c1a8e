"""Small tensors that say where segments lie. None of this waits for the GPU."""

from __future__ import annotations

import torch
from torch import Tensor


def numbers(offsets: Tensor, length: int) -> Tensor:
    """Each position's segment."""
    positions = torch.arange(length, device=offsets.device)
    return torch.searchsorted(offsets[1:-1].contiguous(), positions, right=True, out_int32=True)


def numbers_at_starts(offsets: Tensor, length: int) -> Tensor:
    """The same, but set only where a segment begins, and so far quicker to make."""
    starts = offsets[:-1]
    places = starts.clamp(0, length).masked_fill_(starts == offsets[1:], length)
    found = torch.empty(length + 1, dtype=torch.int32, device=offsets.device)
    found[places] = torch.arange(len(starts), dtype=torch.int32, device=offsets.device)
    return found[:length]


def along(line: Tensor, dim: int, rank: int) -> Tensor:
    """A 1-D tensor, shaped to broadcast along `dim`."""
    return line[(..., *[None] * (rank - 1 - dim))]
