"""Loops' kernels, on every backend, against a Python loop."""

import math
import random

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import gpuscan
from gpuscan.caches import CACHES
from tests import python_loop
from tests.marks import seeds, slow
from tests.oracle import assert_same
from tests.python_loop import FOLLOWER, NEURON, ROTATION, Case

HASH = Case(lambda h, x: (h * 31 + x, h ^ x), 7)


def on(device, tree):
    """With the same strides and the same place in its storage."""

    def moved(x):
        if not torch.is_tensor(x) or device == "cpu":
            return x
        storage = x.new_empty(0).set_(x.untyped_storage()).to(device)
        return storage.as_strided(x.shape, x.stride(), x.storage_offset())

    return tree_map(moved, tree)


def assert_same_trees(found, expected):
    found, expected = tree_leaves(found), tree_leaves(expected)
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected):
        assert_same(ours.detach(), theirs.detach())


class Draw:
    """One random call."""

    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        torch.manual_seed(seed)
        self.case, self.dtype = self.choose_case()
        self.length = pick.choice([1, 5, 16, 33, 64, 150, 271])
        lines = pick.choice([(), (1,), (3,), (32,), (45,), (2, 20), (9, 4), (2, 3, 5)])
        self.dim = pick.randint(0, len(lines))
        self.shape = (*lines[: self.dim], self.length, *lines[self.dim :])
        self.inputs = tuple(
            self.tensor(self.broadcast(self.shape) if n else self.shape, own, self.dtype)
            for n, own in enumerate(self.case.shapes)
        )
        self.options = options = {"reverse": pick.random() < 0.3}
        for name, share in (("mask", 0.8), ("resets", 0.05)):
            if pick.random() < 0.3:
                options[name] = self.tensor(self.broadcast(self.shape), (), torch.float32) < share
        segments = pick.choice([0, 0, 1, 4, 40])
        if segments:
            cuts = sorted(pick.randint(0, self.length) for _ in range(segments - 1))
            dtype = pick.choice([torch.int32, torch.int64])
            options["offsets"] = torch.tensor([0, *cuts, self.length], dtype=dtype)
        self.by_segment = bool(segments) and pick.random() < 0.6
        if pick.random() < 0.3:
            options["initial"] = self.state(lines)
        if pick.random() < 0.5:
            each = (*lines[: self.dim], segments, *lines[self.dim :])
            options["carry"] = self.state(each if segments and pick.random() < 0.6 else lines)

    def choose_case(self):
        case = self.random.choice([NEURON, NEURON, FOLLOWER, ROTATION, HASH])
        if case is ROTATION:
            return case, torch.float32
        integers = [torch.uint8, torch.int16, torch.int32, torch.int64]
        return case, self.random.choice(
            integers if case is HASH else [torch.float32, torch.float64]
        )

    def broadcast(self, shape):
        return tuple(1 if self.random.random() < 0.35 else size for size in shape)

    def tensor(self, shape, trailing, dtype):
        """Permuted, with gaps, or off the alignment of its storage."""
        pick, order = self.random, list(range(len(shape)))
        if pick.random() < 0.3:
            pick.shuffle(order)
        step, skipped = pick.choice([(1, 0), (1, 0), (1, 1), (1, 3), (2, 0)])
        sizes = (*[shape[dim] for dim in order], *trailing)
        values = torch.rand(skipped + step * math.prod(sizes), dtype=torch.float64)
        values = (values if dtype.is_floating_point else 100 * values).to(dtype)
        return values[skipped::step].view(sizes).movedim(tuple(range(len(order))), tuple(order))

    def state(self, lines):
        def part(like):
            dtype = like.dtype if torch.is_tensor(like) else self.dtype
            return self.tensor(self.broadcast(lines), getattr(like, "shape", ()), dtype)

        return tree_map(part, self.case.initial)

    def leaves(self, inputs, options):
        given = tree_leaves((inputs, options.get("initial"), options.get("carry")))
        return [x.requires_grad_() for x in given if x is not None and x.is_floating_point()]

    def ours(self, inputs, options):
        wanted = "segments" if self.by_segment else True
        return gpuscan.scan(inputs, self.case.loop(), self.dim, return_carry=wanted, **options)

    def expected(self):
        outputs, ends = python_loop.run(self.case, self.inputs, self.dim, **self.options)
        last = 0 if self.options["reverse"] else -1
        return outputs, ends if self.by_segment else tree_map(
            lambda x: x.select(self.dim, last), ends
        )

    def check(self, backend):
        inputs, options = on(backend, (self.inputs, self.options))
        ours, theirs = self.leaves(inputs, options), self.leaves(self.inputs, self.options)
        found, expected = self.ours(inputs, options), self.expected()
        assert_same_trees(found, expected)
        if not ours:
            return
        pairs = [
            pair for pair in zip(*map(tree_leaves, (found, expected))) if pair[1].requires_grad
        ]
        found, expected = zip(*self.random.sample(pairs, self.random.randint(1, len(pairs))))
        weights = [torch.randn_like(result) for result in expected]
        unused = {"allow_unused": True, "materialize_grads": True}
        gradients = torch.autograd.grad(found, ours, on(backend, weights), **unused)
        for gradient, right in zip(
            gradients, torch.autograd.grad(expected, theirs, weights, **unused)
        ):
            tolerance = 1e-4 if self.dtype == torch.float32 else 1e-11
            scale = max(right.abs().max().item(), 1)
            assert_close(gradient.cpu(), right, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize(
    ("backend", "seed"),
    seeds(0, cpu=(1, 25), emulated=(2, 45), cuda=(150, 150)),
    indirect=["backend"],
)
def test_random_calls_and_their_gradients(backend, seed):
    Draw(seed).check(backend)


@pytest.mark.parametrize("dim", [slow(0), 1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16)])
def test_16_bit_inputs_keep_a_float32_state_at_any_alignment(backend, dtype, dim):
    loop, decay = NEURON.loop(), torch.tensor(0.75, dtype=dtype)
    for shape, skipped in (((40, 160), 0), ((37, 161), 0), ((40, 160), 1)):
        x = torch.rand(skipped + math.prod(shape)).to(dtype)[skipped:].view(shape)
        spikes, last = gpuscan.scan((on(backend, x), decay), loop, dim, return_carry=True)
        expected, ends = python_loop.run(NEURON, (x.float(), decay.float()), dim)
        assert_same_trees((spikes, last), (expected.to(dtype), ends.squeeze(dim)))


