"""What a mask drops, or no result uses, reaches neither a result nor a derivative."""

import math

import pytest
import torch
from torch.nested import nested_tensor_from_jagged
from torch.testing import assert_close

import gpuscan
from tests.loops import OPERATORS
from tests.marks import quick_and_slow
from tests.oracle import assert_same

JUNK = [89.0, -1e30, math.inf, -math.inf, math.nan]
# The second row and the second segment keep nothing.
KEEP = torch.tensor([[1, 1, 0, 0, 1, 1, 0], [0] * 7, [0, 1, 0, 0, 0, 1, 1]], dtype=torch.bool)
OFFSETS = torch.tensor([0, 2, 4, 7])
GATED = OPERATORS["gated"].operator()

SCANS = {name: getattr(gpuscan, name) for name in ("cumsum", "cumprod", "logcumsumexp")} | {
    "cummax": lambda x, dim, **options: gpuscan.cummax(x, dim, **options).values,
    "cummin": lambda x, dim, **options: gpuscan.cummin(x, dim, **options).values,
    "recurrence": lambda x, dim, **options: gpuscan.linear_recurrence(x, x, dim, **options),
    "scan": lambda x, dim, **options: gpuscan.scan((x, x), GATED, dim, **options),
}
NAMES = ("sum", "prod", "mean", "amax", "amin", "logsumexp", "var", "softmax")
FUNCTIONS = (
    SCANS
    | {name: getattr(gpuscan, name) for name in NAMES}
    | {
        "var_mean": lambda x, dim, **options: torch.add(*gpuscan.var_mean(x, dim, **options)),
        "weighted sum": lambda x, dim, **options: gpuscan.sum(x, dim, weights=x, **options),
        "weighted mean": lambda x, dim, **options: gpuscan.mean(x, dim, weights=x, **options),
        "reduce": lambda x, dim, **options: gpuscan.reduce((x, x), GATED, dim, **options),
    }
)
WITH_EXPONENTIALS = ["softmax", "logsumexp", "logcumsumexp"]


def gradient(function, x, weights=None):
    x = x.detach().requires_grad_()
    y = function(x)
    return torch.autograd.grad(y, x, torch.ones_like(y) if weights is None else weights)[0]


def derivatives(function, x, direction, orders):
    """`direction` holds junk wherever `x` does."""
    leaf = x.detach().requires_grad_()
    found = {"results": function(leaf)}
    weights = (
        torch.arange(found["results"].numel(), device=x.device).view_as(found["results"]) + 1.0
    )
    (found["gradient"],) = torch.autograd.grad(
        found["results"], leaf, weights, create_graph=orders == "all"
    )
    if orders == "all":
        found["tangent"] = torch.func.jvp(function, (x,), (direction,))[1]
        if found["gradient"].requires_grad:
            second = torch.autograd.grad(found["gradient"], leaf, direction, materialize_grads=True)
            found["second"] = second[0]
    return found


def check_junk_under_a_mask(device, name, orders, **options):
    keep, clean = KEEP.to(device), (0.5 + torch.rand(KEEP.shape)).to(device)

    def function(x):
        return FUNCTIONS[name](x, 1, mask=keep, **options)

    expected = derivatives(function, clean, clean, orders)
    assert not expected["gradient"][~keep].any()
    if "var" not in name:  # a line with one element has no variance
        assert expected["gradient"].isfinite().all()
    for junk in JUNK:
        x = clean.masked_fill(~keep, junk)
        assert_close(derivatives(function, x, x, orders), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "name", quick_and_slow(FUNCTIONS, ["logcumsumexp", "prod", "recurrence", "scan", "var"])
)
def test_junk_under_a_mask(device, name):
    check_junk_under_a_mask(device, name, "first")


@pytest.mark.parametrize("name", quick_and_slow(FUNCTIONS, ["softmax"]))
def test_junk_under_a_mask_in_segments_and_every_derivative(device, name):
    check_junk_under_a_mask(device, name, "all", offsets=OFFSETS.to(device))


def test_the_gradient_of_a_masked_softmax(backend):
    keep, weights = torch.tensor([[1, 1, 0], [0, 0, 0]]).to(backend), torch.tensor([1.0, 2, 3])
    for junk in JUNK:
        x = torch.tensor([[0, 0, junk], [junk] * 3], device=backend)
        found = gradient(
            lambda x: gpuscan.softmax(x, mask=keep), x, weights.to(backend).expand(2, 3)
        )
        assert found.tolist() == [[-0.25, 0.25, 0], [0, 0, 0]]


@pytest.mark.parametrize("name", quick_and_slow(FUNCTIONS, WITH_EXPONENTIALS))
def test_junk_in_the_gaps_of_a_jagged_tensor(device, name):
    starts, lengths = torch.tensor([1, 4, 7], device=device), torch.tensor([2, 2], device=device)
    inside = torch.tensor([0, 1, 1, 0, 1, 1, 0], dtype=torch.bool, device=device)

    def function(values):
        found = FUNCTIONS[name](nested_tensor_from_jagged(values, starts, lengths), 1)
        return (found.values()[inside] if found.is_nested else found).square()

    clean = 0.5 + torch.rand(7, device=device)
    expected = gradient(function, clean)
    assert expected.isfinite().all() and not expected[~inside].any()
    for junk in JUNK:
        assert_close(gradient(function, clean.masked_fill(~inside, junk)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", quick_and_slow(FUNCTIONS, [*WITH_EXPONENTIALS, "recurrence"]))
def test_junk_that_only_unused_results_depend_on(device, name):
    """It lies in another row, and for a scan also after the results that are used."""
    clean, keep = 0.5 + torch.rand(3, 7, device=device), torch.ones_like(KEEP, device=device)
    used = (0, slice(4)) if name in SCANS else (0,)
    matters = torch.zeros_like(keep)
    matters[used] = True

    def function(x):
        return FUNCTIONS[name](x, 1, mask=keep)[used].square()

    expected = gradient(function, clean)
    for junk in JUNK:
        assert_close(
            gradient(function, clean.masked_fill(~matters, junk)), expected, rtol=0, atol=0
        )


def test_the_gradient_of_a_log_sum_in_front_of_a_nan(backend):
    x = torch.tensor([0.5, 1, math.nan, 2], device=backend)
    found = gradient(lambda x: gpuscan.logcumsumexp(x)[:2], x).cpu()
    share = torch.tensor(0.5).sigmoid().item()
    assert_close(found[:2], torch.tensor([2 - share, share]))
    assert_same(found[2:], [0, 0])
