"""`as_op`, under torch's machinery."""

import copy
import io
import pickle

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from gpuscan import jit
from gpuscan.jit.own.code_digest import digest_of_code
from tests.marks import needs_jit_trace
from tests.processes import run_python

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


def test_torch_func(op, device):
    x, bias = (leaf.detach().clone() for leaf in leaves(device))

    def loss(function):
        return lambda x: torch.mul(*function(x, bias, 2.0, 3)).sum()

    for function in (op, torch.ops.tests.both):
        for transform in (torch.func.grad, lambda f: torch.func.jacrev(torch.func.grad(f))):
            assert_close(transform(loss(function))(x), transform(loss(in_torch))(x))
        with pytest.raises(RuntimeError, match="no forward-mode"):
            torch.func.jvp(loss(function), (x,), (x,))
        with pytest.raises(RuntimeError, match="no forward-mode"), forward_ad.dual_level():
            loss(function)(forward_ad.make_dual(x, x))


def test_a_gradient_that_is_registered_later():
    op = jit.load(TEXT, cuda=False).nothing.as_op("tests::later", torch.empty_like)
    op.register_autograd(lambda ctx, grad: grad * 7 * ctx.needs_input_grad[0])
    x = leaves("cpu")[0]
    assert torch.autograd.grad(op(x).sum(), x)[0].tolist() == [7] * len(x)

    @torch.library.custom_op("tests::later", mutates_args=())
    def successor(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    successor.register_autograd(lambda ctx, grad: grad)
    assert torch.autograd.grad(successor(x).sum(), x)[0].tolist() == [1] * len(x)


TRAINING = """
import torch, gpuscan
from torch._dynamo.utils import counters
module = gpuscan.jit.load('extern "C" void same(const float* x, float* y) { *y = *x; }')
def backward(grad, x):
    return scaled(grad)
def scaled(grad):
    return SLOPE * grad
def step(x):
    return op(x).sum()
compiled, x = torch.compile(step, fullgraph=True), torch.ones(1, requires_grad=True)
for SLOPE in SLOPES:
    op = module.same.as_op("tests::same", torch.empty_like, backward)
    print(torch.autograd.grad(compiled(x), x)[0].item(), counters["aot_autograd"]["autograd_cache_hit"])
"""  # noqa: E501


def test_a_corrected_backward_reaches_compiled_code(tmp_path):
    def train(*slopes):
        script = f"SLOPES = {slopes}{TRAINING}"
        return run_python(script, TORCHINDUCTOR_CACHE_DIR=tmp_path).stdout.splitlines()

    assert train(2) == ["2.0 0"]
    assert train(3, 4, 2) == ["3.0 0", "4.0 0", "2.0 1"]  # an unchanged one still finds its cache


def test_the_digest_follows_what_a_function_names():
    text = """
import functools, types, torch, gpuscan
settings = types.SimpleNamespace(scale=1, unused=[0])
PEAK = gpuscan.Operator(torch.maximum, 7)
class Rule:
    def __init__(self): self.shift = 2
    def __call__(self, x): return self.helper(x) + self.shift
    @staticmethod
    def helper(x, power=3): return torch.sin(x) ** power
def closing_over(factor): return lambda x, by: [factor * by * rule(y) for y in x]
rule, inner = Rule(), functools.partial(closing_over(4), by=5)
@torch.no_grad()
def backward(x): return inner(x) * settings.scale - 6 + backward(gpuscan.scan(x, PEAK))
"""

    def digest(text):
        exec(text, names := {"__name__": "mine"})
        return digest_of_code(names["backward"])

    edits = [(str(n), "9") for n in range(1, 8)] + [("sin(", "cos("), ("- 6", "+ 6")]
    assert len({digest(text), *[digest(text.replace(*edit, 1)) for edit in edits]}) == 10
    assert digest(text) == digest("# moved down\n" + text.replace("[0]", "[8]"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_compile_and_export(op, device):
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
    given, file = tuple(tensor.detach().clone() for tensor in given), io.BytesIO()
    torch.export.save(torch.export.export(Model(op), given), file)
    assert_close(torch.export.load(file).module()(*given), expected)
    assert "gpuscan" not in torch.export.export(Model(op), given, strict=True).graph_module.code


@needs_jit_trace
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_jit_trace(op, device):
    x, other = (leaf.detach() for leaf in leaves(device))
    traced = torch.jit.trace(lambda x: op(x, None, 2.0, 1), other)
    assert_close(traced(x), in_torch(x, None, 2.0, 1))


def test_mistakes():
    module, x = jit.load(TEXT, cuda=False), leaves("cpu")[0]
    new, nothing = torch.empty_like, module.nothing
    (freed := torch.ones(9).double()[1::2]).untyped_storage().resize_(0)

    def twice(x, *others):
        return [x.new_empty(x.shape)] * 2

    replaced = module.both.as_op("tests::mistake", outputs)
    for words, mistake in {
        "is named like": lambda: nothing.as_op("no namespace", new),
        "must be functions": lambda: nothing.as_op("tests::mistake", x),
        "has no outputs": lambda: module.reads.as_op("tests::mistake", new),
        "returns a number": lambda: module.counts.as_op("tests::mistake", new),
        "takes 1 arguments, not 2": lambda: nothing.as_op("tests::mistake", new)(x, x),
        "1 new tensor": lambda: nothing.as_op("tests::mistake", lambda x: (x, x))(x),
        "returned an input": lambda: nothing.as_op("tests::mistake", lambda x: x)(x.detach()),
        "or a view of one": lambda: nothing.as_op("tests::mistake", lambda x: x.view_as(x))(x),
        "one tensor twice": lambda: module.both.as_op("tests::twice", twice)(x, None, 1.0, 1),
        "needs a storage": lambda: nothing.as_op("tests::mistake", new)(freed),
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
