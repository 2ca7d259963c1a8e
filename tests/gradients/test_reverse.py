import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import gpuscan
from tests.marks import quick_and_slow, slow
from tests.oracle import assert_same
from tests.planning import calls_made, cuda

SCANS = ["cumsum", "cumprod", "logcumsumexp", "cummax", "cummin", "linear_recurrence"]
REDUCTIONS = ["sum", "prod", "mean", "amax", "amin", "logsumexp"]
SCAN_OPTIONS = [
    (),
    ("initial", "reverse"),
    ("exclusive", "initial", "mask"),
    ("include_initial", "initial", "reverse", "static"),
    ("resets", "initial"),
    ("offsets", "exclusive", "reverse", "initial", "mask"),
]
MASK = [[1, 1, 0, 1, 1, 0], [0, 1, 1, 1, 0, 1]]


def leaf(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64).to(device).requires_grad_()


def options_named(names, device="cpu"):
    known = {
        "mask": torch.tensor(MASK, device=device),
        "resets": torch.tensor([0, 0, 1, 0, 0, 1], device=device),
        "offsets": torch.tensor([0, 2, 2, 5, 6], device=device),
    }
    options = {name: known.get(name, True) for name in names if name not in ("initial", "static")}
    return options | ({"mask": gpuscan.StaticMask(MASK)} if "static" in names else {})


def scan_call(name, names, device="cpu"):
    inputs = [leaf(2, 6, device=device) for _ in range(1 + (name == "linear_recurrence"))]
    options = options_named(names, device)

    def call(*tensors):
        initial = tensors[-1] if "initial" in names else None
        found = getattr(gpuscan, name)(*tensors[: len(inputs)], 1, initial=initial, **options)
        return found if torch.is_tensor(found) else found.values

    return call, inputs + [leaf(2, device=device)] * ("initial" in names)


@pytest.mark.parametrize("names", quick_and_slow(SCAN_OPTIONS, [()]), ids="+".join)
@pytest.mark.parametrize("name", [name for name in SCANS if name != "cummin"])
def test_scans(name, names):
    call, inputs = scan_call(name, names)
    if name == "cumprod":
        inputs[0].data[0, 1] = inputs[0].data[1, 2:4] = 0
    assert gradcheck(call, inputs, check_forward_ad=not names, check_batched_grad=True)
    assert gradgradcheck(call, inputs, fast_mode=True)


@pytest.mark.parametrize(
    "names", [("offsets", "mask"), *map(slow, [(), ("mask",), ("static", "keepdim")])]
)
@pytest.mark.parametrize("name", quick_and_slow(REDUCTIONS, ["sum", "prod", "amax"]))
def test_reductions(name, names):
    x = leaf(3, 2, 6)
    x.data[0, 0, 1] = 0
    for dim in [2] if "offsets" in names else [(0, 2), None]:

        def call(x, dim=dim):
            found = getattr(gpuscan, name)(x, dim, **options_named(names))
            return found.nan_to_num(0, 0, 0)  # empty segments

        assert gradcheck(call, [x])
        assert gradgradcheck(call, [x], fast_mode=True)


@pytest.mark.parametrize("a_shape", [(), (3,), (5, 1)], ids=str)
def test_broadcast_multiplier_and_initial(a_shape):
    def call(a, b, initial):
        return gpuscan.linear_recurrence(a, b, 0, initial=initial)

    assert gradcheck(call, [leaf(*a_shape), leaf(5, 3), leaf()])


@pytest.mark.parametrize("shape", [(), (0,), (1,), (2, 0)], ids=str)
@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp", "sum", "prod", "mean"])
def test_degenerate_shapes(name, shape):
    x = leaf(*shape)
    found, expected = (getattr(library, name)(x, -1).sum() for library in (gpuscan, torch))
    torch.testing.assert_close(torch.autograd.grad(found, x), torch.autograd.grad(expected, x))


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp", "mean", "amax"])
def test_16_bit_gradients_and_ties(name):
    x = (1 + torch.randn(300) / 100).bfloat16().requires_grad_()
    x.data[:2] = x.max()
    (found,) = torch.autograd.grad(getattr(gpuscan, name)(x, 0).sum(), x)
    (expected,) = torch.autograd.grad(getattr(torch, name)(x.double(), 0).sum(), x)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "name", quick_and_slow(SCANS, ["cumprod", "logcumsumexp", "linear_recurrence"])
)
def test_a_nan_stays_in_its_segment_or_under_its_mask(name):
    call, inputs = scan_call(name, ("resets", "mask"))
    inputs[0].data[0, 2] = inputs[0].data[1, 0] = inputs[0].data[1, 5] = torch.nan
    grads = torch.autograd.grad(call(*inputs), inputs, torch.ones(2, 6))
    assert all(grad[0].isfinite().all() and grad[1, :5].isfinite().all() for grad in grads)


def test_cummin():
    assert gradcheck(*scan_call("cummin", ("initial", "reverse")))


