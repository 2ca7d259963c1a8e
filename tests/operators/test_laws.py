"""`Operator.check`, and the warning that an operator gives when it is made."""

import math
import runpy
import warnings

import pytest
import torch
import torch.nn.functional as F

import gpuscan
from gpuscan import Operator
from gpuscan.operators import samples
from tests import loops
from tests.marks import slow
from tests.processes import ROOT


def times(p, q):
    w = p[:1] * q[:1] - (p[1:] * q[1:]).sum()
    return torch.cat([w, p[0] * q[1:] + q[0] * p[1:] + torch.linalg.cross(p[1:], q[1:])])


def rotated(q, v):
    """Right only for a unit quaternion."""
    twice = 2 * torch.linalg.cross(q[1:], v)
    return v + q[0] * twice + torch.linalg.cross(q[1:], twice)


def merged(a, b):
    """The two largest of two sorted pairs."""
    return a[0].maximum(b[0]), a[0].minimum(b[0]).maximum(a[1].maximum(b[1]))


POSE = torch.eye(4)[0], torch.zeros(3)
NARROW = {
    "poses": (lambda p, q: (times(p[0], q[0]), p[1] + rotated(p[0], q[1])), POSE),
    "normalised poses": (
        lambda p, q: (F.normalize(times(p[0], q[0]), dim=0), p[1] + rotated(p[0], q[1])),
        POSE,
    ),
    "rotations": (lambda a, b: a @ torch.linalg.inv(b).T, torch.eye(2)),
    "saturating sum": (lambda a, b: (a + b).clamp(max=1), 0),
    "sum of debts": (lambda a, b: (a + b).clamp(min=-1), 0),
    "exclusive or": (lambda a, b: abs(a - b), 0),
    "signs": (lambda a, b: a / b, 1),
    "flags as floats": (lambda p, q: (p[0] * (1 - q[1]) + q[0], p[1].maximum(q[1])), (0, 0)),
    "flags as bools": (lambda p, q: (p[0] * ~q[1] + q[0], p[1] | q[1]), (0, False)),
    "sorted pairs": (merged, (-math.inf, -math.inf)),
    "state machines": (lambda a, b: b[a], torch.arange(3)),
    "residues": (lambda a, b: a * b % 7, 1),
    "speeds": (lambda a, b: (a + b) / (1 + a * b), 0),
    "angles": (lambda a, b: torch.atan2((a + b).sin(), (a + b).cos()), 0),
    "norms": (lambda a, b: (a**1.5 + b**1.5) ** (1 / 1.5), 0),
    "means": (
        lambda p, q: ((p[0] * p[1] + q[0] * q[1]) / (p[1] + q[1] + 1e-6), p[1] + q[1]),
        (0, 0),
    ),
}
WRONG = {
    "tanh": (lambda h, x: torch.tanh(h + x), 0.0),
    "relu": (lambda h, x: F.relu(h / 2 + x), 0),
    "difference": (torch.sub, 0),
    "mean": (lambda a, b: (a + b) / 2, 0),
    "moving average": (lambda h, x: 0.99 * h + 0.01 * x, 0),
    "with a right identity": (lambda a, b: a + b + a * b * b, 0),
    "gate of the wrong step": (lambda p, q: (p[0] * q[0], p[1] * p[0] + q[1]), (1, 0)),
    "cell": (lambda h, x: (h.outer(h).softmax(1) @ h + x).sigmoid(), torch.zeros(3)),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_plain_mistake_warns_at_its_line(name, monkeypatch, tmp_path):
    monkeypatch.setenv("GPUSCAN_CACHE_DIR", str(tmp_path))
    before = torch.get_rng_state()
    with pytest.warns(UserWarning, match=r"not associative.*For a = \(.*op.check") as caught:
        Operator(*WRONG[name])
    assert caught[0].filename == __file__ and torch.equal(before, torch.get_rng_state())
    assert not list(tmp_path.iterdir()), "nothing may be built"


def test_right_operators_never_warn():
    right = [*loops.OPERATORS.values(), *loops.BUILT_IN_SCANS.values()]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        made = [Operator(*arguments) for arguments in NARROW.values()]
        made += [loop.operator() for loop in right + [*loops.BUILT_IN_REDUCTIONS.values()]]
        made.append(runpy.run_path(str(ROOT / "examples" / "kalman.py"))["FILTER"])
    assert all(op.forms for op in made)


def test_the_samples_stop_at_their_budget(monkeypatch):
    monkeypatch.setattr(samples, "_MAX_EVALUATED_NODES", 100)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Operator(*WRONG["tanh"]).forms


@pytest.mark.filterwarnings("ignore:combine is not associative")
@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.bfloat16), slow(torch.float64)])
def test_check_shows_the_states_that_break_associativity(device, dtype):
    x = torch.tensor([0, 0, 0, 1, 2, 4], dtype=dtype, device=device)
    with pytest.raises(ValueError, match="not associative") as caught:
        Operator(*WRONG["mean"]).check(x)
    shown = ["a = 0.0", "b = 0.0", "c = 1.0"]
    shown += ["combine(combine(a, b), c) = 0.5", "combine(a, combine(b, c)) = 0.25"]
    assert str(caught.value).split("\n  ")[1:] == shown


