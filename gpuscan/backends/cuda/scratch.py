"""Memory through which the tiles of one call hand on their totals.

Clearing it costs a microsecond or two, so eager calls keep one buffer for each stream and tag what
they write with a number that no earlier call used. A captured call cannot, as it is replayed with
the same tag: it takes fresh memory, and tag 0 asks the launch to clear it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch

from ... import _torch

_KEPT_BYTES = 8 << 20
_TAGS = 2**32
_PER_THREAD_STREAM = 2  # one handle that names a different stream in each thread

_kept: dict[tuple[torch.device, int], tuple[torch.Tensor, int, Iterator[int]]] = {}


def take(
    device: torch.device, may_keep: bool, size: int, stream: int
) -> tuple[torch.Tensor, int, int]:
    """A tensor to hold until the call is launched, its address, and the call's tag."""
    if not may_keep or size > _KEPT_BYTES or stream == _PER_THREAD_STREAM or _torch.is_capturing():
        buffer = torch.empty(size, dtype=torch.uint8, device=device)
        return buffer, buffer.data_ptr(), 0
    kept = _kept.get((device, stream))
    if kept is not None and kept[1] >= size and (tag := next(kept[2])) < _TAGS:
        return kept[0], kept[0].data_ptr(), tag
    size = 1 << (size - 1).bit_length()
    buffer = torch.zeros(size, dtype=torch.uint8, device=device)
    _kept[device, stream] = buffer, size, itertools.count(2)
    return buffer, buffer.data_ptr(), 1
