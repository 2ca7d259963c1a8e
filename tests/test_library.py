"""torch.compile, torch.func, fake tensors and modes."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import gpuscan
from gpuscan import library
from gpuscan.calls.request import Operands, Request
from tests.loops import OPERATORS
from tests.marks import needs_jit_trace
from tests.oracle import assert_same
from tests.processes import run_python

MASK = gpuscan.StaticMask([[1], [0], [1]])
GATED = OPERATORS["gated"].operator()
ADD = gpuscan.Operator("a + b", 0)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def everything(x, flags, offsets):
    return (
        gpuscan.cumsum(x, mask=MASK, initial=1, include_initial=True),
        gpuscan.cumprod(x, resets=flags, exclusive=True),
        gpuscan.cummax(x, 0).values,
        gpuscan.logcumsumexp(x, reverse=True, config=gpuscan.Config(warps=2)),
        gpuscan.linear_recurrence(x.sigmoid(), x, initial=x[:, 0]),
        gpuscan.linear_recurrence(0.9, x, offsets=offsets),
        gpuscan.mean(x, 1, mask=flags, empty=0),
        gpuscan.sum(x, -1, offsets=offsets),
        gpuscan.prod(x),
        gpuscan.amax(x, (0, 1), True),
        gpuscan.logsumexp(x, 1),
        gpuscan.scan(x.detach(), ADD) * x,
        gpuscan.scan((x, x), GATED, resets=flags),
        gpuscan.reduce(x.detach(), gpuscan.Operator("max(a, b)", -1e9), 0) * x,
    )


def test_one_graph_for_every_length_forward_and_backward(device):
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (7, 12):
        x = torch.randn(3, length, device=device, requires_grad=True)
        arguments = x, torch.rand_like(x) < 0.4, torch.tensor([0, 2, 2, 4, length], device=device)
        with torch.compiler.set_stance("default" if length == 7 else "fail_on_recompile"):
            found, expected = compiled(*arguments), everything(*arguments)
        torch.testing.assert_close(found, expected)
        grads = [torch.autograd.grad(sum(y.sum() for y in ys), x) for ys in (found, expected)]
        torch.testing.assert_close(*grads)


def test_inductor_keeps_the_bits(device):
    x = torch.rand(2**20, device=device)
    compiled = torch.compile(lambda x: gpuscan.cumsum(x * 2), fullgraph=True)
    expected = gpuscan.cumsum(x * 2)
    assert all(torch.equal(compiled(x), expected) for _ in range(100))


def on_a_selection(x, empty):
    kept = x[x > 0]
    cuts = (kept > 1).nonzero()[:, 0]
    offsets = torch.cat([cuts.new_zeros(1), cuts, cuts.new_full((1,), kept.shape[0])])
    return (
        gpuscan.amax(kept),
        gpuscan.cumsum(kept, mask=kept < 1),
        gpuscan.cumprod(kept, offsets=offsets),
        gpuscan.linear_recurrence(kept / 2, kept),
        gpuscan.sum(kept, offsets=offsets),
        gpuscan.mean(kept, mask=kept < 0, empty=empty),
    )


def test_sizes_that_depend_on_the_data(device):
    compiled = torch.compile(on_a_selection, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, empty in ((9, 0.5), (14, -2.0), (20, 7.0)):
        x = torch.randn(length, device=device, requires_grad=True)
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            found, expected = compiled(x, empty), on_a_selection(x, empty)
        torch.testing.assert_close(found, expected)
        grads = [torch.autograd.grad(sum(y.sum() for y in ys), x) for ys in (found, expected)]
        torch.testing.assert_close(*grads)


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = torch.nn.Parameter(torch.rand(5))

    def forward(self, x):
        return gpuscan.linear_recurrence(self.gate, gpuscan.cumsum(x.sin(), 1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@needs_jit_trace
def test_jit_trace_saves(tmp_path):
    module, x = Gated(), torch.randn(3, 5)
    torch.jit.trace(module, torch.randn(3, 5)).save(tmp_path / "traced.pt")
    loaded = torch.jit.load(tmp_path / "traced.pt")
    assert_same(loaded(x), module(x))
    grads = [torch.autograd.grad(model(x).sum(), model.gate) for model in (loaded, module)]
    torch.testing.assert_close(*grads)


@pytest.mark.slow
def test_an_aot_inductor_package(device, tmp_path):
    module, x = Gated().to(device), torch.randn(3, 5, device=device)
    path = str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(torch.export.export(module, (x,)), package_path=path)
    torch.testing.assert_close(torch._inductor.aoti_load_package(path)(x), module(x))


def test_the_first_use_may_be_under_compile():
    script = """
        import torch, gpuscan
        def step(x, out):
            return gpuscan.cumsum(x, out=out), gpuscan.masked_sum(x, gpuscan.StaticMask([1, 0, 1]))
        out = torch.empty(3)
        total = torch.compile(step, fullgraph=True, backend="aot_eager")(torch.ones(3), out)[1]
        print(out.tolist(), total.item())
    """
    assert run_python(script).stdout == "[1.0, 2.0, 3.0] 2.0\n"


@pytest.mark.parametrize(
    "call",
    [
        Request("sum", (1,), include_initial=True),
        Request("cummax", (0,), reverse=True),
        Request("recurrence", (1,)),
        Request("prod", (), reduce=True),
        Request("mean", (1,), reduce=True, keepdim=True),
        Request("sum", (1,), reduce=True, static_mask=MASK.text),
    ],
    ids=lambda call: call.operator,
)
def test_opcheck(device, call):
    count = 1 + (call.operator == "recurrence")
    inputs = tuple(torch.randn(3, 5, device=device, requires_grad=True) for _ in range(count))
    report = torch.library.opcheck(torch.ops.gpuscan.run, library.arguments(call, Operands(inputs)))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("in_dims", [(0, 0, 0), (2, None, None), (None, 1, None), (None, None, 0)])
def test_vmap(in_dims):
    def call(x, flags, offsets):
        return (*everything(x, flags, offsets), gpuscan.argmax(x), gpuscan.cumsum(x[0, 0]))

    members = [
        torch.randn(2, 3, 6),
        torch.rand(2, 6) < 0.4,
        torch.tensor([[0, 2, 6], [0, 5, 6]]),
    ]
    stacked = [m[0] if d is None else m.movedim(0, d) for m, d in zip(members, in_dims)]
    member = [call(*(m[0 if d is None else n] for m, d in zip(members, in_dims))) for n in range(2)]
    torch.testing.assert_close(
        torch.vmap(call, in_dims)(*stacked), tuple(map(torch.stack, zip(*member)))
    )


def test_func_grad_and_per_sample_gradients():
    def loss(x):
        flags, offsets = torch.arange(6) % 4 == 1, torch.tensor([0, 2, 6])
        return sum(result.sum() for result in everything(x, flags, offsets))

    x = torch.randn(2, 3, 6, requires_grad=True)
    (expected,) = torch.autograd.grad(loss(x[0]) + loss(x[1]), x)
    torch.testing.assert_close(torch.func.grad(loss)(x[0]), expected[0])
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(x), expected)
    jacobians = [torch.func.jacrev(f)(x[0, 0], 0) for f in (gpuscan.cumprod, torch.cumprod)]
    torch.testing.assert_close(*jacobians)


def _squared(function):
    return lambda x: function(x).square().sum()


def _dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, 2 * x))).tangent


func, functional = torch.func, torch.autograd.functional
COMPILABLE = {
    "jvp": lambda f, x: func.jvp(f, (x,), (x,)),
    "dual": _dual,
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "vmap of grad": lambda f, x: func.vmap(func.grad(_squared(f)))(torch.stack([x, x + 1])),
    "hessian": lambda f, x: func.hessian(_squared(f))(x),
}
EAGER = {
    "jacfwd of jacfwd": lambda f, x: func.jacfwd(func.jacfwd(f))(x),
    "jacrev of jacfwd": lambda f, x: func.jacrev(func.jacfwd(f))(x),
    "functionalize": lambda f, x: func.functionalize(func.grad(_squared(f)))(x),
    "batched gradients": lambda f, x: functional.hessian(_squared(f), x, vectorize=True),
    "batched tangents": lambda f, x: functional.jacobian(f, x, False, False, True, "forward-mode"),
}


@pytest.mark.parametrize("name", COMPILABLE | EAGER)
def test_transforms_give_what_they_give_for_torch(device, name):
    def through(module):
        return lambda x: module.cumprod(x, 0) * module.logsumexp(x, 0)

    transform, x = (COMPILABLE | EAGER)[name], torch.arange(1.0, 5, device=device).double()
    expected = transform(through(torch), x)
    torch.testing.assert_close(transform(through(gpuscan), x), expected)
    if name in COMPILABLE:
        compiled = torch.compile(transform, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(through(gpuscan), x), expected)


def test_a_compiled_graph_names_the_code_that_derives_its_gradients(monkeypatch):
    """torch's cache of compiled backward passes is keyed by that graph."""
    graphs = []

    def listing(graph, inputs):
        graphs.append(graph.code)
        return graph

    for revision in (library._REVISION, "another"):
        monkeypatch.setattr(library, "_REVISION", revision)
        torch.compile(gpuscan.cumsum, fullgraph=True, backend=listing)(torch.ones(3))
    assert len(graphs) == 2 and "another" in graphs[1]


