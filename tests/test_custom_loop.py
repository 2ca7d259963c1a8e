"""`Loop` as users meet it: its forms, its dtypes, its mistakes and torch's machinery."""

import collections
import io
import pickle

import pytest
import torch
from torch.nested import nested_tensor_from_jagged
from torch.testing import assert_close

import gpuscan
from tests import python_loop
from tests.marks import slow
from tests.oracle import assert_same
from tests.processes import run_python
from tests.python_loop import NEURON, Case

LEAKY = Case(lambda h, x: (0.5 * h + x, h * x), 0.0)


@pytest.mark.slow
def test_reduce_gives_the_last_state(device):
    x, offsets, loop = torch.rand(3, 20), torch.tensor([0, 7, 7, 20]), LEAKY.loop()
    assert_same(gpuscan.reduce(x.to(device), loop, 1), python_loop.run(LEAKY, (x,), 1)[1][:, 0])
    assert gpuscan.reduce(x.to(device), loop, -1, keepdim=True).shape == (3, 1)
    options = {"offsets": offsets, "mask": x < 0.8, "resets": x > 0.9, "initial": x[:, 0]}
    on_device = {name: value.to(device) for name, value in options.items()}
    found = gpuscan.reduce(x.to(device), loop, 1, reverse=True, **on_device)
    assert_same(found, python_loop.run(LEAKY, (x,), 1, reverse=True, **options)[1])


def test_states_and_outputs_keep_their_nesting():
    def step(state, x):
        total = state["sum"] + x
        return {"sum": total, "pair": Pair(state["pair"].later, x)}, (
            gpuscan.position(),
            {"y": total},
        )

    loop, x = gpuscan.Loop(step, {"sum": 0.0, "pair": Pair(0.0, 0.0)}), torch.tensor([1.0, 2, 3])
    (positions, found), last = gpuscan.scan(x, loop, return_carry=True)
    assert (positions.tolist(), found["y"].tolist()) == ([0, 1, 2], [1, 3, 6])
    assert last == {"sum": 6, "pair": Pair(2, 3)}
    assert gpuscan.scan(x, loop, carry=last)[1]["y"].tolist() == [7, 9, 12]


Pair = collections.namedtuple("Pair", "earlier later")


@pytest.mark.parametrize(
    ("initial", "step", "input", "state"),
    [
        (0, lambda h, x: h + x, torch.int32, torch.int32),
        (0, lambda h, x: h + 1, torch.uint8, torch.int64),
        (0, lambda h, x: h / 2 + x, torch.int32, torch.float32),
        (0, lambda h, x: (h > 1).to(h) + x, torch.bfloat16, torch.bfloat16),
        (0.0, lambda h, x: (0.9 * h).to(h) + x, torch.float32, torch.float32),
        (0.0, lambda h, x: h + x, torch.float64, torch.float64),
        (0j, lambda h, x: h * 1j + x, torch.float32, torch.complex64),
        (False, lambda h, x: h | (x > 0), torch.float32, torch.bool),
        (torch.zeros(()), lambda h, x: h + x, torch.bfloat16, torch.float32),
        (torch.zeros((), dtype=torch.float64), lambda h, x: h + x, torch.float32, torch.float64),
    ],
)
def test_the_state_has_the_dtype_that_the_step_gives_it(initial, step, input, state):
    loop = gpuscan.Loop(lambda h, x: (step(h, x), None), initial)
    assert gpuscan.reduce(torch.empty(5, dtype=input, device="meta"), loop).dtype == state


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [torch.float64, torch.bfloat16])
def test_accumulate_is_the_precision_of_the_state(device, accumulate):
    x, loop = torch.rand(300), gpuscan.Loop(lambda h, x: (h + x, h), 0.0)
    found, last = gpuscan.scan(x.to(device), loop, accumulate=accumulate, return_carry=True)
    h, expected = torch.zeros((), dtype=accumulate), []
    for element in x:
        expected.append(h.float())
        h = (h.to(torch.promote_types(accumulate, x.dtype)) + element).to(accumulate)
    assert_same(found, torch.stack(expected))
    assert_same(last, h)


@pytest.mark.slow
def test_a_static_mask_and_a_scalar_on_the_cpu(device):
    x, decay, kept = torch.rand(2, 4), torch.tensor(0.5), [1, 0, 1, 1]
    found = gpuscan.scan((x.to(device), decay), NEURON.loop(), mask=gpuscan.StaticMask(kept))
    assert_same(found, python_loop.run(NEURON, (x, decay), 1, mask=torch.tensor(kept))[0])


