"""Offsets that stop short. The tail is as if it were one more segment, and masked."""

import pytest
import torch
from torch.testing import assert_close

import gpuscan
from tests import oracle
from tests.marks import quick_and_slow
from tests.oracle import assert_same

LENGTH = 5000
ENDS = [[0], [0, 0], [0, 3], [0, 100, 100, 2048], [0, 2047, 4096, 4096], [0, 1, LENGTH - 1]]


def with_junk(x, end):
    return torch.cat([x[:end], torch.full_like(x[end:], torch.nan)])


@pytest.mark.parametrize("reverse", quick_and_slow([False, True], [False]))
def test_the_bits_are_those_of_a_masked_segment(backend, reverse):
    x = torch.randn(LENGTH, 3)
    for bounds in ENDS:
        closed = torch.tensor([*bounds, LENGTH])
        keep = (torch.arange(LENGTH) < bounds[-1])[:, None]
        padded, offsets = with_junk(x, bounds[-1]).to(backend), closed[:-1].to(backend)
        options = {"initial": 0.1, "reverse": reverse, "exclusive": reverse}
        found = gpuscan.cumsum(padded, 0, offsets=offsets, **options)
        assert_same(found, oracle.cumsum(x, 0, offsets=closed, mask=keep, **options))
        (totals,) = oracle.reduce("sum", (x,), (0,), torch.float32, offsets=closed)
        assert_same(gpuscan.sum(padded, 0, offsets=offsets), totals[:-1])


DECAYED = gpuscan.Loop(lambda h, x, a: (a * h + x, h + x), 1.0)


def mamba(x, start, offsets):
    u, B = x.T[None], x[:, :1].expand(-1, 16).T[None]
    A = -start[:, None].expand(2, 16)
    return gpuscan.selective_scan(u, u, A, B, B, start, offsets=offsets)[0].T


def cumprod(name, **options):
    def call(x, start, offsets):
        if name == "carries":
            start = start.expand(len(offsets) - 1, 2)
        given = {"initial" if name == "initial" else "carry": start}
        return gpuscan.cumprod(x, 0, offsets=offsets, **given, **options)

    return call


# With each, what its first result is in the tail.
CALLS = {
    "mean": (lambda x, start, offsets: gpuscan.mean(x, 0, offsets=offsets, empty=0), None),
    "prod": (lambda x, start, offsets: gpuscan.prod(x, 0, offsets=offsets), None),
    "last state": (lambda x, a, offsets: gpuscan.reduce((x, a), DECAYED, 0, offsets=offsets), None),
    "loop": (lambda x, a, offsets: gpuscan.scan((x, a), DECAYED, 0, offsets=offsets), 0),
    "mamba": (mamba, 0),
}
for order, in_order in (("", {}), ("sequential, ", {"sequential": True})):
    for way, reverse in (("", False), ("reversed, ", True)):
        common = {**in_order, "reverse": reverse}
        CALLS[f"{order}{way}initial"] = cumprod("initial", **common), "initial"
        CALLS[f"{order}{way}carry"] = cumprod("carry", return_carry=True, **common), 1
        CALLS[f"{order}{way}carries"] = cumprod("carries", return_carry="segments", **common), 1


@pytest.mark.parametrize("name", quick_and_slow(CALLS, ["mean"]))
def test_it_is_the_call_without_its_tail(backend, name):
    function, in_tail = CALLS[name]
    x, start = (0.5 + torch.rand(*shape, dtype=torch.float64) for shape in ((40, 2), (2,)))

    def cut_short(x, start, offsets):
        end = int(offsets[-1])
        found = function(x[:end], start, offsets)
        first, *carries = found if isinstance(found, tuple) else (found,)
        if in_tail is not None:
            tail = start if in_tail == "initial" else torch.full_like(start, in_tail)
            first = torch.cat([first, tail.expand(40 - end, 2)])
        return first, *carries

    def with_gradients(function, x, offsets):
        inputs = [t.to(backend, copy=True).requires_grad_() for t in (x, start)]
        found = function(*inputs, offsets.to(backend))
        found = found if isinstance(found, tuple) else (found,)
        loss = sum(result.sin().sum() for result in found) + 0 * inputs[1].sum()
        return *found, *torch.autograd.grad(loss, inputs, materialize_grads=True)

    for bounds in ([0, 3, 3, 21], [0, 33, 33], [0, 32], [0, 0], [0, 0, 0], [0]):
        offsets = torch.tensor(bounds)
        found = with_gradients(function, with_junk(x, bounds[-1]), offsets)
        assert_close(
            found, with_gradients(cut_short, x, offsets), msg=lambda m, b=bounds: f"{b}: {m}"
        )
