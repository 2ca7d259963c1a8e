"""torch's own functions as the oracle for types, shapes, `out=` and errors."""

import pytest
import torch

import gpuscan
from tests.marks import slow
from tests.oracle import assert_same
from tests.random_calls import DTYPES

SCANS = ["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"]
REDUCTIONS = ["sum", "prod", "mean", "amax", "amin", "argmax", "argmin", "logsumexp"]


def assert_like_torch(name, x, *args, **kwargs):
    try:
        expected = getattr(torch, name)(x.cpu(), *args, **kwargs)
    except (IndexError, RuntimeError) as error:
        with pytest.raises(IndexError if isinstance(error, IndexError) else RuntimeError):
            getattr(gpuscan, name)(x, *args, **kwargs)
    else:
        found = getattr(gpuscan, name)(x, *args, **kwargs)
        assert type(found) is type(expected)
        torch.testing.assert_close(found, expected, equal_nan=True, check_device=False)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "name", ["cumsum", "mean", *map(slow, ["cummin", "prod", "amax", "logsumexp"])]
)
def test_dtypes(name, dtype):
    assert_like_torch(name, torch.tensor([[2, -1, 3], [0, 4, 4]]).to(dtype), 1)


@pytest.mark.parametrize("name", SCANS + REDUCTIONS)
def test_empty_0d_and_bad_dims(device, name):
    for shape, dims in {(): (0, -1, 1), (0,): (0,), (3, 0): (0, 1), (2, 5): (1, 2, -3)}.items():
        for dim in dims:
            assert_like_torch(name, torch.rand(shape, device=device), dim)


@pytest.mark.parametrize("dim", [None, (), 1, (0, 2), (-1, 1), (0, 1, 2), (1, 1)], ids=str)
def test_dims_and_keepdim(device, dim):
    x = torch.rand(4, 6, 8, device=device)
    for keepdim in (False, True):
        assert_like_torch("sum", x, dim, keepdim)
    assert_like_torch("argmax", x.transpose(0, 2))
    assert_like_torch("amax", x[:0])


def test_casts_come_first_and_integers_wrap(device):
    assert_like_torch("cumsum", torch.tensor([0.6, 0.6, -1.7], device=device), 0, dtype=torch.int32)
    assert_like_torch("cumsum", torch.tensor([100, 100, 100], device=device), 0, dtype=torch.int8)
    assert_like_torch("cumsum", torch.tensor([1, 0, 1], device=device) > 0, 0, dtype=torch.int32)
    assert_like_torch("cumprod", torch.full((5,), 2**31 + 1, device=device), 0)
    out = torch.empty(3, dtype=torch.int32, device=device)
    assert_same(gpuscan.cumsum(torch.tensor([0.6, 0.6, -1.7], device=device), out=out), [0, 0, -1])


@pytest.mark.parametrize("dtype", [slow(torch.uint16), slow(torch.uint32), torch.uint64], ids=str)
def test_wide_unsigned_integers(device, dtype):
    highest = torch.iinfo(dtype).max
    x = torch.tensor([3, highest, 5], dtype=dtype, device=device)
    assert_like_torch("cumsum", x, 0)
    assert_like_torch("prod", x)
    assert gpuscan.cummin(x, initial=highest, exclusive=True).values.tolist() == [highest, 3, 3]
    assert gpuscan.amax(x, mask=x).tolist() == highest


def test_other_spellings():
    x = torch.arange(6).view(2, 3)
    assert_like_torch("sum", x, axis=1, keepdims=True)
    assert_like_torch("argmax", x, axis=0)
    assert_like_torch("cumsum", x, axis=0, dtype=float)
    assert_like_torch("sum", x / 2, dtype=int)
    assert_like_torch("sum", x, dtype=bool)
    with pytest.raises(TypeError, match="axis is another name for dim"):
        gpuscan.sum(x, 0, axis=1)


