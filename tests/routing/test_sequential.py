"""`sequential=True` has the bits of a plain loop, however a sequence is cut or packed."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import gpuscan
from tests.oracle import assert_same
from tests.routing.test_carry import AFFINE, DIGITS, in_chunks, options_named

NAMES = ["cumsum", "cumprod", "logcumsumexp", "cummax", "cummin", "linear_recurrence"]


def inputs_for(name, *shape, dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for _ in range(1 + ("linear" in name))]


def values(results):
    return results if torch.is_tensor(results) else results[0]


def test_the_bits_are_those_of_numpy(backend):
    x = torch.randn(5, 1000)
    x[0, :2] = -0.0
    assert_same(gpuscan.cumsum(x.to(backend), 1, sequential=True), np.cumsum(x.numpy(), 1))


@pytest.mark.slow
def test_products_and_recurrences_are_plain_loops(backend):
    a, b = 1 + torch.randn(2, 300, 3) / 50
    a[:4, 0] = torch.tensor([1e30, 1e30, 0, 1])  # a loop has no guard for 0 x inf
    with np.errstate(all="ignore"):
        assert_same(gpuscan.cumprod(a.to(backend), 0, sequential=True), np.cumprod(a.numpy(), 0))
    states = [torch.zeros(3)]
    for gate, term in zip(a, b):
        states.append(gate * states[-1] + term)
    found = gpuscan.linear_recurrence(a.to(backend), b.to(backend), 0, sequential=True)
    assert_same(found, torch.stack(states[1:]))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_chunks_and_packing_keep_the_bits(device, name):
    call = getattr(gpuscan, name)
    inputs = [x.to(device) for x in inputs_for(name, 3, 200, dtype=torch.bfloat16)]
    whole = values(call(*inputs, 1, sequential=True))
    assert_same(in_chunks(call, inputs, [0, 1, 2, 77, 77, 200], sequential=True), whole)
    offsets = torch.arange(0, 601, 200, device=device)
    found = call(*[x.flatten() for x in inputs], offsets=offsets, sequential=True)
    assert_same(values(found), whole.flatten())


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    ["resets initial exclusive reverse mask", "resets mask", "include_initial initial reverse"],
)
@pytest.mark.parametrize("name", NAMES)
def test_options_mean_what_they_do_in_tree_order(device, name, names):
    call, options = getattr(gpuscan, name), options_named(names, device)
    inputs = [x.to(device) for x in inputs_for(name, 3, 16, dtype=torch.float64)]
    leaves = [x.requires_grad_() for x in (*inputs, options.get("initial")) if x is not None]
    weights, found = torch.randn(3, 16 + ("include" in names)).double().to(device), []
    for sequential in (True, False):
        results, carry = call(*inputs, 1, return_carry=True, sequential=sequential, **options)
        gradients = torch.autograd.grad((values(results), carry), leaves, (weights, weights[:, 0]))
        found.append((results, carry, gradients))
    assert_close(*found)


@pytest.mark.slow
def test_users_operators_run_in_order_too(device):
    a, b = torch.randn(3, 16, 2, 2).double().to(device), torch.randn(3, 16, 2).double().to(device)
    for op, inputs in ((AFFINE, (a, b)), (DIGITS, (a[..., 0, 0], b[..., 0]))):
        assert_close(*[gpuscan.scan(inputs, op, 1, sequential=flag) for flag in (True, False)])


@pytest.mark.slow
def test_other_forms(device):
    x = torch.tensor([[1, 2, 3]], dtype=torch.int8, device=device)
    assert gpuscan.cumsum(x, sequential=True).dtype == torch.int64
    assert gpuscan.cumsum(x, out=x, sequential=True) is x and x.tolist() == [[1, 3, 6]]
    y, carry = gpuscan.cumsum(x, out=x, carry=1, return_carry=True, sequential=True)
    assert y is x and (x.tolist(), carry.tolist()) == ([[2, 5, 11]], [11])
    assert gpuscan.cumprod(x[0, 1], initial=3, sequential=True).tolist() == 15
    assert gpuscan.linear_recurrence(0.5, x * 2.0, sequential=True).tolist() == [[4, 12, 28]]
    assert gpuscan.cummax(x, initial=3, sequential=True).indices.tolist() == [[-1, 1, 2]]
    with pytest.raises(ValueError, match="initial is outside int8"):
        gpuscan.cummax(x, initial=300, sequential=True)
    rows = torch.nested.nested_tensor_from_jagged(
        x[0].float(), torch.tensor([0, 1, 3], device=device)
    )
    assert gpuscan.cummax(rows, 1, sequential=True).indices.values().tolist() == [0, 0, 1]


@pytest.mark.gpu
def test_autocast_widens_it_too():
    x = torch.ones(4, 8, dtype=torch.bfloat16, device="cuda")
    for is_enabled in (False, False, True, False):
        with torch.autocast("cuda", enabled=is_enabled):
            assert gpuscan.cumsum(x, sequential=True).dtype == (
                torch.float32 if is_enabled else x.dtype
            )
