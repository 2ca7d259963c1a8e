"""Derives the operator whose results are a call's gradients.

For a scan it is one exclusive scan in the other direction, which `pulls.py` describes. A reduction
is a scan with a gradient only at its ends, unless its total says all about the other elements.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ..expressions.derivatives import pulled_back
from ..expressions.nodes import FALSE, FLOATS, Node, Nodes, apply, cast, leaf, select, substituted
from ..operators import Formula, Port, rewrites
from ..operators.formula import Reach
from . import pulls

MOST_FIELDS = 256

# In which order the derived operator takes its inputs; the forward call's lead comes last of all.
_ORDER = ("mask", "resets", "initial", "inputs", "field", "result", "grad", "segment")


class Source(NamedTuple):
    """A tensor of the backward pass. A "field" is one of the state's that no result holds."""

    kind: str
    number: int = 0


class Setting(NamedTuple):
    """All about a call, apart from its formula, that its derivative depends on."""

    wanted: tuple[Source, ...]
    given: tuple[int, ...]  # the outputs that have a gradient
    reduce: bool = False
    reverse: bool = False
    exclusive: bool = False
    include_initial: bool = False
    mask: str | None = None  # its dtype
    resets: str | None = None
    has_offsets: bool = False


class Derived(NamedTuple):
    formula: Formula
    sources: tuple[Source, ...]  # of its inputs
    targets: tuple[Source, ...]  # whose gradients its outputs are

    def is_copy(self) -> bool:
        formula = self.formula
        is_alike = formula.inputs == formula.outputs and len(formula.inputs) == 1
        return is_alike and formula.results == (formula.input_words(0),)


def needs_no_scan(formula: Formula) -> bool:
    """For the gradient of a reduction."""
    parts = zip(formula.combine, formula.state("a"), formula.state("b"))
    is_a_sum = all(both in (a + b, b + a) for both, a, b in parts if both.dtype in FLOATS)
    return is_a_sum or bool(formula.others)


def _selected(condition: Node, yes: Sequence[Node], no: Sequence[Node | float]) -> Nodes:
    return tuple([select(condition, *each) for each in zip(yes, no)])


