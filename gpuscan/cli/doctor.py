"""Check the GPU, the compilers and the cache, and say how to mend what fails.

It loads every entry of the cache, and builds and runs a kernel in a temporary one.
Exits with 1 if a check fails.
"""

from __future__ import annotations

import argparse
import contextlib
import logging
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator

from . import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_json(parser)


def _first_line(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    return done.stdout.partition("\n")[0]


def _driver() -> str:
    if not shutil.which("nvidia-smi"):
        raise RuntimeError(
            "no nvidia-smi: install NVIDIA's driver, or run the container with --gpus"
        )
    return _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")


def _gpus() -> str:
    import torch

    from ..backends import devices
    from ..backends.cuda import cards, winners

    def describe(gpu: cards.Card) -> str:
        settings = "measured" if gpu.is_measured else "unmeasured; try `gpuscan tune`"
        settings = "tuned" if winners.stored(gpu.target) else settings
        return f"{gpu.name}, sm_{gpu.arch} (settings: {settings})"

    if torch.version.cuda is None:
        raise RuntimeError("this torch is a CPU build; for a GPU, install a CUDA build of torch")
    if not devices.visible_gpus():
        raise RuntimeError("torch sees no GPU: check the driver and CUDA_VISIBLE_DEVICES")
    return "; ".join(describe(gpu.card) for gpu in devices.visible_gpus())


def _nvcc() -> str:
    from ..jit import toolchain

    toolkit = toolchain.find_toolkit(must_run_here=True)
    return f"{toolkit.version} in {toolkit.home}"


def _cache() -> str:
    from ..jit import cache, loader

    entries, root = list(cache.entries()), cache.root()
    for entry in entries:
        try:
            loader.open_entry(entry.path)
        except cache.Unusable as problem:
            raise RuntimeError(
                f"{entry.path} {problem}; `gpuscan warm` or its next use rebuilds it"
            ) from None
    existing = next(folder for folder in (root, *root.parents) if folder.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise RuntimeError(f"{root} is not writable; to keep new kernels, set GPUSCAN_CACHE_DIR")
    return f"{len(entries)} entries in {root}"


@contextlib.contextmanager
def _temporary_cache() -> Iterator[None]:
    before = dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            GPUSCAN_CACHE_DIR=folder,
            GPUSCAN_NO_BUILD="",
            GPUSCAN_NO_BACKGROUND="1",
            GPUSCAN_RECORD="",
        )
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)


def _build_and_run(device: str) -> str:
    import torch

    from ..scans import cumsum

    start = time.monotonic()
    with _temporary_cache():
        result = cumsum(torch.ones(100_000, device=device))
    if not torch.equal(result.cpu(), torch.arange(1.0, 100_001)):
        raise RuntimeError("cumsum gave a wrong result; please report it, with this output")
    return f"built and ran cumsum in {time.monotonic() - start:.1f} s"


def _native_path() -> str:
    from ..jit import loader
    from ..native import extension

    # Where nothing may be built, what counts is whether the real cache has it.
    with _temporary_cache() if loader.may_build() else contextlib.nullcontext():
        if obstacle := extension.load():
            raise RuntimeError(f"small calls will be slower, with the same results: {obstacle}")
    return "loaded"


def _checks() -> Iterator[tuple[str, Callable[[], str], bool]]:
    """Each check, and whether failing it is a fault on this machine."""
    import torch

    from ..jit import loader, toolchain

    has_gpu = torch.cuda.is_available()
    yield "torch", lambda: str(torch.__version__), True
    yield "driver", _driver, False
    yield "GPU", _gpus, has_gpu or shutil.which("nvidia-smi") is not None
    yield "C++ compiler", lambda: _first_line(*toolchain.find_cxx(), "--version"), True
    yield "ninja", lambda: _first_line(toolchain.find_ninja(), "--version"), True
    yield "nvcc", _nvcc, has_gpu
    yield "cache", _cache, not loader.may_build()
    yield "native path", _native_path, False
    for device in ["cpu", *(f"cuda:{n}" for n in range(torch.cuda.device_count() * has_gpu))]:
        yield device, lambda device=device: _build_and_run(device), True  # type: ignore[misc]


def run(args: argparse.Namespace) -> int:
    logging.getLogger("gpuscan").setLevel(logging.WARNING)
    found = []
    for name, check, is_needed in _checks():
        try:
            status, detail = "ok", check()
        except (RuntimeError, OSError, subprocess.SubprocessError) as error:
            status, detail = "failed" if is_needed else "note", str(error)
        found.append({"check": name, "status": status, "detail": detail})
    if args.json:
        common.print_json(found)
    else:
        common.print_table(("Check", "Status", "Detail"), [list(row.values()) for row in found])
    return int(any(row["status"] == "failed" for row in found))
