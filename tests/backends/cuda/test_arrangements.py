"""Each way of laying a call on tiles gives the oracle's bits."""

import pytest
import torch

import gpuscan
from tests import oracle
from tests.oracle import assert_same
from tests.planning import variants_that_ran

KINDS = {
    "unaligned": lambda accesses: any(access.unaligned for access in accesses),
    "direct": lambda accesses: accesses[0].layout == "direct",
    "flat": lambda accesses: accesses[0].layout == "flat",
    "along_rows": lambda accesses: any(access.layout == "along_rows" for access in accesses),
    "swapped": lambda accesses: any(access.swapped for access in accesses),
}
SMALL_TILES = gpuscan.Config(block_size=512, warps=4)


def kernel_that_ran():
    (only,) = variants_that_ran()
    return only


def misaligned(shape, dtype, device, order=None):
    """It starts one element into its memory, and ends where that does."""
    like = torch.empty_permuted(shape, order or list(range(len(shape))))
    memory = (20 * torch.randn(like.numel() + 1)).to(device, dtype)
    return memory.as_strided(shape, like.stride(), 1)


def check_scan(x, dim, config=None, **options):
    assert_same(gpuscan.cumsum(x, dim, config=config, **options), oracle.cumsum(x, dim, **options))


def check_total(x, dim, **options):
    expected = oracle.reduce("sum", (x,), (dim,), torch.float32, **options)[0]
    assert_same(gpuscan.sum(x, dim, **options), expected.to(x.dtype))


@pytest.mark.parametrize("check", [check_scan, check_total])
@pytest.mark.parametrize(
    ("kind", "dtype", "shape", "dim", "order"),
    [
        ("unaligned", torch.bfloat16, (1100, 131), 0, None),
        ("unaligned", torch.float16, (3, 9001, 3), 1, None),
        ("direct", torch.float32, (3, 700, 45), 1, None),
        ("flat", torch.bfloat16, (1001, 11), 1, None),
        ("flat", torch.bfloat16, (301, 27, 6), 1, None),
        ("along_rows", torch.float32, (70, 5, 90), 1, [2, 1, 0]),
        ("swapped", torch.float32, (37, 50, 6, 4), 3, [3, 2, 1, 0]),
    ],
    ids=str,
)
def test_each_kind(gpu, arrangement, check, kind, dtype, shape, dim, order):
    arrangement(lambda views: [view for view in views if KINDS[kind](view.accesses)])
    check(misaligned(shape, dtype, gpu, order), dim)
    assert KINDS[kind](kernel_that_ran().accesses)


def test_flat_columns_in_reverse_and_by_offsets(gpu, arrangement):
    arrangement(lambda views: [view for view in views if KINDS["flat"](view.accesses)])
    x, offsets = torch.randn(70, 21, 5, device=gpu), torch.tensor([0, 9, 9, 21], device=gpu)
    check_scan(x, 1, reverse=True, exclusive=True)
    check_total(x, 1, offsets=offsets)
    assert all(KINDS["flat"](variant.accesses) for variant in variants_that_ran())


def test_columns_join_axes_that_a_mask_steps_through_unevenly(gpu, arrangement):
    arrangement(lambda views: [view for view in views if view.joined])
    mask = torch.rand(300, 41, 1, device=gpu) < 0.7
    check_scan(torch.randn(300, 41, 3, device=gpu), 0, mask=mask, reverse=True)
    assert kernel_that_ran().column_rank == 2


@pytest.mark.parametrize("check", [check_scan, check_total])
def test_threads_stop_where_their_lines_end(gpu, size_class, check):
    size_class("large")
    check(torch.randn(37, 512, device=gpu).half(), 0)
    assert kernel_that_ran().settings.early_exit_step


@pytest.mark.parametrize(("length", "loads"), [(4099, "evict_first"), (32_768, "streaming")])
def test_reductions_spare_the_cache(gpu, size_class, length, loads):
    size_class("large")
    check_total(misaligned((5, length), torch.bfloat16, gpu), 1)
    assert kernel_that_ran().settings.loads == loads


@pytest.mark.parametrize("reverse", [False, True])
def test_misaligned_results_leave_their_neighbours_alone(gpu, reverse):
    """Lines begin and end at every place within a vector, and some are shorter than one."""
    config = gpuscan.Config(block_size=1024, warps=2)
    for length in (*range(1020, 1034), 2051):
        x = misaligned((9, length), torch.float16, gpu)
        memory = torch.full((9, length + 3), 7.0, dtype=x.dtype, device=gpu)
        gpuscan.cumsum(x, 1, reverse=reverse, out=memory[:, 1:-2], config=config)
        assert_same(memory[:, 1:-2], oracle.cumsum(x, 1, reverse=reverse))
        assert (memory[:, [0, -2, -1]] == 7).all()


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_a_mask_of_whole_lines_hides_their_nans(gpu, dtype):
    x, mask = torch.randn(6, 5000, device=gpu), torch.tensor([1, 0, 2, 0, 1, 1], device=gpu)
    x[1, 77] = torch.nan
    check_total(x, 1, mask=mask.to(dtype)[:, None])


@pytest.mark.parametrize("columns", [2, 4, 8])
def test_scans_of_few_columns_have_small_teams(gpu, size_class, columns):
    size_class("large")
    check_scan(torch.randn(75 * 512 // columns + 3, columns, device=gpu), 0, config=SMALL_TILES)
    settings = kernel_that_ran().settings
    assert settings.team < settings.shape.largest_team(32 * settings.warps) and settings.levels > 1


def test_log_sums_in_float64_keep_their_precision(backend):
    x = torch.randn(40, 300, dtype=torch.float64) * torch.logspace(-12, 3, 40)[:, None]
    x[-1, :2], x[-2, 100], x[-3, 200] = -torch.inf, torch.inf, torch.nan
    found = gpuscan.logcumsumexp(x.to(backend), 1).cpu()
    torch.testing.assert_close(found, x.logcumsumexp(1), rtol=1e-14, atol=1e-14, equal_nan=True)
