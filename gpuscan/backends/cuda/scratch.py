"""The memory in which a call's tiles publish their totals for the look-back.

Clearing it costs a microsecond or two, so eager calls keep a buffer and tag what they write with a
number that no earlier call used. A captured call cannot, as it is replayed with the same tag: it
takes fresh memory, and tag 0 asks the launch to clear it.

A kept buffer belongs to one thread and one stream. So no other call's kernels can come between
those of a call, overwrite a total, and leave a tile waiting for it.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch

_MIN_KEPT_BYTES, MAX_KEPT_BYTES = 64 << 10, 8 << 20
_TAGS = 2**32


class _Buffer(NamedTuple):
    memory: torch.Tensor
    address: int
    size: int
    tags: Iterator[int]


class _Kept(threading.local):
    def __init__(self) -> None:
        self.buffers: dict[tuple[int, int], _Buffer] = {}  # by GPU and stream


_kept = _Kept()


def _outside_any_pool(size: int, device: torch.device) -> torch.Tensor | None:
    """A MemPool or a CUDA graph's pool claims what one thread allocates, so another one does it."""
    stream, found = torch.cuda.current_stream(device) if device.type == "cuda" else None, []

    def allocate() -> None:
        if stream is not None:  # never set back, since that would start CUDA on GPU 0
            torch.cuda.set_stream(stream)
        with contextlib.suppress(torch.OutOfMemoryError):
            found.append(torch.empty(size, dtype=torch.uint8, device=device))

    with contextlib.suppress(RuntimeError):  # no thread can start while Python shuts down
        thread = threading.Thread(target=allocate)
        thread.start()
        thread.join()
    return found[0] if found else None


def reused(device: torch.device, stream: int, size: int) -> tuple[torch.Tensor, int, int] | None:
    """This thread's buffer for the stream, its address and a new tag; None if none can be kept."""
    if size > MAX_KEPT_BYTES:
        return None
    kept = _kept.buffers.get((device.index, stream))
    if kept is not None and kept.size >= size and (tag := next(kept.tags)) < _TAGS:
        return kept.memory, kept.address, tag
    room = max(1 << (size - 1).bit_length(), _MIN_KEPT_BYTES)
    if (memory := _outside_any_pool(room, device)) is None:
        return None
    kept = _Buffer(memory.zero_(), memory.data_ptr(), size=room, tags=itertools.count(2))
    _kept.buffers[device.index, stream] = kept
    return memory, kept.address, 1
