"""Inputs that scan libraries get wrong."""

import math
import sys

import pytest
import torch

import gpuscan
from gpuscan.operators import built_in, texts
from gpuscan.routing import entry
from tests.marks import slow
from tests.oracle import assert_same
from tests.planning import planned

inf, nan = math.inf, math.nan


@pytest.fixture
def t(device):
    return lambda values, dtype=torch.float32: torch.tensor(values, dtype=dtype, device=device)


def test_half_precision_accumulates_in_float32(t, device):
    ones = torch.ones(1000, 2, dtype=torch.bfloat16, device=device)
    assert_same(gpuscan.cumsum(ones, 0)[-1], [1000, 1000])
    assert_same(gpuscan.cumsum(t([6e4, 6e4, -6e4], torch.float16)), [6e4, inf, 6e4])
    last = gpuscan.cumprod(t([255 / 256] * 1000, torch.bfloat16))[-1]
    assert last.item() == pytest.approx(0.02, abs=2e-4)


def test_exclusive_and_segments_are_not_subtractions(t):
    assert_same(gpuscan.cumsum(t([1, inf, 1]), exclusive=True), [0, 1, inf])
    assert_same(gpuscan.cumsum(t([1e8, nan, 1, 2]), resets=t([1, 0, 1, 0])), [1e8, nan, 1, 3])


@pytest.mark.parametrize("static", [False, True])
def test_masks_select(t, static):
    x, mask = t([2, nan, inf, 5]).requires_grad_(), t([1, 0, 0, 1])
    total = gpuscan.sum(x, mask=gpuscan.StaticMask(mask) if static else mask)
    assert_same(total.detach(), 7)
    assert_same(torch.autograd.grad(total, x)[0], [1, 0, 0, 1])


def test_mean_of_nothing(t):
    assert_same(gpuscan.mean(t([1, 2]), mask=t([0, 0])), nan)
    assert_same(gpuscan.mean(t([1, 2]), mask=t([0, 0]), empty=0), 0)
    assert_same(gpuscan.mean(t([1, 2]), mask=t([0, 1]), empty=0), 2)


def test_recurrence(t):
    assert_same(gpuscan.linear_recurrence(t([2, 3, 4]), t([1, 1, 1])), [1, 4, 17])
    assert_same(gpuscan.linear_recurrence(t([2, 3, 4]), t([1, 1, 1]), reverse=True), [9, 4, 1])
    assert_same(gpuscan.linear_recurrence(0.5, t([1, 1, 1]), initial=4), [3, 2.5, 2.25])
    returns = gpuscan.linear_recurrence(0.5, t([1] * 4), resets=t([0, 1, 0, 0]), reverse=True)
    assert_same(returns, [1.5, 1, 1.5, 1])


def test_recurrence_order_across_warps_and_tiles(backend):
    a, b = torch.randint(2, (2, 70_000)) * 2 - 1
    expected, h = [], 0
    for a_t, b_t in zip(a.tolist(), b.tolist()):
        expected.append(h := a_t * h + b_t)
    assert_same(gpuscan.linear_recurrence(a.to(backend), b.to(backend)), expected)


def test_a_number_as_multiplier_is_not_rounded_to_16_bits(device):
    h = gpuscan.linear_recurrence(0.999, torch.ones(5000, dtype=torch.bfloat16, device=device))
    assert h.dtype == torch.bfloat16 and h[-1].item() == pytest.approx(993.3, abs=4)


@pytest.mark.parametrize(
    ("values", "expected"), [([3, 0, 5, 2], [1, 48, 0, 0]), ([3, 0, 5, 0], [1, 18, 0, 0])]
)
def test_gradients_at_zeros(t, values, expected):
    x = t(values).requires_grad_()
    assert_same(torch.autograd.grad(gpuscan.cumprod(x).sum(), x)[0], expected)


def test_products_test_for_zeros_once_and_keep_their_bits(backend):
    """With a carry they test in every combine, as does the form that gives their gradients."""
    values = torch.tensor([0.0, -0.0, 1e30, -1e30, 1e-30, 1e-42, 2, -3, inf, nan])
    weights = torch.tensor([1, 1, 8, 8, 8, 1, 9, 9, 0.3, 0.3])
    x = values[weights.multinomial(600 * 21, True)].view(600, 21).to(backend)
    found, (expected, _) = gpuscan.cumprod(x, 1), gpuscan.cumprod(x, 1, return_carry=True)
    assert_same(found, expected)
    assert torch.equal(found.signbit() & (found == 0), expected.signbit() & (found == 0))


def test_a_mean_counts_only_where_it_must(backend):
    assert planned("mean").problem.formula.fields == ("float32",)
    assert len(planned("mean", extras=["offsets"]).problem.formula.fields) == 2
    for length in (3, 4, 5):  # the native path must not keep the first length
        x = torch.arange(2.0 * length, device=backend).view(2, length)
        assert gpuscan.mean(x, 1).tolist() == [(length - 1) / 2, (3 * length - 1) / 2]


