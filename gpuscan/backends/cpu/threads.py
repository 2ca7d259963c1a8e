"""Lends torch's threads to CPU kernels."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from pathlib import Path

from ... import _torch

_FORKED_WITHOUT_EXEC = 0x40  # among the flags that Linux keeps for a process


class _ThreadPool(ctypes.Structure):
    """As in `include/cpu/threads.h`."""

    _fields_ = (
        ("run_on_all", ctypes.c_void_p),
        ("size", ctypes.c_void_p),
        ("is_forked", ctypes.c_int64),
    )


_pool = _ThreadPool()
os.register_at_fork(after_in_child=lambda: setattr(_pool, "is_forked", True))


@functools.cache
def pool_address() -> int:
    _pool.run_on_all, _pool.size = _torch.thread_pool_in_cxx()
    with contextlib.suppress(OSError):  # the fork may have come before gpuscan was imported
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        _pool.is_forked |= int(flags) & _FORKED_WITHOUT_EXEC
    return ctypes.addressof(_pool)
