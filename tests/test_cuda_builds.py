"""What nvcc and the planner can show without a GPU."""

import math
import random
import re
import subprocess

import pytest
import torch

import gpuscan
from gpuscan.backends import pool
from gpuscan.backends.cuda import cards
from gpuscan.backends.kernel import Kernel
from gpuscan.backends.stages import Route
from gpuscan.backends.stand_in import scratch_bytes
from gpuscan.backends.steps import Launch
from gpuscan.calls.request import Operands, Request, changed
from gpuscan.cli import doctor
from gpuscan.config import STRATEGIES
from gpuscan.jit import BuildError, cache, compiler, loader, toolchain
from gpuscan.jit.source import Source, Target
from gpuscan.warmup import ahead, catalog

from . import emulator
from .loops import BUILT_IN_SCANS, OPERATORS
from .marks import quick_and_slow, slow
from .planning import best_route, calls_made
from .random_calls import SCANS, RandomCall

H100 = cards.Card(90, "NVIDIA H100 80GB HBM3")


def stage(name, dtype=torch.float32, shape=(2**26,), gpu=H100, dim=0, extras=(), **fields):
    request, operands = catalog.call(name, dtype, shape, dim)
    blanks = {
        "resets": operands.inputs[0].bool(),
        "offsets": torch.empty(9, dtype=torch.int64, device="meta"),
    }
    operands = operands._replace(**{name: blanks[name] for name in extras})
    return best_route(changed(request, **fields), operands, gpu).stages[0]


def kernel(*arguments, **options):
    return stage(*arguments, **options).kernel


@pytest.fixture
def nvcc():
    try:
        return toolchain.find_toolkit(120).home / "bin" / "nvcc"
    except BuildError as error:
        pytest.skip(str(error))


