"""Loops' derivatives, against autograd on the Python loop and against finite differences."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import gpuscan
from gpuscan.backends import runner
from tests import python_loop
from tests.marks import slow
from tests.oracle import assert_same
from tests.python_loop import SELECTIVE, Case

CELL = Case(lambda h, x, w: (torch.tanh(w * h + x), h * x), 0.5, ((), ()))


def leaves(*shapes, device="cpu", dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype).to(device).requires_grad_() for shape in shapes]


@pytest.fixture
def largest_result(monkeypatch):
    """The sizes of all that kernels write."""
    sizes, call = [], runner.Runner.__call__

    def recorded(*arguments, **options):
        results = call(*arguments, **options)
        sizes.extend(result.numel() for result in results)
        return results

    monkeypatch.setattr(runner.Runner, "__call__", recorded)
    return sizes


@pytest.mark.parametrize("channels", [70, slow(3)])
def test_mamba_s_gradients_never_take_the_size_of_its_states(backend, largest_result, channels):
    shapes = [(2, 50, channels)] * 2 + [(channels, 4)] + [(2, 50, 1, 4)] * 2
    inputs = leaves(*shapes)
    ours = [x.detach().to(backend).requires_grad_() for x in inputs]
    found, expected = (
        gpuscan.scan(ours, SELECTIVE.loop(), 1),
        python_loop.run(SELECTIVE, inputs, 1)[0],
    )
    gradients = torch.autograd.grad(found.square().sum(), ours)
    assert_close(
        [x.cpu() for x in gradients], list(torch.autograd.grad(expected.square().sum(), inputs))
    )
    assert max(largest_result) == max(x.numel() for x in inputs)


@pytest.mark.slow
def test_inputs_that_broadcast_along_different_dims(backend, largest_result):
    inputs = leaves((20, 37, 1), (20, 1, 12))
    ours = [x.detach().to(backend).requires_grad_() for x in inputs]
    found, expected = gpuscan.reduce(ours, CELL.loop(), 0), python_loop.run(CELL, inputs, 0)[1][0]
    gradients = torch.autograd.grad(found.square().sum(), ours)
    assert_close(
        [x.cpu() for x in gradients], list(torch.autograd.grad(expected.square().sum(), inputs))
    )
    assert max(largest_result) <= 20 * 37 * 12 / 4


def test_a_linear_loop_saves_nothing():
    (x,) = leaves((3, 40))
    saved, loop = [], gpuscan.Loop(lambda h, x: (0.5 * h + x, h), 0.0)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        y = gpuscan.scan(x, loop)
    y.mul_(2)[:, 2].sum().backward()
    assert not saved and x.grad[0, :3].tolist() == [1, 2, 0]


@pytest.mark.slow
@pytest.mark.parametrize("options", ["plain", "segments", "line"])
def test_every_mode_and_the_second_order(device, options):
    loop, given = CELL.loop(), {}
    if options != "plain":
        flags = torch.tensor([[1, 1, 0, 1, 1, 1], [0, 0, 0, 0, 1, 0]], device=device)[:, :, None]
        offsets = torch.tensor([0, 2, 2, 6], device=device)
        given = {
            "mask": flags[0],
            "resets": flags[1],
            "offsets": offsets,
            "reverse": options == "line",
        }

    def run(x, w, initial, carry):
        wanted = "segments" if options == "segments" else True
        return gpuscan.scan(
            (x, w), loop, 0, initial=initial, carry=carry, return_carry=wanted, **given
        )

    inputs = leaves(
        (6, 2),
        (6, 1) if options == "line" else (),
        (),
        (3, 2) if options == "segments" else 2,
        device=device,
    )
    assert gradcheck(
        run, inputs, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True
    )
    assert gradgradcheck(run, inputs, check_fwd_over_rev=True)


@pytest.mark.slow
def test_torch_func(device):
    def ours(x, w):
        return gpuscan.scan((x, w), loop, 0).square().sum()

    def theirs(x, w):
        return python_loop.run(CELL, (x, w), 0)[0].square().sum()

    loop, inputs = CELL.loop(), [x.detach() for x in leaves((4, 20, 2), (4, 2))]
    moved = [x.to(device) for x in inputs]
    for transform in (
        lambda f: torch.vmap(f),
        lambda f: torch.vmap(torch.func.grad(f, (0, 1))),
        lambda f: (
            lambda x, w: torch.func.grad(lambda w: torch.vmap(f, (None, 0))(x[0], w).sum())(w)
        ),
        lambda f: lambda x, w: torch.func.hessian(f, 1)(x[0], w[0]),
        lambda f: lambda x, w: torch.func.jacrev(torch.func.jacfwd(f, 1), 1)(x[0], w[0]),
    ):
        assert_close(transform(ours)(*moved), transform(theirs)(*inputs), check_device=False)


@pytest.mark.slow
def test_complex_steps(device):
    case = Case(lambda h, x, a: (a * h + x, (h * x).real), 0j, ((), ()))
    inputs = leaves((3, 20), (3, 1), device=device, dtype=torch.complex128)
    assert gradcheck(
        lambda *x: gpuscan.scan(x, case.loop(), 1, return_carry=True), inputs, fast_mode=True
    )


@pytest.mark.slow
def test_junk_under_a_mask_or_before_a_reset_reaches_no_gradient(device):
    x, w = (
        torch.tensor([torch.nan, 1, torch.inf, 2, 3], device=device),
        torch.tensor(0.5, device=device),
    )
    options = {"mask": x != torch.inf, "resets": x == 1}
    found = gpuscan.reduce((x.requires_grad_(), w.requires_grad_()), CELL.loop(), **options)
    clean = x.detach()[[1, 3, 4]].requires_grad_()
    expected = torch.autograd.grad(gpuscan.reduce((clean, w), CELL.loop()), (clean, w))
    of_x, of_w = torch.autograd.grad(found, (x, w))
    assert_same(of_x, torch.zeros_like(x).index_put((torch.tensor([1, 3, 4]),), expected[0]))
    assert_same(of_w, expected[1])


@pytest.mark.slow
def test_detach_gives_a_surrogate_gradient():
    def step(v, x):
        v = v + x
        soft = torch.sigmoid(v - 1)
        spike = soft + ((v > 1).to(v) - soft).detach()
        return v * (1 - spike.detach()), spike

    case, inputs = Case(step, 0.0), leaves((40, 3))
    found, expected = gpuscan.scan(inputs, case.loop(), 0), python_loop.run(case, inputs, 0)[0]
    assert_close(*[torch.autograd.grad(spikes.sum(), inputs) for spikes in (found, expected)])