def test_meta_and_fake_tensors_build_nothing(monkeypatch):
    monkeypatch.setenv("GPUSCAN_NO_BUILD", "1")
    found = gpuscan.cumsum(torch.empty(2**40, device="meta").bool(), include_initial=True)
    assert (found.shape, found.dtype, found.is_meta) == ((2**40 + 1,), torch.int64, True)
    with FakeTensorMode():
        assert gpuscan.argmin(torch.empty(5, 7).half(), 0, True).shape == (1, 7)


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "sum", "prod", "logsumexp", "amax"])
def test_autocast_follows_torch(device, name):
    x = torch.ones(4, dtype=torch.bfloat16, device=device)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(getattr(gpuscan, name)(x, 0), getattr(torch, name)(x, 0))


def test_inference_mode(device):
    weight = torch.ones(3, device=device, requires_grad=True)
    with torch.inference_mode():
        x = gpuscan.cumsum(weight)
        gpuscan.cumsum(x, out=x)
    assert_same(x, [1, 3, 6])


def test_inference_mode_outranks_enable_grad(device):
    weight = torch.full((3,), 2.0, device=device, requires_grad=True)
    assert all(gpuscan.cumprod(weight).requires_grad for _ in "ab")  # the native path learns it
    with torch.inference_mode(), torch.enable_grad():
        for _ in "ab":
            found = gpuscan.cumprod(weight)
            assert not found.requires_grad
            assert_same(found, [2, 4, 8])
        assert_same(gpuscan.cumprod(weight, out=torch.empty_like(found)), [2, 4, 8])


def test_forward_mode_shares_ties_by_the_tree_and_reverse_mode_by_the_loop():
    peak = gpuscan.Operator(torch.maximum, -torch.inf)

    def last(x):
        return gpuscan.scan(x, peak)[-1]

    assert torch.func.jacrev(last)(torch.ones(4)).tolist() == [0.125, 0.125, 0.25, 0.5]
    assert torch.func.jacfwd(last)(torch.ones(4)).tolist() == [0.25] * 4
    distinct = torch.tensor([1.0, 4, 2, 3])
    assert_same(torch.func.jacfwd(last)(distinct), torch.func.jacrev(last)(distinct))