def compile_report(nvcc, kernel, folder, appended=""):
    source = kernel.source()
    for name, text in {**source.headers, "kernel.cu": source.text + appended}.items():
        (folder / name).write_text(text)
    command = [nvcc, *kernel.target.flags, "-Xptxas", "-v", "-cubin", "kernel.cu"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    return done.stderr


@pytest.mark.parametrize("arch", quick_and_slow([75, 80, 86, 89, 90, 100, 120], [75]))
def test_every_architecture(nvcc, arch, tmp_path):
    gpu = cards.Card(arch)
    # Each strategy meets the oldest, the measured and the newest, and one of the others.
    strategies = STRATEGIES[1:] if arch in (75, 90, 120) else [STRATEGIES[1 + arch % 3]]
    for each in (
        *(kernel("cumsum", torch.bfloat16, gpu=gpu, strategy=name) for name in strategies),
        kernel("logsumexp", torch.float16, (2**20, 40), gpu, extras=["offsets"]),
        kernel("masked_sum", torch.float64, (4, 20), gpu),
    ):
        assert f"for 'sm_{arch}'" in compile_report(nvcc, each, tmp_path)


@pytest.mark.parametrize(
    "call",
    [
        {"name": "cumsum"},
        {"name": "sum", "extras": ["offsets"]},
        *(slow({"name": name}) for name in catalog.NAMES if name != "cumsum"),
        *(slow({"name": "cumsum", "dtype": dtype}) for dtype in (torch.bfloat16, torch.int32)),
        slow({"name": "cumsum", "shape": (2**18,)}),
        slow({"name": "cumsum", "shape": (2**22, 32), "dim": 1}),
        slow({"name": "cumsum", "shape": (2**20, 256)}),
        slow({"name": "cumsum", "shape": (2**22, 8)}),
        slow({"name": "cumsum", "extras": ["resets"]}),
        slow({"name": "cumsum", "extras": ["offsets"]}),
        slow({"name": "cumsum", "shape": (2**22, 9)}),
        slow({"name": "cumsum", "shape": (4001, 4001)}),
        slow({"name": "linear_recurrence", "shape": (16, 4096, 1024), "dim": 1}),
    ],
    ids=lambda call: " ".join(map(str, call.values())),
)
def test_no_spills(nvcc, call, tmp_path):
    report = compile_report(nvcc, kernel(**call), tmp_path)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"}


@pytest.mark.parametrize("name", [slow("linear_recurrence"), "logcumsumexp", slow("matrices")])
def test_gradients_do_not_spill(nvcc, name, tmp_path):
    def forward_and_backward():
        loop = (OPERATORS | BUILT_IN_SCANS)[name]
        inputs = [torch.empty(2**12, 2**14, *own, device="meta") for own in loop.shapes()]
        inputs = [each.requires_grad_() for each in inputs]
        if name == "matrices":
            result = gpuscan.scan(inputs, loop.operator())[1]
        else:
            result = getattr(gpuscan, name)(*inputs)
        result.backward(torch.empty_like(result))

    (stage,) = best_route(*calls_made(forward_and_backward)[1], H100).stages
    report = compile_report(nvcc, stage.kernel, tmp_path)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"}


@pytest.mark.parametrize("dim", [0, 1])
def test_general_kernels_do_not_spill(nvcc, dim, tmp_path):
    found = [Route((stage("cumsum", shape=(99, 99), dim=dim),))]
    report = compile_report(nvcc, pool.general_for(found, H100), tmp_path)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"}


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
    monkeypatch.setattr(loader, "_loaded", {})
    home = tmp_path / "a b$c:é"
    home.symlink_to(nvcc.parent.parent)
    monkeypatch.setattr(
        toolchain, "find_toolkit", lambda *_, **__: toolchain.Toolkit(home, "12", ())
    )
    monkeypatch.setattr(ahead, "_BATCHES", [])
    assert gpuscan.warm("cumsum", "float32", arch="sm_90").built <= 5
    ampere = kernel("cumsum", gpu=cards.Card(80, "NVIDIA A100-SXM4-80GB"))
    library = ampere.load()
    monkeypatch.setenv("GPUSCAN_NO_BUILD", "1")
    assert kernel("cumsum").load() is not library
    assert [path.name for path in cache.folders()] == ["NVIDIA-A100-SXM4-80GB", "cpu", "sm_90"]


@pytest.mark.parametrize("name", ["cumsum", "sum"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_a_thousand_lengths_need_at_most_four_kernels(name, dtype):
    lengths = [int(2 ** random.Random(seed).uniform(0, 31)) for seed in range(1000)]
    assert len({kernel(name, dtype, (n,)) for n in lengths}) <= 4


@pytest.mark.parametrize("name", cards.TABLE)
def test_the_table_fits_each_card(name):
    row = cards.TABLE[name]
    gpu = cards.Card(row.arch, f"NVIDIA {name}")
    assert cards.row_for(gpu) is row
    for length, size in zip(catalog.LENGTHS, cards.SIZES, strict=True):
        settings = cards.settings_for(gpu, size, has_long_rows=True)
        assert settings.strategy in ("lookback", "persistent")
        assert 3 * settings.tile_bytes <= gpu.shared_bytes
        chosen = kernel("cummax", torch.float64, (length,), gpu).variant.tiling
        assert chosen.strategy == settings.strategy


@pytest.mark.parametrize(
    ("name", "multiprocessors", "advice"),
    [
        ("NVIDIA H100 80GB HBM3", 132, "measured"),
        ("NVIDIA H200", 132, "measured"),
        ("NVIDIA H100 PCIe", 114, "unmeasured; try `gpuscan tune`"),
        ("NVIDIA H100 NVL", 132, "unmeasured; try `gpuscan tune`"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 16, "unmeasured; try `gpuscan tune`"),
        ("NVIDIA H100 80GB HBM3", 60, "unmeasured; try `gpuscan tune`"),
    ],
)
def test_doctor_counts_only_whole_measured_cards(monkeypatch, name, multiprocessors, advice):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(ahead, "visible_cards", lambda: [cards.Card(90, name, multiprocessors)])
    assert doctor._gpus() == f"{name}, sm_90 (settings: {advice})"


def test_the_limits_of_sm_107():
    gpu = cards.Card(107)
    tiles = kernel("sum", shape=(2**18,), gpu=gpu).variant.tiling
    assert (gpu.shared_bytes, gpu.threads) == (228 * 1024, 1024)
    assert tiles.blocks_per_sm * tiles.warps * 32 <= 1024


@pytest.mark.parametrize(
    ("gpu", "large", "huge"),
    [
        (cards.Card(89, "NVIDIA L4"), 4096, 4096),
        (cards.Card(90, "NVIDIA H100 80GB HBM3"), 8192, 8192),
        (cards.Card(90, "NVIDIA H200"), 8192, 16384),
        (cards.Card(101, "a card of tomorrow"), 8192, 8192),  # with little shared memory
    ],
)
def test_faster_memory_gets_larger_tiles(gpu, large, huge):
    def block_size(*shape):
        return math.prod(kernel("cumsum", torch.float32, shape, gpu).variant.tiling.shape)

    assert (block_size(2**24), block_size(2**28), block_size(2**20, 256)) == (large, huge, large)


@pytest.mark.parametrize(("arch", "kilobytes"), [(75, 64), slow(86, 99)])
def test_defaults_fit_a_card_with_little_shared_memory(nvcc, arch, kilobytes, tmp_path):
    kernels = []
    for seed in range(150):
        call = RandomCall(seed, "cpu", most_elements=2000)
        inputs = tuple(
            each.to("meta").expand(2**24, *call.shape).contiguous() for each in call.inputs
        )
        request = Request(call.operator, (call.dims[0] + 1,), reduce=call.name not in SCANS)
        route = best_route(request, Operands(inputs, inputs[0].double()), cards.Card(arch))
        kernels.append(route.stages[0].kernel)

    def tile_bytes(kernel):
        element = sum(each.dtype.itemsize for each in kernel.work.operands)
        return element * math.prod(kernel.variant.tiling.shape)

    # The compiler knows the true size; ask it about the largest tiles.
    for each in sorted(set(kernels), key=tile_bytes)[-3:]:
        fits = f"static_assert(gpuscan::kSharedBytes<gpuscan::Call> <= {kilobytes} * 1024);"
        assert "registers" in compile_report(nvcc, each, tmp_path, fits)


def allocated_scratch_bytes(stage, monkeypatch):
    """What the kernel's own C++ asks for. Without `run`, that builds in a fraction of a second."""
    whole = emulator.emulated_source(stage.kernel)
    text = re.sub(r"return gpuscan::run<.*?;", "return nullptr;", whole.text)
    library = loader.load_library(Source("scratch", text, whole.headers), Target())
    monkeypatch.setattr(Kernel, "load", lambda kernel: library)
    return Launch(stage, H100, torch.device("cuda", 0)).scratch_bytes


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 20))])
def test_scratch_is_small_on_any_shape(seed, monkeypatch):
    generator = random.Random(seed)
    for _ in range(15):
        length, inner = (int(2 ** generator.uniform(0, power)) for power in (24, 12))
        shape = (2**25 // (length * inner) + 1, length, inner)
        dtype = generator.choice([torch.float32, torch.bfloat16, torch.float64])
        found = stage(generator.choice(["cumsum", "sum", "cummax"]), dtype, shape, dim=1)
        allocated = allocated_scratch_bytes(found, monkeypatch)
        assert 0 <= allocated <= 0.05 * math.prod(shape) * dtype.itemsize, shape
        assert allocated <= scratch_bytes(found), "the planner's estimate is too low"
