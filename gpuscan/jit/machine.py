"""Loading a library's bytes, if this machine can run them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import re

from .cache import Contents, Unusable
from .errors import BuildError
from .leftovers import private_folder

_CLOSE_ON_EXEC = 1

_copies = itertools.count()


@functools.cache
def driver_cuda_major() -> int | None:
    """The newest CUDA whose programs the driver runs, if there is a driver. CUDA is not started."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


def runs_cuda(major: int) -> bool:
    return major <= (driver_cuda_major() or major)


def _from_memory(name: str, library: bytes) -> ctypes.CDLL:
    # From libc, because conda's Python has no os.memfd_create.
    descriptor = ctypes.CDLL(None).memfd_create(os.fsencode(name), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError("memfd_create is not allowed")
    with open(descriptor, "wb") as file:
        file.write(library)
        file.flush()
        # dlopen knows libraries by path, and descriptors are reused: spell each path differently.
        spelling = "".join(".//" if bit == "1" else "./" for bit in f"{next(_copies):b}")
        return ctypes.CDLL(f"/proc/self/fd/{spelling}{descriptor}")


def load(name: str, contents: Contents) -> ctypes.CDLL:
    """Runs a private copy, so nothing that happens to the cache later can reach this process."""
    if not runs_cuda(contents.cuda_major):
        raise Unusable(
            f"was built with CUDA {contents.cuda_major}, and this machine's driver runs only "
            f"CUDA {driver_cuda_major()}"
        )
    try:
        return _from_memory(name, contents.library)
    except OSError as error:
        # Some sandboxes run no code from memory.
        with contextlib.suppress(OSError, BuildError), private_folder() as folder:
            (folder / name).write_bytes(contents.library)
            return ctypes.CDLL(str(folder / name))
        cause = re.sub(r"/proc/self/fd/[./]*\d+", name, str(error))
        raise Unusable(f"does not load on this machine ({cause})") from None