def test_views_whose_memory_is_not_their_value(device):
    x = torch.arange(6.0, device=device)
    assert_like_torch("cumsum", torch._neg_view(x), 0)
    assert_like_torch("cumsum", torch.complex(x, x).conj().imag, 0)
    assert_like_torch("cumsum", x.expand(4, 6), 0)
    assert_same(gpuscan.cumsum(torch._efficientzerotensor(3, device=device)), [0, 0, 0])
    assert_same(gpuscan.cumsum(x, out=torch._neg_view(torch.empty_like(x))), x.cumsum(0))


def test_out(device):
    x = torch.arange(12.0, device=device).view(3, 4)
    expected, memory = x.cumsum(1), torch.zeros(8, 3, device=device)
    out = memory[::2].T
    assert gpuscan.cumsum(x, 1, out=out) is out and out._version == 1
    assert_same(out, expected)
    assert not memory[1::2].any()
    assert_same(gpuscan.cumsum(x, 1, out=x.new_empty(0)), expected)
    with pytest.warns(UserWarning, match="resized"):
        assert_same(gpuscan.sum(x, out=x.new_empty(5)), 66)
    pair = torch.empty_like(x), torch.empty_like(x, dtype=torch.int64)
    assert gpuscan.cummax(x, 0, out=pair).indices is pair[1]
    assert_same(pair[1], x.cummax(0).indices)
    assert_same(gpuscan.cumsum(x, 1, out=x), expected)


def test_out_that_overlaps(device):
    x = torch.arange(9.0, device=device)
    for out in (x[1:], x[:1].expand(8)):
        with pytest.raises(RuntimeError, match=r"overlaps|share one memory"):
            gpuscan.cumsum(x[:8], out=out)
    with pytest.raises(RuntimeError, match="overlaps"):
        gpuscan.sum(x, out=x)
    assert_same(x, torch.arange(9.0))
    gpuscan.cumsum(x[0:8:2], out=x[2::2])
    assert x[2::2].tolist() == [0, 2, 6, 12]


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("error", "words", "arguments"),
    [
        (TypeError, "must be a tensor", {"input": [1, 2]}),
        (TypeError, "float8", {"input": X.to(torch.float8_e5m2)}),
        (TypeError, "dense", {"input": X.to_sparse()}),
        (TypeError, "dim must be an int", {"dim": 1.0}),
        (TypeError, "dtype cannot be", {"dtype": "float32"}),
        (TypeError, "accumulate", {"accumulate": torch.int32}),
        (TypeError, "StaticMask", {"mask": [1, 0, 1]}),
        (TypeError, "resets must be a tensor", {"resets": [1, 0, 1]}),
        (TypeError, "Config", {"config": "lookback"}),
        (TypeError, "initial", {"input": X.long(), "initial": 0.5}),
        (TypeError, "int32 or int64", {"offsets": torch.tensor([0.0, 3.0])}),
        (ValueError, "1-D", {"offsets": torch.tensor([[0, 3]])}),
        (ValueError, "include_initial", {"include_initial": True, "exclusive": True}),
        (ValueError, "three_pass", {"resets": X, "config": gpuscan.Config("three_pass")}),
        (RuntimeError, "does not broadcast", {"mask": torch.ones(2)}),
        (RuntimeError, "does not broadcast", {"initial": torch.ones(3)}),
        (RuntimeError, "move it to cpu", {"mask": X.to("meta")}),
        (RuntimeError, "out must be", {"dtype": torch.float64, "out": X.clone()}),
        (RuntimeError, "gradients", {"input": X.clone().requires_grad_(), "out": X.clone()}),
    ],
)
def test_bad_arguments_are_named(error, words, arguments):
    with pytest.raises(error, match=words):
        gpuscan.cumsum(**{"input": X} | arguments)


@pytest.mark.parametrize(
    "fields", [("fast",), (None, 1000), (None, None, 3), (None, 32, 8), (None, 65536, 1)]
)
def test_bad_configs(fields):
    with pytest.raises(ValueError, match=r"strategy|block_size|warps"):
        gpuscan.Config(*fields)


def test_a_tile_too_large_for_the_card(gpu):
    with pytest.raises(ValueError, match="shared memory"):
        gpuscan.cumsum(torch.ones(9, device=gpu).double(), config=gpuscan.Config(None, 65536))
