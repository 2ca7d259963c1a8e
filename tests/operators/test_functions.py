"""Functions of vectors and matrices in an Operator. The oracle is torch, an element at a time."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import linalg
from torch.testing import assert_close

import gpuscan
from gpuscan import Operator
from tests.marks import quick_and_slow
from tests.oracle import assert_same


def each_element(function, *inputs):
    """As the `finish` of a scan along dim 0 whose state goes unused."""
    shapes = [input.shape[1:] for input in inputs]
    op = Operator(
        torch.add, 0, lift=lambda *x: 0, finish=lambda state, *x: function(*x), shapes=shapes
    )
    return gpuscan.scan(inputs, op, 0)


def assert_like_torch(function, device, *inputs):
    leaves = [input.requires_grad_() for input in inputs if input.dtype.is_floating_point]
    leaves += [input.requires_grad_() for input in inputs if input.is_complex()]
    found = [result.cpu() for result in each_element(function, *[x.to(device) for x in inputs])]
    expected = [torch.stack(parts) for parts in zip(*map(function, *inputs))]
    assert_close(found, expected)
    places = [n for n, result in enumerate(expected) if result.requires_grad]
    seeds = [torch.randn_like(expected[n]) for n in places]
    gradients = [
        torch.autograd.grad([results[n] for n in places], leaves, seeds, materialize_grads=True)
        for results in (found, expected)
    ]
    assert_close(*gradients)


def positive(m):
    return m @ m.mH + torch.eye(len(m))


def the_usual(m, v):
    return (
        linalg.solve(m, v) + torch.einsum("ij,j->i", m, v) + linalg.cross(m[0], v) + m.diag(),
        linalg.inv(m) + linalg.cholesky(positive(m)) + m.tril() + v.diag() + m.softmax(1),
        linalg.det(m) + m.trace() + v.norm() + torch.addcmul(*v) + m.gather(1, m.argmax(1, True)),
    )


def systems(m, v):
    lower, pair = linalg.cholesky(positive(m)), torch.stack([m, m.T])
    return (
        linalg.solve(m, m[:, :2] + 1) + linalg.solve(m, m[1:] * v, left=False).T,
        linalg.solve(pair, v) + linalg.solve(pair, m[:2]) + linalg.det(pair)[:, None],
        linalg.solve_triangular(m, m.T, upper=True) + torch.cholesky_solve(m, lower),
        linalg.solve_triangular(m, m, upper=False, left=False, unitriangular=True),
        linalg.cholesky(positive(m), upper=True) + m.inverse() + linalg.inv(m[:1, :1]),
        linalg.slogdet(m).sign + linalg.slogdet(m).logabsdet + positive(m).logdet(),
        linalg.solve(torch.tensor([[0.1, 2], [3, 0.7]], dtype=v.dtype), v[:2]),
    )


def products(m, v):
    pair = torch.stack([m, m.T])
    return (
        torch.einsum("ik,kj,j->ij", m, m, v) + torch.einsum("ba", m) + torch.einsum("ii", m),
        torch.einsum("...ij,...j", pair, v) + torch.einsum("bii->bi", [pair]),
        torch.einsum("i,j->ij", v, v[:2]) + torch.einsum("ij,ij->", m[:1], m),
        torch.cross(m, m.T, dim=0) + linalg.cross(m, v[None]) + pair.bmm(pair)[0],
        linalg.vecdot(m, v) + F.linear(v, m, v) + F.linear(m, v),
    )


def norms(m, v):
    return (
        sum(linalg.vector_norm(m, ord, 1) for ord in (2, 1, 0, 3, -1, math.inf, -math.inf)),
        sum(linalg.norm(m, ord) for ord in (None, "fro", 1, -1, math.inf, -math.inf)),
        m.norm(1) + torch.norm(m, dim=0, keepdim=True) + linalg.matrix_norm(m) + linalg.norm(v, 1),
        F.normalize(m) + (0 * v).norm(),
    )


def rearrangements(m, v):
    return (
        m.triu(1) + m.tril(-1) + v[:2].diag(1) + v.diag_embed() + torch.block_diag(m[:2, :2], v[0]),
        F.pad(v, (1, 2), value=7) + torch.hstack([v, m[0]]) + torch.vstack([m, v])[:2].flatten(),
        m.cumsum(0) + m.cumprod(-1) + v.expand_as(m) + v.new_tensor([1, 2, 3]) * v.numel(),
        F.softmax(m, dim=0, dtype=m.dtype)
        + torch.sum(input=m > 0, dim=0, dtype=torch.float64)
        + m.log_softmax(-1)
        + v.new_full((3,), 0.1),
        torch.addcdiv(m, v, m, value=0.1) + m.tan() + m.atan() + m.tanh().asin() + v.tanh().acos(),
    )


GROUPS = {f.__name__: f for f in (the_usual, systems, products, norms, rearrangements)}


@pytest.mark.parametrize("name", quick_and_slow(list(GROUPS), ["the_usual"]))
def test_values_and_gradients(device, name):
    assert_like_torch(
        GROUPS[name], device, torch.randn(20, 3, 3).double(), torch.randn(20, 3).double()
    )


@pytest.mark.slow
def test_complex_matrices(device):
    def function(m, v):
        sign, size = linalg.slogdet(m)
        return (
            linalg.solve(m, v) + linalg.vecdot(m, v) + linalg.norm(m) + linalg.det(m) + sign + size,
            linalg.cholesky(positive(m)) + linalg.inv(m) + m.logdet(),
        )

    sizes = (20, 2, 2), (20, 2)
    assert_like_torch(function, device, *[torch.randn(s, dtype=torch.complex128) for s in sizes])


def test_pivots_are_chosen_and_singular_matrices_have_determinants(device):
    matrices = [[[1e-30, 1], [1, 1]], [[0, 2], [4, 0]], [[0, 2], [0, 4]], [[1, 2], [2, 4]]]
    m = torch.tensor(matrices, device=device, requires_grad=True)
    solved, det = each_element(lambda m: (linalg.solve(m, torch.tensor([1, 2])), m.det()), m)
    assert solved[:2].tolist() == [[1, 1], [0.5, 0.5]] and not solved[2:].isfinite().any()
    assert det.tolist() == [-1, -8, 0, 0]
    cofactors = m.flip(1, 2) * torch.tensor([[1, -1], [-1, 1]], device=device)
    assert torch.equal(torch.autograd.grad(det.sum(), m)[0], cofactors)


@pytest.mark.slow
def test_the_largest_inverse(device):
    m = torch.randn(40, 8, 8, dtype=torch.float64, device=device)
    assert_close(each_element(linalg.inv, m), linalg.inv(m))
    assert_close(each_element(linalg.det, m), linalg.det(m))


def look_ups(m, i):
    """`i` holds two indices from 0 to 2."""
    cube, table = torch.stack([m, -m]), torch.tensor([0.1, 0.2, 0.7], dtype=torch.float64)
    return (
        m[i] + m[-1 - i] + m[:, i].T[:, :1] + m[i[0], i[1]] + m[i, [3, 0]][:, None] + table[i[0]],
        cube[..., i[1], 1:] + cube[i % 2, :, i] + cube[None, :, i[0]][0, :, :3],
        m.gather(0, i.expand(3, 2)) + m.index_select(-1, i) + m.take_along_dim(i[None], 1),
        F.one_hot(i, 3)
        + torch.gather(table, 0, i)[:, None]
        + m[torch.tensor([True, False, True]), i[0]][:, None],
    )


@pytest.mark.slow
def test_look_ups(device):
    assert_like_torch(look_ups, device, torch.randn(30, 3, 4).double(), torch.randint(3, (30, 2)))


def test_an_index_out_of_range_is_marked(backend):
    x = torch.tensor([1.0, 2, 3], device=backend).expand(7, 3).requires_grad_()
    i = torch.tensor([0, 2, -3, 3, -4, 2**40, -(2**63)], device=backend)
    floats, integers, gathered = each_element(
        lambda x, i: (x[i], x.int()[i], x.gather(0, i[None])[0]), x, i
    )
    assert_same(floats.detach(), [1, 3, 1, *[math.nan] * 4])
    assert_same(gathered.detach(), [1, 3, *[math.nan] * 5])
    assert integers.tolist() == [1, 3, 1, *[-(2**31)] * 4]
    assert torch.autograd.grad(floats.sum(), x)[0].sum(1).tolist() == [1, 1, 1, 0, 0, 0, 0]


@pytest.mark.slow
def test_the_mark_survives_a_narrower_state():
    op, steps = Operator(lambda a, b: b[a], torch.arange(2)), torch.tensor([[0, 5], [1, 0]])
    assert gpuscan.scan(steps, op, 0, accumulate=torch.int8)[1].tolist() == [1, -128]


@pytest.mark.parametrize("dtype", quick_and_slow([torch.int64, torch.uint8], [torch.int64]))
def test_state_machines_compose(backend, dtype):
    steps = torch.stack([torch.randperm(3) for _ in range(700)]).to(dtype)
    states, expected = [0, 1, 2], []
    for step in steps.tolist():
        expected.append(states := [step[state] for state in states])
    op = Operator(lambda a, b: b[a], torch.arange(3))
    assert gpuscan.scan(steps.to(backend), op, 0).tolist() == expected
