"""Flags, architectures, tuning, and templates on the command line."""

import json
import pickle
import shutil
import subprocess
import warnings

import pytest
import torch

import gpuscan
from gpuscan import jit
from gpuscan.caches import CACHES
from gpuscan.cli import main
from gpuscan.jit import Options, toolchain
from tests.processes import ROOT, run_python

AWKWARD = "$(touch made) `touch made`; $in 'a', b"
SPILLING = """
__global__ void __launch_bounds__(1024) spill(float* x, {{ dtype }}* h) {
  __shared__ float kept[{{ size }}];
  float held[96];
#pragma unroll
  for (int n = 0; n < 96; ++n) held[n] = x[n * 1024 + threadIdx.x];
  kept[threadIdx.x] = held[0] * held[1] + held[2];
  __syncthreads();
#pragma unroll
  for (int n = 0; n < 96; ++n) x[n * 1024 + threadIdx.x] = held[95 - n] + kept[n];
  h[0] = h[0] + h[1];
}
static_assert(sizeof TEXT == LENGTH);
extern "C"
    __global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }
extern "C" __device__ int not_for_the_host() { return 1; }
extern "C" void run(float* x) { auto lambda = [] __device__() {}; spill<<<1, 1024>>>(x, nullptr); }
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUSCAN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache"


def test_flags_arrive_as_given_and_survive_a_warm_up_list(cache, tmp_path, monkeypatch):
    (folder := tmp_path / "my $headers").mkdir()
    (folder / "limit.h").write_text("#define LIMIT 1")
    text = """#include <limit.h>
    #include <omp.h>
    #include <string.h>
    consteval int fast() { return __FAST_MATH__; }
    extern "C" int same(const char* text) { return !strcmp(text, TEXT); }
    extern "C" int limit() { return LIMIT * fast() * (omp_get_max_threads() > 0); }"""
    flags = ["-I", folder.name, f'-DTEXT="{AWKWARD}"', "-fopenmp", "-ffast-math", "-std=c++20"]
    options = Options(flags, ["-lm", "-ffast-math"])
    assert jit.load(text, options).same(torch.tensor([*AWKWARD.encode(), 0], dtype=torch.int8))
    assert torch.tensor(1e-40) * 2 > 0

    (folder / "limit.h").write_text("#define LIMIT 2")
    monkeypatch.setenv("GPUSCAN_RECORD", "kernels.txt")
    assert jit.load(text, options).limit() == 2
    shutil.rmtree(cache)
    monkeypatch.setattr(CACHES, "libraries", {})
    gpuscan.warm(from_file="kernels.txt")
    monkeypatch.setenv("GPUSCAN_NO_BUILD", "1")
    assert jit.load(text, options).limit() == 2
    with pytest.raises(jit.CacheMiss):
        jit.load(text, Options(flags))


@pytest.mark.parametrize("flags", ["{}/libvalue.a", "-L{} -lvalue", "-Wl,-L{},-l:libvalue.a"])
def test_a_rebuilt_static_library(cache, tmp_path, monkeypatch, flags):
    text = 'int value(); extern "C" int answer() { return value(); }'
    options = Options(link_flags=flags.format(tmp_path).split())
    for value in (1, 2):
        (tmp_path / "value.cpp").write_text(f"int value() {{ return {value}; }}")
        subprocess.run([*toolchain.find_cxx(), "-c", "-fPIC", "value.cpp"], check=True)
        subprocess.run(["ar", "rcs", "libvalue.a", "value.o"], check=True)
        assert jit.load(text, options).answer() == value
    (tmp_path / "libvalue.a").unlink()  # as in an image that only runs it
    monkeypatch.setenv("GPUSCAN_NO_BUILD", "1")
    assert jit.load(text, options).answer() == 2


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Options("-O3"), "list of strings"),
        (lambda: Options([3]), "must hold strings"),
        (lambda: Options(link_flags=["-lm\nbuild x: y"]), "one line"),
        (lambda: Options(arch="hopper"), "unknown architecture"),
        (lambda: jit.load(SPILLING, {"size": 1}), "must be a gpuscan.jit.Options"),
        (lambda: jit.load('extern "C";', Options(["-Xcompiler=;id"], arch="9.0")), "a shell"),
        (lambda: jit.load('extern "C" void f() {}', Options([], ["-lnone"])), "cannot find -lnone"),
    ],
)
def test_bad_options(make, words):
    with pytest.raises((TypeError, ValueError, jit.BuildError), match=words):
        make()


def test_cuda_builds_and_is_shown_without_a_gpu(tmp_path, capsys):
    try:
        toolchain.find_toolkit(90)
    except jit.BuildError as error:
        pytest.skip(str(error))
    (path := tmp_path / "spill.cu.j2").write_text(SPILLING)
    text = AWKWARD.replace("made", str(tmp_path / "made"))
    flags = [
        "--extended-lambda",
        "--use_fast_math",
        f'-DTEXT="{text}"',
        f"-DLENGTH={len(text) + 1}",
    ]
    settings = [str(path), "--set", "size=1024", "--set", "dtype=torch.float16", "--arch", "sm_90a"]
    settings += [f"--flag={flag}" for flag in flags]
    assert main(["warm", *settings]) == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUSCAN_NO_BUILD", "1")
        module = jit.load(path, Options(flags, arch="sm_90a"), size=1024, dtype=torch.float16)
    assert repr(pickle.loads(pickle.dumps(module))) == "<gpuscan.jit.Module spill: run>"
    assert ".target sm_90a" in module.ptx and "fma.rn.ftz" in module.ptx
    spill, fence = module.resources["spill(float*, __half*)"], module.resources["fence"]
    assert spill[:2] == (64, 4096) and all(spill[2:]) and not any(fence[1:])
    assert not (tmp_path / "made").exists()
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="no GPU"):
            module.run(torch.ones(1))

    capsys.readouterr()
    assert main(["render", *settings]) == 0
    assert capsys.readouterr().out == module.source and "kept[1024]" in module.source
    assert main(["render", *settings, "--resources"]) == 0
    assert "4096" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("render examples/warp_sum.cu.j2", "block_size"),
        ("render examples/warp_sum.cu.j2 --set 256", "NAME=VALUE"),
        ("render missing.cu", "cannot read"),
        ("render cumsum --set a=1", "for a template"),
        ("render cumsum --arch cpu --ptx", "only CUDA"),
        ("warm --set a=1", "for a template"),
        ("warm examples/warp_sum.cu.j2 --set block_size=64 --arch cpu", "is CUDA"),
    ],
)
def test_bad_commands(arguments, words, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert main(arguments.split()) == 2 and words in capsys.readouterr().err


RESTING = """#include <unistd.h>
extern "C" void rest() {
  static_assert({{ length }} != 1);
  if ({{ length }} == 2) throw 0;
  usleep({{ length }} * {{ unit }});
}"""
STORED_NAME = "inline-65e6d6a9c4447f1c94b058498fc1bee2.tuning.json"


def test_tuning_remembers_its_winner(cache, monkeypatch):
    def tune(run=lambda module: module.rest(), lengths=(3, 1, 0, 2), **more):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = jit.tune(RESTING, {"length": lengths}, run, parameters={"unit": 2000}, **more)
        assert found.parameters == {"length": 0} and "usleep(0 " in found.module.source
        return [str(warning.message) for warning in caught]

    unbuilt, failed = tune()
    assert "{'length': 1}" in unbuilt and "static assert" in unbuilt and "threw" in failed
    assert not tune(pytest.fail)
    (stored,) = cache.glob("cpu/*.json")
    shutil.copy(ROOT / "tests" / "formats" / "template-tuning-1.json", stored)
    assert not tune(pytest.fail) and stored.name == STORED_NAME
    for change in ({"key": "small"}, {"again": True}, {"lengths": [0, 3]}):
        with pytest.raises(ZeroDivisionError):
            tune(lambda module: 1 / 0, **change)
    stored.write_text(json.dumps({"version": 2}))
    assert "format version is 2" in tune()[0]
    with pytest.raises(jit.KernelError):
        tune(lengths=[2])
    with pytest.raises(ValueError, match="list of values"):
        tune(lengths=[])
    with pytest.raises(ValueError, match="limit of 1024"):
        tune(lengths=range(10**9))
    assert main(["cache", "clear", "--tuning"]) == 0 and not stored.exists()


def test_a_stored_pickle_runs_in_a_new_process():
    path = ROOT / "tests" / "formats" / "module-1.pickle"
    script = f"import pickle; print(pickle.load(open({str(path)!r}, 'rb')).answer())"
    assert run_python(script).stdout == "42\n"


@pytest.mark.gpu
def test_cublas_and_other_architectures():
    text = """#include <cublas_v2.h>
    extern "C" float dot(const float* x, int n) {
      cublasHandle_t handle;
      float result;
      cublasCreate(&handle), cublasSdot(handle, n, x, 1, x, 1, &result), cublasDestroy(handle);
      return result;
    }"""
    x = torch.full((8,), 2.0, device="cuda")
    assert jit.load(text, Options(link_flags=["-lcublas"], arch="sm_75")).dot(x, 8) == 32

    text = """__global__ void arch(float* x) {
    #ifdef __CUDA_ARCH__
      *x = __CUDA_ARCH__;
    #endif
    }
    extern "C" void run(float* x) { arch<<<1, 1>>>(x); }"""
    jit.load(text, Options(arch="sm_75")).run(x)
    assert x[0] == 750
    other = "sm_100a" if torch.cuda.get_device_capability() == (9, 0) else "sm_90a"
    with pytest.raises(RuntimeError, match="cannot run on"):
        jit.load(text, Options(arch=other)).run(x)
