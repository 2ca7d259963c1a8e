"""From offsets to the id of each position's segment."""

from __future__ import annotations

import torch
from torch import Tensor


def segment_ids(offsets: Tensor, length: int) -> Tensor:
    starts = offsets[1:-1].clamp(0, length)
    begun = offsets.new_zeros(length + 1, dtype=torch.int32)
    begun = begun.index_add(0, starts, torch.ones_like(starts, dtype=torch.int32))
    return begun[:length].cumsum(0, dtype=torch.int32)


def along(line: Tensor, dim: int, rank: int) -> Tensor:
    """A 1-D tensor, shaped to broadcast along `dim`."""
    return line[(..., *[None] * (rank - 1 - dim))]
