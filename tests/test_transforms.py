"""`transform`, `softmax` and `log_softmax`."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import gpuscan
from gpuscan import Config, Operator
from tests import oracle
from tests.marks import quick_and_slow, slow
from tests.oracle import assert_same
from tests.planning import H100, calls_made, planned, variants_that_ran

SHARE = Operator(torch.add, 0, finish=lambda total, x: x / total)
# Its gradient takes a scan, since the total and an element do not determine the other elements'.
OVER_PRODUCT = Operator(torch.mul, 1, finish=lambda total, x: x * x / total)
STANDARDISED = Operator(
    lambda a, b: (a[0] + b[0], a[1] + b[1], a[2] + b[2]),
    (0, 0, 0),
    lift=lambda x, gain: (1.0, x, x * x),
    finish=lambda t, x, gain: gain * (x - t[1] / t[0]) * torch.rsqrt(1 + t[2] / t[0]),
)

LENGTH = 6000
LAYOUTS = {
    "short": [*range(0, LENGTH, 19), LENGTH],
    "skewed, with a tail": [0, 0, 0, 3, 1024, 1024, 1025, 5000, 5000, 5007, 5007],
    "single elements": list(range(LENGTH + 1)),
    "crowded": [0] * 5000 + [7] * 9000 + [8, 100] + [2048] * 9000 + [4096] * 5000,
    "one segment": [0, LENGTH],
    "no segment": [0],
    "long among many": [0] * 200 + [1, 63, 64, 128, 200, 1024, 5500, 5567, 5700],
}


def shares(x, dim, *, mask=None, offsets=None):
    """What `SHARE` gives, from totals in tree order."""
    keep = torch.ones((), dtype=torch.bool) if mask is None else mask
    (totals,) = oracle.reduce("sum", (x,), (dim,), torch.float32, mask=mask, offsets=offsets)
    if offsets is None:
        return torch.where(keep, x / totals.unsqueeze(dim), 0).to(x.dtype)
    found, totals = torch.zeros_like(x), totals.repeat_interleave(offsets.diff(), dim)
    covered = torch.where(keep, x, 0).narrow(dim, 0, offsets[-1])
    found.narrow(dim, 0, offsets[-1]).copy_(covered / totals)
    return torch.where(keep, found, 0)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((5, 3000), 1),
        slow((700, 13), 1),
        slow((3, 300, 40), 1),
        slow((2, 70_000), 1),  # a cluster for each line
        slow((2, 3000, 40), 1),  # the same, for several tiles of columns
        slow((300_000,), 0),  # two passes
        slow((9000, 24), 0),
    ],
    ids=str,
)
def test_lines_have_totals_in_tree_order(backend, shape, dim):
    x = torch.rand(shape)
    keep = x > 0.2
    found = gpuscan.transform(
        x.where(keep, torch.nan).to(backend), SHARE, dim, mask=keep.to(backend)
    )
    assert_same(found, shares(x, dim, mask=keep))


@pytest.mark.parametrize(
    "strategy", quick_and_slow(["lookback", "persistent", "two_pass"], ["lookback"])
)
def test_small_tiles_give_the_same_bits(gpu, strategy):
    config = Config(strategy, block_size=256, warps=2)
    for length in (200, 2000, 9000):  # one tile, a cluster, two passes
        x = torch.rand(2, length)
        assert_same(gpuscan.transform(x.to(gpu), SHARE, config=config), shares(x, 1))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["persistent", "two_pass", "three_pass"])
def test_every_strategy_takes_offsets(gpu, strategy):
    x, offsets = torch.rand(LENGTH), torch.tensor(LAYOUTS["skewed, with a tail"])
    config = Config(strategy, block_size=128, warps=2)
    found = gpuscan.transform(x.to(gpu), SHARE, offsets=offsets.to(gpu), config=config)
    assert_same(found, shares(x, 0, offsets=offsets))


@pytest.mark.parametrize(
    ("columns", "dtype", "size"),
    [
        ((), torch.float32, "small"),
        ((8,), torch.bfloat16, "large"),
        slow((), torch.bfloat16, "large"),
        slow((3,), torch.float32, "large"),
        slow((4,), torch.float32, "large"),
        slow((48,), torch.float32, "large"),
        slow((48,), torch.float32, "small"),
    ],
    ids=str,
)
def test_segments_have_totals_in_tree_order(backend, size_class, columns, dtype, size):
    size_class(size)
    x = torch.rand(LENGTH, *columns).to(dtype)
    for offsets in map(torch.tensor, LAYOUTS.values()):
        found = gpuscan.transform(x.to(backend), SHARE, 0, offsets=offsets.to(backend))
        assert_same(found, shares(x, 0, offsets=offsets))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dim"), [((9, 700), 1), ((300, 20), 1), ((3, 700, 8), 1)], ids=str
)
def test_many_lines_share_offsets(backend, size_class, shape, dim):
    size_class("large")
    x, offsets = torch.rand(shape), torch.tensor([0, 0, 3, 11, shape[dim] - 2], dtype=torch.int32)
    keep = torch.rand(*shape[:2], *[1] * len(shape[2:])) > 0.2
    options = {"mask": keep.to(backend), "offsets": offsets.to(backend)}
    found = gpuscan.transform(x.to(backend), SHARE, dim, **options)
    assert_same(found, shares(x, dim, mask=keep, offsets=offsets))


def test_vectors_of_columns_need_not_be_aligned(gpu, size_class):
    size_class("large")
    flat, offsets = torch.rand(8 * 500 + 1).bfloat16(), torch.tensor([*range(20), 300, 490])
    on_gpu = flat.to(gpu)
    for start in (0, 1, 0, 1):
        x, expected = (t[start : start + 8 * 500].view(500, 8) for t in (on_gpu, flat))
        found = gpuscan.transform(x, SHARE, 0, offsets=offsets.to(gpu))
        assert_same(found, shares(expected, 0, offsets=offsets))
    assert all(variant.settings.width > 1 for variant in variants_that_ran())


def by_segment(function, bounds, keep, *inputs, dropped=0.0):
    """`function` of each segment's kept elements, in plain torch."""
    found = torch.full_like(inputs[0], dropped)
    for begin, end in itertools.pairwise(bounds):
        (kept,) = torch.where(keep[begin:end])
        if len(kept):
            found = found.index_put((begin + kept,), function(*[x[begin + kept] for x in inputs]))
    return found


