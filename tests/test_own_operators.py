"""`as_op`, under torch's machinery."""

import copy
import io
import pickle

import pytest
import torch
from torch.testing import assert_close

from gpuscan import jit

TEXT = """
using In = gpuscan::Tensor<const double, 1>;
using Out = gpuscan::Tensor<double, 1>;
struct alignas(16) Two { double x, y; };
{{ "__global__" if cuda }} void work(In x, Out y, const Two* bias, double by, long from, double* z) {
  for (long i = 0; i < x.shape[0]; ++i) {
    y(i) = by * x(i) * x(i) + from;
    z[i] = x(i) + (bias ? reinterpret_cast<const double*>(bias)[i] : 0);
  }
}
{% set launch = "<<<1, 1, 0, on>>>" if cuda else "" %}
extern "C" void both(In x, Out y, const Two* bias, double by, long from, double* z
                     {{ ", cudaStream_t on" if cuda }}) {
  work{{ launch }}(x, y, bias, by, from, z);
}
extern "C" void nothing(In x, Out y) {}
extern "C" void reads(In x) {}
extern "C" int counts(Out x) { return 1; }
"""  # noqa: E501


def outputs(x, bias, by, start):
    return torch.empty_like(x), x.new_empty(x.shape)


def backward(y_grad, z_grad, x, bias, by, start):
    return 2 * by * x * y_grad + z_grad, z_grad, None, None


def in_torch(x, bias, by, start):
    return by * x * x + start, x + (0 if bias is None else bias)


@pytest.fixture
def op(device):
    return jit.load(TEXT, cuda=device == "cuda").both.as_op("tests::both", outputs, backward)


def leaves(device, n=6):
    """One is strided, and the other is not aligned."""
    x, bias = torch.randn(2, 2 * n, dtype=torch.float64, device=device)
    return x[::2].requires_grad_(), bias[1 : n + 1].requires_grad_()


def test_values_and_gradients(op, device):
    x, bias = leaves(device)
    for given in ((x, bias, 2.0, 3), (x, None, 2, 3), (x.detach(), x.detach(), 0.5, -1)):
        assert_close(op(*given), in_torch(*given))
    assert torch.autograd.gradgradcheck(op, (x, bias, 2.0, 3))
    assert torch.autograd.gradcheck(op, (x, bias, 2.0, 3))
    assert op(x.to("meta"), None, 1, 1)[0].is_meta
    torch.library.opcheck(op, (x, bias, 2.0, 3))
    for clone in (copy.deepcopy(op), pickle.loads(pickle.dumps(op)), op):
        assert_close(clone(x, bias, 2.0, 3), in_torch(x, bias, 2.0, 3))
    with pytest.raises(RuntimeError, match="no forward-mode"):
        torch.func.jvp(lambda x: op(x, None, 1.0, 1), (x,), (x,))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_compile_export_and_trace(op, device):
    class Model(torch.nn.Module):
        def __init__(self, op):
            super().__init__()
            self.op = op

        def forward(self, x, bias):
            y, z = self.op(x.sin(), bias, 2.0, x.shape[0])
            return (y * z).sum()

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(Model(op), fullgraph=True, dynamic=True, backend=backend)
    for given in (leaves(device, 9), leaves(device)):
        found, expected = compiled(*given), Model(in_torch)(*given)
        assert_close(found, expected)
        assert_close(torch.autograd.grad(found, given), torch.autograd.grad(expected, given))
    given, file = tuple(each.detach().clone() for each in given), io.BytesIO()
    torch.export.save(torch.export.export(Model(op), given), file)
    assert_close(torch.export.load(file).module()(*given), expected)
    traced = torch.jit.trace(lambda x: op(x, None, 2.0, 1), given[1])
    assert_close(traced(given[0]), in_torch(given[0], None, 2.0, 1))


def test_mistakes():
    module, x = jit.load(TEXT, cuda=False), leaves("cpu")[0]
    new, nothing = torch.empty_like, module.nothing
    replaced = module.both.as_op("tests::mistake", outputs)
    for words, mistake in {
        "is named like": lambda: nothing.as_op("no namespace", new),
        "must be functions": lambda: nothing.as_op("tests::mistake", x),
        "has no outputs": lambda: module.reads.as_op("tests::mistake", new),
        "returns a number": lambda: module.counts.as_op("tests::mistake", new),
        "takes 1 arguments, not 2": lambda: nothing.as_op("tests::mistake", new)(x, x),
        "1 new tensor": lambda: nothing.as_op("tests::mistake", lambda x: (x, x))(x),
        "returned an input": lambda: nothing.as_op("tests::mistake", lambda x: x)(x.detach()),
        "must be float64": lambda: nothing.as_op("tests::mistake", new)(x.float()),
        "autograd formula": lambda: nothing.as_op("tests::mistake", new)(x).sum().backward(),
        "for each of the 1": lambda: nothing.as_op("tests::mistake", new, lambda *a: a)(x).backward(
            x
        ),
        "another kernel": lambda: replaced(x, None, 1.0, 1),
    }.items():
        with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
            mistake()


@pytest.mark.gpu
def test_cuda_graphs():
    module, graph = jit.load(TEXT, cuda=True), torch.cuda.CUDAGraph()
    op, x = module.both.as_op("tests::both", outputs, backward), leaves("cuda")[0].detach()
    with torch.cuda.graph(graph):
        op(x, None, 2.0, 1)  # the first call ever
        found = op(x, None, 2.0, 1)
    x.normal_()
    graph.replay()
    assert_close(found, in_torch(x, None, 2.0, 1))

    compiled = torch.compile(lambda x: op(x, None, 2.0, 1)[0] + 1, mode="reduce-overhead")
    for _ in range(4):
        assert_close(compiled(x.normal_()), 2 * x * x + 2)
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(RuntimeError, match="cudaStream_t"):
        module.nothing.as_op("tests::nothing", torch.empty_like)(x)
