"""What an exported function takes and returns, through Python and then through C++."""

import copy
import pickle

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from gpuscan import jit
from gpuscan.jit import extension
from gpuscan.jit.own.function import Function
from gpuscan.jit.own.function import extension as own_call

TEXT = """
#include <stdexcept>
using gpuscan::Tensor;
struct alignas(16) Four { float x, y, z, w; };
struct Other { int count; };
extern "C" {
void scale(Tensor<const float, 2> x, double by, const Tensor<float, 2>& y) {
  if (x.numel() != y.numel()) throw std::runtime_error("sizes differ");
  for (long i = 0; i < x.shape[0]; ++i)
    for (long j = 0; j < x.shape[1]; ++j) y(i, j) = by * x(i, j);
}
int nulls(const int* p, Tensor<const bool, 1> t) { return !p + 2 * (!t.data && !t.shape[0]); }
float last(const Four* x) { return x->w; }
{{ complex }} turn({{ complex }}* x, {{ complex }} by) { return x[0] *= by; }
double scalar(Tensor<const double, 0> x) { return x(); }
unsigned long widest(unsigned long n) { return n; }
signed char narrow(signed char n) { return n; }
bool flip(bool flag) noexcept { return !flag; }
int source(const void* x, const __half* y, const __nv_bfloat16* z, const __nv_fp8_e5m2* w) { return 7; }
int takes_a_struct(int n, Other other) { return n; }
int takes_anything(int n, ...) { return n; }
}
"""  # noqa: E501
X = torch.arange(6.0).view(2, 3)


@pytest.fixture
def module():
    return jit.load(TEXT, complex=torch.complex64)


@pytest.fixture
def twice(monkeypatch):
    """Calls a function twice, and sees that C++ takes the second call."""
    assert own_call.load() == extension.obstacle()  # an earlier test may have made its build fail

    def call(function, *arguments):
        first = function(*arguments)
        with monkeypatch.context() as only_native:
            if not extension.obstacle():
                only_native.delattr(Function, "_checked_call")
            second = function(*arguments)
        assert type(first) is type(second)
        return first, second

    return call


def test_shapes_and_strides(module, twice):
    for x in (X, X.T, X[:, 1:], X[:1].expand(4, 3)):
        y = torch.empty(*x.shape, 2)[..., 1]
        assert twice(module.scale, x, 3, y) == (None, None)
        assert torch.equal(y, 3 * x) and y._version == 2
    module.scale(X[:0], 1, X[:0])
    assert twice(module.scalar, torch.tensor(2.5).double()) == (2.5, 2.5)
    assert str(module.scale) == (
        "scale(Tensor<const float32, 2>, float64, Tensor<float32, 2>) -> void"
    )


def test_other_kinds_of_argument(module, twice):
    assert twice(module.nulls, None, None) == (3, 3)
    assert twice(module.nulls, X.int(), X[0] > 0) == (0, 0)
    assert twice(module.last, X) == twice(module.last, X[0] * 3j) == (3, 3)
    assert twice(module.turn, torch.tensor([1 + 1j]), 2) == (2 + 2j, 4 + 4j)
    assert module.turn(torch.tensor([1 + 1j]), 1j) == -1 + 1j
    assert twice(module.narrow, -128) == (-128, -128) and twice(module.flip, True) == (False,) * 2
    assert twice(module.widest, 2**63 - 1)[1] + 1 == module.widest(2**63)
    assert twice(module.source, X, X.half(), X.bfloat16(), X.to(torch.float8_e5m2)) == (7, 7)


GOOD = {"scale": (X, 1, X + 0), "last": (X,), "narrow": (1,), "widest": (1,), "turn": (X + 0j, 1)}


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("scale", (X, 1), "takes 3 arguments, not 2"),
        ("scale", (X, 1, X, X), "takes 3 arguments, not 4"),
        ("scale", (X[0], 1, X), r"argument 1 of scale must have 2 dims, not shape \(3,\)"),
        ("scale", (X.int(), 1, X), "must be float32, not torch.int32"),
        ("scale", (X, None, X), "argument 2 of scale must be a number"),
        ("scale", (X, 1, X[:1].expand(2, 3)), "repeats elements"),
        ("scale", (X, 1, X.to_sparse()), "dense"),
        ("scale", (X, 1, X.clone().requires_grad_()), "gradient.*as_op"),
        ("scale", (X, 1, X[:1].clone()), "scale failed: sizes differ"),
        ("last", (X.flatten()[1:],), "aligned to 16 bytes"),
        ("last", (X.T,), "contiguous"),
        ("turn", ((X + 0j).conj(), 1), "lazy view"),
        ("narrow", (128,), "does not fit"),
        ("narrow", (-129,), "does not fit"),
        ("narrow", (1.0,), "int8"),
        ("widest", (-1,), "does not fit"),
        ("takes_a_struct", (1, 2), "parameter 2 of takes_a_struct has a type"),
        ("takes_anything", (1,), "has a type"),
    ],
)
def test_mistakes_after_a_good_call(module, name, arguments, words):
    if name in GOOD:
        getattr(module, name)(*GOOD[name])
    with pytest.raises((TypeError, ValueError, RuntimeError, OverflowError), match=words):
        getattr(module, name)(*arguments)


def test_copies_and_pickles(module):
    module.last(X)
    for clone in (copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        assert clone(module).last(X) == clone(module.last)(X) == 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_no_trace_drops_a_call(module):
    def doubled(x):
        module.scale(x, 2, y := torch.empty_like(x))
        return y + 1

    expected = doubled(X)
    for trace in (
        *[lambda: torch.jit.trace(doubled, X)] * hasattr(torch.jit, "trace"),
        lambda: make_fx(doubled)(X),
        lambda: make_fx(doubled, pre_dispatch=True)(X),
        lambda: make_fx(doubled, tracing_mode="fake")(X),
        lambda: torch.vmap(doubled)(X[None]),
        lambda: torch.compile(doubled, backend="eager", fullgraph=True)(X),
    ):
        with pytest.raises(RuntimeError, match="as_op"):
            trace()
    torch.compiler.reset()
    assert torch.equal(torch.compile(doubled, backend="eager")(X), expected)
    with FlopCounterMode(display=False):
        assert torch.equal(doubled(X), expected)


@pytest.mark.gpu
def test_cudas_types(twice):
    text = """
    #include <cuComplex.h>
    __global__ void add(gpuscan::Tensor<{{ half }}, 2> x, __half2* pair, float4* four,
                        cuFloatComplex* z, gpuscan::Tensor<{{ complex }}, 1> w) {
      x(1, 0) = x(1, 0) + x(0, 1), *pair = *pair + *pair, four->w += 1, z->y += 1, w(1) *= w(1);
    }
    extern "C" void run(gpuscan::Tensor<{{ half }}, 2> x, __half2* pair, float4* four,
                        cuFloatComplex* z, gpuscan::Tensor<{{ complex }}, 1> w, cudaStream_t on) {
      add<<<1, 1, 0, on>>>(x, pair, four, z, w);
    }
    """
    run, ones = jit.load(text, half=torch.half, complex=torch.cdouble).run, torch.ones(4).cuda()
    given = ones.half().view(2, 2).T, ones.half(), ones + 0, ones + 0j, (ones * 2j).cdouble()[::2]
    twice(run, *given)
    found = given[0][1, 0], given[1][1], given[2][3], given[3][0], given[4][1]
    assert [result.item() for result in found] == [3, 4, 3, 1 + 2j, 16]
