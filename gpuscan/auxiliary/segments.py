"""From offsets to the id of each position's segment."""

from __future__ import annotations

import torch
from torch import Tensor


def segment_ids(offsets: Tensor, length: int) -> Tensor:
    starts = offsets[1:-1].clamp(0, length)
    begun = offsets.new_zeros(length + 1, dtype=torch.int32)
    begun = begun.index_add(0, starts, torch.ones_like(starts, dtype=torch.int32))
    return begun[:length].cumsum(0, dtype=torch.int32)


def segment_ids_at_starts(offsets: Tensor, length: int) -> Tensor:
    """The same, but set only where a segment begins, and so far quicker to make."""
    starts = offsets[:-1]
    # Empty segments write to a spare entry past the end.
    positions = starts.clamp(0, length).masked_fill_(starts == offsets[1:], length).long()
    ids = torch.empty(length + 1, dtype=torch.int32, device=offsets.device)
    numbers = torch.arange(len(starts), dtype=torch.int32, device=offsets.device)
    return ids.scatter_(0, positions, numbers)[:length]


def along(line: Tensor, dim: int, rank: int) -> Tensor:
    """A 1-D tensor, shaped to broadcast along `dim`."""
    return line[(..., *[None] * (rank - 1 - dim))]
