"""Spots a `combine` that is plainly not associative, by trying it on made-up numbers in Python.

Many right operators are associative only on some values: on flags of 0 and 1, on unit quaternions,
on symmetric matrices. A false alarm is worse than a miss, so any sign of such a domain clears an
operator, and so does any doubt. `Operator.check` is the real test.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

from ..expressions.nodes import Node, topological_order
from ..expressions.operations import OPERATIONS
from ..expressions.storage import nodes_in
from .definition import Arrays, Definition
from .promotion import FLOAT, kind_of

Numbers = list[Any]  # floats and bools: one for each entry of a state

# Each draws from a domain that some operators have.
_DOMAINS: tuple[Callable[[random.Random], float], ...] = (
    lambda source: source.uniform(0.05, 0.95),
    lambda source: source.uniform(-0.95, -0.05),
    lambda source: source.uniform(-2, 2),
    lambda source: source.choice((0.0, 1.0)),
    lambda source: source.choice((-1.0, 1.0)),
    lambda source: float(source.randint(1, 9)),
)
_SAMPLES = 16  # for each domain
_TOLERANCE = 1e-3  # right operators may add an epsilon to a divisor
# These keep it under 20 ms. Beyond them an operator is cleared.
_MAX_NODES, _MAX_EVALUATED_NODES = 600, 20_000


class _TooLong(Exception):
    pass


def _in_python(node: Node) -> Callable[..., Any]:
    """Its function on floats and bools. Where it has none, calling it is a TypeError."""
    if node.op == "cast":
        return (
            bool if node.detail == "bool" else math.trunc if kind_of(node.detail) < FLOAT else float
        )
    operation = OPERATIONS[node.op]
    return operation.on_floats or operation.value  # type: ignore[return-value]


class _Interpreter:
    """Runs a definition's graphs, which have no dtypes, in float64."""

    def __init__(self, definition: Definition) -> None:
        self.definition, self.evaluated = definition, 0
        self.identity = [entry.value for entry in nodes_in(definition.identity)]
        self.a, self.b = (
            [
                (op, (n, m))
                for n, part in enumerate(definition.identity)
                for m in range(len(part[1]))
            ]
            for op in "ab"
        )
        self.lift_steps, self.combine_steps = map(
            self._steps, (definition.lift, definition.combine)
        )
        self.positions = itertools.count()

    def _steps(self, arrays: Arrays) -> list[tuple[Node, Any]]:
        nodes = topological_order(nodes_in(arrays))
        if len(nodes) > _MAX_NODES:
            raise _TooLong
        return [(node, _in_python(node) if node.args else node.value) for node in nodes]

    def _run(
        self, steps: list[tuple[Node, Any]], roots: Arrays, read: Callable[[Node], Any]
    ) -> Numbers:
        self.evaluated += len(steps) + 20  # a run has a fixed cost too
        if self.evaluated > _MAX_EVALUATED_NODES:
            raise _TooLong
        values: dict[Node, Any] = {}
        for node, step in steps:
            if node.args:
                value = step(*[values[arg] for arg in node.args])
            else:
                value = read(node) if step is None else step
            values[node] = float(value) if type(value) is int else value
        found = [values[entry] for part in roots for entry in part.entries]
        if any(map(math.isnan, found)):
            raise ValueError
        return [bool(x) if type(like) is bool else x for x, like in zip(found, self.identity)]

    def lift(self, draw: Callable[[], float]) -> Numbers:
        def read(node: Node) -> Any:
            return next(self.positions) if node.op == "index" else draw()

        return self._run(self.lift_steps, self.definition.lift, read)

    def combine(self, a: Numbers, b: Numbers) -> Numbers:
        known = dict(zip(self.a + self.b, a + b))
        return self._run(
            self.combine_steps, self.definition.combine, lambda n: known[n.op, n.detail]
        )


def _differ(found: Numbers, expected: Numbers) -> bool:
    return not all(
        math.isclose(x, y, rel_tol=_TOLERANCE, abs_tol=1e-6) for x, y in zip(found, expected)
    )


def _counterexample(op: _Interpreter, draw: Callable[[], float]) -> Sequence[Numbers] | None:
    """Three states and their two totals. Raises if this domain shows nothing either way."""
    states: list[Numbers] = []
    # A state of several numbers may be constrained in a way that no domain here meets. Such an
    # operator's identity still works, whereas that of a loop's step, the usual mistake, does not.
    may_be_constrained, found = len(op.identity) > 1, None
    for _ in range(_SAMPLES):
        # One combine lets an operator that normalises, sorts or wraps its state do so.
        state = op.combine(op.lift(draw), op.lift(draw))
        states.append(state)
        if may_be_constrained:
            sides = op.combine(op.identity, state), op.combine(state, op.identity)
            may_be_constrained = not any(_differ(side, state) for side in sides)
        if len(states) >= 3 and not found:
            a, b, c = states[-3:]
            totals = op.combine(op.combine(a, b), c), op.combine(a, op.combine(b, c))
            found = (a, b, c, *totals) if _differ(*totals) else None
        if found and not may_be_constrained:
            return found
    if all(state == states[0] for state in states):  # as when a relu meets only negative numbers
        raise ValueError
    return None


def plain_counterexample(definition: Definition) -> Sequence[Numbers] | None:
    """States a, b and c, with (a b) c and a (b c), if every domain that it can run on has such."""
    source, examples = random.Random(0), []
    try:
        op = _Interpreter(definition)
        for domain in _DOMAINS:
            try:
                example = _counterexample(op, lambda domain=domain: domain(source))  # type: ignore[misc]
            except (ArithmeticError, TypeError, ValueError):
                continue
            if example is None:
                return None
            examples.append(example)
    except _TooLong:
        return None
    return examples[0] if 2 * len(examples) >= len(_DOMAINS) else None
