"""Times work, for tuning and the benchmark."""

from __future__ import annotations

import statistics
import time
import timeit
from collections.abc import Callable

import torch

from . import _torch

_FLUSH_BYTES = 256 << 20
# The host's head start for each call: at least so long, and so many times what one takes it.
_HEAD_START_SECONDS, _MARGIN = 0.0005, 4
_CYCLES_A_SECOND = 2e9


def microseconds(work: Callable[[], object], repeats: int = 15) -> float:
    """The median time between CUDA events round `work`, with L2 flushed before each call."""
    work()
    began = time.perf_counter()
    work()
    head_start = max(_HEAD_START_SECONDS, _MARGIN * (time.perf_counter() - began))
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(repeats)]
    # The GPU idles while the host queues everything, so that no gap between launches is timed.
    _torch.idle_gpu(int(min(head_start, 0.01) * _CYCLES_A_SECOND) * repeats)
    for start, end in pairs:
        flush.zero_()
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(start.elapsed_time(end) for start, end in pairs)


def host_microseconds(work: Callable[[], object], repeats: int = 15) -> float:
    """The median wall time of `work`."""
    work()
    return 1e6 * statistics.median(timeit.repeat(work, number=1, repeat=repeats))
