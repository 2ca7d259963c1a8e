"""Seeded random calls of built-in and Python operators, and their derivatives, against a loop."""

import math
import os

import pytest
import torch
from torch.testing import assert_close

import gpuscan
from gpuscan.caches import CACHES
from tests import loops
from tests.marks import seeds
from tests.oracle import assert_same
from tests.random_calls import RandomCall

FIRST = int(os.environ.get("GPUSCAN_TEST_SEED", 0))
LOOPS = loops.OPERATORS | loops.BUILT_IN_SCANS | loops.BUILT_IN_REDUCTIONS
COMPLEX = ("cumsum", "cumprod", "linear_recurrence", "sum", "prod", "mean", "matrices", "gated")


class RandomLoop(RandomCall):
    """Each operator in turn; shapes, strides and options are drawn as for any random call."""

    def __init__(self, seed, device, most_elements):
        super().__init__(seed, device, most_elements)
        self.name, self.operator = list(LOOPS)[seed % len(LOOPS)], "prod"
        self.loop, self.dims = LOOPS[self.name], self.dims[:1]
        self.dtype = (
            torch.complex128 if self.name in COMPLEX and self.chance(0.3) else torch.float64
        )
        self.options = {"mask": self.flags(0.7)} if self.chance(0.35) else {}
        self.extras = {name: value for name, value in self.extras.items() if name == "config"}
        if self.chance(0.3):
            self.options["offsets"] = self.offsets(self.shape[self.dims[0]])
        *others, last = self.loop.shapes()
        self.inputs = [self.values(self.broadcastable(self.shape), own) for own in others]
        self.inputs.append(self.values(self.shape, last))
        may_reduce = self.name in loops.OPERATORS and self.name != "rendering"
        self.reduces = self.name in loops.BUILT_IN_REDUCTIONS or (may_reduce and self.chance(0.3))
        if not self.reduces:
            self.add_initial_values()
        elif "offsets" not in self.options:
            count = self.random.randint(1, len(self.shape))
            self.dims = tuple(sorted(self.random.sample(range(len(self.shape)), count)))
        if "config" in self.extras and self.name in loops.OPERATORS:
            self.extras["config"] = gpuscan.Config(self.extras["config"].strategy, 128, 1)

    def values(self, shape, own):
        values = torch.rand((*shape, *own), generator=self.generator, dtype=self.dtype)
        if self.name in ("max-plus", "maximum", "cummax"):
            values = (values * 6).floor()  # with ties
        elif own or self.name in ("cumprod", "prod"):
            values = (values + 0.5) / (values + 0.5).abs().mean() / (own[0] if own else 1)
        return self.strided(values)

    def add_initial_values(self):
        self.result = torch.float64
        self.add_scan_options()
        self.options["include_initial"] = (
            self.options.get("include_initial", False) and self.name != "rendering"
        )
        if self.options.pop("initial", None) is not None and self.name != "variance":
            lines = [size for dim, size in enumerate(self.shape) if dim != self.dims[0]]
            identity = self.loop.identity
            parts = identity if isinstance(identity, tuple) else (identity,)
            parts = parts[-1:] if self.name == "linear_recurrence" else parts
            shapes = [torch.as_tensor(part).shape for part in parts]
            self.inputs += [self.values(self.broadcastable(lines), shape) for shape in shapes]

    def ours(self, *tensors):
        inputs, initial = tensors[: len(self.loop.shapes())], tensors[len(self.loop.shapes()) :]
        options = self.options | self.extras | ({"initial": initial} if initial else {})
        dim = self.dims if self.reduces else self.dims[0]
        if self.name in loops.OPERATORS:
            call = gpuscan.reduce if self.reduces else gpuscan.scan
            results = call(inputs, self.loop.operator(), dim, **options)
        else:
            options |= {"empty": 0} if self.name == "mean" else {}
            results = getattr(gpuscan, self.name)(*inputs, dim, **options)
        results = (results,) if torch.is_tensor(results) else results
        return self.finite(result.cpu() for result in results if result.dtype != torch.int64)

    def looped(self, *tensors):
        inputs, initial = tensors[: len(self.loop.shapes())], tensors[len(self.loop.shapes()) :]
        if initial and self.name == "linear_recurrence":
            initial = (torch.ones_like(initial[0]), *initial)
        if self.reduces:
            return self.finite(loops.reduce(self.loop, inputs, self.dims, **self.options))
        options = self.options | {"initial": initial or None}
        return self.finite(loops.scan(self.loop, inputs, self.dims[0], **options))

    def finite(self, results):
        """The oracle's identities are finite where an infinite one would give it a NaN."""
        has_infinity = self.name in ("logcumsumexp", "logsumexp", "cummax", "amin")
        limit = 200 if has_infinity else math.inf
        return tuple(torch.where(result.abs() < limit, result, 0) for result in results)


def derivatives(function, tensors, orders):
    """Results, gradients, and then as asked a second derivative or tangents."""
    generator = torch.Generator().manual_seed(0)

    def like(tensors):
        drawn = [torch.randn(t.shape, dtype=t.dtype, generator=generator) for t in tensors]
        return tuple(values.to(tensor.device) for values, tensor in zip(drawn, tensors))

    def gradients(results, **options):
        pairs = [pair for pair in zip(results, like(results)) if pair[0].requires_grad]
        if not pairs:
            return tuple(map(torch.zeros_like, leaves))
        outputs, seeds = zip(*pairs)
        return torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True, **options)

    leaves = tuple(tensor.detach().requires_grad_() for tensor in tensors)
    found = {"results": function(*leaves)}
    found["gradients"] = gradients(found["results"], create_graph="second" in orders)
    if "second" in orders:
        found["second"] = gradients(found["gradients"])
    if "forward" in orders:
        found["tangents"] = torch.func.jvp(function, tuple(tensors), like(tensors))[1]
    return found


@pytest.mark.parametrize(
    ("backend", "seed"), seeds(FIRST, cpu=(2, 24), cuda=(2, 9)), indirect=["backend"]
)
def test_derivatives_are_those_of_a_loop(backend, seed):
    seed *= 1 if backend == "cpu" else 4
    call = RandomLoop(seed, backend, 60)
    orders = [("second",), ("forward",)][seed // len(LOOPS) % 2]
    if call.name in ("log-sums", "max-plus", "maximum"):  # torch's are NaN at the identity
        call.options.pop("mask", None)
    found, expected = (derivatives(f, call.inputs, orders) for f in (call.ours, call.looped))
    assert_close(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("backend", "seed"), seeds(FIRST, emulated=(2, 9), cuda=(2, 36)), indirect=["backend"]
)
def test_gradients_of_long_lines_are_the_cpus(backend, seed, size_class, monkeypatch):
    """Every other operator, so that a few seeds reach all kinds."""
    size_class("large" if seed % 3 else "small")
    seed = 2 * seed + seed // 9 % 2
    call = RandomLoop(seed, backend, 20_000)
    found = derivatives(call.ours, call.inputs, ())
    monkeypatch.undo()
    CACHES.forget_plans()
    call = RandomLoop(seed, "cpu", 20_000)
    expected = derivatives(call.ours, call.inputs, ())
    if "log" in call.name or call.name in ("rendering", "gated"):
        assert_close(found, expected, rtol=1e-9, atol=1e-9, check_device=False)
    else:
        for pair in zip(
            *[(*outcome["results"], *outcome["gradients"]) for outcome in (found, expected)]
        ):
            assert_same(
                *[torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in pair]
            )
