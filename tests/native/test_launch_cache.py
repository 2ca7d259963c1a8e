"""The native path repeats what Python would do, and declines whatever Python treats specially."""

import gc
import sys
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import gpuscan
from gpuscan.native import extension
from tests import oracle
from tests.marks import quick_and_slow
from tests.oracle import assert_same
from tests.processes import run_python

pytestmark = pytest.mark.usefixtures("needs_native_path")


def learnt(call, python_calls):
    """`call` once the native path is seen to repeat it."""
    call()
    with python_calls.none():
        return call()


def test_numbers_are_arguments(backend, python_calls):
    x = torch.randn(3, 40, device=backend)
    nothing = torch.zeros(40, dtype=torch.bool, device=backend)

    def calls(number):
        return (
            gpuscan.cumsum(x, initial=number),
            gpuscan.linear_recurrence(number, x),
            gpuscan.mean(x, 1, mask=nothing, empty=number),
        )

    calls(2), calls(0.5)
    for number in (-1, True, 0.1, -0.0):
        with python_calls.none():
            sums, states, means = calls(number)
        assert_same(sums, oracle.cumsum(x, initial=number))
        a = torch.tensor(number, dtype=torch.float32)
        assert_same(states, oracle.scan("recurrence", (a, x), 1, x.dtype)[1])
        assert_same(means, [number] * 3)


def test_numbers_that_python_treats_specially(python_calls):
    x = torch.tensor([1, 5, 3], dtype=torch.uint8)
    learnt(lambda: gpuscan.cummax(x, initial=2), python_calls)
    with pytest.raises(ValueError, match="outside uint8"):
        gpuscan.cummax(x, initial=300)
    learnt(lambda: gpuscan.cumsum(x.float(), initial=2), python_calls)
    assert_same(gpuscan.cumsum(x.float(), initial=10**20), [1e20] * 3)


def test_options_are_compared_by_value(python_calls):
    x, dims = torch.rand(2, 3), [0]

    def call(keep):
        return gpuscan.sum(x, dims, mask=gpuscan.StaticMask(keep), config=gpuscan.Config(warps=2))

    assert_same(learnt(lambda: call([[1], [0]]), python_calls), x[0])
    assert_same(call([[0], [1]]), x[1])
    dims[0] = 1
    assert call([[0], [1]]).shape == (2,)
    dim = torch.tensor(0)
    assert [gpuscan.sum(x, dim.fill_(n)).shape for n in (0, 0, 1)] == [(3,), (3,), (2,)]
    with pytest.raises(TypeError, match="dim must be an int"):
        gpuscan.sum(x, 1), gpuscan.sum(x, True)


def test_out(backend, python_calls):
    memory = torch.rand(30, device=backend)
    x, out = memory[:10], memory[20:]
    assert learnt(lambda: gpuscan.cumsum(x, out=out), python_calls) is out and out._version == 2
    expected = oracle.cumsum(x)
    assert_same(out, expected)
    with python_calls.none():
        assert_same(gpuscan.cumsum(x, out=x), expected)
    with pytest.raises(RuntimeError, match="overlaps"):
        gpuscan.cumsum(x, out=memory[9:19])
    with pytest.raises(RuntimeError, match="gradients"):
        gpuscan.cumsum(x, out=torch.empty_like(x, requires_grad=True))
    with torch.inference_mode():
        frozen = torch.empty_like(x)
    with pytest.raises(RuntimeError, match="inference"):
        gpuscan.cumsum(x, out=frozen)


def test_a_call_learnt_in_place_keeps_its_tensors_apart(python_calls):
    x, y = torch.ones(2, 5)
    gpuscan.cumsum(x, out=x)
    with python_calls.none():
        gpuscan.cumsum(x, out=y)
    assert (x.tolist(), y.tolist()) == ([1, 2, 3, 4, 5], [1, 3, 6, 10, 15])


