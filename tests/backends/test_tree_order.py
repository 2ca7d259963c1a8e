"""The same bits at every length, and whatever the strategy, tile, batch or layout."""

import pytest
import torch

import gpuscan
from gpuscan import Config
from gpuscan.backends import runner_for
from gpuscan.calls.request import Operands, Request
from tests import emulator, oracle
from tests.marks import quick_and_slow, slow
from tests.oracle import assert_same

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.int64]
TREE_STRATEGIES = ["lookback", "persistent", "two_pass"]


def around(*edges):
    return sorted({edge + step for edge in edges for step in (-1, 0, 1)})


def values(*shape, dtype=torch.float32):
    return (torch.randn(shape, dtype=torch.float64) * 50).to(dtype)


def checked_cumsum(x, start=0, **options):
    """Into poisoned memory, with a margin that must stay poisoned."""
    dtype = x.dtype if x.is_floating_point() else torch.int64
    memory = torch.full((len(x) + start + 8,), 77, dtype=dtype, device=x.device)
    out = gpuscan.cumsum(x, out=memory[start : start + len(x)], **options)
    assert (memory[:start] == 77).all() and (memory[start + len(x) :] == 77).all()
    return out


def test_the_oracle_brackets_as_the_manual_says():
    def combine(a, b):
        return (a[0] * 3 + b[0] * 5 + 1,)  # not associative, so any other bracketing shows

    x = torch.randint(100, (21,))

    def node(first, size):
        half = size // 2
        return (x[first],) if size == 1 else combine(node(first, half), node(first + half, half))

    def prefix(m):
        return (torch.tensor(9),) if m == 0 else combine(prefix(m & m - 1), node(m & m - 1, m & -m))

    found = oracle.prefixes((x,), combine, (torch.tensor([9]),))[0]
    assert found.tolist() == [prefix(m)[0].item() for m in range(22)]


@pytest.mark.parametrize(
    "dtype", quick_and_slow(DTYPES, [torch.float32, torch.bfloat16, torch.int64]), ids=str
)
def test_lengths_and_alignments(backend, dtype):
    for length in around(1, 4, 32, 128, 512, 1024, 2048, 4096, 2**16):
        x = values(length + 3, dtype=dtype).to(backend)
        for start in (0, 1, 3):
            part = x[start : start + length]
            assert_same(checked_cumsum(part, start // 2), oracle.cumsum(part))


@pytest.mark.parametrize("strategy", quick_and_slow(TREE_STRATEGIES, ["lookback"]))
def test_every_level_above_the_tiles(gpu, strategy):
    config = Config(strategy, block_size=32, warps=1)
    for length in around(32, 32**2, 2 * 32**2, 32**3, 32**3 + 32**2):
        x = values(length).to(gpu)
        assert_same(checked_cumsum(x, config=config), oracle.cumsum(x))
        assert_same(gpuscan.sum(x, config=config), oracle.reduce("sum", (x,), (0,), x.dtype)[0])


@pytest.mark.parametrize("dtype", quick_and_slow(DTYPES, [torch.float32, torch.bfloat16]), ids=str)
@pytest.mark.parametrize("strategy", [*TREE_STRATEGIES[1:], "three_pass"])
def test_strategies_in_place(gpu, strategy, dtype):
    for length in (1, 5000, 70_001):
        # Small whole numbers add exactly, so that three_pass has to agree too.
        x = torch.randint(-3, 4, (length,)).to(dtype)
        x = (x if strategy == "three_pass" else values(length, dtype=dtype)).to(gpu)
        expected = oracle.cumsum(x).to(dtype)
        assert gpuscan.cumsum(x, out=x, config=Config(strategy)) is x
        assert_same(x, expected)


def test_three_pass_adds_the_carry_last(gpu):
    x = values(40, 256)
    local = oracle.cumsum(x)
    expected = oracle.cumsum(local[:, -1], exclusive=True)[:, None] + local
    found = gpuscan.cumsum(x.flatten().to(gpu), config=Config("three_pass", 256, 2))
    assert_same(found, expected.flatten())


def test_three_pass_with_options(gpu):
    x = torch.randint(9, (3, 700, 5), device=gpu)
    options = {"reverse": True, "exclusive": True, "initial": 3, "mask": x > 2}
    found = gpuscan.cumsum(x, 1, config=Config("three_pass", 256, 2), **options)
    assert_same(found, oracle.cumsum(x, 1, **options))


@pytest.mark.parametrize(("block_size", "warps"), [(1024, 32), (4096, 1), (16384, 8), (256, None)])
def test_configs_keep_the_bits(gpu, block_size, warps):
    x = values(50_001).to(gpu)
    assert_same(gpuscan.cumsum(x, config=Config(None, block_size, warps)), oracle.cumsum(x))


@pytest.mark.parametrize("size", [slow("small"), "large"])
@pytest.mark.parametrize(
    "shape", [(300, 3), slow((70, 100)), slow((5, 20_000)), (2, 9001)], ids=str
)
def test_a_row_alone_in_a_batch_and_transposed(backend, shape, size, size_class):
    size_class(size)
    x = values(*shape).to(backend)
    expected, columns = oracle.cumsum(x), x.T.contiguous()
    assert_same(gpuscan.cumsum(x[1]), expected[1])
    assert_same(gpuscan.cumsum(x), expected)
    assert_same(gpuscan.cumsum(columns, 0).T, expected)
    assert_same(gpuscan.cumsum(columns.T, 1), expected)
    total = oracle.reduce("sum", (x,), (1,), x.dtype)[0]
    assert_same(gpuscan.sum(x, 1), total)
    assert_same(gpuscan.sum(columns, 0), total)


def test_size_classes_choose_different_tiles(gpu, size_class):
    x, tiles = values(70, 100).to(gpu), set()
    for size in ("small", "large"):
        size_class(size)
        plan = runner_for(Request("sum", (1,)), Operands((x,))).plan
        tiles.add(plan.kernel.variant.settings.shape)
    assert len(tiles) == 2


def test_extremes_of_zeros_have_one_sign(backend):
    x = torch.tensor([[0.0, -0.0], [-0.0, 0.0]], device=backend)
    assert not gpuscan.amax(x, 1).signbit().any() and gpuscan.amin(x, 1).signbit().all()


def test_float64_accumulation(backend):
    x = values(100_001).to(backend)
    assert_same(gpuscan.cumsum(x, accumulate=torch.float64), oracle.cumsum(x.double()).float())
    total = oracle.reduce("sum", (x,), (0,), torch.float64)[0]
    assert_same(gpuscan.sum(x, accumulate=torch.float64), total.float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_converts_as_in_torch(device, dtype):
    narrow = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)[:, None]
    assert_same(gpuscan.sum(narrow.to(device), 1, dtype=torch.float32), narrow[:, 0].float() + 0)
    ties = (narrow[1:].float() + narrow[:-1].float()) / 2
    wide = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), ties * 0 + 65520])
    assert_same(gpuscan.sum(wide.to(device), 1, dtype=dtype), wide[:, 0].to(dtype) + 0)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", TREE_STRATEGIES)
