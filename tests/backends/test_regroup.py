"""Reductions over dims that lie in memory in another order keep their bits."""

import pytest
import torch

import gpuscan
from gpuscan.caches import CACHES
from tests import oracle
from tests.marks import slow
from tests.oracle import assert_same
from tests.planning import variants_that_ran


def values(*shape, dtype=torch.float32):
    return (torch.randn(shape, dtype=torch.float64) * 50).to(dtype)


@pytest.mark.parametrize(
    ("shape", "order", "dims", "dtype", "options"),
    [
        ((96, 70), (1, 0), (0, 1), torch.float32, {}),
        ((3, 4, 12, 7), (0, 3, 1, 2), (1, 2, 3), torch.bfloat16, {"keepdim": True}),
        slow((64, 5, 9), (2, 1, 0), (0, 2), torch.float32, {"accumulate": torch.float64}),
        slow((2, 32, 9), (0, 2, 1), (0, 1, 2), torch.int32, {}),
    ],
)
def test_reductions_against_memory_order(gpu, size_class, shape, order, dims, dtype, options):
    size_class("large")
    x = values(*shape, dtype=dtype).to(gpu).permute(order)
    state = options.get("accumulate", torch.int64 if dtype == torch.int32 else torch.float32)
    for mask in (None, x > -20):
        found = gpuscan.sum(x, dims, mask=mask, **options)
        (expected,) = oracle.reduce("sum", (x,), dims, state, mask=mask)
        like = x.sum(dims, options.get("keepdim", False))
        assert_same(found, expected.to(like.dtype).reshape(like.shape))
    out = x.amin(dims)
    assert_same(gpuscan.amax(x, dims, out=out), x.amax(dims))
    CACHES.forget_plans()
    gpuscan.amax(x, dims)
    assert len(variants_that_ran()) == 2