def test_gradients(device, python_calls):
    x = torch.randn(2, 6, dtype=torch.float64, device=device, requires_grad=True)

    def call(x):
        return gpuscan.cummax(gpuscan.linear_recurrence(0.5, gpuscan.cumsum(x), initial=1)).values

    first, *_ = torch.autograd.grad(call(x).square().sum(), x)
    with python_calls.none():
        assert_same(torch.autograd.grad(call(x).square().sum(), x)[0], first)
    with torch.no_grad():
        assert not learnt(lambda: call(x), python_calls).requires_grad
    assert torch.autograd.gradcheck(call, x) and torch.autograd.gradgradcheck(call, x)
    own = gpuscan.Operator("a + b", 0)
    learnt(lambda: gpuscan.scan(x.detach(), own), python_calls)
    with pytest.raises(RuntimeError, match="no gradient"):
        gpuscan.scan(x, own)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_what_torch_must_see(device, python_calls):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    class Subclass(torch.Tensor):
        pass

    x, seen = torch.arange(4.0, device=device), []
    expected = learnt(lambda: gpuscan.cumsum(x), python_calls)
    with Watch():
        assert_same(gpuscan.cumsum(x), expected)
    assert "gpuscan.run.default" in seen
    if hasattr(torch.jit, "trace"):
        assert "gpuscan::run" in str(torch.jit.trace(lambda x: gpuscan.cumsum(x), x).graph)
    assert type(gpuscan.cumsum(x.as_subclass(Subclass))) is Subclass
    assert_same(gpuscan.cumsum(torch._neg_view(x))[1:], -expected[1:])
    assert_same(gpuscan.cumsum(torch._efficientzerotensor(4, device=device)), [0] * 4)
    assert gpuscan.cumsum(x.to("meta")).is_meta
    assert_same(torch.vmap(gpuscan.cumsum)(x[None])[0], expected)
    assert_same(torch.func.grad(lambda x: gpuscan.cumsum(x).sum())(x), [4, 3, 2, 1])
    with forward_ad.dual_level():
        assert_same(forward_ad.unpack_dual(gpuscan.cumsum(forward_ad.make_dual(x, x)))[1], expected)
    with pytest.raises(TypeError, match="dense"):
        gpuscan.cumsum(x.to_sparse())


def test_autocast(device, python_calls):
    x = torch.ones(4, dtype=torch.bfloat16, device=device)
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16):
            assert gpuscan.prod(x).dtype == torch.float32
            learnt(lambda: gpuscan.amax(x), python_calls)
        assert learnt(lambda: gpuscan.prod(x), python_calls).dtype == torch.bfloat16


def test_the_default_dtype(python_calls):
    counts = torch.arange(3)
    assert learnt(lambda: gpuscan.logsumexp(counts), python_calls).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert gpuscan.logsumexp(counts).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def strided_views(batch, length, width, device):
    x = torch.randn(batch, length + 3, width, device=device)[:, :length]
    return x, torch.randn(width, length, batch, device=device).permute(2, 1, 0)


WEIGHTED = gpuscan.Operator(
    torch.add,
    torch.zeros(3),
    lift=lambda vector, weight: vector * weight,
    finish=lambda total: (total[:2], total.sum()),
    shapes=((3,), ()),
)
RESIZED = {
    "rows": lambda x, y: gpuscan.cumsum(x.contiguous(), 2, include_initial=True, initial=x[..., 0]),
    "columns": lambda x, y: gpuscan.cummax(x, 1, reverse=True, mask=y[:, :, :1] > 0),
    "broadcast": lambda x, y: gpuscan.linear_recurrence(x[0, 0], y, 1, resets=x > 1),
    "two dims": lambda x, y: gpuscan.mean(x, (0, 1), True, empty=0),
    "all dims": lambda x, y: gpuscan.sum(y),
    "trailing dims": lambda x, y: gpuscan.scan((x[..., None].repeat(1, 1, 1, 3), y), WEIGHTED, 1),
    "carry": lambda x, y: gpuscan.scan(
        (x.new_ones(3), y), WEIGHTED, 1, carry=x[:, 0, :, None].repeat(1, 1, 3), return_carry=True
    ),
    "out": lambda x, y: gpuscan.sum(y, 1, out=x.new_empty(len(x), x.shape[2])),
}