@pytest.mark.parametrize("has_gaps", [True, slow(False)])
def test_jagged_sequences_have_a_carry_each(device, has_gaps):
    values, starts = torch.rand(12, 2, device=device), torch.tensor([0, 3, 3, 9, 12], device=device)
    lengths = torch.tensor([2, 0, 4, 3], device=device) if has_gaps else None
    if has_gaps:
        values[[2, 7, 8]] = torch.nan
    x = nested_tensor_from_jagged(values.requires_grad_(), starts, lengths)
    carry, loop = torch.rand(4, 2, device=device, requires_grad=True), LEAKY.loop()
    found, last = gpuscan.scan(x, loop, 1, carry=carry, return_carry=True)
    sizes = (starts.diff() if lengths is None else lengths).tolist()
    states = []
    for n, (start, size) in enumerate(zip(starts.tolist(), sizes)):
        h = carry[n]
        for t in range(size):
            h, output = LEAKY.step(h, values[start + t])
            assert_same(found.values()[start + t].detach(), output.detach())
        states.append(h)
    assert_same(last.detach(), torch.stack(states).detach())
    assert_close(
        *[
            torch.autograd.grad(h.square().sum(), (values, carry))
            for h in (last, torch.stack(states))
        ]
    )
    with torch.no_grad():
        assert_same(gpuscan.reduce(x, loop, 1, initial=carry), last)


def test_decoding_is_native_and_has_the_bits_of_prefill(device, needs_native_path, python_calls):
    x, loop = torch.rand(6, 40, 5, device=device), LEAKY.loop()
    whole, last = gpuscan.scan(x, loop, 1, return_carry=True)
    state = gpuscan.scan(x[:, :30], loop, 1, return_carry=True)[1]
    state = gpuscan.scan(x[:, 30:31], loop, 1, carry=state, return_carry=True)[1]
    with python_calls.none():
        for t in range(31, 40):
            y, state = gpuscan.scan(x[:, t : t + 1], loop, 1, carry=state, return_carry=True)
            assert_same(y[:, 0], whole[:, t])
    assert_same(state, last)


def test_new_sizes_are_native(device, needs_native_path, python_calls):
    loop, inputs = LEAKY.loop(), [torch.rand(shape) for shape in ((6, 40), (7, 45))]
    gpuscan.scan(inputs[0].to(device), loop, 1, return_carry=True)
    with python_calls.none():
        found, last = gpuscan.scan(inputs[1].to(device), loop, 1, return_carry=True)
    expected, ends = python_loop.run(LEAKY, inputs[1:], 1)
    assert_same(found, expected)
    assert_same(last, ends[:, 0])


def test_a_pickle_needs_no_step():
    loop = LEAKY.loop()
    restored, x = pickle.loads(pickle.dumps(loop)), torch.rand(3, 20)
    assert restored == loop and hash(restored) == hash(loop) and restored != NEURON.loop()
    assert_same(gpuscan.reduce(x, restored, 1), python_loop.run(LEAKY, (x,), 1)[1][:, 0])


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.loop, self.decay = NEURON.loop(), torch.nn.Parameter(torch.rand(5))

    def forward(self, x, offsets, carry):
        options = {"offsets": offsets, "carry": carry, "return_carry": "segments"}
        spikes, ends = gpuscan.scan((x, self.decay), self.loop, 0, mask=x > 0.1, **options)
        sums, totals = gpuscan.cumsum(spikes, 0, **options)
        return gpuscan.cumsum(sums, 0, sequential=True), ends + totals


def packed(length, device):
    offsets = torch.tensor([0, 4, 4, length], device=device)
    return torch.rand(length, 5, device=device), offsets, torch.rand(3, 5, device=device)


def with_gradients(function, layer, x, offsets, carry):
    leaves = x.requires_grad_(), carry.requires_grad_(), layer.decay
    sums, ends = function(x, offsets, carry)
    return sums, ends, torch.autograd.grad(sums.sum() + ends.square().sum(), leaves)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_with_changing_lengths(device, compiler):
    layer = Layer().to(device)
    compiled = torch.compile(layer, backend=compiler, fullgraph=True, dynamic=True)
    for length in (9, 50):
        arguments = packed(length, device)
        assert_close(
            *[with_gradients(function, layer, *arguments) for function in (compiled, layer)]
        )


@pytest.mark.slow
def test_exported(device):
    layer, file = Layer().to(device), io.BytesIO()
    length = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(layer, packed(9, device), dynamic_shapes=(length, None, None))
    torch.export.save(program, file)
    arguments = packed(50, device)
    assert_close(
        torch.export.load(io.BytesIO(file.getvalue())).module()(*arguments), layer(*arguments)
    )


