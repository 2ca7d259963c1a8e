"""Inputs that other scan libraries got wrong."""

import math

import pytest
import torch

import gpuscan

from .oracle import assert_same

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