@pytest.mark.parametrize("name", quick_and_slow(RESIZED, ["rows", "broadcast", "carry", "out"]))
def test_sizes_never_seen(backend, name, python_calls, monkeypatch):
    RESIZED[name](*strided_views(7, 100, 24, backend))
    for sizes in ((5, 65, 17), (8, 127, 31), (6, 90, 30)):
        views = strided_views(*sizes, backend)
        with python_calls.none():
            found = RESIZED[name](*views)
        with monkeypatch.context() as only_python:
            only_python.setattr(extension, "repeat", lambda *call: None)
            only_python.setattr(extension, "identify", lambda *call: None)
            torch.testing.assert_close(found, RESIZED[name](*views), rtol=0, atol=0)


def test_trailing_dims_are_declined_unless_they_lie_as_before(backend, python_calls):
    op, memory = gpuscan.Operator(torch.add, torch.zeros(4)), torch.randn(999, device=backend)

    def check(*view):
        x = memory.as_strided(*view)
        assert_same(gpuscan.scan(x, op, 0), oracle.cumsum(x, 0))

    learnt(lambda: check((50, 4), (8, 1), 0), python_calls)
    with python_calls.none():
        check((60, 4), (12, 1), 4)
    for view in ((50, 4), (8, 1), 1), ((50, 4), (9, 1), 0), ((50, 4), (16, 3), 0):
        check(*view), check(*view)
    with pytest.raises(ValueError, match=r"must end in \(4,\)"):
        check((50, 3), (8, 1), 0)


def test_a_number_as_the_initial_value_of_a_vector(device):
    op, x = gpuscan.Operator(torch.add, torch.zeros(1)), torch.ones(2, 1, device=device)
    assert [gpuscan.scan(x, op, 0, initial=n)[1].item() for n in (1.0, 2.0, 3.0)] == [3, 4, 5]


def test_segments_never_seen(gpu, python_calls):
    gpuscan.sum(torch.ones(3, 100, device=gpu), 1, offsets=torch.arange(0, 101, 20, device=gpu))
    x, offsets = torch.rand(4, 120, device=gpu), torch.arange(0, 121, 20, device=gpu)
    with python_calls.none():
        found = gpuscan.sum(x, 1, offsets=offsets)
    assert_same(found, oracle.reduce("sum", (x,), (1,), x.dtype, offsets=offsets)[0])


def test_new_sizes_are_still_checked():
    gpuscan.cumsum(torch.ones(100), mask=torch.ones(100))
    with pytest.raises(RuntimeError, match="does not broadcast"):
        gpuscan.cumsum(torch.ones(100), mask=torch.ones(99))
    gpuscan.cumsum(torch.ones(100), include_initial=True, out=torch.ones(101))
    with pytest.warns(UserWarning, match="resized"):
        assert len(gpuscan.cumsum(torch.ones(110), include_initial=True, out=torch.ones(99))) == 111


def test_nothing_leaks(python_calls):
    x, out = torch.ones(5, requires_grad=True), torch.ones(5)

    def calls():
        gpuscan.cumsum(out, out=out), gpuscan.cumsum(x.detach(), initial=0.5)
        return weakref.ref(gpuscan.cumsum(x))

    learnt(calls, python_calls)
    gc.collect()
    before = sys.getrefcount(x), sys.getrefcount(out), sys.getallocatedblocks()
    assert all(calls()() is None for _ in range(2000))
    assert (sys.getrefcount(x), sys.getrefcount(out)) == before[:2]
    assert sys.getallocatedblocks() - before[2] < 500


@pytest.mark.parametrize(("table", "words"), [(None, "lacks DLPack"), (7, "invalid PyCapsule")])
def test_without_it_results_are_the_same_and_doctor_says_why(table, words):
    script = f"""
        import torch, gpuscan
        torch.Tensor.__dlpack_c_exchange_api__ = {table}
        from gpuscan.cli import main
        print([gpuscan.cumsum(torch.ones(2)).tolist() for _ in range(2)])
        raise SystemExit(main(["doctor", "--json"]))
    """
    printed = run_python(script).stdout
    assert printed.startswith("[[1.0, 2.0], [1.0, 2.0]]") and words in printed
