"""One rank of test_distributed.py. The oracle is the unsharded call."""

import itertools
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import gpuscan

backend, device, extent, store, rank, world = (*sys.argv[1:5], *map(int, sys.argv[5:]))
dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=world)
torch.manual_seed(0)
torch.set_num_threads(1)
cuts = {1: [0, 11], 2: [0, 4, 11], 3: [0, 0, 10, 11], 4: [0, 3, 3, 8, 11]}[world]
own = slice(cuts[rank], cuts[rank + 1])


def random(*shape):
    return torch.randn(shape, dtype=torch.float64).to(device).requires_grad_()


def summed(tensor):
    dist.all_reduce(tensor := tensor.contiguous())
    return tensor


def check_scan(name, names):
    inputs = [random(3, 11) for _ in range(1 + (name == "linear_recurrence"))]
    known = {"initial": random(3), "mask": random(3, 11) > -0.5, "resets": random(3, 11) > 1}
    options = {name: known.get(name, True) for name in names}
    sharded = {k: v[:, own] if k in ("mask", "resets") else v for k, v in options.items()}
    expected = getattr(gpuscan, name)(*inputs, 1, **options)
    found, again = (
        getattr(gpuscan.distributed, name)(*(x[:, own] for x in inputs), 1, **sharded) for _ in "ab"
    )
    assert_close(found, expected[:, own])
    assert torch.equal(found, again)
    leaves, weights = inputs + [known["initial"]] * ("initial" in names), random(3, 11).detach()
    grads = torch.autograd.grad(found, leaves, weights[:, own])
    assert_close([summed(grad) for grad in grads], torch.autograd.grad(expected, leaves, weights))


def check_the_rest():
    x, mask = random(11, 3), random(11, 1) > 0
    total = gpuscan.distributed.sum(x[own], 0, mask=mask[own], keepdim=True)
    assert_close(total, (x * mask).sum(0, True))
    assert_close(
        summed(torch.autograd.grad(total.sum(), x)[0]), world * mask.expand(11, 3).double()
    )

    counts = torch.arange(1, 12, device=device)
    assert_close(gpuscan.distributed.cumsum(counts[own].int()), counts.cumsum(0)[own])
    # A carry rounded to bfloat16 would lose the ones.
    narrow = torch.tensor([256.0, 1, 1, 1, 1, 1, 1, 1, 1, 1, -256], device=device).bfloat16()
    assert_close(
        gpuscan.distributed.cumsum(narrow[own]), gpuscan.cumsum(narrow)[own], rtol=0, atol=0
    )
    digits = gpuscan.Operator(("a0 * b0", "a1 * b0 + b1"), (1, 0))
    pair = torch.full_like(counts, 10).double(), counts % 10
    for reverse in (False, True):
        found = gpuscan.distributed.scan(tuple(part[own] for part in pair), digits, reverse=reverse)
        assert_close(
            found, tuple(part[own] for part in gpuscan.scan(pair, digits, reverse=reverse))
        )
    with pytest.raises(TypeError, match="offsets= is not supported"):
        gpuscan.distributed.cumsum(x[own], offsets=counts)


def check_a_python_operator():
    affine = gpuscan.Operator(
        lambda p, q: (q[0] @ p[0], q[0] @ p[1] + q[1]),
        (torch.eye(2), torch.zeros(2)),
        finish=lambda state, a, b: state[1] - b,
    )
    a, b, resets = random(11, 2, 2), random(11, 2), torch.arange(11, device=device) == 6
    found = gpuscan.distributed.scan((a[own], b[own]), affine, resets=resets[own])
    expected = gpuscan.scan((a, b), affine, resets=resets)
    assert_close(found, expected[own])
    grads = [summed(gradient) for gradient in torch.autograd.grad(found.sum(), (a, b))]
    assert_close(grads, torch.autograd.grad(expected.sum(), (a, b)))
    if device == "cpu":
        mesh = init_device_mesh(device, (world,))
        for dim in (0, 1):  # along the scan, and along a part's own dim
            spread = tuple(
                distribute_tensor(whole.detach(), mesh, [Shard(dim)]) for whole in (a, b)
            )
            assert_close(gpuscan.scan(spread, affine, resets=resets).full_tensor(), expected)


