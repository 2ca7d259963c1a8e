"""Reverse mode: derives the operator that computes a call's vector-Jacobian product (VJP).

For a scan it is one exclusive scan in the other direction, which `backward_scan.py` describes. A
reduction is treated as a scan whose last result alone has a cotangent, unless each element's
gradient follows from that element and the total.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from ..expressions.derivatives import vjp
from ..expressions.nodes import (
    FALSE,
    FLOATS,
    Node,
    Nodes,
    apply,
    cast,
    leaf,
    select_each,
    substituted,
)
from ..operators import Formula, TensorSpec, rewrites
from ..operators.formula import SEGMENT, Indexing, segment_ends
from .backward_scan import BackwardScan, Step, backward_scan, check_fields, cotangent_leaves

# The order of the derived operator's inputs. The forward call's last input stays the last.
_ORDER = ("mask", "resets", "initial", "inputs", "field", "result", "grad", "segment")


class Key(NamedTuple):
    """Names a tensor of the backward pass. A "field" is one of the state's that no result holds."""

    kind: str
    number: int = 0


# A last input that is never read. It gives the call its shape, where the others cannot.
SHAPE = Key("shape")


class Options(NamedTuple):
    """All about a call, apart from its formula, that its derivative depends on."""

    wanted: tuple[Key, ...]  # the operands that need a gradient
    given: tuple[int, ...]  # the outputs that have a cotangent
    reduce: bool = False
    reverse: bool = False
    exclusive: bool = False
    include_initial: bool = False
    mask: str | None = None  # its dtype
    resets: str | None = None
    has_offsets: bool = False


class Derived(NamedTuple):
    formula: Formula
    keys: tuple[Key, ...]  # of its inputs
    targets: tuple[Key, ...]  # whose gradients its outputs are

    def is_copy(self) -> bool:
        formula = self.formula
        is_alike = formula.inputs == formula.outputs and len(formula.inputs) == 1
        return is_alike and formula.results == (formula.input_components(0),)


def needs_no_scan(formula: Formula) -> bool:
    """Whether a reduction's VJP is elementwise."""
    parts = zip(formula.combine, formula.state("a"), formula.state("b"))
    is_a_sum = all(both in (a + b, b + a) for both, a, b in parts if both.dtype in FLOATS)
    return is_a_sum or bool(formula.others)