BOUNDS, KEEP = [0, 3, 3, 4, 9], torch.tensor([1, 1, 0, 0, 1, 1, 1, 0, 1, 1, 1]).bool()
FUNCTIONS = {
    "softmax": (lambda x, w, **o: gpuscan.softmax(x, 0, **o), lambda x, w: x.softmax(0)),
    "log_softmax": (
        lambda x, w, **o: gpuscan.log_softmax(x, 0, **o).nan_to_num(neginf=0),
        lambda x, w: x.log_softmax(0),
    ),
    "two inputs": (
        lambda x, w, **o: gpuscan.transform((x, w), STANDARDISED, 0, **o),
        lambda x, w: w * (x - x.mean(0)) * torch.rsqrt(1 + x.square().mean(0)),
    ),
    "product": (
        lambda x, w, **o: gpuscan.transform(x, OVER_PRODUCT, 0, **o),
        lambda x, w: x * x / x.prod(0),
    ),
}


def cases(name, backend, has_offsets):
    ours, plain = FUNCTIONS[name]
    options = {"mask": KEEP[:, None].to(backend)}
    options["offsets"] = torch.tensor(BOUNDS, device=backend) if has_offsets else None
    return (
        lambda x, w: ours(x.to(backend), w.to(backend), **options).cpu(),
        lambda x, w: by_segment(plain, BOUNDS if has_offsets else [0, 11], KEEP, x, w.expand_as(x)),
    )


def derivatives(function, x, w, weights, order):
    inputs = [x.clone().requires_grad_(), w.clone().requires_grad_()]
    found = [function(*inputs)]
    for _ in range(order):
        loss = (found[-1] * weights).sum()
        found += torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)[::-1]
    return found


@pytest.mark.parametrize("has_offsets", [True, slow(False)])
@pytest.mark.parametrize("name", quick_and_slow(FUNCTIONS, ["softmax"]))
def test_gradients(backend, name, has_offsets):
    x, weights = 0.5 + torch.rand(2, 11, 2, dtype=torch.float64)
    w, (ours, plain) = torch.rand(11, 1, dtype=torch.float64), cases(name, backend, has_offsets)
    with_junk = x.where(KEEP[:, None], torch.nan)
    with_junk[9:] = torch.inf if has_offsets else with_junk[9:]
    assert_close(derivatives(ours, with_junk, w, weights, 1), derivatives(plain, x, w, weights, 1))


@pytest.mark.slow
@pytest.mark.parametrize("has_offsets", [True, False])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_higher_orders_and_forward_mode(device, name, has_offsets):
    x, weights = 0.5 + torch.rand(2, 11, 2, dtype=torch.float64)
    w, pair = torch.rand(11, 1, dtype=torch.float64), cases(name, device, has_offsets)
    assert_close(*[derivatives(f, x, w, weights, 3 if name == "softmax" else 2) for f in pair])
    assert_close(*[torch.func.jvp(f, (x, w), (weights, w)) for f in pair])
    losses = [lambda x, f=f: (f(x, w) * weights).sum() for f in pair]
    assert_close(*[torch.func.hessian(loss)(x) for loss in losses])
    assert_close(*[torch.func.jacrev(torch.func.jacfwd(loss))(x) for loss in losses])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("columns", [(), (8,), (48,)], ids=str)
