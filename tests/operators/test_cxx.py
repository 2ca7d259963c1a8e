import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gpuscan
from gpuscan import Config, Operator
from tests import oracle
from tests.marks import quick_and_slow
from tests.oracle import assert_same

# Joins [a0, a1) to [b0, b1) only if they touch, so any wrong order, gap or repeat leaves -2.
INTERVALS = Operator(
    combine=(
        "a0 == -1 ? b0 : b0 == -1 || a1 == b0 ? a0 : -2",
        "b0 == -1 ? a1 : a0 == -1 || a1 == b0 ? b1 : -3",
    ),
    identity=(-1, -1),
)
LAYOUTS = [((30_000,), 0), ((50, 13), 1), ((3, 9000), 1), ((2, 1500, 40), 1), ((9000, 3), 0)]
OPTIONS = [
    (),
    ("reverse", "exclusive", "mask"),
    ("initial", "include_initial", "reverse"),
    ("resets", "exclusive"),
    ("offsets", "reverse", "mask"),
]


@pytest.mark.parametrize("names", quick_and_slow(OPTIONS, [OPTIONS[-1]]), ids="+".join)
@pytest.mark.parametrize(("shape", "dim"), LAYOUTS, ids=str)
def test_operand_order(backend, shape, dim, names, size_class):
    size_class("large")
    n = shape[dim]
    available = {
        "mask": torch.rand(shape, device=backend) < 0.8,
        "resets": torch.rand(shape, device=backend) < 0.001,
        "offsets": torch.tensor([0, 1, n // 3, n // 3, n], device=backend),
    }
    options = {name: available.get(name, True) for name in names if name != "initial"}
    ones = torch.ones(shape, dtype=torch.int32)
    numbering = {name: options[name] for name in ("mask", "reverse") if name in options}
    ends = (oracle.cumsum(ones, dim, **numbering) + 5).int().to(backend)
    initial = (0, 5) if "initial" in names else None

    begin, end = gpuscan.scan((ends - 1, ends), INTERVALS, dim, initial=initial, **options)
    assert_same((end - begin).long(), oracle.cumsum(ones, dim, **options) + (5 if initial else 0))
    if not names:
        begin, end = gpuscan.reduce((ends - 1, ends), INTERVALS, dim)
        assert (begin == 5).all() and (end == n + 5).all()


@pytest.mark.parametrize("strategy", ["persistent", "two_pass"])
def test_operand_order_under_other_strategies(gpu, strategy):
    ends = torch.arange(1, 40_001, device=gpu)
    begin, end = gpuscan.scan((ends - 1, ends), INTERVALS, config=Config(strategy, 32, 1))
    assert not begin.any() and torch.equal(end, ends)


def test_spelled_out_addition_is_cumsum(device):
    x = torch.randn(10_000, device=device).bfloat16()
    assert_same(gpuscan.scan(x, Operator("a + b", 0)), oracle.cumsum(x))


def test_parts_keep_their_own_dtypes(backend):
    x, flags = torch.randn(5000, device=backend), torch.randint(99, (5000,), device=backend).byte()
    op = Operator(("max(a0, b0)", "a1 ^ b1", "hypot(a2, b2)"), (-torch.inf, 0, "0.0"))
    peak, parity, norm = gpuscan.scan((x, flags, x.double().abs()), op)
    assert_same(peak, x.cummax(0).values)
    assert_same(parity & 1, (flags.cumsum(0) & 1).byte())
    torch.testing.assert_close(norm, x.double().square().cumsum(0).sqrt())


def test_the_widest_state_on_a_small_stack(device):
    parts = range(64)
    op = Operator(tuple(f"a{n} + b{n}" for n in parts), (0,) * len(parts))
    x = torch.randn(len(parts), 9, 20, dtype=torch.float64, device=device)
    expected = gpuscan.scan(tuple(x), op, 0)
    assert_same(torch.stack(expected), oracle.cumsum(x, 1))
    threading.stack_size(128 * 1024)
    try:
        found = ThreadPoolExecutor(1).submit(gpuscan.scan, tuple(x), op, 0).result()
    finally:
        threading.stack_size(0)
    assert_same(torch.stack(found), torch.stack(expected))


def test_redefining_takes_effect():
    x = torch.tensor([6, 3])
    found = [gpuscan.reduce(x, Operator(f"a {sign} b", 0)).item() for sign in "^|^"]
    assert found == [5, 7, 5]


def test_a_compile_error_is_short_and_shows_the_expression(device):
    with pytest.raises(
        gpuscan.jit.BuildError, match=r"(?s)a \+ typo.*typo.*(not decl|undefined)"
    ) as e:
        gpuscan.scan(torch.ones(3, device=device), Operator("a + typo", 0))
    assert len(str(e.value).splitlines()) <= 6


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Operator(5, 0), "C\\+\\+ expression"),
        (lambda: Operator(("a0", "b1"), 0), "one of each"),
        (lambda: Operator(("a0",) * 520, (0,) * 520), "at most 64 parts"),
        (lambda: Operator("a + b" + " + 0" * 20_000, 0), "at most 65,536 characters"),
        (lambda: gpuscan.scan(torch.ones(3), "a + b"), "gpuscan.Operator"),
        (lambda: gpuscan.scan(torch.ones(3), INTERVALS), "takes 2 inputs"),
        (lambda: gpuscan.scan(torch.ones(3).int(), Operator("a + b", 0.5)), "identity 0.5"),
        (lambda: gpuscan.scan(torch.ones(3).requires_grad_(), Operator("a", 0)), "no gradient"),
    ],
)
def test_misuse(call, words):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
        call()
