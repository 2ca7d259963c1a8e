import threading
import warnings

import pytest
import torch
from torch.testing import assert_close

import gpuscan
from gpuscan import patching
from tests import oracle
from tests.marks import slow
from tests.oracle import assert_same
from tests.processes import run_python

pytestmark = pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="needs torch 2.9")

NAMES = ["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"]
NAMES += ["sum", "mean", "prod", "logsumexp"]


def test_every_form_has_tree_order(device):
    x = torch.randn(999, 3, device=device).T
    expected, out, own = oracle.cumsum(x), x.new_empty(0), x.clone()
    with gpuscan.patch() as calls:
        for _ in "ab":  # the second time, natively
            found = [torch.cumsum(x, 1), x.cumsum(-1), torch.cumsum(x, 1, out=out)]
            assert found[0].is_contiguous() and found[2] is out
            version = own.copy_(x)._version
            assert own.cumsum_(1) is own and own._version == version + 1
            for result in (*found, own):
                assert_same(result, expected)
        x.sum()
    assert (calls.gpuscan_calls, calls.torch_calls) == (8, 0)


def test_torchs_own_backward_and_other_threads(device):
    x, grad = torch.randn(999, device=device, requires_grad=True), torch.randn(999, device=device)
    with gpuscan.patch(devices=device) as calls:
        y = x.cumsum(0)
        thread = threading.Thread(target=y.backward, args=(grad,))
        thread.start()
        thread.join()
    assert y.grad_fn.name() == "CumsumBackward0" and calls.gpuscan_calls == 2
    assert_same(x.grad, oracle.cumsum(grad, reverse=True))


def test_reductions_do_not_depend_on_the_batch(device):
    x = torch.randn(40, 5000, device=device)
    with gpuscan.patch(reductions=True):
        whole, alone, everything = x.sum(1), x[7].sum(), x.sum()
    assert_same(whole, oracle.reduce("sum", (x,), (1,), torch.float32)[0])
    assert_same(alone, whole[7])
    assert_same(everything, oracle.reduce("sum", (x,), (0, 1), torch.float32)[0])


def test_what_gpuscan_cannot_take_goes_to_torch():
    x = torch.randn(5, dtype=torch.complex64)
    with gpuscan.patch() as calls:
        found = x.logcumsumexp(0)
        with pytest.raises(IndexError):
            x.cumsum(3)
        with pytest.warns(UserWarning, match="An output with one or more elements"):
            torch.cumsum(x, 0, out=x[:2].clone())
    assert_same(found.real, x.logcumsumexp(0).real)
    assert (calls.gpuscan_calls, calls.torch_calls) == (0, 3)


def test_it_nests_and_undoes_itself(monkeypatch):
    monkeypatch.setattr(patching, "_is_the_only_thread", lambda: True)  # pytest's are idle
    gpuscan.patch(reductions=True).remove()  # what earlier tests left registered

    def registered():
        tables = [
            torch._C._dispatch_dump(f"aten::{name}") for name in ("cummax", "sum.dim_IntList")
        ]
        return [line for table in tables for line in table.splitlines()]

    before, x = registered(), torch.ones(3)
    first, second = gpuscan.patch(reductions=True), gpuscan.patch()
    x.cumsum(0), x.sum()
    first.remove(), first.remove()
    x.cumsum(0), x.sum()
    with pytest.raises(KeyError), second:
        raise KeyError
    x.cumsum(0)
    assert (first.gpuscan_calls, second.gpuscan_calls) == (2, 2) and registered() == before
    with first:
        x.sum()
    assert first.gpuscan_calls == 3 and registered() == before
    with pytest.raises(ValueError, match="not 'cuda:1'"):
        gpuscan.patch(devices=["cuda:1"])


def test_it_prints_no_warning():
    assert run_python("import gpuscan; gpuscan.patch(True).remove(); gpuscan.patch()").stderr == ""


