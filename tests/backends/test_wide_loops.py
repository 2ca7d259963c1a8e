"""Loops with a wide dim, on every backend, against a Python loop."""

import functools

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import gpuscan
from gpuscan.backends.cuda import wide_tiles
from gpuscan.caches import CACHES
from tests import python_loop
from tests.marks import seeds, slow
from tests.oracle import assert_same
from tests.python_loop import Case, inputs_of, recurrence

from .test_loops import Draw, assert_same_trees, on, without_background_builds


def tree_sum(x):
    """Of the last dim, in tree order."""
    if x.shape[-1] == 1:
        return x[..., 0]
    half = 1 << (x.shape[-1] - 1).bit_length() - 1
    return tree_sum(x[..., :half]) + tree_sum(x[..., half:])


def total(x):
    """The same bits in a Python loop as in a kernel."""
    return tree_sum(x) if torch.is_tensor(x) else x.sum(-1)


def _readout(h, x, gates, weights):
    h = gates * h + x / 4
    return h, total(h * weights) * x


def _feedback(state, x, keys, rate):
    h, level = state
    error = x - total(h * keys) / 64
    h = h / 2 + rate * error * keys
    return (h, level / 2 + error), (h, level * rate, h.amax())


def _rows(h, x, gates):
    h = torch.where(h > 2, 0, gates * h + x[:, None] * torch.linspace(0, 1, len(gates)))
    return h, total(h)


def exact_case(name, width):
    return {
        "readout": Case(_readout, torch.zeros(width), ((), (width,), (width,))),
        "feedback": Case(_feedback, (torch.arange(width) / 8, 0.5), ((), (width,), ())),
        "rows": Case(_rows, torch.zeros(2, width), ((2,), (width,))),
    }[name]


class WideDraw(Draw):
    def choose_case(self):
        name = self.random.choice(["readout", "readout", "feedback", "rows"])
        width = self.random.choice([8, 9, 16, 16, 20, 24, 33, 64, 100, 128, 256])
        return exact_case(name, width), torch.float32


@pytest.mark.parametrize(
    ("backend", "seed"),
    seeds(0, cpu=(1, 15), emulated=(1, 30), cuda=(100, 100)),
    indirect=["backend"],
)
def test_random_calls_and_their_gradients(backend, seed):
    WideDraw(seed).check(backend)


def results_and_gradients(run, inputs, device="cpu"):
    leaves = [x.detach().to(device).requires_grad_() for x in inputs]
    y, last = run(leaves)
    gradients = torch.autograd.grad(y.square().sum() + last.sum(), leaves)
    return [x.detach().cpu() for x in (y, last.squeeze(1), *gradients)]


def scanning(case, **options):
    return functools.partial(gpuscan.scan, op=case.loop(), dim=1, return_carry=True, **options)


def assert_near(found, expected, tolerance=2e-5):
    for ours, right in zip(found, expected, strict=True):
        assert_close(ours.to(right.dtype), right, rtol=0, atol=tolerance * right.abs().max().item())


@pytest.mark.parametrize(
    ("name", "width"),
    [
        slow("Mamba-1", 16),
        slow("Mamba-2", 64),
        slow("gated linear attention", 256),
        ("gated delta rule", 128),
        slow("gated delta rule", 96),
        slow("RWKV-7", 64),
        slow("RWKV-7", 256),
    ],
)
def test_linear_attention_and_its_kin(backend, name, width):
    inputs = inputs_of(name, width, (2, 37, 20))
    found = results_and_gradients(scanning(recurrence(name, width)), inputs, backend)
    in_python = functools.partial(python_loop.run, recurrence(name, width, torch.float64), dim=1)
    assert_near(found, results_and_gradients(in_python, [x.double() for x in inputs]))


@pytest.mark.slow
@pytest.mark.parametrize("width", [16, 24])
def test_bits_do_not_depend_on_the_split(gpu, monkeypatch, width):
    inputs = inputs_of("gated delta rule", width, (1, 40, 21))
    run, choose = scanning(recurrence("gated delta rule", width)), wide_tiles.WideTiler.tiling
    expected = results_and_gradients(run, inputs, gpu)
    for change in ({"lanes": 4}, {"lanes": 16, "positions": 16}, {"splits": False}):

        def changed(tiler, change=change, **sizes):
            tiling = choose(tiler, **sizes)._replace(**change)
            if not tiling.splits:
                tiler.layouts = [x if x == "per_line" else "direct" for x in tiler.layouts]
            return tiling

        monkeypatch.setattr(wide_tiles.WideTiler, "tiling", changed)
        CACHES.forget_kernels()
        assert_same_trees(results_and_gradients(run, inputs, gpu), expected)


@pytest.mark.slow
def test_other_shapes_run_on_a_fallback_with_the_same_bits(backend, monkeypatch):
    case = exact_case("readout", 16)
    without_background_builds(monkeypatch)
    for channels, lines_of_gates, dim in ((40, 1, 1), (3, 1, 1), (40, 40, 1), (5, 1, 0), (1, 1, 2)):
        inputs = [torch.rand(2, 37, channels), *torch.rand(2, 2, 37, lines_of_gates, 16)]
        found = gpuscan.scan(on(backend, inputs), case.loop(), dim)
        assert_same(found, python_loop.run(case, inputs, dim)[0])
    assert sum(map(len, CACHES.kernels.values())) == 2


