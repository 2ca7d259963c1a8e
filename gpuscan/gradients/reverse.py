"""Reverse mode: derives the operator that computes a call's vector-Jacobian product (VJP).

For a scan it is one exclusive scan in the other direction, which `backward_scan.py` describes. A
reduction is treated as a scan whose last result alone has a cotangent, unless each element's
gradient follows from that element and the total.

For a transform it is another transform, which sums what the results send back to the total. Each
element's gradient then has two terms: through its own result, and through the total.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from ..expressions.derivatives import add_gradients, vjp
from ..expressions.nodes import (
    FALSE,
    FLOATS,
    Node,
    Nodes,
    apply,
    cast,
    leaf,
    number,
    select_each,
    substituted,
)
from ..operators import Formula, TensorSpec, rewrites
from ..operators.formula import IN_TAIL, IS_KEPT, SEGMENT, Indexing, segment_ends
from .backward_scan import BackwardScan, Step, backward_scan, check_fields, cotangent_leaves

# The order of the derived operator's inputs. The forward call's last input stays the last.
_ORDER = ("mask", "resets", "initial", "inputs", "field", "result", "grad")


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
    transform: bool = False
    reverse: bool = False
    exclusive: bool = False
    include_initial: bool = False
    mask: str | None = None  # its dtype
    resets: str | None = None
    has_offsets: bool = False


class Derived(NamedTuple):
    formula: Formula
    keys: tuple[Key, ...]  # of its inputs
    # Whose gradients its outputs are. "grad" stands for a field of a transform's total.
    targets: tuple[Key, ...]
    is_transform: bool = False

    def is_copy(self) -> bool:
        formula = self.formula
        is_alike = formula.inputs == formula.outputs and len(formula.inputs) == 1
        return is_alike and formula.results == (formula.input_components(0),)


def needs_no_scan(formula: Formula) -> bool:
    """Whether a reduction's VJP is elementwise."""
    parts = zip(formula.combine, formula.state("a"), formula.state("b"))
    is_a_sum = all(
        both.op in ("add", "add_gradients") and {*both.args} == {a, b}
        for both, a, b in parts
        if both.dtype in FLOATS
    )
    return is_a_sum or bool(formula.others)