@pytest.mark.parametrize(
    ("op", "words"),
    [
        (lambda: Operator(lambda a, b: a, 0), r"combine\(identity, a\) = 0"),
        slow(lambda: Operator(lambda a, b: b, 0), r"combine\(a, identity\) = 0"),
        slow(lambda: Operator(lambda a, b: a * b / (a + b), math.inf), r"a\) = nan"),
        slow(lambda: Operator("fmaxf(a, b)", 2), "identity = 2"),
    ],
)
def test_check_tries_both_sides_of_the_identity(op, words):
    with pytest.raises(ValueError, match=f"(?s)the identity must leave.*{words}") as caught:
        op().check(torch.tensor([3.0, 1.0, 2.0]))
    assert "associative" not in str(caught.value)


@pytest.mark.parametrize("dtype", [torch.float32, *map(slow, (torch.bfloat16, torch.float64))])
def test_check_passes_data_in_the_domain_to_its_own_precision(dtype):
    op, turns, moves = Operator(*NARROW["poses"]), torch.randn(5000, 4).double(), torch.randn(3)
    assert op.check(F.normalize(turns).to(dtype), moves.to(dtype)) is None
    with pytest.raises(ValueError, match=r"(?s)not associative.*a = \(\["):
        op.check(turns.to(dtype), moves.to(dtype))


@pytest.mark.slow
def test_check_joins_neighbours_along_dim_and_then_their_totals():
    def by_key(p, q):
        total = torch.where((p["key"] == q["key"]) | (q["key"] < 0), p["sum"], 0) + q["sum"]
        return {"key": torch.where(q["key"] < 0, p["key"], q["key"]), "sum": total}

    op, keys = Operator(by_key, {"key": -1, "sum": 0}), torch.tensor([[0, 1], [0, 1], [2, 1]])
    op.check({"key": keys, "sum": torch.tensor(1)}, dim=0)
    with pytest.raises(ValueError, match=r"a = \{'key': 0, 'sum': 1\}"):
        op.check({"key": keys, "sum": torch.tensor(1)})
    clamped = Operator(lambda a, b: (a + b).clamp(-3, 3), 0)
    with pytest.raises(ValueError, match="not associative"):  # no three elements show it
        clamped.check(torch.tensor([1, 1, 1, 1, -1, -1]))


@pytest.mark.slow
def test_check_takes_infinities_overflow_and_a_huge_broadcast():
    x = torch.tensor([1.0, -math.inf, 2.0, math.nan, -math.inf, -math.inf, 3.0])
    assert Operator(torch.logaddexp, -math.inf).check(x) is None
    gains = torch.tensor([1e30, 0.0, 1e30]).repeat(50).expand(10**6, 10**6, -1)
    assert loops.BUILT_IN_SCANS["linear_recurrence"].operator().check(gains, x[0]) is None


def test_misuse_of_check():
    op = Operator(torch.add, 0)
    for call, words in [
        (lambda: op.check(torch.ones(2)), "3 elements or more"),
        (lambda: op.check(torch.ones(0, 5), dim=1), "3 elements or more"),
        (lambda: op.check(), "takes 1 inputs, not 0"),
        (lambda: op.check([1.0]), "must be a tensor"),
        (lambda: op.check(torch.ones(5), dim=1), "out of range"),
        (lambda: op.check(torch.ones(5).to_sparse()), "dense tensors"),
        (lambda: op.check(torch.ones(5, device="meta")), "dense tensors"),
    ]:
        with pytest.raises((TypeError, ValueError, IndexError), match=words):
            call()
    assert gpuscan.scan(torch.ones(2), op).tolist() == [1, 2]