def test_beneath_torchs_machinery(device):
    def work(x):
        return x.cumsum(0).square().sum()

    def results():
        with torch.inference_mode():
            plain = x.clone().cumsum_(0)
        return [
            plain,
            torch.func.hessian(work)(x),
            torch.compile(work, backend="aot_eager", fullgraph=True)(x),
            torch.compile(torch.compiler.disable(work, recursive=False), backend="eager")(x),
            torch.jit.trace(work, x)(x) if hasattr(torch.jit, "trace") else None,
            torch.cumsum(torch._neg_view(x), 0),
        ]

    x = torch.randn(5, device=device)
    expected = results()
    with gpuscan.patch(reductions=True) as calls:
        assert_close(results(), expected)
    assert calls.gpuscan_calls > 10 and not calls.torch_calls


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_torchs_own_samples(device, name, monkeypatch):
    pytest.importorskip("expecttest")
    with torch.backends.__allow_nonbracketed_mutation():  # the import forbids it for good
        from torch.testing._internal.common_methods_invocations import op_db
    monkeypatch.delenv("GPUSCAN_NO_BACKGROUND")  # so that few kernels serve all shapes
    monkeypatch.setattr("gpuscan.backends.fallbacks._BUILD_THRESHOLDS", (float("inf"),))
    (info,) = (entry for entry in op_db if entry.name == name and not entry.variant_test_name)
    dtypes = {torch.float32, torch.int32}
    if device == "cpu":
        dtypes |= {torch.bfloat16, torch.bool, torch.complex64}

    def outcome(sample):
        found = info.op(sample.input, *sample.args, **sample.kwargs)
        found = [found] if torch.is_tensor(found) else list(found)
        again = [result.new_empty(0) for result in found]
        if sample.args or "dim" in sample.kwargs:
            out = again[0] if len(again) == 1 else again
            info.op(sample.input.detach(), *sample.args, **sample.kwargs, out=out)
        if found[0].requires_grad:
            found += torch.autograd.grad(found[0], sample.input, torch.ones_like(found[0]))
        return found + again

    taken = 0
    for dtype in dtypes & set(info.supported_dtypes(device)):
        tolerance = (
            {"rtol": 0.05, "atol": 0.5} if dtype == torch.bfloat16 else {"rtol": 1e-4, "atol": 1e-4}
        )
        for sample in info.sample_inputs(device, dtype, requires_grad=dtype == torch.float32):
            expected = outcome(sample)
            with gpuscan.patch(reductions=True) as calls, warnings.catch_warnings():
                warnings.simplefilter("error")
                found = outcome(sample)
            assert_close(found, expected, check_stride=True, equal_nan=True, **tolerance)
            taken += calls.gpuscan_calls
            assert not calls.torch_calls or dtype.is_complex, sample
    assert taken


@pytest.mark.parametrize("reductions", [slow(False), True])
def test_entering_and_leaving_beside_other_threads(reductions):
    """In a process of its own, because the fault is a crash."""
    script = f"""
        import threading, time, torch, gpuscan
        x, wrong, done = torch.arange(1.0, 9), [], threading.Event()
        expected = x.cumsum(0), x.cumprod(0), x.sum(0)
        table = lambda: torch._C._dispatch_dump("aten::cummax")
        unpatched = table()
        def loop():
            while not done.is_set():
                found = x.cumsum(0), x.cumprod(0), x.sum(0)
                wrong.extend(pair for pair in zip(found, expected) if not torch.equal(*pair))
        with gpuscan.patch({reductions}):
            x.cumsum(0), x.cumprod(0), x.sum(0)
        threads = [threading.Thread(target=loop) for _ in range(3)]
        for thread in threads:
            thread.start()
        taken, end = 0, time.monotonic() + 2
        while time.monotonic() < end:
            with gpuscan.patch({reductions}) as calls:
                time.sleep(0.0002)
            taken += calls.gpuscan_calls
            time.sleep(0.0002)
        done.set()
        for thread in threads:
            thread.join()
        gpuscan.patch({reductions}).remove()
        print(wrong, taken > 0, table() == unpatched)
    """
    assert run_python(script).stdout == "[] True True\n"


def test_kernels_that_stay_registered_are_torchs(device, monkeypatch):
    x = torch.randn(999, device=device, requires_grad=True)

    def results():
        sums, plain = x.cumsum(0), x.detach()
        peaks = torch.cummax(plain, 0, out=(x.new_empty(0), x.new_empty(0).long()))
        (gradient,) = torch.autograd.grad(sums, x, plain)
        return sums, gradient, *peaks, plain.clone().cumsum_(0), x.mean(), x.sum(0, True)

    expected = results()
    with monkeypatch.context() as beside_threads:
        beside_threads.setattr(patching, "_is_the_only_thread", lambda: False)
        (calls := gpuscan.patch(reductions=True)).remove()
        assert patching._overrides
        assert_close(results(), expected, rtol=0, atol=0)
        with pytest.raises(IndexError):
            x.cumsum(3)
    assert (calls.gpuscan_calls, calls.torch_calls) == (0, 0)


def test_dtypes_that_torch_refuses_or_converts_in_its_own_way(device):
    x = torch.tensor([1e5, -1e5], device=device)

    def outcome(call):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                return repr(call().tolist())
            except RuntimeError as error:
                return str(error)

    for call in (
        lambda: x.mean(dtype=torch.float16),
        lambda: torch.mean(x, 0, out=x.new_empty(()).half()),
        lambda: torch.mean(x.long(), 0, out=x.new_empty(())),
        lambda: x.bool().cumsum_(0),
        lambda: x.cumprod(0, dtype=torch.bool),
        lambda: x.abs().to(torch.uint32).cummax(0).values,
        lambda: x.abs().sum(dtype=torch.uint64),
        lambda: (x * 1j).cumsum(0, dtype=torch.float32),
    ):
        expected = outcome(call)
        with gpuscan.patch(reductions=True):
            assert outcome(call) == expected
