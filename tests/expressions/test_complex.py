"""Complex numbers beside torch. gradients/test_random_calls.py has them under every option."""

import pytest
import torch
from torch.testing import assert_close

import gpuscan
from tests import oracle
from tests.marks import quick_and_slow


@pytest.mark.parametrize(
    "name", quick_and_slow(["cumsum", "cumprod", "sum", "prod", "mean"], ["cumprod", "sum"])
)
def test_like_torch_with_conjugate_views(device, name):
    z = torch.polar(torch.ones(3, 50), torch.randn(3, 50)).to(device).requires_grad_()
    for view in (z, z.conj(), z, z.conj()):  # the native path must tell them apart
        found, expected = (getattr(library, name)(view, 1) for library in (gpuscan, torch))
        assert_close(found, expected)
    seed = torch.randn_like(found).conj()
    assert_close(*[torch.autograd.grad(result, z, seed) for result in (found, expected)])


def test_sums_are_those_of_the_parts_in_tree_order(backend):
    z = torch.randn(5001, dtype=torch.complex64, device=backend)[1:]
    found = torch.view_as_real(gpuscan.cumsum(z, reverse=True))
    oracle.assert_same(found, oracle.cumsum(torch.view_as_real(z), 0, reverse=True))


def test_numbers_dtypes_and_out(device):
    x = torch.ones(3, dtype=torch.float64, device=device)
    for _ in range(2):
        h = gpuscan.linear_recurrence(1j, x, initial=2j)
        assert (h.dtype, h.tolist()) == (torch.complex128, [-1, 1 - 1j, 2 + 1j])
    assert gpuscan.cumsum(x, dtype=complex).tolist() == [1, 2, 3]
    out = torch.empty_like(h)
    gpuscan.cumsum(h, out=out.conj())
    assert out.tolist() == [-1, 1j, 2]


def test_a_zero_outweighs_an_overflow(device):
    assert gpuscan.cumprod(torch.arange(64, device=device) * (1 + 1j))[-1] == 0
