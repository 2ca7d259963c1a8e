"""The CPU's tiles, threads and instruction sets never change a bit."""

import math
import os
import platform
import random
import shutil

import pytest
import torch

import gpuscan
from gpuscan.backends.cpu import instructions
from gpuscan.caches import CACHES
from gpuscan.jit.source import TEMPLATES, Target
from tests import oracle
from tests.oracle import assert_same
from tests.planning import CPU, kernel, variants_that_ran
from tests.processes import run_python

# Each is cut or shared among threads in a way of its own.
SHAPES = [
    ((300_001,), 0),
    ((2, 140_000), 1),
    ((41, 4100), 1),
    ((9000, 13), 1),
    ((5000, 16), 1),
    ((70_001, 3), 0),
    ((20_000, 8), 0),
    ((1500, 100), 0),
    ((67, 2500), 0),
    ((2, 50_000), 0),
    ((1, 70_000), 0),
    ((700, 8, 20), 1),
    ((23, 3900), 1),
]


@pytest.fixture(params=[1, 3])
def threads(request):
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)


def offsets_for(length):
    cuts = torch.randint(length + 1, (length // random.Random(length).choice([2, 50, 9000]) + 3,))
    cuts[0], cuts[1] = 0, length
    return cuts.sort().values


def total(x, dim, **options):
    return oracle.reduce("sum", (x,), (dim,), x.dtype, **options)[0]


@pytest.mark.parametrize(("shape", "dim"), SHAPES, ids=str)
def test_every_kind_of_tile(threads, shape, dim):
    dense, offsets = torch.randn(shape), offsets_for(shape[dim])
    for x in (dense, dense.transpose(0, -1).contiguous().transpose(0, -1)):
        assert_same(gpuscan.cumsum(x, dim), oracle.cumsum(x, dim))
        assert_same(gpuscan.sum(x, dim), total(x, dim))
    assert_same(gpuscan.sum(x, dim, offsets=offsets), total(x, dim, offsets=offsets))
    options = {"reverse": True, "exclusive": True, "offsets": offsets, "initial": 0.1}
    options["mask"] = torch.rand(shape[-1]) < 0.8
    assert_same(gpuscan.cumsum(dense, dim, **options), oracle.cumsum(dense, dim, **options))
    expected = oracle.cumsum(dense, dim)
    assert_same(gpuscan.cumsum(dense, dim, out=dense), expected)


@pytest.mark.parametrize(("shape", "dim"), SHAPES[::2], ids=str)
def test_indices_and_gradients_cross_tiles(threads, shape, dim):
    x = torch.randn(shape, requires_grad=True)
    found, expected = gpuscan.cummax(x, dim), torch.cummax(x, dim)
    assert_same(found.indices, expected.indices)
    gradients = [torch.autograd.grad(result.values.sum(), x)[0] for result in (found, expected)]
    assert_same(*gradients)


@pytest.mark.parametrize("shape", [(50, 30, 49), (3, 70, 4096)], ids=str)
def test_dims_that_do_not_merge(threads, shape):
    x = torch.randn(shape)
    assert_same(gpuscan.sum(x, (0, 2)), oracle.reduce("sum", (x,), (0, 2), x.dtype)[0])


def test_every_instruction_set_gives_the_same_bits(monkeypatch):
    x, results = torch.randn(70, 3000).half(), []
    for name in filter(instructions.runs_here, list(instructions.SETS)[::-1]):
        monkeypatch.setattr(instructions, "best", lambda name=name: name)
        CACHES.forget_plans()
        results.append([gpuscan.logcumsumexp(x, dim, dtype=torch.float32) for dim in (0, 1)])
        ran = {variant.settings for variant in variants_that_ran()}
        assert ran == {name}
    for dim, (first, *others) in enumerate(zip(*results)):
        torch.testing.assert_close(first, x.double().logcumsumexp(dim).float())
        for other in others:
            assert_same(other, first)


@pytest.mark.parametrize(
    ("name", "extras", "wanted"),
    [
        ("cumsum", (), "AVX2"),
        ("cumsum", ("offsets",), "AVX2"),
        ("sum", ("offsets",), "AVX512"),
        ("logcumsumexp", (), "AVX512"),
    ],
)
def test_which_kernels_use_avx2_on_a_processor_with_avx512(monkeypatch, name, extras, wanted):
    monkeypatch.setattr(instructions, "best", lambda: "AVX512")
    assert kernel(name, gpu=CPU, extras=extras).variant.settings == wanted


def test_the_optimize_pragma_repeats_the_command_line():
    """GCC 11 and earlier forget any flag that it leaves out, even -ftree-vectorize."""
    header = (TEMPLATES / "include/cpu/loops.h").read_text()
    flags = {*Target().flags, *instructions.flags(instructions.PORTABLE)}
    unaffected = {"-std=c++17", "-O2", "-fno-fast-math", "-fvisibility=hidden"}
    assert {flag for flag in flags if f'"{flag[2:]}"' not in header} == unaffected


@pytest.fixture
def avx2(monkeypatch):
    if not instructions.runs_here("AVX2"):
        pytest.skip("needs AVX2")
    monkeypatch.setattr(instructions, "best", lambda: "AVX2")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_squares_keep_tree_order(avx2, threads, dtype):
    """Every count of levels, with rows that fill the last square or do not. Order matters here."""
    shapes = [(rows, 2**levels - rows // 2) for levels in range(2, 13) for rows in (1, 3)]
    for shape in [*shapes, (1, 300_001), (700, 13), (9, 64)]:
        a, b = 1 + torch.randn(shape, dtype=dtype) / 999, torch.randn(shape, dtype=dtype)
        assert_same(gpuscan.linear_recurrence(a, b), oracle.scan("recurrence", (a, b), 1, dtype)[1])
        assert_same(gpuscan.sum(b, 1), total(b, 1))


# Along dim 1. Lines that end with a leaf or inside one, in tiles that have leaves and tiles that do
# not; columns that fill their vectors or do not, and rows that take several tiles.
ONE_COLUMN = [(8, 8), (36, 16), (36, 13), (5, 64), (2, 2112), (1, 300_001)]
SEVERAL_COLUMNS = [(50, 4, 32), (9, 13, 40), (1, 3001, 45), (2, 19, 700), (1, 23, 9001)]


@pytest.mark.parametrize("shape", ONE_COLUMN + SEVERAL_COLUMNS, ids=str)
def test_leaves_lift_and_finish_each_element(avx2, threads, shape):
    x = torch.randn(shape)
    options = {"reverse": True, "exclusive": True, "offsets": offsets_for(shape[1]), "initial": 0.1}
    options["mask"] = torch.rand(shape[-1]) < 0.8
    assert_same(gpuscan.cumsum(x, 1, **options), oracle.cumsum(x, 1, **options))
    assert_same(gpuscan.cummax(x, 1).indices, torch.cummax(x, 1).indices)
    assert_same(gpuscan.sum(x, 1), total(x, 1))
    a = 1 + torch.randn(shape[-1]) / 999
    assert_same(
        gpuscan.linear_recurrence(a, x, 1), oracle.scan("recurrence", (a, x), 1, x.dtype)[1]
    )
    expected = oracle.cumsum(x, 1)
    assert_same(gpuscan.cumsum(x, 1, out=x), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_padding_does_not_reach_a_reductions_total(avx2, dtype):
    """Where a line's last tile is padded, its buffer still holds elements of the tile before."""
    for shape in [(700, 13), (300, 101), (3, 9001), (90, 19, 32), (2, 1301, 45)]:
        x = (-1 - torch.rand(shape)).to(dtype)  # and 0, in a fresh buffer, would be the largest
        assert_same(gpuscan.amax(x, 1), x.amax(1))
        assert_same(gpuscan.sum(x, 1), total(x.float(), 1).to(dtype))


def test_column_leaves_under_a_static_mask_that_all_positions_share(avx2):
    x, mask = torch.randn(64, 645), torch.rand(645) < 0.7
    found = gpuscan.cumsum(x, 0, mask=gpuscan.StaticMask(mask))
    assert_same(found, oracle.cumsum(x, 0, mask=mask))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_leaves_of_16_bit_elements(avx2, dtype):
    """The inputs start at an odd element, so that no pair is aligned."""
    for shape in ONE_COLUMN + SEVERAL_COLUMNS:
        x = torch.randn(1 + math.prod(shape), dtype=dtype)[1:].view(shape)
        options = {"exclusive": True, "resets": torch.rand(shape) < 0.02}
        assert_same(gpuscan.cumsum(x, 1, **options), oracle.cumsum(x, 1, **options))
        expected = oracle.cumsum(x, 1)
        assert_same(gpuscan.cumsum(x, 1, out=x), expected)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs several instruction sets")
def test_a_shared_cache_runs_nothing_that_this_processor_lacks(monkeypatch):
    monkeypatch.setattr(instructions, "best", lambda: "AVX512")
    gpuscan.warm("cumprod", "int16", arch="cpu")
    monkeypatch.setattr(instructions, "best", lambda: "portable")
    monkeypatch.setenv("GPUSCAN_NO_BUILD", "1")
    x = torch.randint(-1, 2, (100,), dtype=torch.int16)
    assert_same(gpuscan.cumprod(x), x.cumprod(0))
    loaded = {kernel.variant.settings for group in CACHES.kernels.values() for kernel in group}
    assert loaded == {"portable"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_log_sums_are_within_a_few_roundings(dtype):
    gaps = torch.cat([torch.logspace(-9, 1.9, 20_000), torch.tensor([0, 200, 800, torch.inf])])
    x = torch.stack([torch.zeros_like(gaps), -gaps], 1).to(dtype)
    expected = x[:, 1].double().exp().log1p().to(dtype)
    tolerances = {"rtol": 4 * torch.finfo(dtype).eps, "atol": 2 * torch.finfo(dtype).tiny}
    torch.testing.assert_close(gpuscan.logsumexp(x, 1), expected, **tolerances)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_exp_covers_its_whole_range(dtype):
    x = torch.cat([torch.linspace(-760, 720, 50_001), torch.tensor([0, torch.inf, torch.nan])])
    x, limits = torch.cat([x, -x]).to(dtype)[:, None], torch.finfo(dtype)
    found = gpuscan.scan(x, gpuscan.Operator(lambda a, b: a + b, 0, lift=torch.exp))
    tolerances = {"rtol": 2 * limits.eps, "atol": limits.tiny * limits.eps}
    torch.testing.assert_close(found, x.double().exp().to(dtype), equal_nan=True, **tolerances)


def test_a_users_cxx_sees_only_real_states():
    euclid = "[](long x, long y) { for (long r; (r = x % y); y = r) x = y; return y; }(a, b)"
    gcd = gpuscan.Operator(euclid, 5040)  # it traps on a zero
    x = torch.tensor([840, 360, 84, 35, 11]).repeat(7, 1)
    assert gpuscan.scan(x, gcd, 1).tolist() == [[840, 120, 12, 1, 1]] * 7


THREADS_AND_FORKS = """
import os, torch
torch.set_num_threads(3)
x = torch.randn(1 << 21)
x.add(1)  # starts torch's threads

def in_a_fork(check):
    if (child := os.fork()) == 0:
        os._exit(not check())
    assert os.waitpid(child, 0)[1] == 0

def total():
    import gpuscan
    return gpuscan.cumsum(x)[-1].item()

in_a_fork(lambda: total() == total())  # gpuscan is first imported there
threads = set(os.listdir("/proc/self/task"))
expected = total()
assert set(os.listdir("/proc/self/task")) == threads
in_a_fork(lambda: total() == expected)
loader = torch.utils.data.DataLoader([0, 1], num_workers=1, collate_fn=lambda _: total())
assert list(loader) == [expected] * 2
"""


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs /proc")
def test_torchs_own_threads_serve_and_a_fork_does_not_hang():
    run_python(THREADS_AND_FORKS)


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_clang_gives_the_same_bits(tmp_path):
    code = """
import torch, gpuscan
from tests import oracle
x, resets = torch.randn(9, 9000).bfloat16(), torch.rand(9000) < 0.01
for dim in (0, 1):
    oracle.assert_same(gpuscan.cumsum(x, dim, resets=resets), oracle.cumsum(x, dim, resets=resets))
gpuscan.warm("cumsum", "float16", arch="cpu")  # also the portable kernel, which has no AVX2
"""
    run_python(code, CXX="clang++", GPUSCAN_CACHE_DIR=str(tmp_path))