def check_disagreements():
    x, is_odd = random(2, 3).detach(), rank == world - 1
    for words, odd_one in {
        "dtype": {"shard": x.float()},
        "other dims": {"shard": x[:1]},
        "reverse": {"reverse": True},
        "resets": {"resets": x > 0},
        "initial": {"initial": 1},
        "needing a gradient": {"shard": x.clone().requires_grad_()},
        f"rank {world - 1} cannot make the call: mask": {"mask": x.T},
        "must be a tensor": {"shard": []},
    }.items():
        gpuscan.distributed.cumsum(x)
        with pytest.raises(ValueError, match=words):
            gpuscan.distributed.cumsum(**{"shard": x} | (odd_one if is_odd else {}))
    with pytest.raises(ValueError, match="dtype"):
        gpuscan.distributed.sum(torch.tensor([] if is_odd else [1], device=device))


def check_unused_gates():
    resets = torch.arange(11, device=device) % 4 == 0
    a, b = torch.where(resets, torch.nan, 0.5).double(), random(11).detach()
    found = gpuscan.distributed.linear_recurrence(a[own], b[own], resets=resets[own])
    assert_close(found, gpuscan.linear_recurrence(a.nan_to_num(), b, resets=resets)[own])
    found = gpuscan.distributed.linear_recurrence(0.5, b[own], initial=2)
    assert_close(found, gpuscan.linear_recurrence(0.5, b, initial=2)[own])


def check_dtensors():
    mesh = init_device_mesh(device, (2, 2) if world == 4 else (world,))
    offsets, flags = torch.tensor([0, 2, 5], device=device), random(5) > 0
    calls = [
        lambda x: gpuscan.cumsum(x, 1, reverse=True, mask=flags),
        lambda x: gpuscan.logcumsumexp(x, 1, resets=flags),
        lambda x: gpuscan.linear_recurrence(x[:1], x, 1, initial=x[:, 0]),
        lambda x: gpuscan.cummax(x, 1).values,
        lambda x: gpuscan.cumsum(x, 1, include_initial=True),
        lambda x: gpuscan.sum(x, 1),
        lambda x: gpuscan.prod(x),
        lambda x: gpuscan.mean(x, 1, offsets=offsets),
        lambda x: gpuscan.masked_sum(x, gpuscan.StaticMask([1, 0, 1, 1, 0])),
    ]
    if world == 2:
        calls += [
            lambda x: gpuscan.cumsum(x, 1, resets=flags, carry=x[:, 0], return_carry=True)[1],
            lambda x: gpuscan.cumsum(x, 1, carry=x[:, 0]),
            lambda x: gpuscan.var(x, 1),
            lambda x: gpuscan.sum(x, 1, weights=x),
            lambda x: gpuscan.softmax(x, 1, mask=flags),
            lambda x: gpuscan.softmax(x, 1, offsets=offsets),
            lambda x: gpuscan.cdf(x.abs()) * x,
        ]
    choices = [Shard(0), Shard(1), Replicate()]
    for placements, call in itertools.product(itertools.product(choices, repeat=mesh.ndim), calls):
        whole = random(4, 5)
        spread = distribute_tensor(whole.detach(), mesh, placements).requires_grad_()
        found, expected = call(spread), call(whole)
        assert isinstance(found, DTensor)
        assert_close(found.full_tensor(), expected)
        found.full_tensor().square().sum().backward()
        assert_close(
            spread.grad.full_tensor(), torch.autograd.grad(expected.square().sum(), whole)[0]
        )


def check_everything_else():
    for name in ("cumsum", "cumprod", "linear_recurrence"):
        for names in [
            (),
            ("reverse", "initial", "mask"),
            ("resets", "exclusive"),
            ("resets", "reverse", "initial", "mask"),
        ][:: 1 if (device, name) == ("cpu", "linear_recurrence") else 3]:
            check_scan(name, names)
    check_the_rest()
    check_a_python_operator()
    if device == "cpu" or backend == "nccl":
        check_dtensors()


check_unused_gates()
if world > 1:
    check_disagreements()
if extent == "everything":
    check_everything_else()
dist.destroy_process_group()
print("agreed")
