"""The oracle is torch on each sequence."""

import pytest
import torch
from torch.nested import nested_tensor_from_jagged
from torch.testing import assert_close

import gpuscan


@pytest.fixture(params=["packed", "with gaps"])
def x(request, device):
    """(4, ragged, 2, 3)"""
    values, offsets = torch.rand(12, 2, 3, device=device), torch.tensor([0, 3, 4, 9, 12])
    if request.param == "packed":
        return nested_tensor_from_jagged(values, offsets.to(device))
    values[[0, 3, 5, 8]] = torch.nan
    starts, lengths = torch.tensor([1, 4, 6, 9, 12]), torch.tensor([2, 1, 2, 3])
    return nested_tensor_from_jagged(values, starts.to(device), lengths.to(device))


def assert_each(found, x, function, *others):
    expected = [function(*pair) for pair in zip(x.unbind(), *[t.unbind() for t in others])]
    assert_close(list(found.unbind()), expected)


def test_scans(x):
    found = gpuscan.cumsum(x, 1)
    assert_each(found + x, x, lambda seq: seq.cumsum(0) + seq)
    assert_each(gpuscan.cumsum(x.transpose(1, 2), 2), x, lambda s: s.transpose(0, 1).cumsum(1))
    assert_each(gpuscan.cumsum(x), x, lambda seq: seq.cumsum(-1))
    assert_each(gpuscan.cummax(x, 1).indices, x, lambda seq: seq.cummax(0).indices)
    initial, keep = torch.rand(4, 1, 3, device=x.device), x > 0.3
    found = gpuscan.cumsum(x, 1, initial=initial, mask=keep)
    assert_each(found, x, lambda seq, first, keep: first + (seq * keep).cumsum(0), initial, keep)


@pytest.mark.slow
def test_each_sequence_has_its_own_carry(x):
    carry = torch.rand(4, 1, 3, device=x.device)
    for options in ({"carry": carry}, {"initial": carry}, {"carry": carry, "initial": 2 * carry}):
        found, last = gpuscan.cumsum(x, 1, return_carry=True, **options)
        assert_each(found, x, lambda seq, first: first + seq.cumsum(0), carry)
        assert_each(last, x, lambda seq, first: first + seq.sum(0), carry)
    assert_each(gpuscan.cumsum(x, 1, carry=2.0), x, lambda seq: 2 + seq.cumsum(0))
    assert_each(gpuscan.cummax(x, 1, return_carry=True)[1], x, lambda seq: seq.amax(0))


def test_reductions(x):
    assert_each(gpuscan.sum(x, 1), x, lambda seq: seq.sum(0))
    assert_each(gpuscan.sum(x, (1, 3), True), x, lambda seq: seq.sum((0, 2), True))
    assert_each(gpuscan.sum(x.transpose(1, 2), 1), x, lambda seq: seq.sum(1))
    assert_each(gpuscan.argmax(x, 1), x, lambda seq: seq.argmax(0))
    assert_close(gpuscan.mean(x), torch.cat(x.unbind()).mean())
    weights = torch.rand(4, 1, 2, 1, device=x.device)
    assert_each(gpuscan.sum(x, 1, weights=weights), x, lambda s, w: (s * w).sum(0), weights)


@pytest.mark.slow
def test_the_other_functions(x):
    assert_each(gpuscan.softmax(x, 1), x, lambda seq: seq.softmax(0))
    assert_each(gpuscan.cdf(x, 1), x, lambda seq: seq.cumsum(0) / seq.sum(0))
    assert_each(gpuscan.var(x, 1, correction=0), x, lambda seq: seq.var(0, correction=0))
    found = gpuscan.linear_recurrence(0.5, x, 1, reverse=True)
    assert_each(found, x, lambda seq: gpuscan.linear_recurrence(0.5, seq, 0, reverse=True))
    product = gpuscan.Operator(lambda p, q: p * q, torch.ones(3))
    assert_each(gpuscan.scan(x, product, 1), x, lambda seq: seq.cumprod(0))
    assert_each(gpuscan.reduce(x, product, (1, 2)), x, lambda seq: seq.flatten(0, 1).prod(0))


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_with_an_empty_sequence(device, compiled):
    def loss(x):
        return gpuscan.sum(gpuscan.cumsum(x, 1), 1)

    values = torch.ones(5, 2, device=device, requires_grad=True)
    x = nested_tensor_from_jagged(values, torch.tensor([0, 3, 3, 5], device=device))
    found = (torch.compile(loss, backend="aot_eager", fullgraph=True) if compiled else loss)(x)
    found.sum().backward()
    assert (found[:, 0].tolist(), values.grad[:, 0].tolist()) == ([6, 0, 3], [3, 2, 1, 2, 1])


@pytest.mark.gpu
def test_nothing_waits_for_the_gpu():
    x = nested_tensor_from_jagged(torch.rand(5, 2).cuda(), torch.tensor([0, 3, 5]).cuda())
    calls = (gpuscan.cummax, gpuscan.mean, gpuscan.softmax, gpuscan.cdf)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(call(x, 1) is not None for call in calls)
        gpuscan.cumsum(x.values(), 0, offsets=x.offsets(), carry=1.0, return_carry=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_mistakes():
    x, other = (nested_tensor_from_jagged(torch.ones(5, 2), torch.tensor([0, 3, 5])) for _ in "ab")
    for words, options in {
        "ragged in another way": {"mask": other},
        "being dense": {"mask": torch.ones(3, 2)},
        "differ in length": {"dim": 0},
        "do not go with a jagged": {"include_initial": True},
        r"carry .* has shape \(3, 2\)": {"carry": torch.ones(3, 2)},
        "there is no carry": {"carry": 0, "dim": 2},
        "out= does not": {"out": other},
    }.items():
        with pytest.raises((ValueError, RuntimeError), match=words):
            gpuscan.cumsum(x, **{"dim": 1} | options)
