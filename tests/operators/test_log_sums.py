"""Complex log-sums. Imaginary parts are compared as principal values."""

import math

import pytest
import torch
from torch.testing import assert_close

import gpuscan
from gpuscan import Operator
from tests.marks import slow


def principal(z):
    return torch.complex(z.real, torch.atan2(z.imag.sin(), z.imag.cos()))


def test_negative_numbers_and_zeros_in_log_space(backend):
    x = torch.tensor([0, 0, 2, -1, 0, 3, -9], dtype=torch.complex64, device=backend)
    for scan in (
        gpuscan.logcumsumexp,
        lambda z: gpuscan.scan(z, Operator(torch.logaddexp, -math.inf)),
    ):
        assert_close(scan(x.log()).exp(), x.cumsum(0))


@pytest.mark.parametrize("dtype", [torch.complex64, slow(torch.complex128)])
def test_values_and_gradients_where_exp_would_overflow(device, dtype):
    z = (3 * torch.randn(3, 300, dtype=dtype) + 900).requires_grad_()
    seed, tolerance = torch.randn_like(z), 1e-3 if dtype == torch.complex64 else 1e-9
    results = gpuscan.logcumsumexp(z.to(device), 1), (z.cdouble() - 900).exp().cumsum(1).log() + 900
    found, expected = ((y, *torch.autograd.grad(y, z, seed.to(y))) for y in results)
    close = {"rtol": tolerance, "atol": tolerance, "check_dtype": False, "check_device": False}
    assert_close(found, expected, **close)
    assert_close(found[0], principal(z.cdouble().logcumsumexp(1)), **close)


@pytest.mark.slow
def test_options_reductions_and_higher_derivatives(device):
    z = torch.randn(2, 9, dtype=torch.complex128, device=device, requires_grad=True)
    keep, offsets = torch.arange(9, device=device) % 4 > 0, torch.tensor([0, 4, 9], device=device)
    sums = gpuscan.cumsum(z.exp(), mask=keep, offsets=offsets, reverse=True, initial=1)
    found = gpuscan.logcumsumexp(z, mask=keep, offsets=offsets, reverse=True, initial=0)
    assert_close(found, sums.log())
    _, carry = gpuscan.logcumsumexp(z[:, :4], return_carry=True)
    assert_close(gpuscan.logcumsumexp(z[:, 4:], carry=carry), z.exp().cumsum(1).log()[:, 4:])
    assert_close(gpuscan.logsumexp(z, 1), z.exp().sum(1).log())
    assert torch.autograd.gradcheck(lambda z: gpuscan.logsumexp(z, 1), z, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(gpuscan.logcumsumexp, z, fast_mode=True)


@pytest.mark.slow
def test_complex_logaddexp_in_an_operator(device):
    """A recurrence in log space, whose gains and inputs may be negative."""
    op = Operator(
        lambda p, q: (p[0] + q[0], torch.logaddexp(p[1] + q[0], q[1])),
        (0, -math.inf),
        finish=lambda state: state[1].exp().real,
    )
    a, b = torch.randn(2, 50, dtype=torch.float64, device=device, requires_grad=True)
    keep = torch.arange(50, device=device) % 7 > 1
    found = gpuscan.scan((a.cdouble().log(), b.cdouble().log()), op, mask=keep)
    results = found, gpuscan.linear_recurrence(a, b, mask=keep)
    assert_close(*[(y, *torch.autograd.grad(y.sum(), (a, b))) for y in results])