@pytest.mark.slow
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(("dtype", "width"), [(torch.uint8, 3), (torch.int16, 5), (torch.int64, 3)])
def test_elements_of_odd_sizes(backend, dtype, width, dim):
    case = Case(
        lambda h, x: (h.roll(1) * 3 + x, h + x), torch.ones(width, dtype=dtype), ((width,),)
    )
    x = torch.randint(100, (35, 71, width), dtype=dtype)
    assert_same(gpuscan.scan(x.to(backend), case.loop(), dim), python_loop.run(case, (x,), dim)[0])


@pytest.mark.slow
@pytest.mark.parametrize("width", [128, 256])
def test_a_wide_state_and_its_gradient(backend, width):
    def step(h, x, gates):
        h = gates * h * (1 - h.roll(1) / 8) + x
        return h, h[::32]

    case = Case(step, torch.zeros(width), ((width,), (width,)))
    inputs = [x.requires_grad_() for x in (torch.rand(3, 21, width), torch.rand(width) / 2)]
    ours = [x.detach().to(backend).requires_grad_() for x in inputs]
    found, expected = gpuscan.scan(ours, case.loop(), 1), python_loop.run(case, inputs, 1)[0]
    assert_same(found.detach(), expected.detach())
    gradients = torch.autograd.grad(found.square().sum(), ours)
    right = torch.autograd.grad(expected.square().sum(), inputs)
    assert_close([x.cpu() for x in gradients], list(right), rtol=1e-4, atol=1e-4)


def test_no_steps_no_lines_and_no_segments(backend):
    loop, decay = NEURON.loop(), torch.tensor(0.5)

    def scan(shape, offsets=None, **options):
        offsets = offsets and torch.tensor(offsets, device=backend)
        inputs = torch.ones(shape, device=backend), decay
        return gpuscan.scan(inputs, loop, 0, offsets=offsets, carry=3.0, **options)

    spikes, last = scan((0, 2), return_carry=True)
    assert spikes.shape == (0, 2) and last.tolist() == [3, 3]
    assert [x.shape for x in scan((4, 0), return_carry=True)] == [(4, 0), (0,)]
    assert scan((0, 2), [0], return_carry=True)[1].tolist() == [3, 3]
    assert scan((0, 2), [0], return_carry="segments")[1].shape == (0, 2)
    assert scan((0, 1), [0, 0, 0], return_carry="segments")[1].tolist() == [[3], [0]]


