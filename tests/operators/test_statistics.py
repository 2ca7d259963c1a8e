"""`var`, `weights=`, `empty=`, `softmax` and `cdf`."""

import functools
import math
from fractions import Fraction

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import gpuscan
from gpuscan.backends.cpu.backend import CpuBackend
from gpuscan.backends.runner import EmptyRunner
from gpuscan.operators import texts
from gpuscan.warmup import ahead
from tests.marks import quick_and_slow, slow
from tests.oracle import assert_same


def by_segment(function, offsets, *tensors):
    """Along dim 0."""
    return [function(*parts) for parts in zip(*[t.split(offsets.diff().tolist()) for t in tensors])]


def ragged(length, count):
    """Some segments are empty."""
    cuts = torch.randint(length, (count,)).sort().values
    return torch.cat([torch.tensor([0, 0]), cuts, cuts[-1:], torch.tensor([length, length])])


def test_variance_is_stable_far_from_zero(backend):
    x = torch.randn(4, 30_001) + torch.tensor([0, 1e3, 1e6, 1e6])[:, None]
    x[3, 0] = 0
    for correction in (1, 0, 2.5):
        found = gpuscan.var_mean(x.to(backend), 1, correction=correction)
        expected = torch.var_mean(x.double(), 1, correction=correction)
        assert_close([result.cpu().double() for result in found], expected, rtol=2e-6, atol=3e-8)


