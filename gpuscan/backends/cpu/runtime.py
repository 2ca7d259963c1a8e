"""The one library that runs every CPU kernel, on torch's threads."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from pathlib import Path

from ... import _torch
from ...jit import background, loader
from ...jit.rendering import BundledSource
from ...jit.source import Source, Target

_FORKED_WITHOUT_EXEC = 0x40  # among the flags that Linux keeps for a process


class _Runtime(ctypes.Structure):
    """As in `include/cpu/interface.h`."""

    _fields_ = (
        ("run", ctypes.c_void_p),
        ("run_on_threads", ctypes.c_void_p),
        ("thread_count", ctypes.c_void_p),
        ("is_forked", ctypes.c_int64),
    )


_runtime = _Runtime()
os.register_at_fork(after_in_child=lambda: setattr(_runtime, "is_forked", True))


@functools.cache
def source() -> Source:
    # It runs as fast as with -O2, and a first call waits less for it.
    return BundledSource("runtime", "runtime.cpp.j2", {}, ("-O1", "-ftree-vectorize"))


@functools.cache
def build_early() -> None:
    """So that a first call waits for it and for its kernel at the same time."""
    if background.is_enabled() and not loader.try_load(source(), Target()):
        background.submit(source(), Target(), quietly=True)


@functools.cache
def address() -> int:
    """It builds the library if need be."""
    entry = loader.load_library(source(), Target(), quietly=True).entry
    entry.restype = ctypes.c_void_p
    _runtime.run = entry()
    _runtime.run_on_threads, _runtime.thread_count = _torch.thread_pool_in_cxx()
    with contextlib.suppress(OSError):  # the fork may have come before gpuscan was imported
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        _runtime.is_forked |= int(flags) & _FORKED_WITHOUT_EXEC
    return ctypes.addressof(_runtime)
