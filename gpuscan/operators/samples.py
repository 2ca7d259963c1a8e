"""Spots a `combine` that is plainly not associative, by trying it on made-up numbers in Python.

Many right operators are associative only on some values: on flags of 0 and 1, on unit quaternions,
on symmetric matrices. A false alarm is worse than a miss, so any sign of such a domain clears an
operator, and so does any doubt. `Operator.check` is the real test.
"""

from __future__ import annotations

import contextlib
import functools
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
Example = Sequence[Numbers]  # states a, b and c, with (a b) c and a (b c)
Domain = Callable[[random.Random], float]

# Each draws from a domain that some operators have.
_DOMAINS: tuple[Domain, ...] = (
    lambda source: source.uniform(0.05, 0.95),
    lambda source: source.uniform(-0.95, -0.05),
    lambda source: source.uniform(-2, 2),
    lambda source: source.choice((0.0, 1.0)),
    lambda source: source.choice((-1.0, 1.0)),
    lambda source: float(source.randint(1, 9)),
)
_SAMPLES_FOR_THE_IDENTITY, _TRIPLES = 6, 14  # in each domain
_TOLERANCE = 1e-3  # right operators may add an epsilon to a divisor
# These keep it under 20 ms. Beyond them an operator is cleared.
_MAX_NODES, _MAX_EVALUATED_NODES, _NODES_FOR_A_CALL = 600, 24_000, 20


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


class _Graph:
    """One of a definition's functions. It has no dtypes, and runs in Python's floats."""

    def __init__(self, arrays: Arrays) -> None:
        self.roots = nodes_in(arrays)
        nodes = topological_order(self.roots)
        if len(nodes) > _MAX_NODES:
            raise _TooLong
        self.steps = [(node, _in_python(node) if node.args else node.value) for node in nodes]

    def __call__(self, read_leaf: Callable[[Node], Any]) -> Numbers:
        values: dict[Node, Any] = {}
        for node, step in self.steps:
            if node.args:
                value = step(*[values[arg] for arg in node.args])
            else:
                value = read_leaf(node) if step is None else step
            values[node] = float(value) if type(value) is int else value  # an int could grow huge
        return [values[root] for root in self.roots]


class _Sampler:
    """Makes states and combines them, within the budget. A NaN is a ValueError."""

    def __init__(self, definition: Definition) -> None:
        self.lifting, self.combining = _Graph(definition.lift), _Graph(definition.combine)
        self.parts = [[entry.value for entry in part.entries] for part in definition.identity]
        self.identity = [value for part in self.parts for value in part]
        places = [(n, entry) for n, part in enumerate(self.parts) for entry in range(len(part))]
        self.leaves = [(op, place) for op in "ab" for place in places]
        self.source, self.positions, self.evaluated = random.Random(0), itertools.count(), 0

    def _state(self, graph: _Graph, read_leaf: Callable[[Node], Any]) -> Numbers:
        self.evaluated += len(graph.steps) + _NODES_FOR_A_CALL + len(self.identity)
        if self.evaluated > _MAX_EVALUATED_NODES:
            raise _TooLong
        found = graph(read_leaf)
        if any(map(math.isnan, found)):
            raise ValueError
        return [bool(x) if type(like) is bool else x for x, like in zip(found, self.identity)]

    def lifted(self, domain: Domain) -> Numbers:
        def read(leaf: Node) -> float:
            return next(self.positions) if leaf.op == "index" else domain(self.source)

        return self._state(self.lifting, read)

    def like_identity(self) -> Numbers:
        """With random signs, so a rotation stays one. A part that is all zeros takes any values."""

        def varied(value: float, part: Numbers) -> float:
            if not any(part):
                return self.source.uniform(0.05, 0.95)
            return value * self.source.choice((-1.0, 1.0)) if math.isfinite(value) else value

        return [varied(value, part) for part in self.parts for value in part]

    def combine(self, a: Numbers, b: Numbers) -> Numbers:
        known = dict(zip(self.leaves, a + b))
        return self._state(self.combining, lambda leaf: known[leaf.op, leaf.detail])


def _differ(found: Numbers, expected: Numbers) -> bool:
    return not all(
        math.isclose(x, y, rel_tol=_TOLERANCE, abs_tol=1e-6) for x, y in zip(found, expected)
    )


def _try_domain(op: _Sampler, draw: Callable[[], Numbers]) -> tuple[bool, Example | None]:
    """Whether the domain clears the operator, and if not, any counterexample in it."""
    # One combine lets an operator that normalises, sorts or wraps its state do so.
    endless = (op.combine(draw(), draw()) for _ in itertools.count())
    states = list(itertools.islice(endless, _SAMPLES_FOR_THE_IDENTITY))
    # Equal states show nothing, as when a relu has met only negative numbers.
    for state in itertools.islice(endless, _TRIPLES):
        if any(_differ(other, states[0]) for other in states):
            break
        states[-1] = state
    else:
        return False, None
    identity_works = not any(
        _differ(op.combine(op.identity, state), state)
        or _differ(op.combine(state, op.identity), state)
        for state in states
    )
    # A state of several numbers may be constrained in a way that no domain here meets. Such an
    # operator's identity still works, whereas that of a loop's step, the usual mistake, does not.
    if identity_works and len(op.identity) > 1:
        return True, None
    samples = itertools.chain(states, endless)
    a, b = next(samples), next(samples)
    for c in itertools.islice(samples, _TRIPLES):
        left, right = op.combine(op.combine(a, b), c), op.combine(a, op.combine(b, c))
        if _differ(left, right):
            return False, (a, b, c, left, right)
        a, b = b, c
    return identity_works, None


def plain_counterexample(definition: Definition) -> Example | None:
    """One is given if most domains have one, and none clears the operator."""
    examples = []
    with contextlib.suppress(_TooLong):
        op = _Sampler(definition)
        draws: list[Callable[[], Numbers]] = [op.like_identity]
        draws += [functools.partial(op.lifted, domain) for domain in _DOMAINS]
        for draw in draws:
            # Python raises where it has no such function, or a kernel would give a NaN.
            with contextlib.suppress(ArithmeticError, TypeError, ValueError):
                is_cleared, example = _try_domain(op, draw)
                if is_cleared:
                    return None
                examples += [example] if example else []
        return examples[0] if 2 * len(examples) > len(draws) else None
    return None
