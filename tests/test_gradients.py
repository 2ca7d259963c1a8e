import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import gpuscan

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


@pytest.mark.parametrize("names", SCAN_OPTIONS, ids="+".join)
@pytest.mark.parametrize("name", SCANS)
def test_scans(name, names):
    call, inputs = scan_call(name, names)
    if name == "cumprod":
        inputs[0].data[0, 1] = inputs[0].data[1, 2:4] = 0
    assert gradcheck(call, inputs)
    assert gradgradcheck(call, inputs, fast_mode=True)


@pytest.mark.parametrize("names", [(), ("mask",), ("static", "keepdim"), ("offsets", "mask")])
@pytest.mark.parametrize("name", REDUCTIONS)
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
    found, expected = (getattr(each, name)(x, -1).sum() for each in (gpuscan, torch))
    torch.testing.assert_close(torch.autograd.grad(found, x), torch.autograd.grad(expected, x))


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp", "mean", "amax"])
def test_16_bit_gradients_and_ties(name):
    x = (1 + torch.randn(300) / 100).bfloat16().requires_grad_()
    x.data[:2] = x.max()
    (found,) = torch.autograd.grad(getattr(gpuscan, name)(x, 0).sum(), x)
    (expected,) = torch.autograd.grad(getattr(torch, name)(x.double(), 0).sum(), x)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", SCANS)
def test_a_nan_stays_in_its_segment_or_under_its_mask(name):
    call, inputs = scan_call(name, ("resets", "mask"))
    inputs[0].data[0, 2] = inputs[0].data[1, 0] = inputs[0].data[1, 5] = torch.nan
    grads = torch.autograd.grad(call(*inputs), inputs, torch.ones(2, 6))
    assert all(grad[0].isfinite().all() and grad[1, :5].isfinite().all() for grad in grads)


def test_a_sum_keeps_neither_its_input_nor_its_result():
    x = leaf(4)
    doubled = x * 2
    result = gpuscan.cumsum(doubled)
    doubled.zero_()
    assert torch.autograd.grad(result.add_(1).sum(), x)[0].tolist() == [8, 6, 4, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("names", [(), SCAN_OPTIONS[3], SCAN_OPTIONS[5]], ids="+".join)
@pytest.mark.parametrize("name", [name for name in SCANS if name != "cummin"])
def test_scans_on_the_gpu_without_a_sync(name, names):
    call, inputs = scan_call(name, names, "cuda")
    assert gradcheck(call, inputs, fast_mode=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        call(*inputs).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
