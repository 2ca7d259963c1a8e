"""Finding nvcc, and keeping the environment from changing a kernel."""

import pytest

import gpuscan
from gpuscan.caches import CACHES
from gpuscan.jit import BuildError, cache, compiler, loader, toolchain
from gpuscan.jit.source import Source, Target
from gpuscan.warmup import ahead
from tests.planning import cuda, kernel


def test_the_environment_chooses_nvccs_tools_but_not_its_arithmetic(nvcc, tmp_path, monkeypatch):
    wrapper = tmp_path / "wrapper"
    wrapper.write_text('#!/bin/sh\nexec "$@" -DWRAPPED\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CXX", f"{wrapper} g++")
    monkeypatch.setenv("NVCC_PREPEND_FLAGS", f"-DFAST --use_fast_math -I {tmp_path}")
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-DFAST -allow-unsupported-compiler")
    (tmp_path / "found.h").write_text("#if defined FAST || !defined WRAPPED\n#error\n#endif\n")
    monkeypatch.setenv("GPUSCAN_CACHE_DIR", str(tmp_path / "cache"))
    assert loader.store(Source("probe", "#include <found.h>", {}), Target(90))


def test_a_glibc_that_declares_what_cuda_does(nvcc, tmp_path, monkeypatch):
    """These headers add to the system's what glibc 2.42 has: a `noexcept` rsqrt, among others."""
    if tuple(map(int, toolchain.find_toolkit(90).version.split("."))) >= (13, 2):
        pytest.skip("this CUDA agrees with a new glibc by itself")
    (folder := tmp_path / "glibc").mkdir()
    (folder / "features.h").write_text(
        "#include_next <features.h>\n#undef __GLIBC_MINOR__\n#define __GLIBC_MINOR__ 42\n"
    )
    (folder / "math.h").write_text("""#include_next <math.h>
        #if !defined __GLIBC_USE_IEC_60559_FUNCS_EXT_C23 || __GLIBC_USE_IEC_60559_FUNCS_EXT_C23
        extern "C" double rsqrt(double) noexcept;
        #endif""")
    monkeypatch.setenv("GPUSCAN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("NVCC_APPEND_FLAGS", f"-isystem {folder}")
    source = Source("probe", "__global__ void root(double* x) { *x = rsqrt(*x); }", {})
    with monkeypatch.context() as unhelped, pytest.raises(BuildError, match="rsqrt"):
        unhelped.setattr(compiler, "_GLIBC_SHIM", folder / "features.h")
        loader.store(source, Target(90))
    assert loader.store(source, Target(90))


@pytest.mark.slow
def test_two_kinds_of_gpu_and_the_fallback_to_an_architecture(nvcc, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUSCAN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(CACHES, "libraries", {})
    home = tmp_path / "a b$c:é"
    home.symlink_to(nvcc.parent.parent)
    monkeypatch.setattr(
        toolchain, "find_toolkit", lambda *_, **__: toolchain.Toolkit(home, "12", ())
    )
    monkeypatch.setattr(ahead, "_BATCHES", [])
    assert gpuscan.warm("cumsum", "float32", arch="sm_90").built <= 5
    ampere = kernel("cumsum", gpu=cuda(80, "NVIDIA A100-SXM4-80GB"))
    library = ampere.load()
    monkeypatch.setenv("GPUSCAN_NO_BUILD", "1")
    assert kernel("cumsum").load() is not library
    assert [path.name for path in cache.folders()] == ["NVIDIA-A100-SXM4-80GB", "cpu", "sm_90"]