@pytest.mark.parametrize(
    "bounds", [[0, 90, 5, 70], [1, 3, 9, 70], [0, -(2**40), 2**40, 70], [0, 1, 2, 71]]
)
def test_bad_offsets_poison_every_result(gpu, bounds):
    inputs, offsets = (torch.ones(70, 40, device=gpu), torch.tensor(0.5)), torch.tensor(bounds)
    options = {"offsets": offsets.to(gpu), "carry": 3.0, "return_carry": "segments"}
    assert all(x.isnan().all() for x in gpuscan.scan(inputs, NEURON.loop(), 0, **options))
    options["offsets"] = torch.tensor([0, 3, 9, 70], device=gpu)
    assert not any(x.isnan().any() for x in gpuscan.scan(inputs, NEURON.loop(), 0, **options))


@pytest.mark.slow
def test_other_layouts_run_on_a_fallback_with_the_same_bits(backend, monkeypatch):
    """After two builds, no layout waits for another."""
    loop, x = NEURON.loop(), torch.rand(64, 80)
    calls = [
        (x, x[:, :1], 1),
        (x, x, 0),
        (x[:, ::2], x[:, :1], 1),
        (x.T, x[0, :1, None], 0),
        (x, x, 1),
    ]
    without_background_builds(monkeypatch)
    for x, decay, dim in calls:
        found = gpuscan.scan(on(backend, (x, decay)), loop, dim)
        assert_same(found, python_loop.run(NEURON, (x, decay), dim)[0])
    assert sum(map(len, CACHES.kernels.values())) == 2


def without_background_builds(monkeypatch):
    """Calls take fallbacks, as if the cache on disk were empty and no quicker kernel ever came."""

    def is_loaded(kernel):
        return kernel in CACHES.kernels.get((kernel.work, kernel.backend), ())

    monkeypatch.delenv("GPUSCAN_NO_BACKGROUND")
    monkeypatch.setattr("gpuscan.jit.background.submit", lambda *arguments, **options: None)
    monkeypatch.setattr("gpuscan.backends.fallbacks._is_ready", is_loaded)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [0, 1])
def test_threads_share_the_lines_and_the_segments(dim):
    x, decay, offsets = torch.rand(700, 300), torch.rand(1, 1), torch.tensor([0, 1, 40, 40, 300])
    x = x.T.contiguous() if dim == 0 else x
    torch.set_num_threads(2)
    try:
        found = gpuscan.scan((x, decay), NEURON.loop(), dim, offsets=offsets)
    finally:
        torch.set_num_threads(1)
    assert_same(found, python_loop.run(NEURON, (x, decay), dim, offsets=offsets)[0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dim"), [((1000, 20001), 0), ((20001, 1000), 1), ((4096, 512), 1)]
)
def test_many_warps_with_tiles_in_flight(shape, dim):
    x, decay = torch.rand(shape, requires_grad=True), torch.rand(1, 1, requires_grad=True)
    leaves = [leaf.detach().cuda().requires_grad_() for leaf in (x, decay)]
    weights, loop = torch.randn(shape), NEURON.loop()
    expected = gpuscan.scan((x, decay), loop, dim)
    right = torch.autograd.grad(expected, (x, decay), weights)
    runs = []
    for _ in range(3):
        found = gpuscan.scan(leaves, loop, dim)
        assert_same(found.detach(), expected.detach())
        runs.append(torch.autograd.grad(found, leaves, weights.cuda()))
    assert_same_trees(runs[1:], runs[:1] * 2)
    assert_close([gradient.cpu() for gradient in runs[0]], list(right), rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
def test_strides_beyond_32_bits():
    x = torch.ones(2**32 + 40, dtype=torch.uint8, device="cuda").as_strided((3, 40), (2**31, 1))
    assert gpuscan.cumsum(x, 0, sequential=True)[:, 7].tolist() == [1, 2, 3]
