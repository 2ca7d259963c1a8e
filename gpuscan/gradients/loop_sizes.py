"""How far apart a loop's checkpoints lie, and how many lines a partial sum takes.

Both fix the shapes of tensors, so they are chosen before any backend sees the call. They suit a
GPU, whose threads have the least room.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..calls.shapes import guard_or_false
from ..operators import Formula

_WARP = 32
# A thread holds the states from one checkpoint to the next, in registers or in local memory.
_MAX_INTERVAL, _MIN_INTERVAL, _MAX_REPLAYED_BYTES = 16, 4, 1024
_MAX_WIDE_REPLAYED_BYTES = 256
# Each warp of a wide loop keeps its partial sums for those positions in shared memory.
_MAX_SUMS_BYTES = 16 * 1024

# A partial sum takes some of a warp's lines. Where other lines lie closer in memory, it leaves
# room for a few of those, so that a warp still reads contiguous elements.
_MAX_SUMMED_OUTER_LINES = 8
# In a wide loop it takes all the lines of a block. With few lines, smaller blocks reach more
# multiprocessors.
_BLOCK_THREADS, _FEW_THREADS = 128, 16 * 1024


def _threads_a_line(width: int) -> tuple[int, int]:
    """Those that share a wide dim as a rule, and the most that can."""
    padded = 1 << (width - 1).bit_length()
    return min(padded // (4 if padded <= 32 else 8), _WARP), min(padded, _WARP)


def checkpoint_interval(forward: Formula, replayed: Sequence[int]) -> int:
    """`replayed` are the fields that the gradient depends on."""
    body, interval = forward.body, _MAX_INTERVAL
    assert body is not None
    sizes = [spec.torch_dtype.itemsize for spec in forward.state_specs(replayed)]
    most = _MAX_REPLAYED_BYTES
    if body.width:
        entries, most = -(-body.width // _threads_a_line(body.width)[0]), _MAX_WIDE_REPLAYED_BYTES
        sizes = [
            size * entries if body.wide_fields[n] else size for n, size in zip(replayed, sizes)
        ]
    while interval > _MIN_INTERVAL and interval * sum(sizes) > most:
        interval //= 2
    if body.width:
        numbers = sum(math.prod(s.shape) * (1 + s.torch_dtype.is_complex) for s in forward.inputs)
        size = numbers * (8 if "float64" in forward.fields else 4)
        while interval > 1 and interval * size > _MAX_SUMS_BYTES:
            interval //= 2
    return interval


def summed_lines(forward: Formula, shape: Sequence[int], dim: int, summed_dim: int) -> int:
    """For a call of this shape that runs along `dim`."""
    assert forward.body is not None
    if width := forward.body.width:
        usual, most = _threads_a_line(width)
        lines, least = _BLOCK_THREADS // usual, max(_WARP // most, 2)
        if guard_or_false(math.prod([*shape[:dim], *shape[dim + 1 :]]) * usual < _FEW_THREADS):
            lines = _BLOCK_THREADS // min(2 * usual, most)
    else:
        is_innermost = all(guard_or_false(size == 1) for size in shape[summed_dim + 1 :])
        is_outer = dim != len(shape) - 1 and not is_innermost
        lines, least = _MAX_SUMMED_OUTER_LINES if is_outer else _WARP, 2
    while lines > least and guard_or_false(shape[summed_dim] <= lines // 2):
        lines //= 2
    return lines
