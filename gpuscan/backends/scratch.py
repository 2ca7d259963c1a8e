"""Memory through which the tiles of one call hand on their totals.

Clearing it costs a microsecond or two, so eager calls keep one buffer for each stream and tag what
they write with a number that no earlier call used. A captured call cannot, as it is replayed with
the same tag: it takes fresh memory, and tag 0 asks the launch to clear it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch

_KEPT_BYTES = 8 << 20
_TAGS = 2**32
_PER_THREAD_STREAM = 2  # one handle that names a different stream in each thread

_is_capturing = torch.cuda.is_current_stream_capturing
_kept: dict[tuple[torch.device, int], tuple[torch.Tensor, int, Iterator[int]]] = {}


def fresh(size: int, device: torch.device) -> tuple[torch.Tensor, int]:
    return torch.empty(size, dtype=torch.uint8, device=device), 0


def tagged(size: int, device: torch.device, stream: int) -> tuple[torch.Tensor, int]:
    if size > _KEPT_BYTES or stream == _PER_THREAD_STREAM:
        return fresh(size, device)
    if _is_capturing():
        return fresh(size, device)
    kept = _kept.get((device, stream))
    if kept is not None and kept[1] >= size and (tag := next(kept[2])) < _TAGS:
        return kept[0], tag
    size = 1 << (size - 1).bit_length()
    buffer = torch.zeros(size, dtype=torch.uint8, device=device)
    _kept[device, stream] = buffer, size, itertools.count(2)
    return buffer, 1