def test_a_sum_keeps_neither_its_input_nor_its_result():
    x = leaf(4)
    doubled = x * 2
    result = gpuscan.cumsum(doubled)
    doubled.zero_()
    assert torch.autograd.grad(result.add_(1).sum(), x)[0].tolist() == [8, 6, 4, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("names", [(), slow(SCAN_OPTIONS[3]), slow(SCAN_OPTIONS[5])], ids="+".join)
@pytest.mark.parametrize("name", [name for name in SCANS if name != "cummin"])
def test_scans_on_the_gpu_without_a_sync(name, names):
    call, inputs = scan_call(name, names, "cuda")
    assert gradcheck(call, inputs, fast_mode=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        call(*inputs).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def gradient(function, x, *arguments, **options):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x, *arguments, **options).sum(), x)[0]


def test_an_overflow_inside_the_tree_does_not_outweigh_a_zero(device):
    x = torch.arange(64.0, device=device)
    assert_same(gpuscan.cumprod(x), [0] * 64)
    assert_same(gpuscan.cumprod(x, initial=-1), [-0.0] * 64)
    assert gpuscan.prod(x) == 0 and gpuscan.prod(x.flip(0)) == 0
    assert_same(gradient(gpuscan.cumprod, x), [torch.inf] + [0] * 63)
    assert_same(gradient(gpuscan.prod, x)[1:], [0] * 63)
    assert gpuscan.cumprod(x.masked_fill(x == 40, torch.inf))[40:].isnan().all()
    assert gpuscan.prod(x.new_tensor([1e30, 1e30, 1e-30, 1e-30])).isnan()

    b = (torch.arange(4096, device=device) == 4095).float()
    a = torch.full_like(b, 1.1)
    assert_same(gpuscan.linear_recurrence(a, b), b)
    assert_same(gpuscan.linear_recurrence(a.index_fill(0, b[:1].long(), 0), b, initial=3), b)
    assert gpuscan.linear_recurrence(a.masked_fill(b.roll(99) > 0, torch.inf), b)[98:].isnan().all()
    assert_same(gradient(lambda b: gpuscan.linear_recurrence(a, b)[0], b), b.flip(0))


def test_log_sums_at_large_values(device):
    x = torch.full((2,), -1e9, device=device)
    assert_same(gradient(gpuscan.logsumexp, x), [0.5, 0.5])
    assert_same(gradient(gpuscan.logcumsumexp, x), [1.5, 0.5])
    assert_same(gradient(gpuscan.logcumsumexp, x.new_tensor([1, torch.inf])), [1, 1])
    assert_same(gradient(gpuscan.logcumsumexp, x.new_tensor([-torch.inf, 1])), [0, 1])
    for x in (torch.randn(10**6), torch.linspace(0, 10, 10**6)):
        found, exact = (
            gradient(gpuscan.logcumsumexp, x.to(device)),
            gradient(torch.logcumsumexp, x.double(), 0),
        )
        assert (found.cpu() - exact).norm() / exact.norm() < 3e-6


def test_bad_offsets_poison_the_gradient(gpu):
    offsets = torch.tensor([0, 4, 2, 5], device=gpu)
    assert gradient(gpuscan.sum, torch.ones(6, device=gpu), offsets=offsets).isnan().all()


def test_the_backward_pass_honours_accumulate_and_config(device):
    gates = (1 - 1e-4 * torch.rand(2**16)).to(device)
    exact = gradient(torch.cumprod, gates.double(), 0)
    found = gradient(gpuscan.cumprod, gates, accumulate=torch.float64)
    assert (found / exact - 1).abs().max() < 1e-7
    config = gpuscan.Config("persistent", 256, 2)
    calls = calls_made(lambda: gradient(gpuscan.prod, gates.to("meta"), config=config))
    assert [gpuscan.Config(r.strategy, r.block_size, r.warps) for r, _ in calls] == [config] * 3


def test_a_config_that_suits_only_the_forward_pass():
    x = 1 + torch.randn(400) / 1000
    options = {"config": gpuscan.Config("three_pass"), "accumulate": torch.float64}
    expected = gradient(torch.cumprod, x.double(), 0).float()
    torch.testing.assert_close(gradient(gpuscan.cumprod, x, **options), expected)

    config, gpu = gpuscan.Config(block_size=32768), cuda(90)
    calls = calls_made(lambda: gradient(gpuscan.cumprod, x.to("meta"), config=config))
    tiles = [gpu.plan(*call).kernel.variant.settings for call in calls]
    assert [tiling.shape.positions for tiling in tiles] == [32768, 16384]


def test_gradients_do_not_depend_on_the_batch(device):
    a, b = torch.rand(5, 1, device=device), torch.randn(5, 3000, device=device)
    whole, one = (gradient(gpuscan.linear_recurrence, a[:n], b[:n]) for n in (5, 1))
    assert_same(one, whole[:1])


@pytest.mark.parametrize("name", ["cumprod", "cummax"])
def test_results_may_be_changed_in_place(name):
    def changed(x, module):
        found = getattr(module, name)(x, 1)
        found = found if torch.is_tensor(found) else found.values
        return found.mul_(2) if module is gpuscan else found * 2

    x = leaf(2, 6)
    torch.testing.assert_close(*[gradient(changed, x, library) for library in (gpuscan, torch)])
