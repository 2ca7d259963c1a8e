"""What can be written in an Operator's Python functions. The oracle is torch on the same lines."""

import math
import pickle
import time

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import gpuscan
from gpuscan import Operator
from tests import oracle
from tests.loops import OPERATORS
from tests.oracle import assert_same
from tests.processes import run_python

AFFINE = OPERATORS["matrices"].operator()


def elementwise(function, *inputs):
    """Each element on its own, as the `finish` of a scan whose state goes unused."""
    op = Operator(torch.add, 0, lift=lambda *x: 0, finish=lambda state, *x: function(*x))
    return gpuscan.scan(inputs, op)


def of_floats(x, y):
    return (
        x * y - x / y + -x + 2 / y + (1 - x) + x**2 + y**-1.5 + 2**x + y**x + x**3,
        torch.where(x > 0.5, x, y) + torch.where(x <= y, 1.0, 0) + x.where(x != y, 3),
        torch.maximum(x, y) + 2 * torch.minimum(x, y) + 3 * torch.max(x, y) + abs(x) + x.sign(),
        x.clamp(-1, 0.6) + 2 * torch.clamp(x, max=2 * y) + 3 * x.clamp_min(1.2) + 4 * F.relu(x),
        x.exp() + y.log() + y.log1p() + torch.expm1(x) + y.sqrt() + y.rsqrt() + y.log2() + x.exp2(),
        torch.logaddexp(x, y) + x.sigmoid() + F.softplus(x, 2) + F.softplus(30 * x) + F.silu(x),
        F.logsigmoid(x) + x.tanh() + x.sin() + torch.cos(x) + x.erf() + x.square(),
        torch.atan2(x, y) + torch.hypot(x, y) + y.copysign(x) + torch.lerp(x, y, 0.25),
        x.floor() + x.ceil() + x.trunc() + x.round() + x % y + x.fmod(y) + (x // y).detach(),
        x.detach() * y + torch.ones_like(x) + torch.full_like(y, 3) + torch.tensor(2.0).to(x),
        (x.isnan() | x.isinf()) ^ y.isfinite() & ~(x == y) & torch.logical_or(x, x >= 1),
    )


def of_complex(z, w):
    return (
        z * w - z / w + 2j * z + w.conj() + z**2 + z**w + 1 / z + z * w.real + z / w.imag,
        z.exp() + z.log() + z.log1p() + (z / 64).log1p() + z.expm1() + z.sqrt(),
        z.sin() + z.cos() + z.tanh() + z.sigmoid() + torch.where(z.real > 0, z, 1j),
        z.abs() + w.angle() + torch.polar(z.abs(), w.real) + torch.complex(z.imag, w.real),
        (z == w) | z.isnan(),
    )


def of_small_tensors(x, y):
    v = torch.stack([x, y, x * y])
    m = torch.outer(v, torch.cat([v[1:], x[None]])) + torch.eye(3, dtype=torch.float64)
    return (
        m @ m.T - m.transpose(0, 1) * v + m.flip(0)[:, [2, 0, 0]] + v.unsqueeze(1),
        m @ v + v @ m + v @ v + m.diagonal() + m[..., 0] + m.mT[-1] + sum(m),
        m.sum(0) + m.amax(1) + torch.logsumexp(m, -1) + m.mean(0) + m.prod(1) + m.min(0).values,
        m.amin() + m.sum((0, 1), True) + m.reshape(9)[::2].max() + m.argmax() + (m > 1).any(),
        torch.stack([x, x, y]).amax(0) + (v[:2] + x.new_ones(2)).sum(),
    )


@pytest.mark.parametrize("function", [of_floats, of_complex, of_small_tensors])
def test_functions_and_their_derivatives(device, function):
    x = torch.tensor([-2.5, -0.3, 0.0, 0.25, 0.5, 1.0, 1.5, 2.75], dtype=torch.float64)
    y = torch.tensor([0.4, 1.1, 2.0, 0.25, 0.7, 1.0, 0.2, 1.3], dtype=torch.float64)  # with ties
    x, y = (torch.complex(x, y), torch.complex(y, x + 9) / 4) if function is of_complex else (x, y)
    inputs = [input.requires_grad_() for input in (x, y)]
    found = [result.cpu() for result in elementwise(function, *[t.to(device) for t in inputs])]
    expected = [torch.stack(parts) for parts in zip(*map(function, x, y))]
    assert_close(found, expected)
    seeds = [torch.randn_like(result) for result in expected if result.requires_grad]
    assert_close(*[torch.autograd.grad(r[: len(seeds)], inputs, seeds) for r in (found, expected)])


def test_clamp_passes_the_gradient_on_at_its_bounds(device):
    """Versions of torch differ here."""
    x = torch.tensor([0.0, 0.5, 1.0], device=device, requires_grad=True)
    y = torch.ones(3, device=device, requires_grad=True)
    found = elementwise(
        lambda x, y: x.clamp(0, 0.5) + 2 * x.clamp(max=y) + 4 * x.clamp_min(1), x, y
    )
    found.sum().backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([3, 3, 6], [0, 0, 0])


def of_mixed_dtypes(flag, byte, whole, half, single):
    divisor = torch.where(whole == 0, 3, whole)
    return (
        flag + flag, flag * 2, flag + 0.5, ~flag, byte + 200, byte - whole, byte > -1, ~byte,
        whole / 2, byte // 3, -7 // divisor, -7 % divisor, byte.int().fmod(divisor), whole**2,
        2 ** (byte % 5), (whole << 3) | (whole >> 1) ^ (byte & 5), whole >> 40, whole.abs(),
        half + 1, half * whole, half + single, half.double(), single.half() + half, byte.sqrt(),
        single.bfloat16().float(), (single * 9).to(torch.int16), single.to(half.dtype),
        torch.where(flag, byte, 1.5), torch.maximum(byte, whole), torch.stack([byte, byte]).sum(),
    )  # fmt: skip


def test_promotion_is_torchs(device):
    whole = torch.arange(-6, 6, dtype=torch.int32)
    inputs = whole > 0, (whole * 37).byte(), whole, (whole / 4).bfloat16(), whole / 7
    found = elementwise(of_mixed_dtypes, *[input.to(device) for input in inputs])
    *expected, _ = of_mixed_dtypes(*inputs)
    expected[6] = torch.ones_like(inputs[0])  # torch wraps the -1 round first
    assert_close([result.cpu() for result in found], [*expected, 2 * inputs[1].long()])


def test_an_integer_divisor_of_zero_does_not_crash():
    lowest = torch.tensor([5, -(2**31)], dtype=torch.int32)
    found = elementwise(lambda a, b: (a // b, a % b), lowest, torch.tensor([0, -1]).int())
    assert [result.tolist() for result in found] == [[0, -(2**31)], [0, 0]]


def test_spelled_out_built_ins_have_their_bits(device):
    x = torch.randn(3000, device=device).bfloat16()
    assert_same(gpuscan.scan(x, Operator(torch.add, 0)), oracle.cumsum(x))
    log_sums = Operator(lambda a, b: a.logaddexp(b), -math.inf)
    assert_same(gpuscan.scan(x, log_sums), gpuscan.logcumsumexp(x))


def test_parts_are_promoted_and_lift_may_take_any_count():
    mean = Operator(
        lambda a, b: (a[0] + b[0], a[1] + b[1]),
        (0, 0),
        lift=lambda x, weight=1: (x * weight, weight),
        finish=lambda state: state[0] / state[1],
    )
    x = torch.tensor([1, 2, 6])
    assert_same(gpuscan.scan(x, mean, initial=(3, 1)), torch.tensor([2.0, 2.0, 3.0]))
    assert_same(gpuscan.reduce((x, x.double()), mean), torch.tensor(41 / 9, dtype=torch.float64))


def test_trailing_dims_may_lie_anywhere_in_memory(backend):
    a, b = torch.rand(2, 2, 300, 3, device=backend) / 2, torch.rand(1801, device=backend)
    a, b = a.permute(3, 2, 1, 0), b[1:].view(3, 300, 2)  # the one apart, the other misaligned
    found = gpuscan.scan((a, b), AFFINE, initial=(torch.eye(2, device=backend), 1))[1]
    h = torch.ones(3, 2, 1, device=backend)
    for t in range(300):
        h = a[:, t] @ h + b[:, t, :, None]
    assert_close(found[:, -1], h[..., 0])


def test_lift_takes_as_many_inputs_as_the_limit(device):
    op = Operator(torch.add, 0, lift=lambda *row: sum(row))
    x = torch.arange(3, device=device)
    assert gpuscan.scan([x] * 9, op).tolist() == [0, 9, 27]
    assert gpuscan.reduce([x] * 32, pickle.loads(pickle.dumps(op))).item() == 96
    with pytest.raises(ValueError, match="takes 1 to 32 inputs, not 33"):
        gpuscan.scan([x] * 33, op)


def test_shapes_give_lift_vectors_and_without_them_a_number_is_copied(device):
    x, functions = torch.ones(3, 4, device=device), {"lift": lambda x: x, "finish": torch.sum}
    by_vector = Operator(torch.add, torch.zeros(4), shapes=((4,),), **functions)
    assert gpuscan.scan(x, by_vector, 0).tolist() == [4, 8, 12]
    by_number = Operator(torch.add, torch.zeros(4), **functions)
    assert gpuscan.scan(x, by_number, 0).tolist() == [[4] * 4, [8] * 4, [12] * 4]


def test_inputs_with_shapes_broadcast_and_have_gradients(backend):
    """Linear attention, with a projection that every position shares."""
    op = Operator(
        torch.add,
        torch.zeros(2, 3),
        lift=lambda w, q, k, v: torch.outer(k, w @ v),
        finish=lambda memory, w, q, k, v: q @ memory,
        shapes=((3, 3), (2,), (2,), (3,)),
    )
    sizes = (3, 3), (2, 70, 2), (70, 2), (2, 70, 3)
    inputs = [torch.randn(size, device=backend).double().requires_grad_() for size in sizes]
    w, q, k, v = inputs
    found, expected = gpuscan.scan(inputs, op, 1), (q @ k.T).tril() @ v @ w.T
    assert_close(found, expected)
    assert_close(*[torch.autograd.grad(result, inputs, v) for result in (found, expected)])


@pytest.mark.slow
def test_pickled_compiled_exported_and_warmed(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, a, b):
            return gpuscan.scan((a, b), AFFINE, 0, initial=(1, 2))[1]

    assert pickle.loads(pickle.dumps(AFFINE)) == AFFINE
    inputs = torch.ones(3, 2, 2, requires_grad=True), torch.ones(3, 2)
    torch.compiler.reset()
    compiled = torch.compile(Model(), fullgraph=True, backend="aot_eager")
    assert_close(*[torch.autograd.grad(m(*inputs).sum(), inputs[0]) for m in (compiled, Model())])
    torch.export.save(torch.export.export(Model(), inputs), tmp_path / "model.pt2")
    job = f"""
        import torch, gpuscan.library
        model = torch.export.load({str(tmp_path / "model.pt2")!r}).module()
        b = torch.ones(3, 2, requires_grad=True)
        h = model(torch.ones(3, 2, 2), b)
        print(h[:, 0].tolist(), torch.autograd.grad(h, b, torch.ones(3, 2))[0][:, 0].tolist())
    """
    listed, cache = tmp_path / "kernels.txt", tmp_path / "cache"
    assert run_python(job, GPUSCAN_RECORD=listed).stdout == "[5.0, 11.0, 23.0] [7.0, 3.0, 1.0]\n"
    warm = f"import gpuscan, os\ngpuscan.warm(from_file={str(listed)!r})\n"
    job = warm + "os.environ['GPUSCAN_NO_BUILD'] = '1'\n" + job.replace("        ", "")
    assert run_python(job, GPUSCAN_CACHE_DIR=cache).stdout.startswith("[5.0, 11.0, 23.0] [7.0")


WEIGHT = torch.ones(())


def branching(a, b):
    if a > b:
        return a
    return b


def in_place(a, b):
    a[0] = b[0]


def endless(a, b):
    while True:
        a = a + b


@pytest.mark.parametrize(
    ("combine", "words"),
    [
        (
            branching,
            r"(?s)steer `if`.*torch.where.*test_tracing.py\", line \d+\s+if a > b:",
        ),
        (lambda a, b: max(a, b), "torch.maximum"),
        (lambda a, b: math.exp(a[0]), r"(?s)in place of math's.*math.exp\(a\[0\]\)"),
        (lambda a, b: torch.lgamma(a), r"(?s)lgamma is not supported.*torch.lgamma\(a\)"),
        (lambda a, b: a.add_(b), "add_ is not supported"),
        (lambda a, b: a + torch.rand(2), "rand is not supported"),
        (lambda a, b: a + b * WEIGHT, r"(?s)from outside.*as an input.*b \* WEIGHT"),
        (lambda a, b: WEIGHT * 2 * a, "from outside"),
        (lambda a, b: a * WEIGHT.item(), "from outside"),
        (lambda a, b: (a, b), r"(?s)parts of shapes.*lambda a, b: \(a, b\)"),
        (lambda a, b: a @ torch.ones(3), "cannot be multiplied"),
        (lambda a, b: a.expand(10**9, 2), "5,000 scalar operations"),
        (lambda a, b: a + gpuscan.position(), "only lift and a scan's finish"),
        (lambda a, b: [1, 2][a[0]], "index a tensor, not a list"),
        (lambda a, b: a[b, b], "too many indices"),
        (lambda a, b: torch.linalg.inv(a), "a square matrix is needed"),
        (lambda a, b: torch.linalg.solve(a.diag(), b[:1]), "do not form a linear system"),
        (lambda a, b: torch.linalg.norm(a.diag(), 2), "2 norm is not supported"),
        (lambda a, b: torch.linalg.cross(a, b), "vectors of 3"),
        (lambda a, b: torch.einsum("ij,j->i", a, b), "subscripts"),
        (lambda a, b: F.one_hot(a), "needs num_classes"),
        (lambda a, b: torch.tensor([a[0], b[0]]), "join values with torch.stack"),
        (lambda a, b: torch.add(a, b, alpha=2), "add takes no alpha="),
        (lambda a, b: a[[b[0], 1]], "a list of values is no index"),
        (in_place, "torch.stack"),
        (endless, "5,000 scalar operations"),
    ],
)
def test_what_cannot_be_traced_shows_its_line(combine, words):
    with pytest.raises(TypeError, match=words):
        Operator(combine, torch.zeros(2))


def test_a_state_beyond_the_limit_is_refused_at_once():
    start = time.monotonic()
    with pytest.raises(ValueError, match="at most 64 real numbers"):
        Operator(torch.matmul, torch.zeros(()).expand(10**5, 10**5))
    assert time.monotonic() - start < 5


X, RENDERING = torch.ones(3), OPERATORS["rendering"].operator()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Operator("a + b", 0, lift=abs), "Python function too"),
        (lambda: Operator(torch.add, "0"), "identity must be a number or a small tensor"),
        (lambda: Operator(torch.add, 0, finish=3), "finish must be a function"),
        (lambda: gpuscan.scan((X, X), AFFINE), r"must end in \(2, 2\)"),
        (lambda: Operator(torch.add, 0, lift=sum, shapes=(4,)), r"such as \(\(3,\),\)"),
        (lambda: Operator(torch.add, 0, lift=sum, shapes=[(65,)]), "may hold 64 numbers"),
        (lambda: Operator(torch.add, 0, lift=lambda x: x, shapes=[(), ()]), "has 2 entries"),
        (lambda: Operator(torch.add, 0, shapes=[(4,)]), "without lift the inputs are the state"),
        (lambda: gpuscan.scan(X, Operator(torch.add, 0, lift=sum, shapes=[(4,)])), "end in .4,"),
        (lambda: gpuscan.scan(X, Operator(lambda a, b: b[a], torch.arange(3))), "by a value of f"),
        (lambda: gpuscan.scan(X, RENDERING), "takes 2 inputs, not 1"),
        (lambda: gpuscan.reduce((X, X), RENDERING), "the state alone"),
        (lambda: gpuscan.scan((X, X), RENDERING, include_initial=True), "reads the inputs"),
        (lambda: gpuscan.scan(X, Operator(lambda a, b: a & b, -1)), "`and` to float32"),
        (lambda: gpuscan.scan(X.cfloat(), Operator(torch.maximum, 0)), "take .real or .abs"),
        (lambda: gpuscan.scan(X.int(), Operator(torch.add, 0.5)), "identity 0.5"),
        (lambda: gpuscan.scan(X.byte(), Operator(torch.maximum, 0), initial=-1), "outside uint8"),
        (lambda: gpuscan.scan(X, Operator(torch.add, 0), accumulate=torch.int32), "cannot hold"),
        (lambda: gpuscan.scan(X.cfloat(), Operator("a + b", 0)), "write it in Python"),
        (lambda: gpuscan.cummax(X.cfloat()), "not defined for torch.complex64"),
        (lambda: gpuscan.cumsum(X, initial=1j), "initial is complex"),
    ],
)
def test_misuse(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
