import functools
import mmap
import pickle

import pytest
import torch

import gpuscan
from gpuscan import StaticMask
from tests import oracle
from tests.oracle import assert_same
from tests.processes import run_python

RAGGED = StaticMask.from_lengths([8, 12, 10, 18], width=20)


@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize("pattern", ["ragged", "scattered"])
def test_masked_sum(backend, pattern, dim):
    mask = RAGGED if pattern == "ragged" else StaticMask(torch.rand(4, 20) < 0.5)
    kept = mask.to_tensor()
    x = torch.randn(4, 20).masked_fill(~kept, torch.nan).to(backend)
    expected = oracle.reduce("sum", (x,), (0, 1) if dim is None else (dim,), x.dtype, mask=kept)[0]
    assert_same(gpuscan.masked_sum(x, mask, dim), expected)
    assert_same(gpuscan.masked_sum(x, kept.to(backend), dim), expected)


def test_from_lengths_keeps_prefixes():
    assert_same(RAGGED.to_tensor(), torch.arange(20) < torch.tensor([[8], [12], [10], [18]]))
    assert StaticMask(RAGGED.to_tensor().tolist()) == RAGGED


@pytest.mark.parametrize("emulated", [False, True])
def test_dropped_elements_are_never_read(emulated):
    script = f"""
        import ctypes, mmap, pytest, torch, gpuscan
        from tests import emulator
        if {emulated}:
            emulator.install(pytest.MonkeyPatch())
        width = {mmap.PAGESIZE // 4}
        x = torch.frombuffer(mmap.mmap(-1, 8 * width), dtype=torch.float32).fill_(1)
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(x[width:].data_ptr()), 4 * width, 0) == 0
        mask = gpuscan.StaticMask.from_lengths([5, 0], width)
        print(gpuscan.masked_sum(x.view(2, width), mask, 1).tolist())
    """
    # AVX-512 has loads that would hide a fault.
    assert run_python(script, ATEN_CPU_CAPABILITY="default").stdout == "[5.0, 0.0]\n"


def test_the_module(device):
    x, kept = torch.randn(4, 20, device=device), RAGGED.to_tensor()
    for mask in (RAGGED, kept, kept.tolist()):
        module = pickle.loads(pickle.dumps(gpuscan.nn.MaskedSum(mask))).to(device)
        torch.testing.assert_close(module(x), (x * kept.to(device)).sum(0))


def test_the_largest_mask(backend):
    kept, x = torch.rand(256, 256) < 0.5, torch.randint(9, (256, 256))
    assert_same(gpuscan.masked_sum(x.to(backend), StaticMask(kept)), (x * kept).sum(0))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: StaticMask(torch.ones(1).expand(10**6, 10**6)), "at most 65,536"),
        (lambda: StaticMask.from_lengths([1], 10**12), "at most 65,536"),
        (lambda: StaticMask(torch.empty(10**7, 0)), "at most 65,536"),
        (lambda: StaticMask(functools.reduce(lambda x, _: [x], range(9999), 1)), "at most 64 dims"),
        (lambda: StaticMask.from_lengths([21], 20), "between 0 and width"),
        (lambda: StaticMask([[1, 0], [1]]), "equally long"),
        (lambda: StaticMask(["1", "0"]), "numbers"),
        (lambda: gpuscan.masked_sum(torch.ones(4, 21), RAGGED), "does not broadcast"),
    ],
)
def test_bad_masks(make, words):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=words):
        make()
