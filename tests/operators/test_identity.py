"""Operators whose identity gives NaN when it is combined with itself."""

import math

import pytest
import torch
from torch.testing import assert_close

import gpuscan
from gpuscan import Operator
from gpuscan.operators import Dtypes, identity, texts
from tests.loops import OPERATORS
from tests.marks import slow


def add_exponentials(a, b):
    peak = torch.maximum(a[0], b[0])
    return peak, a[1] * torch.exp(a[0] - peak) + b[1] * torch.exp(b[0] - peak)


def merge_means(a, b):
    count = a[0] + b[0]
    return count, a[1] + (b[1] - a[1]) * b[0] / count


ONLINE_SOFTMAX = Operator(
    add_exponentials, (-math.inf, 0), lift=lambda x: (x, 1.0), finish=lambda s: s[0] + s[1].log()
)
WELFORD = Operator(merge_means, (0, 0), lift=lambda x: (1.0, x), finish=lambda state: state[1])
KEEP = torch.tensor([0, 0, 1, 0, 0, 1, 1, 0, 0, 0, 0, 0, 1], dtype=torch.bool)


def test_every_length(backend):
    for length in (*range(1, 10), 100, 2049, 5000):
        found = gpuscan.reduce(torch.zeros(length, device=backend), ONLINE_SOFTMAX)
        assert found.item() == pytest.approx(math.log(length), rel=1e-6)


def test_masked_neighbours_and_segments(backend):
    x, keep = torch.randn(13), KEEP.to(backend)
    kept = x.masked_fill(~KEEP, -math.inf)
    found = gpuscan.scan(x.to(backend), ONLINE_SOFTMAX, mask=keep)
    assert_close(found.cpu(), kept.logcumsumexp(0))
    offsets = torch.tensor([0, 2, 2, 7, 13], device=backend)
    found = gpuscan.reduce(x.to(backend), ONLINE_SOFTMAX, 0, mask=keep, offsets=offsets)
    assert_close(found.cpu(), torch.stack([part.logsumexp(0) for part in kept.split([2, 0, 5, 6])]))


def running_log_sum(x):
    return x[KEEP].logcumsumexp(0)


def running_mean(x):
    return x[KEEP].cumsum(0) / torch.arange(1, KEEP.sum() + 1)


@pytest.mark.parametrize(
    ("operator", "in_torch"),
    [(ONLINE_SOFTMAX, running_log_sum), slow(WELFORD, running_mean)],
    ids=["online softmax", "Welford"],
)
def test_derivatives(device, operator, in_torch):
    def scanned(x):
        return gpuscan.scan(x.to(device), operator, mask=KEEP.to(device)).cpu()[KEEP]

    def reduced(x):
        return gpuscan.reduce(x.to(device), operator, mask=KEEP.to(device)).cpu()

    x, jacobian = torch.randn(13, dtype=torch.float64), torch.autograd.functional.jacobian
    expected = jacobian(in_torch, x)
    assert_close(scanned(x), in_torch(x))
    assert_close(jacobian(scanned, x), expected)
    assert_close(jacobian(reduced, x), expected[-1])
    assert_close(torch.func.jvp(scanned, (x,), (x,))[1], expected @ x)


def test_an_operator_in_c_plus_plus(device):
    means = Operator(("a0 + b0", "a1 + (b1 - a1) * b0 / (a0 + b0)"), (0, 0))
    x = torch.arange(5.0, device=device)
    assert [part.item() for part in gpuscan.reduce((torch.ones_like(x), x), means)] == [5, 2]


def test_a_nan_in_the_data_stays(device):
    x = torch.tensor([0, math.nan, 0, 0, 0], device=device)
    assert gpuscan.reduce(x, ONLINE_SOFTMAX).isnan()


def test_operators_that_need_no_guard_pay_for_none(monkeypatch):
    log_products = Operator(lambda a, b: (a[:, :, None] + b).logsumexp(1), torch.eye(2).log())
    forward_fill = Operator(lambda a, b: torch.where(b.isnan(), a, b), math.nan)
    others = [log_products, forward_fill, Operator(torch.hypot, 0), Operator("a + b", 0)]
    monkeypatch.setattr(identity, "select", lambda *sides: pytest.fail("it was guarded"))
    for operator in [*others, *[loop.operator() for loop in OPERATORS.values()]]:
        count = len(texts.trailing_dims(operator.text)[0])
        assert texts.formula_for.__wrapped__(operator.text, Dtypes(("float32",) * count)).combine
