"""States of up to 64 numbers, and what is refused beyond them."""

import runpy

import pytest
import torch
from torch.testing import assert_close

import gpuscan
from gpuscan import Operator
from gpuscan.backends import devices
from tests.marks import CUDA, slow
from tests.planning import best_plans, calls_made
from tests.processes import ROOT

PRODUCTS = Operator(lambda a, b: b @ a, torch.eye(8))


@pytest.mark.slow
def test_the_widest_state(device):
    op = Operator(lambda a, b: a + b, torch.zeros(4, 8, dtype=torch.complex64))
    x = torch.randn(70, 4, 8, dtype=torch.complex64, device=device, requires_grad=True)
    found, expected = gpuscan.scan(x, op), x.cumsum(0)
    assert_close(found, expected, rtol=1e-5, atol=1e-4)
    assert_close(*[torch.autograd.grad(y, x, x) for y in (found, expected)], rtol=1e-5, atol=1e-4)


@pytest.mark.slow
def test_as_many_parts_as_numbers(device):
    op = Operator(lambda a, b: tuple(map(torch.add, a, b)), (0,) * 64)
    x = torch.randint(9, (64, 700), device=device).float().requires_grad_()
    results = torch.stack(gpuscan.scan(x.unbind(), op)), x.cumsum(1)
    assert_close(*[(y, *torch.autograd.grad(y, x, x)) for y in results], rtol=0, atol=0)


@pytest.mark.slow
def test_products_of_8_by_8_matrices(device):
    """Their entries are 0 and 1, and the seeds are small integers, so every order is exact."""
    steps = torch.stack([torch.eye(8)[torch.randperm(8)] for _ in range(300)]).requires_grad_()
    expected, seed = [steps[0]], torch.randint(3, steps.shape).float()
    for step in steps[1:]:
        expected.append(step @ expected[-1])
    results = gpuscan.scan(steps.to(device), PRODUCTS, 0).cpu(), torch.stack(expected)
    assert_close(*[(y, *torch.autograd.grad(y, steps, seed)) for y in results], rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["cpu", slow("emulated"), CUDA], indirect=True)
def test_a_kalman_filter_in_3_dims(backend):
    """The example checks its gradients."""
    kalman = runpy.run_path(str(ROOT / "examples" / "kalman.py"))
    F, H, y = 0.9 * torch.linalg.qr(torch.randn(3, 3)).Q, torch.randn(2, 3), torch.randn(600, 2)
    eye = torch.eye(3)
    model = [x.double().to(backend) for x in (F, eye / 10, H, eye[1:, 1:], y, eye[0], eye)]
    assert_close(kalman["scanned"](*model), kalman["looped"](*model))


def test_a_state_that_is_too_wide_once_it_is_complex():
    with pytest.raises(ValueError, match="at most 64 real numbers, not 128"):
        gpuscan.scan(torch.ones(3, 8, 8, dtype=torch.complex64), PRODUCTS, 0)


@pytest.mark.parametrize("size", [slow(7), 8])
def test_a_jacobian_that_is_too_large(size):
    op = Operator(lambda a, b: (a[:, :, None] + b).amax(1), torch.eye(size).log())
    with pytest.raises(ValueError, match=f"state of {size**3 + size**2} numbers.*detach"):
        gpuscan.scan(torch.ones(3, size, size, requires_grad=True), op, 0)


def test_a_small_gpu_plans_wide_elements_or_says_why_not():
    def plans(op, dtype, shapes, **options):
        x = [torch.empty(8, 1000, 33, *s, dtype=dtype, device="meta") for s in shapes]
        (call,) = calls_made(lambda: gpuscan.reduce(x, op, 0, **options))
        return best_plans(devices.named("sm_75"), *call)

    shapes, offsets = [(64,)] * 4, torch.empty(2, dtype=torch.int64, device="meta")
    op = Operator(torch.add, 0, lift=lambda *x: sum(x).sum(), shapes=shapes)
    assert plans(op, torch.bfloat16, shapes, offsets=offsets)
    with pytest.raises(ValueError, match=r"even the smallest tile.*use float32"):
        plans(op, torch.float64, shapes)
