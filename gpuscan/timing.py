"""Times GPU work, for `gpuscan tune` and the benchmark."""

from __future__ import annotations

import statistics
from collections.abc import Callable

import torch

from . import _torch

_FLUSH_BYTES = 256 << 20
_HEAD_START_CYCLES = 1_000_000  # for each call; about half a millisecond


def microseconds(work: Callable[[], object], repeats: int = 15) -> float:
    """The median time between CUDA events round `work`, with L2 flushed before each call."""
    work()
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(repeats)]
    # The GPU idles while the host queues everything, so that no gap between launches is timed.
    _torch.idle_gpu(_HEAD_START_CYCLES * repeats)
    for start, end in pairs:
        flush.zero_()
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(start.elapsed_time(end) for start, end in pairs)