def test_large_tiles_at_their_edges(strategy):
    x = values(2**23 + 2**18 + 1)
    expected, x = oracle.cumsum(x), x.cuda()
    for length in around(2**21, 2**21 + 8192, 2**23, 2**23 + 2**18):
        assert_same(checked_cumsum(x[:length], config=Config(strategy)), expected[:length])
        assert_same(gpuscan.sum(x[:length], config=Config(strategy)), gpuscan.sum(x[:length].cpu()))


@pytest.mark.parametrize(
    ("columns", "dtype", "options"),
    [
        (2, torch.float32, {}),
        (3, torch.bfloat16, {"reverse": True}),
        (9, torch.float32, {"reverse": True, "include_initial": True}),
        (33, torch.int32, {"exclusive": True}),
    ],
)
@pytest.mark.parametrize("strategy", ["lookback", slow("three_pass")])
def test_thin_columns(gpu, size_class, columns, dtype, options, strategy):
    size_class("large")
    for length in (9000, 9001):  # the second leaves every other batch misaligned
        x = torch.randint(-3, 4, (2, length, columns), device=gpu).to(dtype)
        found = gpuscan.cumsum(x, 1, mask=x != 1, config=Config(strategy), **options)
        assert_same(found, oracle.cumsum(x, 1, mask=x != 1, **options))


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("length", [slow(101), 9001])
def test_rows_at_every_misalignment(gpu, size_class, dtype, length):
    size_class("large")
    x = values(300_000 // length, length + 2, dtype=dtype).to(gpu)[:, 1:-1]
    options, config = {"mask": x > -20, "reverse": length > 101}, Config(None, 4096, 2)
    assert_same(gpuscan.cumsum(x, config=config, **options), oracle.cumsum(x, **options))
    assert_same(gpuscan.sum(x, 1, config=config), gpuscan.sum(x.T.contiguous(), 0, config=config))


@pytest.mark.parametrize(
    ("strategy", "waits"), [("lookback", True), ("persistent", True), ("two_pass", False)]
)
def test_tiles_that_must_wait_for_those_in_front(strategy, waits, monkeypatch):
    """The emulator runs later blocks first. Only `two_pass` has every total before it looks."""
    emulator.install(monkeypatch)
    x, config = values(40_000, dtype=torch.float64), Config(strategy, 32, 1)
    plan = runner_for(Request("sum", (0,), **vars(config)), Operands((x,))).plan
    failed_polls = plan.kernel.load().emulator_failed_polls
    before = failed_polls()
    assert_same(gpuscan.cumsum(x, config=config), oracle.cumsum(x))
    assert (failed_polls() > before) == waits