@pytest.mark.gpu
def test_a_cuda_graph_replays_both_passes():
    layer, arguments, stream = Layer().cuda(), packed(50, "cuda"), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        with_gradients(layer, layer, *arguments)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            found = with_gradients(layer, layer, *arguments)
        for _ in range(2):
            arguments[0].detach().uniform_()
            arguments[1][1:3] += 3
            graph.replay()
            assert_close(found, with_gradients(layer, layer, *arguments), rtol=0, atol=0)


@pytest.mark.slow
def test_a_warm_up_list_serves_other_sizes(tmp_path):
    job = """
        import sys, torch, gpuscan
        loop = gpuscan.Loop(lambda h, x: (torch.tanh(h + x), h), 0.0)
        x = torch.ones({}, requires_grad=True)
        gpuscan.scan(x, loop, 1).backward(torch.ones_like(x))
        print(x.grad[0, -2].item() > 0)
        u, A = x[:, None].repeat(1, 40, 1), -torch.ones(40, 16)
        gpuscan.selective_scan(u, u, A, *[u[:, :1].repeat(1, 16, 1)] * 2).sum().backward()
    """
    calls, caches = tmp_path / "kernels.txt", [tmp_path / name for name in "ab"]
    run_python(job.format("4, 50"), GPUSCAN_RECORD=calls, GPUSCAN_CACHE_DIR=caches[0])
    run_python(
        f"import gpuscan; gpuscan.warm(from_file={str(calls)!r})", GPUSCAN_CACHE_DIR=caches[1]
    )
    done = run_python(job.format("9, 7"), GPUSCAN_NO_BUILD=1, GPUSCAN_CACHE_DIR=caches[1])
    assert done.stdout == "True\n"


@pytest.mark.parametrize(
    ("step", "initial", "shapes", "words"),
    [
        (3, 0.0, None, "step must be a function"),
        (lambda h: h, 0.0, None, "take the state and then"),
        (lambda h, x: h + x, 0.0, None, r"must return a pair"),
        (lambda h, x: (x if h > 0 else h, h), 0.0, None, "Loop's step: .* cannot steer"),
        (lambda h, x: (x, h), torch.zeros(2), ((3,),), r"shapes \[\(3,\)\], and initial has"),
        (lambda h, x: (h, h), "0", None, "initial must be a number"),
        (lambda h, x: (h, h), torch.zeros(257), None, "at most 256 real numbers"),
        (lambda h, x: (h, h), torch.zeros(2, requires_grad=True), None, "as initial="),
        (lambda h, x: (h, h), 0.0, ((), ()), "one for each of step's inputs"),
        (lambda h, x: (h, h), 0.0, ((17, 17),), "an input may hold 256"),
    ],
)
def test_mistakes_in_a_loop(step, initial, shapes, words):
    with pytest.raises((TypeError, ValueError), match=words):
        gpuscan.Loop(step, initial, shapes=shapes)


def test_mistakes_in_a_call():
    x, loop, offsets = torch.ones(2, 3), LEAKY.loop(), torch.tensor([0, 1, 3])
    for words, options in {
        "neither exclusive": {"exclusive": True},
        "nor include_initial": {"include_initial": True},
        "runs in order; drop it": {"config": gpuscan.Config(warps=2)},
        r"mask has shape \(4, 2, 3\)": {"mask": torch.ones(4, 2, 3)},
        r"carry .* has shape \(3,\)": {"carry": x[0]},
        r"a carry for each segment has shape \(2, 3\)": {"carry": x, "offsets": offsets},
        "needs 1 values, not 2": {"carry": (0, 0)},
        "needs offsets": {"return_carry": "segments"},
        "must be True, False or": {"return_carry": "segment", "offsets": offsets},
        "must run from 0 to at most 3, not": {"offsets": 2 * offsets},
    }.items():
        with pytest.raises((ValueError, RuntimeError), match=words):
            gpuscan.scan(x, loop, **options)
    for words, call in {
        "along one dim": lambda: gpuscan.reduce(x, loop),
        "have 0 in front": lambda: gpuscan.scan(x[0, 0], loop),
        "takes 1 inputs, not 2": lambda: gpuscan.scan((x, x), loop),
        "use reduce": lambda: gpuscan.scan(x, gpuscan.Loop(lambda h, x: (x, None), 0.0)),
        "only with a Loop": lambda: gpuscan.reduce(x, gpuscan.Operator(torch.add, 0), initial=1),
        "in chunks": lambda: gpuscan.scan(x[0, :1].expand(2**30 + 1), loop),
        "initial is floating": lambda: gpuscan.scan(
            x.int(), Case(lambda h, x: (x, h), 0).loop(), carry=0.5
        ),
    }.items():
        with pytest.raises((TypeError, ValueError), match=words):
            call()
