"""The host's cost of a small call, beside torch's plain call."""

import random
import runpy
import statistics
import time
from pathlib import Path

import torch
from loops import NEURON
from waits import TEMPLATE

import gpuscan

ROUNDS, CALLS = 25, 1000
PATCHED = "`torch.cumsum` under `patch`"


def _pairs() -> dict[str, tuple]:
    """By name: our call, torch's, and the target for the ratio of their times."""
    x, gates, out, grad = torch.rand(4, 8, 512, device="cuda")
    leaf, keep, small = x.clone().requires_grad_(), x > 0.5, torch.rand(4, 20, device="cuda")
    static = gpuscan.StaticMask.from_lengths([8, 12, 10, 18], width=20)
    offsets = torch.tensor([0, 100, 300, 512], device="cuda")
    matrices, products = x.view(8, 128, 2, 2), gpuscan.Operator(torch.matmul, torch.eye(2))
    carry = torch.zeros(8, device="cuda")
    token, voltage = x[:, None], torch.zeros_like(x)
    own = gpuscan.jit.load(TEMPLATE, coefficients=[2, 0, -1], block_size=256).polynomial
    own_op = own.as_op("benchmark::polynomial", lambda x, n: torch.empty_like(x))

    def cumsum():
        return torch.cumsum(x, 1)

    def both_ways(function, grad=grad):
        return lambda: torch.autograd.grad(function(leaf, 1), leaf, grad)

    return {
        "`cumsum`": (lambda: gpuscan.cumsum(x, 1), cumsum, 1.0),
        "`sum`, dim 1": (lambda: gpuscan.sum(x, 1), lambda: torch.sum(x, 1), 1.0),
        "`sum`, all": (lambda: gpuscan.sum(x), lambda: torch.sum(x), 1.0),
        "a (4, 20) static mask": (lambda: gpuscan.masked_sum(small, static),
                                  lambda: small.sum(0), 1.0),
        "`cummax`": (lambda: gpuscan.cummax(x, 1), cumsum, 1.3),
        "`out=`": (lambda: gpuscan.cumsum(x, 1, out=out), cumsum, 1.3),
        "`mask=`": (lambda: gpuscan.cumsum(x, 1, mask=keep), cumsum, 1.3),
        "`initial=1`": (lambda: gpuscan.cumsum(x, 1, initial=1), cumsum, 1.3),
        "recurrence, a number": (lambda: gpuscan.linear_recurrence(0.9, x, 1), cumsum, 1.3),
        "recurrence, a tensor": (lambda: gpuscan.linear_recurrence(gates, x, 1), cumsum, 1.3),
        "an operator on 2 x 2 matrices": (lambda: gpuscan.scan(matrices, products, 1), cumsum, 1.3),
        "`offsets=`": (lambda: gpuscan.cumsum(x, 1, offsets=offsets), cumsum, 2.5),
        "a carry in and out": (lambda: gpuscan.cumsum(x, 1, carry=carry, return_carry=True),
                               cumsum, None),
        "one step of a loop, with a carry in and out": (
            lambda: gpuscan.scan(token, NEURON, 1, carry=voltage, return_carry=True), cumsum, 1.5),
        PATCHED: (cumsum, cumsum, 1.6),
        "a kernel of your own": (lambda: own(x, out, 4096), lambda: torch.neg(x, out=out), 1.0),
        "the same, by `as_op`": (lambda: own_op(x, 4096), lambda: torch.neg(x), None),
        "input needs a gradient": (lambda: gpuscan.cumsum(leaf, 1),
                                   lambda: torch.cumsum(leaf, 1), 1.7),
        "forward and backward": (both_ways(gpuscan.cumsum), both_ways(torch.cumsum), 1.3),
        "the same for `amax`": (both_ways(gpuscan.amax, grad[:, 0]),
                                both_ways(torch.amax, grad[:, 0]), None),
    }  # fmt: skip


def _mean_microseconds(call, arguments) -> float:
    start = time.perf_counter()
    for argument in arguments:
        call(*argument)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / len(arguments)


def wall_times() -> list[dict]:
    """The median of rounds in which all calls take turns."""
    pairs = _pairs()
    for _ in range(2):
        for ours, theirs, _ in pairs.values():
            ours(), theirs()
        gpuscan.wait_for_builds()
    arguments = dict.fromkeys(pairs, [[()] * CALLS] * ROUNDS)

    name, lengths = "a length not seen before", random.Random(0).sample(range(513, 1024), 500)
    inputs = [(torch.rand(8, length, device="cuda"), 1) for length in lengths]
    pairs[name] = gpuscan.cumsum, torch.cumsum, 3.5
    arguments[name] = [inputs[first::ROUNDS] for first in range(ROUNDS)]

    # In a new order each time, since a backward pass slows whatever comes just after it.
    times = {(name, side): [] for name in pairs for side in (0, 1)}
    for turn in range(ROUNDS):
        for name, side in random.Random(turn).sample(list(times), len(times)):
            with gpuscan.patch(devices=["cuda"] * ((name, side) == (PATCHED, 0))):
                mean = _mean_microseconds(pairs[name][side], arguments[name][turn])
            times[name, side].append(mean)
    rows = []
    for name, (*_, target) in pairs.items():
        ours, theirs = (statistics.median(times[name, side]) for side in (0, 1))
        rows.append({"name": name, "gpuscan": ours, "torch": theirs, "target": target})
    return rows


def _ranked(entry, make, check, fills: int) -> float:
    """As GPU MODE ranks an entry, with one fill; the other work leaves the host's caches cold.

    Ten fills keep the GPU busy until the call is queued, so that only the kernel is timed.
    """
    flush, times = torch.empty(256 << 20, dtype=torch.uint8, device="cuda"), []
    for _ in range(50):
        data = make()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in "ab")
        torch.cuda.synchronize()
        for _ in range(fills):
            flush.fill_(1)
        start.record()
        result = entry(data)
        end.record()
        torch.cuda.synchronize()
        times.append(1000 * start.elapsed_time(end))
        torch.testing.assert_close(result, check(data[0].double()).float(), rtol=1e-4, atol=0)
    return statistics.median(times)


def contest_entries() -> list[dict]:
    rows = []
    for name, size, results, check in (
        ("vectorsum", 52_428_800, 1, torch.sum),
        ("prefixsum", 2**28, 2**28, lambda x: x.cumsum(0)),
    ):
        entry = runpy.run_path(Path(__file__).parent.with_name(f"gpumode_{name}.py"))[
            "custom_kernel"
        ]

        def make(size=size, results=results):
            return torch.rand(size, device="cuda"), torch.empty(results, device="cuda")

        entry(make())
        gpuscan.wait_for_builds()
        ranked, kernel = (_ranked(entry, make, check, fills) for fills in (1, 10))
        rows.append({"name": name, "ranked": ranked, "kernel": kernel})
    return rows