@pytest.mark.filterwarnings("ignore:var")
def test_variance_with_a_mask_and_offsets(device):
    x, keep, offsets = torch.randn(9000, 3) + 1e4, torch.rand(9000) < 0.5, ragged(9000, 500)
    x[~keep] = torch.nan
    expected = by_segment(lambda x, keep: x[keep].double().var(0), offsets, x, keep)
    options = {"mask": keep[:, None], "offsets": offsets}
    found = gpuscan.var(x.to(device), 0, **{k: v.to(device) for k, v in options.items()})
    assert_close(found.cpu(), torch.stack(expected).float(), equal_nan=True)
    assert_same(found, gpuscan.var(x, 0, **options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
def test_variance_dtypes(device, dtype):
    x = torch.randn(5, 7, 3, dtype=dtype, device=device)
    assert_close(gpuscan.var_mean(x, (0, 2), keepdim=True), torch.var_mean(x, (0, 2), keepdim=True))


def test_the_mean_beside_a_variance_may_be_infinite(device):
    inf = math.inf
    x = torch.tensor([[1, 2, inf], [-inf, 1, 2], [inf, 1, -inf], [3e38, -3e38, 3], [1, 2, 6]])
    variance, mean = gpuscan.var_mean(x.to(device), 1)
    assert_same(mean, [inf, -inf, math.nan, 1, 3])
    assert not variance[:4].isfinite().any() and variance[4] == 7


def test_a_sum_of_squares_beyond_float32(device):
    x = torch.tensor([1e18, -1e18] * 500, device=device)
    assert gpuscan.var(x) == math.inf
    assert_close(gpuscan.var(x, accumulate=torch.float64), x.double().var().float())


def test_weights(device):
    x, weights = torch.randn(300, 4).to(device), torch.rand(300, 1).to(device)
    assert_same(gpuscan.sum(x, 0, weights=weights), gpuscan.sum(x * weights, 0))
    offsets, weights[:5] = torch.tensor([0, 5, 5, 300], device=device), 0
    found = gpuscan.mean(x, 0, weights=weights, offsets=offsets, empty=7)
    assert_close(found[2], (x * weights).sum(0) / weights.sum())
    assert (found[:2] == 7).all()


def test_a_mask_that_needs_a_gradient_points_to_weights():
    mask = torch.tensor([0.5, 0.0], requires_grad=True)
    for _ in "ab":
        with pytest.warns(UserWarning, match="weights=") as caught:
            assert gpuscan.sum(torch.ones(2), mask=mask) == 1
        assert caught[0].filename == __file__


def test_extremes_of_nothing(device):
    x = torch.tensor([-torch.inf, 2, 3], device=device)
    offsets = torch.tensor([0, 1, 1, 3], device=device)
    assert gpuscan.amax(x, offsets=offsets, empty=0).tolist() == [-math.inf, 0, 3]
    assert gpuscan.amin(x.new_empty(2, 0).long(), 1, empty=-1).tolist() == [-1, -1]


def softmax_of_kept(x, keep):
    return torch.where(keep, x, -torch.inf).double().softmax(0).nan_to_num().to(x.dtype)


@pytest.mark.parametrize(
    ("columns", "dtype"),
    [(1, torch.float32), slow(5, torch.bfloat16)],
)
def test_softmax_by_offsets(backend, columns, dtype):
    x, offsets = (30 * torch.randn(20_000, columns) - 1e3).to(dtype), ragged(20_000, 3000)
    keep = torch.rand(20_000, 1) < 0.8
    expected = torch.cat(by_segment(softmax_of_kept, offsets, x, keep))
    x = torch.where(keep, x, torch.nan).to(backend)
    options = {"mask": keep.to(backend), "offsets": offsets.to(backend)}
    found = gpuscan.softmax(x, 0, **options)
    assert_close(found.cpu(), expected)
    if backend != "emulated":
        assert_same(gpuscan.softmax(x.requires_grad_(), 0, **options).detach(), found)


def test_softmax_is_torchs(device):
    for shape, dim in (((), 0), ((3, 0), 1), ((0, 3), 1), ((4, 1, 5), 1), ((3, 70, 5), -2)):
        x = torch.randn(shape, device=device)
        assert_close(gpuscan.softmax(x, dim), x.softmax(dim))
    found = gpuscan.softmax(torch.zeros(3, device=device), mask=gpuscan.StaticMask([1, 0, 1]))
    assert found.tolist() == [0.5, 0, 0.5]


@pytest.mark.gpu
def test_bad_offsets_poison_a_softmax():
    for offsets in ([0, 5, 2, 9], [-4, 3, 10**9], [1]):
        x, offsets = torch.ones(9, device="cuda"), torch.tensor(offsets, device="cuda")
        assert gpuscan.softmax(x, offsets=offsets).isnan().all()


KEEP, OFFSETS = torch.tensor([1, 1, 0, 1, 1, 1, 1]), torch.tensor([0, 4, 4, 6, 7])
DIFFERENTIABLE = {
    "var_mean": lambda x, w, to: gpuscan.var_mean(x, 1, correction=0.5, mask=to(KEEP)),
    "var": lambda x, w, to: gpuscan.var(x, 1, correction=0, offsets=to(OFFSETS.unique())),
    "amax": lambda x, w, to: gpuscan.amax(x, 1, offsets=to(OFFSETS), empty=0),
    "mean": lambda x, w, to: gpuscan.mean(x, 1, weights=w, offsets=to(OFFSETS), empty=0),
    "sum": lambda x, w, to: gpuscan.sum(x, 1, weights=w, mask=to(KEEP)),
    "plain softmax": lambda x, w, to: gpuscan.softmax(x, 0),
    "softmax": lambda x, w, to: gpuscan.softmax(x, mask=to(KEEP), offsets=to(OFFSETS)),
}


@pytest.mark.parametrize("name", quick_and_slow(DIFFERENTIABLE, ["var_mean", "softmax"]))
def test_gradients(device, name):
    call = functools.partial(DIFFERENTIABLE[name], to=lambda tensor: tensor.to(device))
    inputs = [(1 + torch.rand(shape)).double().to(device).requires_grad_() for shape in ((2, 7), 7)]
    is_thorough = device == "cpu"
    assert gradcheck(call, inputs, check_forward_ad=is_thorough, check_batched_grad=is_thorough)
    assert not is_thorough or gradgradcheck(call, inputs)


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, slow(torch.half), slow(torch.double)],
)
def test_a_cdf_is_safe_to_sample(backend, dtype):
    n = 2**20 + 3 if backend == "cuda" else 20_003
    weights = (2 * torch.randn(2, n).double()).exp().clamp(max=6e4) * (torch.rand(2, n) < 0.5)
    weights[:, :5] = weights[:, -5:] = 0
    weights = weights.to(dtype)
    found = gpuscan.cdf(weights.to(backend)).cpu()
    steps = found.diff(prepend=found.new_zeros(2, 1))
    assert (steps >= 0).all() and (steps[weights == 0] == 0).all() and (found[:, -6] == 1).all()
    exact = weights.double().cumsum(1) / weights.double().sum(1, True)
    assert_close(
        found.double(),
        exact,
        rtol=torch.finfo(dtype).eps,
        atol=1e-7 if dtype == torch.half else 1e-12,
    )
    if backend == "cuda":
        assert_same(found, gpuscan.cdf(weights.T.contiguous(), 0).T)