@pytest.mark.slow
def test_junk_under_a_mask_reaches_no_gradient(backend):
    inputs, mask = inputs_of("Mamba-1", 16, (1, 64, 32)), torch.rand(1, 64, 1) < 0.9
    run = scanning(recurrence("Mamba-1", 16), mask=mask.to(backend))
    expected = results_and_gradients(run, inputs, backend)
    for n in (0, 1, 3, 4):
        inputs[n][:, ~mask.flatten()] = torch.inf if n % 2 else torch.nan
    assert_close(results_and_gradients(run, inputs, backend), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_matrix_state_whose_dims_have_one_size(backend):
    def step(s, q, k, v, beta):
        s = s + torch.outer(beta * (v - s @ k / 32), k)
        return s, s @ q

    case = Case(step, torch.zeros(20, 20), ((20,), (20,), (20,), ()))
    inputs = [*torch.rand(3, 3, 19, 20), torch.rand(3, 19)]
    found = results_and_gradients(scanning(case), inputs, backend)
    assert_near(found, results_and_gradients(lambda x: python_loop.run(case, x, 1), inputs))


@pytest.mark.slow
def test_reductions_that_feed_each_other(backend):
    def step(h, x):
        h = torch.softmax(h + x, -1) + h.amin() + (x > 0.97).any() + x.norm() * (x > 0.01).all()
        return h, torch.logsumexp(h, 0)

    case, inputs = Case(step, torch.zeros(50), ((50,),)), [torch.rand(5, 33, 50)]
    found = results_and_gradients(scanning(case), inputs, backend)
    assert_near(found, results_and_gradients(lambda x: python_loop.run(case, x, 1), inputs))


@pytest.mark.slow
def test_a_complex_state(backend):
    def step(h, x, a, c):
        h = a * h + x
        return h, (h * c).sum().real

    def run(scan, inputs):
        y, last = scan(inputs)
        return y, last.abs()

    case = Case(step, torch.zeros(12, dtype=torch.cfloat), ((), (12,), (12,)))
    a, c = torch.rand(7, 12, dtype=torch.cfloat) / 2, torch.rand(2, 40, 1, 12, dtype=torch.cfloat)
    inputs = [torch.rand(2, 40, 7), a, c]
    found = results_and_gradients(lambda x: run(scanning(case), x), inputs, backend)
    in_python = functools.partial(python_loop.run, case, dim=1)
    assert_near(found, results_and_gradients(lambda x: run(in_python, x), inputs))


@pytest.mark.slow
def test_integers(backend):
    case = Case(
        lambda h, x: (h * 3 + x + h.amax() % 5, (h ^ x).sum()),
        torch.ones(11, dtype=torch.int16),
        ((11,),),
    )
    x = torch.randint(100, (3, 70, 11), dtype=torch.int16)
    assert_same(gpuscan.scan(x.to(backend), case.loop(), 1), python_loop.run(case, (x,), 1)[0])


@pytest.mark.slow
def test_every_mode_and_the_second_order(backend):
    run = scanning(recurrence("gated delta rule", 8, torch.float64))
    inputs = [*inputs_of("gated delta rule", 8, (1, 3, 2), torch.float64), torch.rand(8).double()]
    leaves = [x.to(backend).requires_grad_() for x in inputs]
    modes = {"check_forward_ad": True, "check_batched_grad": True, "fast_mode": True}
    assert gradcheck(lambda *x: run(x[:-1], carry=x[-1]), leaves, **modes)
    assert gradgradcheck(lambda *x: run(x[:-1], carry=x[-1]), leaves, fast_mode=True)


@pytest.mark.slow
def test_no_steps_and_bad_offsets(gpu):
    loop, inputs = recurrence("Mamba-1", 16).loop(), on(gpu, inputs_of("Mamba-1", 16, (1, 50, 9)))
    options = {"carry": 3.0, "return_carry": "segments"}
    bad, good = (torch.tensor([0, n, 7, 50], device=gpu) for n in (9, 7))
    assert all(x.isnan().all() for x in gpuscan.scan(inputs, loop, 1, offsets=bad, **options))
    y, last = gpuscan.scan(inputs, loop, 1, offsets=good, **options)
    assert not y.isnan().any() and (last[:, 1] == 0).all()
    empty = [x[:, :0] if x.ndim > 2 else x for x in inputs]
    assert (gpuscan.reduce(empty, loop, 1, carry=3.0) == 3).all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Mamba-2", "gated delta rule"])
def test_many_blocks_repeat_their_bits(name):
    inputs, run = inputs_of(name, 32, (6, 300, 500)), scanning(recurrence(name, 32))
    runs = [results_and_gradients(run, inputs, "cuda") for _ in range(3)]
    assert_same_trees(runs[1:], runs[:1] * 2)
    assert_near(runs[0], results_and_gradients(run, inputs), 1e-4)
