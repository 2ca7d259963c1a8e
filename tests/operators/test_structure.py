"""States as pytrees. The oracle is the same operator on a flat tuple."""

import pickle
from collections import namedtuple

import pytest
import torch
from torch.testing import assert_close

import gpuscan
from gpuscan import Operator
from tests.marks import quick_and_slow

Step = namedtuple("Step", "gain shift")


def flat(p, q):
    return p[0] * q[0], p[1] * q[0] + q[1]


# How to nest a gain and a shift, and how to get them back.
NESTINGS = {
    "namedtuple": (Step, lambda step: (step.gain, step.shift)),
    "dict": (lambda g, s: {"shift": s, "gain": g}, lambda step: (step["gain"], step["shift"])),
    "nested": (lambda g, s: ((g,), {"of": [s]}), lambda step: (step[0][0], step[1]["of"][0])),
}


def operator(name):
    nest, parts = NESTINGS[name]
    return Operator(lambda p, q: nest(*flat(parts(p), parts(q))), nest(1, torch.zeros(2)))


@pytest.mark.parametrize("name", quick_and_slow(NESTINGS, ["nested"]))
def test_inputs_results_initial_and_carries_are_nested_alike(device, name):
    (nest, _), op, plain = NESTINGS[name], operator(name), Operator(flat, (1, torch.zeros(2)))
    inputs = torch.rand(5, device=device), torch.rand(5, 2, device=device)
    start = 2.0, torch.ones(2, device=device)
    states, carry = gpuscan.scan(inputs, plain, carry=start, return_carry=True)
    found = gpuscan.scan(nest(*inputs), op, carry=nest(*start), return_carry=True)
    assert repr(found) == repr((nest(*states), nest(*carry)))
    assert repr(gpuscan.scan(nest(*inputs), op, initial=nest(*start))) == repr(nest(*states))
    assert repr(gpuscan.reduce(nest(*inputs), op)) == repr(nest(*gpuscan.reduce(inputs, plain)))


def test_keys_may_come_in_any_order_and_finish_may_nest_its_results():
    def combine(p, q):
        p["low"] = p["low"].minimum(q["low"])
        return {"high": p["high"].maximum(q["high"]), "low": p["low"]}

    op = Operator(
        combine,
        {"low": torch.inf, "high": -torch.inf},
        finish=lambda state, x: {"range": Step(state["low"], state["high"]), "own": x["high"]},
    )
    low, high = torch.tensor([3, 1, 2]), torch.tensor([4, 9, 5])
    found = gpuscan.scan({"high": high, "low": low}, op, initial={"high": 7, "low": 2})
    assert found["range"].gain.tolist() == [2, 1, 1] and found["range"].shift.tolist() == [7, 9, 9]
    assert found["own"].tolist() == [4, 9, 5]


def test_any_sequence_will_do_for_a_flat_state():
    x = torch.ones(2)
    assert gpuscan.scan([x, x], Operator(flat, Step(1, 0)), initial=(1, 1)).shift.tolist() == [2, 3]
    assert type(gpuscan.scan((x, x), Operator(lambda p, q: [*flat(p, q)], [1, 0]))) is tuple


@pytest.mark.parametrize("name", NESTINGS)
def test_pickles(name):
    op = pickle.loads(pickle.dumps(operator(name)))
    assert [op == operator(other) for other in NESTINGS] == [name == other for other in NESTINGS]


@pytest.mark.slow
@pytest.mark.parametrize("name", NESTINGS)
def test_compiled(device, name):
    (nest, parts), op = NESTINGS[name], operator(name)

    def two_chunks(gain, shift):
        _, carry = gpuscan.scan(nest(gain, shift), op, return_carry=True)
        return parts(gpuscan.scan(nest(gain, shift), op, carry=carry))[1]

    inputs = [torch.rand(size, device=device, requires_grad=True) for size in ((5,), (5, 2))]
    torch.compiler.reset()
    compiled = torch.compile(two_chunks, fullgraph=True, backend="aot_eager")
    results = compiled(*inputs), two_chunks(*inputs)
    assert_close(*[(y, *torch.autograd.grad(y.sum(), inputs)) for y in results])


@pytest.mark.slow
def test_across_ranks(monkeypatch, request):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    request.addfinalizer(torch.distributed.destroy_process_group)
    op, shard = operator("dict"), {"gain": torch.full((3,), 2.0), "shift": torch.ones(3, 2)}
    found = gpuscan.distributed.scan(shard, op, initial={"gain": 1, "shift": 1})
    assert found["shift"][:, 0].tolist() == [3, 7, 15] and found["gain"].tolist() == [2, 4, 8]


def test_another_structure_is_refused():
    op, x = operator("dict"), torch.ones(3, 2)
    given = {"gain": x[:, 0], "shift": x}
    for call, words in [
        (lambda: gpuscan.scan((x[:, 0], x), op), "without lift, the input must be nested as"),
        (lambda: gpuscan.scan(given, op, initial={"gain": 1}), "initial must .*'shift': \\.\\.\\."),
        (lambda: gpuscan.scan(given, op, carry=(1, 0)), "carry must be nested as the state is"),
        (lambda: Operator(lambda p, q: {"gain": 1}, op.identity), "combine: .*its result must be"),
        (lambda: gpuscan.scan(given, Operator(torch.add, 0)), "pass a tuple, not a dict"),
        (lambda: Operator(torch.add, {"gain": None}), "identity must be a number"),
    ]:
        with pytest.raises(TypeError, match=words):
            call()


def test_endless_nesting_is_refused():
    cycle, doubled = [], 0
    cycle.append(cycle)
    for _ in range(100):
        doubled = doubled, doubled
    for identity in (cycle, doubled):
        with pytest.raises(ValueError, match="256 containers and values"):
            Operator(torch.add, identity)