class _Derivation:
    def __init__(self, formula: Formula, options: Options) -> None:
        self.formula, self.options = formula, options
        self.specs = {Key("inputs", n): spec for n, spec in enumerate(formula.inputs)}
        self.state = formula.state("a")
        self.inputs = [formula.input_components(n) for n in range(len(formula.inputs))]
        is_kept = self._flag("mask", options.mask) if options.mask else ~FALSE
        self.element = select_each(is_kept, formula.lift, formula.identity)

    def _read(self, key: Key, spec: TensorSpec) -> Nodes:
        segment = None
        if spec.indexing == "segment" and self.formula.restarts_itself:
            segment = SEGMENT
        elif spec.indexing == "segment":
            (segment,) = self._read(Key("segment"), TensorSpec("int32"))
        self.specs.setdefault(key, spec)
        return spec.leaves("x", list(self.specs).index(key), segment)

    def _flag(self, kind: str, dtype: str) -> Node:
        return cast(self._read(Key(kind), TensorSpec(dtype))[0], "bool")

    def _stored_state(self, indexing: Indexing) -> Nodes:
        """The saved state: read from the results where they hold it exactly, else from a field."""
        formula, found = self.formula, {}
        for n, (spec, components) in enumerate(zip(formula.outputs, formula.results)):
            for component, node in enumerate(components):
                if node in self.state and spec.indexing == "own" and _holds(formula, spec, node):
                    found[node] = self._read(Key("result", n), spec._replace(indexing=indexing))[
                        component
                    ]
        for n, node in enumerate(self.state):
            if node not in found:
                (spec,) = formula.state_specs([n])
                (found[node],) = self._read(Key("field", n), spec._replace(indexing=indexing))
        return tuple([cast(found[field], field.dtype) for field in self.state])

    def _seeds(self, state: Nodes, indexing: Indexing, is_last: Node) -> list[tuple[Node, Node]]:
        """Each component of the results at this state, with its cotangent."""
        seeds: list[tuple[Node, Node]] = []
        for n in self.options.given:
            spec = self.formula.outputs[n]
            if spec.indexing == "segment":
                grads = self._read(Key("grad", n), spec)
                grads = select_each(segment_ends(self.options.reverse)[1], grads, [0] * len(grads))
            else:
                grads = self._read(Key("grad", n), spec._replace(indexing=indexing))
            if self.options.reduce or spec.indexing == "last":
                grads = select_each(is_last, grads, [0] * len(grads))
            seeds += zip(substituted(self.formula.results[n], dict(zip(self.state, state))), grads)
        return seeds

    def _combined(self, earlier: Nodes) -> Nodes:
        known = zip(self.state + self.formula.state("b"), earlier + self.element)
        return substituted(self.formula.combine, dict(known))

    def _of_inputs(self, seeds: list[tuple[Node, Node]]) -> dict[Key, Nodes]:
        wanted = [key for key in self.options.wanted if key.kind == "inputs"]
        found = iter(vjp(seeds, [x for key in wanted for x in self.inputs[key.number]]))
        return {key: tuple([next(found) for _ in self.inputs[key.number]]) for key in wanted}

    def from_total(self) -> Derived:
        formula, indexing = self.formula, self._indexing_of_totals()
        of_total = vjp(self._seeds(self.state, indexing, ~FALSE), self.state)
        others = formula.others or self.state
        element = formula.state("b")
        of_element = vjp(zip(formula.combine, cotangent_leaves(self.state)), element)
        of_element = substituted(
            of_element, dict(zip(self.state + cotangent_leaves(self.state), others + of_total))
        )
        known = zip(self.state + element, self._stored_state(indexing) + formula.lift)
        seeds = list(zip(self.element, substituted(of_element, dict(known))))
        return self._finished(BackwardScan(), self._of_inputs(seeds))

    def _indexing_of_totals(self) -> Indexing:
        return "segment" if self.options.reduce and self.options.has_offsets else "own"

    def by_scan(self) -> Derived:
        formula, options, state = self.formula, self.options, self.state
        ends = leaf("is_lowest", "bool"), leaf("is_highest", "bool")
        is_first, is_last = ends[::-1] if options.reverse else ends
        is_reset = self._flag("resets", options.resets) if options.resets else FALSE
        starts = is_first | is_reset

        # `state` stands for the state in front of the element, and `cotangent` for what
        # all later results send back to the state after it.
        after, cotangent = self._combined(state), cotangent_leaves(state)
        if not formula.start and (options.resets or options.has_offsets):
            # A segment's first state is its element, even where combine(identity, element) is not.
            exact = select_each(starts, self.element, after)
            after = tuple([apply("with_gradient_of", *pair) for pair in zip(exact, after)])
        seeds = self._seeds(
            state if options.exclusive else after, self._indexing_of_totals(), is_last
        )
        own = vjp(seeds, state)
        seeds += zip(after, cotangent)
        gradients = self._of_inputs(seeds)

        if options.exclusive or options.include_initial or options.reduce:
            before = self._stored_state("own")
        else:
            before = self._stored_state("higher" if options.reverse else "lower")
            before = select_each(starts, formula.identity, before)
        if formula.start:
            start, initials = self._start()
            before = select_each(starts, start, before)
            of_start = select_each(starts, vjp(seeds, state), [0] * len(state))
            for key in options.wanted:
                if key.kind == "initial":
                    gradients[key] = vjp(zip(start, of_start), initials[key.number])

        known = dict(zip(state, before))
        scan = backward_scan(formula, Step(before, self.element, substituted(own, known)), is_reset)
        known |= dict(zip(cotangent, state))  # cotangents are the first fields of the derived state
        return self._finished(scan, {s: substituted(g, known) for s, g in gradients.items()})

    def _start(self) -> tuple[Nodes, list[Nodes]]:
        """The state that the initial values give, and their components, which are now inputs."""
        specs = list(enumerate(self.formula.initials))
        initials = [self._read(Key("initial", n), spec) for n, spec in specs]
        pairs = [zip(spec.leaves("initial", n), initials[n]) for n, spec in specs]
        return substituted(self.formula.start, {k: v for pair in pairs for k, v in pair}), initials

    def _finished(self, scan: BackwardScan, gradients: dict[Key, Nodes]) -> Derived:
        has_segments = self.options.resets or self.options.has_offsets
        targets = sorted(gradients, key=lambda key: _ORDER.index(key.kind))
        outputs = [
            self.specs[target]._replace(
                indexing="own" if target.kind == "inputs" or has_segments else "last"
            )
            for target in targets
        ]
        formula = Formula(
            f"{self.formula.name}_backward",
            inputs=tuple(self.specs.values()),
            initials=(),
            outputs=tuple(outputs),
            fields=tuple([field.dtype for field in scan.lift]),
            identity=scan.identity,
            lift=scan.lift,
            start=(),
            combine=scan.combine,
            results=tuple([gradients[target] for target in targets]),
            restarts_itself=self.formula.restarts_itself,
        )
        formula, keys = rewrites.simplified(formula), list(self.specs)
        check_fields(len(formula.fields))
        last_input = Key("inputs", len(self.formula.inputs) - 1)
        order = sorted(keys, key=lambda key: (key == last_input, _ORDER.index(key.kind)))
        formula, kept = rewrites.without_unread_inputs(formula, list(map(keys.index, order)))
        read = [keys[n] for n in kept]
        if read and formula.inputs[-1].indexing == "segment":
            formula = formula._replace(inputs=(*formula.inputs, TensorSpec("bool")))
            read.append(SHAPE)
        return Derived(formula, tuple(read), tuple(targets))


def _holds(formula: Formula, spec: TensorSpec, field: Node) -> bool:
    return formula.may_round or spec.is_exact_for(formula.fields[field.detail[0]])


@functools.lru_cache(maxsize=1024)
def derived(formula: Formula, options: Options) -> Derived:
    derivation = _Derivation(formula, options)
    return (
        derivation.from_total()
        if options.reduce and needs_no_scan(formula)
        else derivation.by_scan()
    )