class _Derivation:
    def __init__(self, formula: Formula, setting: Setting) -> None:
        self.formula, self.setting = formula, setting
        self.ports = {Source("inputs", n): port for n, port in enumerate(formula.inputs)}
        self.state = formula.state("a")
        self.inputs = [formula.input_words(n) for n in range(len(formula.inputs))]
        is_kept = self._flag("mask", setting.mask) if setting.mask else ~FALSE
        self.element = _selected(is_kept, formula.lift, formula.identity)

    def _read(self, source: Source, port: Port) -> Nodes:
        segment = (
            self._read(Source("segment"), Port("int32"))[0] if port.reach == "segment" else None
        )
        self.ports.setdefault(source, port)
        return port.leaves("x", list(self.ports).index(source), segment)

    def _flag(self, kind: str, dtype: str) -> Node:
        return cast(self._read(Source(kind), Port(dtype))[0], "bool")

    def _stored_state(self, reach: Reach) -> Nodes:
        """From the results where they hold it exactly."""
        formula, found = self.formula, {}
        for n, (port, words) in enumerate(zip(formula.outputs, formula.results)):
            for word, node in enumerate(words):
                if node in self.state and port.reach == "own" and _holds(formula, port, node):
                    found[node] = self._read(Source("result", n), port._replace(reach=reach))[word]
        for n, node in enumerate(self.state):
            if node not in found:
                (port,) = formula.state_ports([n])
                (found[node],) = self._read(Source("field", n), port._replace(reach=reach))
        return tuple([cast(found[each], each.dtype) for each in self.state])

    def _seeds(self, state: Nodes, reach: Reach, is_last: Node) -> list[tuple[Node, Node]]:
        """Each word of the results at this state, with its gradient."""
        seeds: list[tuple[Node, Node]] = []
        for n in self.setting.given:
            port = self.formula.outputs[n]
            grads = self._read(Source("grad", n), port._replace(reach=reach))
            if self.setting.reduce or port.reach == "last":
                grads = _selected(is_last, grads, [0] * len(grads))
            seeds += zip(substituted(self.formula.results[n], dict(zip(self.state, state))), grads)
        return seeds

    def _combined(self, earlier: Nodes) -> Nodes:
        known = zip(self.state + self.formula.state("b"), earlier + self.element)
        return substituted(self.formula.combine, dict(known))

    def _of_inputs(self, seeds: list[tuple[Node, Node]]) -> dict[Source, Nodes]:
        wanted = [each for each in self.setting.wanted if each.kind == "inputs"]
        found = iter(pulled_back(seeds, [x for each in wanted for x in self.inputs[each.number]]))
        return {each: tuple([next(found) for _ in self.inputs[each.number]]) for each in wanted}

    def from_total(self) -> Derived:
        formula, reach = self.formula, self._reach_of_totals()
        on_total = pulled_back(self._seeds(self.state, reach, ~FALSE), self.state)
        others = formula.others or self.state
        element = formula.state("b")
        on_element = pulled_back(zip(formula.combine, pulls.stand_ins(self.state)), element)
        on_element = substituted(
            on_element, dict(zip(self.state + pulls.stand_ins(self.state), others + on_total))
        )
        known = zip(self.state + element, self._stored_state(reach) + formula.lift)
        seeds = list(zip(self.element, substituted(on_element, dict(known))))
        return self._finished(pulls.Spans((), (), ()), self._of_inputs(seeds))

    def _reach_of_totals(self) -> Reach:
        return "segment" if self.setting.reduce and self.setting.has_offsets else "own"

    def by_scan(self) -> Derived:
        formula, setting, state = self.formula, self.setting, self.state
        ends = leaf("is_lowest", "bool"), leaf("is_highest", "bool")
        is_first, is_last = ends[::-1] if setting.reverse else ends
        is_reset = self._flag("resets", setting.resets) if setting.resets else FALSE
        starts = is_first | is_reset

        # `state` stands for the state in front of the element, and `pull` for the gradient that
        # all later results send to the state after it.
        after, pull = self._combined(state), pulls.stand_ins(state)
        if not formula.start and (setting.resets or setting.has_offsets):
            # A segment's first state is its element, even one that would spoil the identity.
            exact = _selected(starts, self.element, after)
            after = tuple([apply("like", *each) for each in zip(exact, after)])
        seeds = self._seeds(state if setting.exclusive else after, self._reach_of_totals(), is_last)
        own_pull = pulled_back(seeds, state)
        seeds += zip(after, pull)
        gradients = self._of_inputs(seeds)

        if setting.exclusive or setting.include_initial or setting.reduce:
            before = self._stored_state("own")
        else:
            before = self._stored_state("higher" if setting.reverse else "lower")
            before = _selected(starts, formula.identity, before)
        if formula.start:
            front, initials = self._front()
            before = _selected(starts, front, before)
            on_front = _selected(starts, pulled_back(seeds, state), [0] * len(state))
            for source in setting.wanted:
                if source.kind == "initial":
                    gradients[source] = pulled_back(zip(front, on_front), initials[source.number])

        known = dict(zip(state, before))
        spans = pulls.spans(formula, before, self.element, substituted(own_pull, known), is_reset)
        known |= dict(zip(pull, state))  # pulls are the first fields of the derived state
        return self._finished(spans, {s: substituted(g, known) for s, g in gradients.items()})

    def _front(self) -> tuple[Nodes, list[Nodes]]:
        """The state that the initial values stand for, and their words; now they are inputs."""
        ports = list(enumerate(self.formula.initials))
        initials = [self._read(Source("initial", n), port) for n, port in ports]
        pairs = [zip(port.leaves("initial", n), initials[n]) for n, port in ports]
        return substituted(self.formula.start, {k: v for each in pairs for k, v in each}), initials

    def _finished(self, spans: pulls.Spans, gradients: dict[Source, Nodes]) -> Derived:
        has_segments = self.setting.resets or self.setting.has_offsets
        targets = sorted(gradients, key=lambda each: _ORDER.index(each.kind))
        outputs = [
            self.ports[each]._replace(
                reach="own" if each.kind == "inputs" or has_segments else "last"
            )
            for each in targets
        ]
        formula = Formula(
            f"{self.formula.name}_backward",
            inputs=tuple(self.ports.values()),
            initials=(),
            outputs=tuple(outputs),
            fields=tuple([each.dtype for each in spans.lift]),
            identity=spans.identity,
            lift=spans.lift,
            start=(),
            combine=spans.combine,
            results=tuple([gradients[each] for each in targets]),
        )
        formula, sources = rewrites.simplified(formula), list(self.ports)
        if len(formula.fields) > MOST_FIELDS:
            raise ValueError(
                f"this Operator's gradient needs a state of {len(formula.fields)} numbers, and "
                f"{MOST_FIELDS} is the most; use a smaller state, or .detach() its inputs"
            )
        lead = Source("inputs", len(self.formula.inputs) - 1)
        order = sorted(sources, key=lambda each: (each == lead, _ORDER.index(each.kind)))
        formula, kept = rewrites.without_unread_inputs(formula, list(map(sources.index, order)))
        return Derived(formula, tuple([sources[n] for n in kept]), tuple(targets))


def _holds(formula: Formula, port: Port, field: Node) -> bool:
    return formula.may_round or port.is_exact_for(formula.fields[field.detail[0]])


@functools.lru_cache(maxsize=1024)
def derived(formula: Formula, setting: Setting) -> Derived:
    derivation = _Derivation(formula, setting)
    return (
        derivation.from_total()
        if setting.reduce and needs_no_scan(formula)
        else derivation.by_scan()
    )