class _Derivation:
    def __init__(self, formula: Formula, options: Options) -> None:
        self.formula, self.options = formula, options
        self.specs = {Key("inputs", n): spec for n, spec in enumerate(formula.inputs)}
        self.state = formula.state("a")
        self.inputs = [formula.input_components(n) for n in range(len(formula.inputs))]
        self.in_tail = IN_TAIL if options.has_offsets else FALSE
        is_kept = IS_KEPT  # a derived transform has the same mask, and a derived scan reads it
        if not options.transform:
            is_kept = (self._flag("mask", options.mask) if options.mask else ~FALSE) & ~self.in_tail
        self.element = select_each(is_kept, formula.lift, formula.identity)

    def _read(self, key: Key, spec: TensorSpec) -> Nodes:
        segment = SEGMENT if spec.indexing == "segment" else None
        self.specs.setdefault(key, spec)
        return spec.leaves("x", list(self.specs).index(key), segment)

    def _flag(self, kind: str, dtype: str) -> Node:
        return cast(self._read(Key(kind), TensorSpec(dtype))[0], "bool")

    def _stored_state(self, indexing: Indexing) -> Nodes:
        """The saved state: read from the results where they hold it exactly, else from a field."""
        formula, found = self.formula, {}
        holders = ("segment", "last") if self.options.transform else ("own",)
        for n, (spec, components) in enumerate(zip(formula.outputs, formula.results)):
            for component, node in enumerate(components):
                if node in self.state and spec.indexing in holders and _holds(formula, spec, node):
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
                ends_segment = segment_ends(self.options.reverse)[1] & ~IN_TAIL
                grads = select_each(ends_segment, grads, [0] * len(grads))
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

    def _through_total(self, of_total: Nodes, total: Nodes) -> list[tuple[Node, Node]]:
        """An element's state with its cotangent, from that of a total that it is part of."""
        formula, element = self.formula, self.formula.state("b")
        of_element = vjp(zip(formula.combine, cotangent_leaves(self.state)), element)
        others = substituted(
            formula.others or self.state, dict(zip(self.state + element, total + formula.lift))
        )
        placeholders = self.state + element + cotangent_leaves(self.state)
        known = zip(placeholders, others + formula.lift + of_total)
        return list(zip(self.element, substituted(of_element, dict(known))))

    def from_total(self) -> Derived:
        indexing = self._indexing_of_totals()
        of_total = vjp(self._seeds(self.state, indexing, ~FALSE), self.state)
        total = self._stored_state(indexing)
        of_total = substituted(of_total, dict(zip(self.state, total)))
        gradients = self._of_inputs(self._through_total(of_total, total))
        return self._finished(BackwardScan(), gradients, is_transform=self.options.has_offsets)

    def by_transform(self) -> Derived:
        formula, state, indexing = self.formula, self.state, self._indexing_of_totals()
        own: list[tuple[Node, Node]] = []
        of_saved: list[tuple[Node, Node]] = []
        for n in self.options.given:
            spec = formula.outputs[n]
            grads = self._read(
                Key("grad", n),
                spec._replace(indexing=indexing) if spec.indexing == "last" else spec,
            )
            (own if spec.indexing == "own" else of_saved).extend(zip(formula.results[n], grads))

        # From here on the state's leaves stand for the sums, and the total is read from memory.
        total = self._stored_state(indexing)
        at_total = dict(zip(state, total))
        sums = BackwardScan(
            identity=tuple([number(0, field.dtype) for field in state]),
            lift=substituted(vjp(own, state), at_total),
            combine=tuple(map(add_gradients, state, formula.state("b"))),
        )
        gradients = {key: substituted(g, at_total) for key, g in self._of_inputs(own).items()}
        if needs_no_scan(formula):
            of_total = tuple(map(add_gradients, state, vjp(of_saved, state)))
            for key, term in self._of_inputs(self._through_total(of_total, total)).items():
                gradients[key] = tuple(map(add_gradients, gradients[key], term))
        else:
            floats = [n for n, field in enumerate(state) if field.dtype in FLOATS]
            gradients |= {Key("grad", n): (state[n],) for n in floats}
        return self._finished(sums, gradients, is_transform=True)

    def _indexing_of_totals(self) -> Indexing:
        has_totals = self.options.reduce or self.options.transform
        return "segment" if has_totals and self.options.has_offsets else "own"

    def by_scan(self) -> Derived:
        formula, options, state = self.formula, self.options, self.state
        ends = leaf("is_lowest", "bool"), leaf("is_highest", "bool")
        is_first, is_last = ends[::-1] if options.reverse else ends
        is_reset = self._flag("resets", options.resets) if options.resets else FALSE
        starts = is_first | is_reset | self.in_tail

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

    def _output_for(self, target: Key) -> TensorSpec:
        if target.kind == "grad":
            indexing: Indexing = "segment" if self.options.has_offsets else "last"
            return TensorSpec(self.state[target.number].dtype, indexing=indexing)
        is_own = target.kind == "inputs" or self.options.resets or self.options.has_offsets
        return self.specs[target]._replace(indexing="own" if is_own else "last")

    def _finished(
        self, scan: BackwardScan, gradients: dict[Key, Nodes], is_transform: bool = False
    ) -> Derived:
        targets = sorted(gradients, key=lambda key: _ORDER.index(key.kind))
        formula = Formula(
            f"{self.formula.name}_backward",
            inputs=tuple(self.specs.values()),
            initials=(),
            outputs=tuple(map(self._output_for, targets)),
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
        # One that reads nothing is zero, and need not run unless it has totals to give.
        if formula.inputs[-1].indexing == "segment" if read else self.options.transform:
            formula = formula._replace(inputs=(*formula.inputs, TensorSpec("bool")))
            read.append(SHAPE)
        return Derived(formula, tuple(read), tuple(targets), is_transform)


def _holds(formula: Formula, spec: TensorSpec, field: Node) -> bool:
    return formula.may_round or spec.is_exact_for(formula.fields[field.detail[0]])


@functools.lru_cache(maxsize=1024)
def derived(formula: Formula, options: Options) -> Derived:
    derivation = _Derivation(formula, options)
    if options.transform:
        return derivation.by_transform()
    return (
        derivation.from_total()
        if options.reduce and needs_no_scan(formula)
        else derivation.by_scan()
    )