def test_infinities(t):
    found = gpuscan.logcumsumexp(t([-inf, -inf, 0, 0]))
    torch.testing.assert_close(found, t([-inf, -inf, 0, math.log(2)]))
    assert_same(gpuscan.logcumsumexp(t([inf, inf, 1])), [inf] * 3)
    assert_same(gpuscan.logcumsumexp(t([1, nan, inf])), [1, nan, nan])
    assert gpuscan.logcumsumexp(t([0, -20]))[1].item() == pytest.approx(math.exp(-20), rel=1e-5)
    pairs = torch.stack([torch.zeros(4001), torch.linspace(-2, 0, 4001)])
    found = gpuscan.logsumexp(pairs.to(found.device), 0).cpu()
    torch.testing.assert_close(found, pairs.double().logsumexp(0).float(), rtol=1e-6, atol=0)


def test_ties_and_nan(t):
    assert gpuscan.cummax(t([1, 3, 3, 2, 3])).indices.tolist() == [0, 1, 2, 2, 4]
    assert gpuscan.argmax(t([1, 3, 3])).item() == 1
    values, indices = gpuscan.cummax(t([1, nan, 5, nan, 7]))
    assert_same(values, [1, nan, nan, nan, nan])
    assert indices.tolist() == [0, 1, 1, 3, 3]
    assert gpuscan.argmax(t([1, nan, 5, nan])).item() == 1
    assert gpuscan.argmax(t([-inf, -inf])).item() == 0


def test_an_initial_value_beyond_the_range_never_wins(backend):
    x = torch.tensor([1, 5, 3], device=backend)
    for initial in (sys.maxsize, 10**30, torch.tensor(sys.maxsize, device=backend)):
        assert_same(gpuscan.cummin(x.int(), initial=initial).values, [1, 1, 1])
    for initial in (-1, torch.tensor([-1], device=backend)[0]):
        assert_same(gpuscan.cummax(x.byte(), initial=initial).values, [1, 5, 5])
    assert_same(gpuscan.cumsum(x.float(), initial=10**20), [1e20] * 3)


def test_numbers_beyond_the_range_wrap_only_where_that_is_harmless():
    x = torch.tensor([7, 5, 3], dtype=torch.uint8)
    assert_same(gpuscan.scan(x, gpuscan.Operator("a & b", -1), initial=-2), [6, 4, 0])
    assert_same(gpuscan.cumsum(x, dtype=torch.uint8, initial=-1), [6, 11, 14])
    for refused in (
        lambda: gpuscan.cummax(x, initial=300),
        lambda: gpuscan.scan(x, gpuscan.Operator("max(a, b)", -1)),
        lambda: gpuscan.scan(x, gpuscan.Operator("max(a, b)", 0), initial=-1),
    ):
        with pytest.raises(ValueError, match="outside uint8, which holds 0 to 255"):
            refused()
    for refused in (
        lambda: gpuscan.cumsum(x, initial=10**20),
        lambda: gpuscan.cumsum(x.float(), initial=10**400),
        lambda: gpuscan.linear_recurrence(10**20, x),
    ):
        with pytest.raises(ValueError, match="too large"):
            refused()


@pytest.mark.parametrize("bad", [nan, inf])
@pytest.mark.parametrize("reverse", [False, slow(True)])
def test_the_gate_at_the_start_of_a_segment_is_unused(backend, bad, reverse):
    def line(*values):
        return torch.tensor(values[::-1] if reverse else values, device=backend)

    a, b = line(bad, 0.5, bad, 0.5).requires_grad_(), line(1.0, 2, 3, 4)
    for segments in (
        {"resets": line(1, 0, 1, 0)},
        {"offsets": torch.tensor([0, 2, 4]).to(backend)},
    ):
        h = gpuscan.linear_recurrence(a, b, reverse=reverse, **segments)
        assert_same(h, line(1, 2.5, 3, 5.5))
        assert_same(torch.autograd.grad(h.sum(), a)[0], line(0.0, 1, 0, 3))


def test_any_byte_but_zero_is_true(backend):
    flags = torch.tensor([2, 0, 255], dtype=torch.uint8, device=backend).view(torch.bool)
    x = torch.tensor([1, 10, 100], device=backend)
    assert_same(gpuscan.cumsum(flags), [1, 1, 2])
    assert_same(gpuscan.cumsum(x, mask=flags, resets=flags, initial=flags[0]), [2, 2, 101])
    assert_same(gpuscan.cummax(flags).values.view(torch.uint8), [1, 1, 1])


def test_denormals_survive_a_request_to_flush_them():
    tiny = torch.tensor([1, 2], dtype=torch.int32).view(torch.float32)
    torch.set_flush_denormal(True)
    try:
        found, flushed = gpuscan.cumsum(tiny), tiny + tiny
    finally:
        torch.set_flush_denormal(False)
    assert found.view(torch.int32).tolist() == [1, 3] and not flushed.view(torch.int32).any()


def test_finish_may_read_several_scalars(backend, monkeypatch):
    affine = built_in.SUM._replace(finish=lambda s, a, b: a.to(s) * s + b.to(s), scalars=2)
    monkeypatch.setitem(texts.BUILT_IN, "affine_sum", affine)
    x = torch.tensor([1.0, 2.0], device=backend, requires_grad=True)
    for a, b in ((3.0, 4.0), (5.0, 6.0)):
        (found,) = entry.call("affine_sum", (x,), reduce=True, dim=0, scalars=(a, b))
        assert found.item() == 3 * a + b and torch.autograd.grad(found, x)[0].tolist() == [a, a]
    assert entry.call("affine_sum", (x,), reduce=True, dim=0, scalars=(1.0,))[0].isnan()
