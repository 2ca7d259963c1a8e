import itertools

import pytest
import torch

import gpuscan
from gpuscan.backends.cuda.walks import Walk
from tests import oracle
from tests.marks import slow
from tests.oracle import assert_same
from tests.planning import variants_that_ran
from tests.processes import run_python

LENGTH = 20_000
LAYOUTS = {
    "giant": [0, LENGTH],
    "tiny": list(range(LENGTH + 1)),
    "on tile edges": [0, 2047, 2048, 2049, 4096, 4096, 16384, LENGTH],
    "empty": [0] * 5000 + [7] * 9000 + [8, 100] + [2048] * 3000 + [LENGTH] * 5000,
    "short": list(range(0, LENGTH + 1, 100)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_segment_stands_alone(backend, layout):
    x, bounds = torch.randint(-9, 9, (LENGTH,)), LAYOUTS[layout]
    parts = [x[begin:end] for begin, end in itertools.pairwise(bounds)]
    x, offsets = x.to(backend), torch.tensor(bounds, device=backend)
    assert_same(gpuscan.sum(x, offsets=offsets), [part.sum().item() for part in parts])
    forward = torch.cat([5 + part.cumsum(0) for part in parts])
    assert_same(gpuscan.cumsum(x, offsets=offsets, initial=5), forward)
    backward = torch.cat([part.flip(0).cumsum(0).flip(0) - part for part in parts])
    assert_same(gpuscan.cumsum(x, offsets=offsets, reverse=True, exclusive=True), backward)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_resets_and_offsets_give_the_same_bits(backend, layout):
    x, offsets = torch.randn(LENGTH, 3, device=backend), torch.tensor(LAYOUTS[layout])
    resets = torch.isin(torch.arange(LENGTH), offsets)[:, None]
    expected = oracle.cumsum(x, 0, resets=resets, initial=0.1)
    assert_same(gpuscan.cumsum(x, 0, resets=resets.to(backend), initial=0.1), expected)
    assert_same(gpuscan.cumsum(x, 0, offsets=offsets.to(backend), initial=0.1), expected)


def test_offsets_may_be_strided(backend):
    x = torch.arange(10, device=backend)
    offsets = torch.tensor([[0, 9], [4, 9], [10, 9]], device=backend)[:, 0]
    for _ in range(3):  # the native path must not take over a launch on a copy of them
        assert_same(gpuscan.sum(x, offsets=offsets), [6, 39])


def test_segments_of_nothing(backend):
    x, offsets = torch.ones(2, 0, device=backend), torch.zeros(4, dtype=torch.int64, device=backend)
    assert_same(gpuscan.amax(x, 1, offsets=offsets), [[-torch.inf] * 3] * 2)
    assert gpuscan.sum(x, 1, offsets=offsets[:1]).shape == (2, 0)


BAD = [[0, 7, 3, 10], [0, 5, 11], [0, 5, -1], [1, 10], [0, -(2**62), 2**62, 10], [0, 10**9, 10]]


@pytest.mark.parametrize("bounds", BAD, ids=str)
@pytest.mark.parametrize("function", [gpuscan.cumsum, gpuscan.sum])
def test_bad_offsets_raise_on_the_cpu(function, bounds):
    with pytest.raises(ValueError, match="offsets must"):
        function(torch.ones(10), offsets=torch.tensor(bounds))


@pytest.mark.parametrize("function", [gpuscan.cumsum, gpuscan.sum])
def test_bad_offsets_poison_every_result_on_the_gpu(gpu, function):
    for bounds in BAD:
        x, offsets = torch.ones(10, device=gpu), torch.tensor(bounds, device=gpu)
        assert function(x, offsets=offsets).isnan().all()
        assert (function(x.long(), offsets=offsets) == -(2**63)).all()


def test_bad_offsets_among_a_crowd_of_empty_segments(gpu):
    x, offsets = torch.ones(10, device=gpu), torch.tensor([0] + [4] * 50_000 + [10], device=gpu)
    assert_same(gpuscan.sum(x, offsets=offsets), [4] + [0] * 49_999 + [6])
    offsets[30_000] = 3
    assert gpuscan.sum(x, offsets=offsets).isnan().all()


@pytest.mark.parametrize("columns", [slow(1), 32])
def test_totals_of_segments_of_every_scale(gpu, size_class, columns):
    """With many columns a team has few lanes, so the tree above these small tiles is tall."""
    size_class("large")
    x, config = torch.randn(4096, columns), gpuscan.Config(block_size=128, warps=1)
    for scale in (1, 16, 64):  # so that many segments end where a tile does
        for count in (1, 3, 40):
            cuts = torch.randint(4096 // scale, (count - 1,)).sort().values * scale
            offsets = torch.tensor([0, *cuts, 4096])
            (expected,) = oracle.reduce("sum", (x,), (0,), torch.float32, offsets=offsets)
            assert_same(gpuscan.sum(x.to(gpu), 0, offsets=offsets.to(gpu), config=config), expected)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((9000, 4), torch.float32),
        slow((9000, 24), torch.bfloat16),
        slow((2, 3, 3000, 5), torch.float32),
    ],
    ids=str,
)
def test_threads_that_walk_segments_keep_tree_order(gpu, size_class, shape, dtype):
    size_class("large")
    x, length = torch.randn(shape).to(dtype), shape[-2]
    x[..., :70, :] = -0.0  # only the first segment is added to +0
    for scale in (1, 16, 64):
        for count in (1, 3, 300):
            cuts = torch.randint(length // scale, (count,)).sort().values * scale
            offsets = torch.tensor([0] * 300 + [min(20, cuts[0]), *cuts, length])
            (expected,) = oracle.reduce("sum", (x,), (x.ndim - 2,), torch.float32, offsets=offsets)
            assert_same(gpuscan.sum(x.to(gpu), -2, offsets=offsets.to(gpu)), expected.to(dtype))
    for bounds in BAD:
        offsets = 2 * torch.tensor(bounds, device=gpu)
        assert gpuscan.sum(x[..., :20, :].to(gpu), -2, offsets=offsets).isnan().all()
    assert all(isinstance(variant.settings, Walk) for variant in variants_that_ran())


def test_a_walk_with_bad_offsets_reads_nothing_past_its_input():
    """Bad offsets leave some scratch memory unwritten, and a zero there names the first segment."""
    script = f"""
        import ctypes, mmap, pytest, torch, gpuscan
        from gpuscan.backends import size_classes
        from tests import emulator

        def zeroed_scratch(launch, size, *_):
            memory = torch.zeros(size, dtype=torch.uint8)
            return memory, memory.data_ptr(), 0

        emulator.install(pytest.MonkeyPatch())
        emulator.EmulatedLaunch.take_scratch = zeroed_scratch
        size_classes.of_count = lambda count: "large"
        pages = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=torch.float32).view(2, -1)
        x, guard = pages[0, -280:].view(70, 4), ctypes.c_void_p(pages[1].data_ptr())
        assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
        for bounds in {BAD}:
            assert gpuscan.sum(x, 0, offsets=7 * torch.tensor(bounds)).isnan().all()
    """
    run_python(script)


@pytest.mark.slow
def test_states_with_padding_pass_between_tiles(gpu):
    """The compiler leaves a struct's padding undefined, and that must reach no field and no tag."""
    offsets, config = torch.tensor([0, 5, 700, 701, 40_000]), gpuscan.Config(None, 256, 1)
    x, options = torch.randint(-999, 999, (40_000,)), {"offsets": offsets.to(gpu), "config": config}
    parts = x.split(offsets.diff().tolist())
    assert gpuscan.sum(x.to(gpu), **options).tolist() == [part.sum() for part in parts]

    parity_and_peak = gpuscan.Operator(
        lambda a, b: (a[0] ^ b[0], torch.maximum(a[1], b[1])), identity=(False, -999)
    )
    is_odd, peaks = gpuscan.reduce(((x > 0).to(gpu), x.short().to(gpu)), parity_and_peak, **options)
    assert is_odd.tolist() == [(part > 0).sum() % 2 == 1 for part in parts]
    assert peaks.tolist() == [part.max() for part in parts]
