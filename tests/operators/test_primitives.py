"""`position`, `with_gradient_of` and the quick exponentials, in users' operators."""

import math
import runpy

import pytest
import torch
from torch.testing import assert_close

import gpuscan
from gpuscan import Operator
from gpuscan.calls.problem import describe
from tests.marks import CUDA, slow
from tests.operators.test_functions import each_element
from tests.oracle import assert_same
from tests.planning import calls_made
from tests.processes import ROOT

MOMENT = Operator(torch.add, 0, lift=lambda x: x * gpuscan.position())


@pytest.mark.parametrize("backend", ["cpu", slow("emulated"), CUDA], indirect=True)
def test_position_counts_along_the_line(backend):
    op = Operator(
        torch.add,
        0,
        lift=lambda x: x * gpuscan.position(),
        finish=lambda total: (total, gpuscan.position() * 2**40),
    )
    x, at = torch.ones(2500, 2, device=backend).double().requires_grad_(), torch.arange(2500)
    offsets = torch.tensor([0, 1000, 2500], device=backend)
    totals, positions = gpuscan.scan(x, op, 0, reverse=True, offsets=offsets)
    assert positions[:, 1].tolist() == (at * 2**40).tolist()
    assert totals[[0, 1000], 1].tolist() == [at[:1000].sum(), at[1000:].sum()]
    assert torch.autograd.grad(totals[[0, 1000]].sum(), x)[0][:, 1].tolist() == at.tolist()


@pytest.mark.parametrize("dims", [(0, 2), slow((1,)), slow(None)])
def test_position_in_a_reduction_and_its_gradient(device, dims):
    x = torch.randn(3, 4, 5, device=device).double().requires_grad_()
    sizes = [size if dims is None or dim in dims else 1 for dim, size in enumerate(x.shape)]
    expected = (x * torch.arange(math.prod(sizes), device=device).view(sizes)).sum(dims)
    results = gpuscan.reduce(x, MOMENT, dims), expected
    assert_close(*[(y, torch.autograd.grad(y, x, expected.detach())[0]) for y in results])


def test_position_is_refused_where_it_has_no_meaning():
    at_end, x = Operator(torch.add, 0, finish=lambda s: s + gpuscan.position()), torch.ones(3)
    jagged = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 1, 3]))
    for call, words in [
        (gpuscan.position, "here use torch.arange"),
        (lambda: gpuscan.reduce(x, at_end), "only lift and a scan's finish"),
        (lambda: gpuscan.scan(x, at_end, include_initial=True), "or the position"),
        (lambda: gpuscan.scan(jagged, MOMENT, 1), "across a jagged tensor's sequences"),
        (lambda: gpuscan.distributed.scan(x, MOMENT), "within each shard"),
    ]:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=words):
            call()


def test_with_gradient_of_in_a_kernel_and_on_tensors(device):
    def function(x):
        return gpuscan.with_gradient_of(x.round().long(), x**3)

    x = torch.tensor([0.25, 1.5, -3.0], device=device, requires_grad=True)
    for y in each_element(function, x), function(x):
        assert_same(y.detach(), [0, 2, -3])
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        assert_close((first, *torch.autograd.grad(first.sum(), x)), (3 * x**2, 6 * x))


@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.float64)])
def test_quick_functions_keep_their_promises(device, dtype):
    sizes = torch.logspace(-30, 30, 6001, dtype=dtype)
    x = torch.cat([sizes, -sizes, torch.tensor([0, -1, math.inf, -math.inf, math.nan])])
    found = each_element(lambda x: (gpuscan.quick_exp(x), gpuscan.quick_log1p(x)), x.to(device))
    (exp, log1p), x = [result.cpu().double() for result in found], x.double()
    rounding, tiny = torch.finfo(dtype).eps, torch.finfo(dtype).tiny

    exact, inside = x.exp(), x <= 80
    allowed = exact * rounding * (3 + x.abs()).nan_to_num() + 2 * tiny
    assert ((exp - exact).abs() <= allowed)[inside].all() and exp[~inside].isnan().all()
    exact, inside = x.log1p(), (x > -1) & x.isfinite()
    assert ((log1p - exact).abs() <= 4 * rounding * (exact.abs() + (x < 0)))[inside].all()
    assert (log1p[x == -1] == -math.inf).all() and log1p[~(x >= -1)].isnan().all()
    assert not log1p[x == math.inf].isfinite().any()


@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.float64)])
def test_quick_exp2_and_quick_sigmoid_take_any_number(device, dtype):
    sizes = torch.cat([torch.logspace(-30, 30, 6001), torch.arange(0, 1100, 0.25)]).to(dtype)
    x = torch.cat([sizes, -sizes, torch.tensor([math.inf, -math.inf, math.nan])])
    found = each_element(lambda x: (gpuscan.quick_exp2(x), gpuscan.quick_sigmoid(x)), x.to(device))
    (exp2, sigmoid), x = [result.cpu() for result in found], x.double()
    rounding, tiny = torch.finfo(dtype).eps, torch.finfo(dtype).tiny

    assert_close(exp2, x.exp2().to(dtype), rtol=2 * rounding, atol=tiny, equal_nan=True)
    allowed = x.sigmoid() * rounding * (3 - x.clamp(max=0)).nan_to_num() + 2 * tiny
    assert ((sigmoid - x.sigmoid()).abs() <= allowed)[:-1].all() and sigmoid[-1].isnan()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_users_log_sum_compiles_to_the_built_in(dtype):
    """The same formula is the same kernel, with the same speed and bits."""

    def formulas(scan, *op):
        x = torch.empty(9, dtype=dtype, device="meta", requires_grad=True)
        calls = calls_made(lambda: (scan(x.detach(), *op), scan(x, *op).backward(x.detach())))
        return [describe(*call).formula._replace(name="") for call in calls]

    users = runpy.run_path(str(ROOT / "examples" / "log_sum.py"))["LOG_SUM"]
    built_in = formulas(gpuscan.logcumsumexp)
    assert len(built_in) == 3 and formulas(gpuscan.scan, users) == built_in
    assert formulas(gpuscan.scan, Operator(torch.logaddexp, -math.inf)) == built_in
