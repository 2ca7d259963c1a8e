"""GPU libraries share one CUDA runtime. They load without a GPU, so most of this needs none."""

import ctypes
import hashlib
import os
import time

import pytest
import torch

import gpuscan
from gpuscan import jit
from gpuscan.caches import CACHES
from gpuscan.cli import doctor, main
from gpuscan.jit import cache, loader, toolchain
from gpuscan.jit.source import Source, Target
from tests.marks import slow
from tests.processes import run_python

TARGET = Target(90)
# Two libraries find a function at the same address only if they share its runtime.
TEXT = """
__global__ void kernel() {}
#define EXPORT extern "C" __attribute__((visibility("default")))
EXPORT void* address() { return (void*)cudaGetLastError; }
EXPORT int version() { int version; cudaRuntimeGetVersion(&version); return version; }
"""


def source(name, *link_flags):
    made = Source(name, TEXT, {})
    made.link_flags = link_flags
    return made


def runtime_address(library):
    library.address.restype = ctypes.c_void_p
    return library.address()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    try:
        toolchain.find_toolkit(90)
    except jit.BuildError as error:
        pytest.skip(str(error))
    monkeypatch.setenv("GPUSCAN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(CACHES, "libraries", {})
    return tmp_path / "cache" / "sm_90"


def test_libraries_share_a_runtime_unless_they_ask_for_their_own(folder):
    sources = source("first"), source("second"), source("alone", "-lcudart_static")
    first, second, alone = (loader.load_library(text, TARGET) for text in sources)
    assert runtime_address(first) == runtime_address(second) != runtime_address(alone)
    assert first.version() == alone.version() >= 12000
    sizes = {path.name.partition("-")[0]: path.stat().st_size for path in folder.iterdir()}
    assert sizes.keys() == {"first", "second", "alone", "cuda_runtime"}
    assert sizes["first"] < 100_000 < sizes["alone"]


def test_a_warmed_cache_needs_no_toolkit_and_is_pruned_as_a_whole(folder, tmp_path, monkeypatch):
    assert loader.store(source("probe"), TARGET)
    (runtime,) = folder.glob("cuda_runtime-*")
    os.utime(runtime, (0, 0))
    assert main(["cache", "prune"]) == 0 and runtime.exists()
    moved = folder.parent.rename(tmp_path / "moved")
    script = """
        from tests.jit.test_cuda_runtime import TARGET, loader, source
        print(loader.load_library(source("probe"), TARGET).version() > 0)
    """
    done = run_python(script, GPUSCAN_CACHE_DIR=moved, GPUSCAN_NO_BUILD=1, PATH="")
    assert done.stdout == "True\n"
    moved.rename(folder.parent)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 31 * 24 * 3600)
    assert main(["cache", "prune"]) == 0 and not list(cache.entries())


@pytest.mark.parametrize("fault", [slow("is missing"), "is damaged"])
def test_a_lost_runtime_is_named_and_rebuilt(folder, monkeypatch, fault):
    loader.store(source("probe"), TARGET)
    (runtime,) = folder.glob("cuda_runtime-*")
    runtime.unlink() if fault == "is missing" else runtime.write_bytes(b"")
    with monkeypatch.context() as forbidden:
        forbidden.setenv("GPUSCAN_NO_BUILD", "1")
        with pytest.raises(jit.CacheMiss, match=f"needs {runtime}, which {fault}"):
            loader.load_library(source("probe"), TARGET)
    assert [loader.store(source("probe"), TARGET) for _ in "ab"] == [True, False]


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GPUSCAN_CACHE_DIR", str(tmp_path / "file"))
    with pytest.warns(RuntimeWarning, match="cannot write"):
        assert loader.load_library(source("probe"), TARGET).version() >= 12000


def test_entries_of_version_0_1_do_not_fail_doctor():
    loader.store(Source("old", "", {}), Target())
    (entry,) = cache.entries()
    data = cache.read(entry.path).library + bytes([0])
    entry.path.write_bytes(data + hashlib.sha256(entry.path.name.encode() + data).digest())
    assert doctor._cache().startswith("1 entries")
    assert main(["cache", "prune"]) == 0 and entry.path.exists()


@pytest.mark.gpu
def test_one_librarys_error_does_not_reach_another():
    text = """__global__ void kernel() {}
    extern "C" void launch(int threads, bool throws) {
      kernel<<<1, threads>>>();
      if (throws) throw 0;
    } // {{ n }}"""
    first, second = (jit.load(text, n=n).launch for n in (1, 2))
    for throws in (False, True):
        with pytest.raises(jit.KernelError):
            first(5000, throws)
        second(32, False)
        assert gpuscan.cumsum(torch.ones(3, device="cuda")).tolist() == [1, 2, 3]