def test_the_dtype_of_a_cdf(device):
    ones = torch.ones(4096, dtype=torch.bfloat16, device=device)
    steps = torch.arange(1, 4097, dtype=torch.float64) / 4096
    assert_same(gpuscan.cdf(ones), steps.bfloat16())
    assert_same(gpuscan.cdf(ones, dtype=torch.float32), steps.float())
    assert_same(gpuscan.cdf(ones.int(), dtype=float), steps)
    assert_same(gpuscan.cdf(1e300 * ones.double(), dtype=torch.float16), steps.half())


def test_the_cdf_of_extreme_and_bad_weights(device):
    good = [[1e308, 1e308, 1e308], [5e-324, 0, 1.5e-323], [0, 1e-300, 1e300], [-0.0, 1, 1]]
    bad = [[0, 0, 0], [1, -1e-300, 1], [1, math.nan, 1], [1, math.inf, 1], [-1, -1, -1]]
    weights = torch.tensor(
        [[*weights, -1] for weights in good + bad], dtype=torch.float64, device=device
    )
    found = gpuscan.cdf(weights, mask=torch.tensor([1, 1, 1, 0], device=device)).cpu()
    lines = [[Fraction(weight) for weight in line] for line in good]
    exact = [[float(sum(line[: n + 1]) / sum(line)) for n in range(4)] for line in lines]
    assert_close(found[:4], torch.tensor(exact, dtype=torch.float64), rtol=1e-15, atol=0)
    assert found[4:].isnan().all()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: gpuscan.var(x.long()), "floating dtype"),
        (lambda x: gpuscan.var(x, correction="1"), "correction must be a number"),
        (lambda x: gpuscan.sum(x, weights=x[:, None]), "weights has shape"),
        (lambda x: gpuscan.mean(x, weights=2), "weights must be a tensor"),
        (lambda x: gpuscan.amax(x.int(), empty=0.5), "whole number"),
        (lambda x: gpuscan.amax(x.long(), empty=2**63 - 1), "whole number"),
        (lambda x: gpuscan.softmax(x.long()), "floating dtype"),
        (lambda x: gpuscan.softmax(x, mask=x[:, None]), "mask has shape"),
        (lambda x: gpuscan.cdf(x * 1j), "not defined"),
        (lambda x: gpuscan.cdf(x, dtype=torch.int32), "pass a floating dtype"),
    ],
)
def test_mistakes(call, words):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
        call(torch.ones(3))


def everything(x, offsets):
    y, carry = gpuscan.cumsum(x, offsets=offsets, carry=x[:, 0], return_carry=True)
    spread = gpuscan.var_mean(y, 1)[0] + gpuscan.mean(x, 1, weights=x[0]) + carry
    shares = gpuscan.softmax(x, offsets=offsets) + gpuscan.cdf(x)
    return shares * spread[:, None] + gpuscan.amax(x, 1, True, empty=0)


@pytest.mark.parametrize("compiler", ["aot_eager", slow("inductor")])
def test_compiled(device, compiler):
    compiled = torch.compile(everything, backend=compiler, fullgraph=True, dynamic=True)
    x, offsets = torch.rand(2, 7, device=device).requires_grad_(), OFFSETS.to(device)
    results = [call(x, offsets) for call in (compiled, everything)]
    assert_close(*results)
    assert_close(*[torch.autograd.grad(result.square().sum(), x) for result in results])


@pytest.mark.parametrize("name", ["var", "var_mean", "softmax", "cdf"])
def test_warming_by_name_covers_a_call(name, monkeypatch):
    loaded = set()
    monkeypatch.setattr(ahead, "build_all", lambda builds, *rest: builds)
    monkeypatch.setattr(
        "gpuscan.backends.backend.Kernel.try_load", lambda k: loaded.add(k.source().digest) or k
    )
    monkeypatch.setattr(
        CpuBackend, "launch", lambda _, plan, operands: EmptyRunner(plan.problem, operands, False)
    )
    warmed = {source.digest for source, _ in gpuscan.warm(name, "float32", arch="cpu")}
    getattr(gpuscan, name)(torch.rand(5, 9), 1)
    assert loaded and loaded <= warmed


def test_built_in_operators_are_traced_without_tensors():
    """Each is traced at its first use, which may be inside one of torch's own traces."""

    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, func, *others, **more):
            raise AssertionError(func)

    forms = [
        (op, op.bare, op.forward, op.for_integers, op.for_complex) for op in texts.BUILT_IN.values()
    ]
    with Refusing(), torch._C.DisableTorchFunction():
        assert all(op.traced().results for op in sum(forms, ()) if op)