def test_the_gradient_of_a_softmax_across_tiles(gpu, size_class, columns, dtype):
    size_class("large")
    x, weights = torch.randn(2, LENGTH, *columns).to(dtype)
    keep, tolerance = (
        torch.ones(LENGTH),
        {"atol": 1e-2, "rtol": 2e-2} if dtype.itemsize == 2 else {},
    )
    for name in ("short", "skewed, with a tail", "crowded"):
        ours, exact = x.to(gpu, copy=True).requires_grad_(), x.float().clone().requires_grad_()
        found = gpuscan.softmax(ours, 0, offsets=torch.tensor(LAYOUTS[name], device=gpu))
        expected = by_segment(lambda x: x.softmax(0), sorted(set(LAYOUTS[name])), keep, exact)
        found.backward(weights.to(gpu)), expected.backward(weights.float())
        assert_close(
            (found.float().cpu(), ours.grad.float().cpu()), (expected, exact.grad), **tolerance
        )


@pytest.mark.parametrize("name", quick_and_slow(["softmax", "log_softmax"], ["log_softmax"]))
def test_special_values_are_as_in_torch(backend, name):
    inf, lowest = torch.inf, torch.finfo(torch.float32).min
    rows = [[0, -inf, 1], [-inf] * 3, [torch.nan, 0, 1], [lowest, -inf, lowest]]
    x = torch.tensor([*rows, [1e30, 1e30, -1e30], [100, 0, -100]])
    found = getattr(gpuscan, name)(x.to(backend))
    assert_close(found.cpu(), getattr(torch, name)(x, -1), equal_nan=True)


@pytest.mark.slow
def test_what_is_dropped_has_a_log_probability_of_minus_infinity(backend):
    x, offsets = torch.zeros(5, device=backend), torch.tensor([0, 2, 4], device=backend)
    found = gpuscan.log_softmax(x, mask=gpuscan.StaticMask([0, 1, 0, 0, 1]), offsets=offsets)
    assert_same(found, [-torch.inf, 0, -torch.inf, -torch.inf, -torch.inf])


@pytest.mark.slow
def test_results_may_be_nested_and_read_the_position(backend):
    op = Operator(
        torch.maximum,
        -(2**63),
        finish=lambda top, x: {"is_top": x == top, "at": gpuscan.position() * top},
    )
    x, offsets = torch.tensor([3, 5, 2, 1, 9], device=backend), torch.tensor([0, 2, 4])
    found = gpuscan.transform(x, op, offsets=offsets.to(backend))
    assert_same(found["is_top"], [False, True, True, False, False])
    assert_same(found["at"], [0, 5, 4, 6, 0])


@pytest.mark.slow
def test_nothing_and_a_single_number(backend):
    assert gpuscan.softmax(torch.ones(0, 3, device=backend)).shape == (0, 3)
    assert gpuscan.softmax(torch.ones(3, 0, device=backend)).shape == (3, 0)
    x = torch.tensor(4.0, device=backend, requires_grad=True)
    gpuscan.softmax(x).backward()
    assert_same(torch.stack([gpuscan.softmax(x).detach(), x.grad.abs()]), [1, 0])


@pytest.mark.parametrize(
    "bounds", [[0, 7, 3, 10], [0, 5, 11], [1, 10], [0, -(2**62), 2**62, 10]], ids=str
)
def test_bad_offsets_poison_every_result(gpu, bounds):
    x, offsets = torch.ones(10, device=gpu), torch.tensor(bounds, device=gpu)
    assert gpuscan.transform(x, SHARE, offsets=offsets).isnan().all()


@pytest.mark.slow
def test_it_compiles_and_maps(device):
    x, offsets = torch.randn(3, 9, device=device), torch.tensor([0, 2, 7], device=device)

    def loss(x):
        y = gpuscan.softmax(x, offsets=offsets) + gpuscan.transform(x.exp(), SHARE)
        return y.square().sum()

    expected = torch.func.grad(loss)(x)
    assert_close(torch.func.vmap(torch.func.grad(loss))(x), expected)
    torch.compile(loss, fullgraph=True, backend="aot_eager")(x.requires_grad_()).backward()
    assert_close(x.grad, expected)


def test_a_softmax_and_its_gradient_are_one_call_each():
    x = torch.empty(2**20, 8, device="meta", requires_grad=True)
    offsets = torch.empty(9, dtype=torch.int64, device="meta")
    calls = calls_made(lambda: gpuscan.softmax(x, 0, offsets=offsets).backward(x.detach()))
    assert [request.transform for request, _ in calls] == [True, True]
    assert not any(H100.chained_plans(H100.plan(*call), call[1]) for call in calls)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("row_bytes", [200, 4000, 65_536, 500_000])
def test_a_tile_or_a_cluster_holds_a_row(dtype, row_bytes):
    length = row_bytes // dtype.itemsize
    tiling = planned("softmax", dtype, (2**26 // length, length), dim=1).kernel.variant.settings
    assert length <= tiling.shape.positions * (8 if tiling.levels else 1)


def test_a_loop_is_refused():
    with pytest.raises(TypeError, match="not a Loop"):
        gpuscan.transform(torch.ones(3), gpuscan.Loop(lambda h, x: (h + x, h), 0.0))
