"""Formulas made from formulas: with a smaller state, or with the state as inputs or outputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from ..expressions.nodes import (
    FALSE,
    INDEX,
    Node,
    Nodes,
    apply,
    cast,
    leaf,
    number,
    substituted,
    topological_order,
)
from ..expressions.operations import OPERATIONS
from ..expressions.storage import nodes_in
from . import loops
from .formula import Formula


def _with_fields(formula: Formula, kept: Sequence[int]) -> Formula:
    """With only these fields of the state. Nothing may refer to the others."""

    def picked(items: Sequence[Any]) -> Any:
        return tuple([items[n] for n in kept]) if items else ()

    renumbered = {
        state[old]: leaf(state[old].op, state[old].dtype, new)
        for state in (formula.state("a"), formula.state("b"))
        for new, old in enumerate(kept)
    }
    by_field = ("fields", "identity", "lift", "start", "combine", "others")
    formula = formula._replace(**{name: picked(getattr(formula, name)) for name in by_field})
    return formula.substituted(renumbered)


def _with_equal_fields_merged(formula: Formula) -> Formula:
    """Replaces each field that always equals a constant, or an earlier field, by that.

    Optimistic value numbering: assume that fields which begin equal stay equal, then split the
    classes by what `combine` makes of them until they are stable.
    """
    fields, states = range(len(formula.fields)), (formula.state("a"), formula.state("b"))
    origins = list(zip(formula.identity, formula.lift, formula.start or formula.identity))
    constants = {n: o[0] for n, o in enumerate(origins) if len(set(o)) == 1 and o[0].op == "number"}
    classes: list[object] = list(zip(formula.fields, origins))
    while True:
        first_of_class: dict[object, int] = {}
        first_equal = [first_of_class.setdefault(classes[n], n) for n in fields]
        assumed = {s[n]: constants.get(n) or s[first_equal[n]] for s in states for n in fields}
        combined = substituted(formula.combine, assumed)
        still_constant = {
            n: constant for n, constant in constants.items() if combined[n] is constant
        }
        classes = list(zip(first_equal, combined))
        if still_constant == constants and len(set(classes)) == len(first_of_class):
            return formula.substituted(assumed)
        constants = still_constant


def _fields_read(roots: Sequence[Node]) -> set[int]:
    return {node.detail[0] for node in topological_order(roots) if node.op in ("a", "b")}


def simplified(formula: Formula) -> Formula:
    """With no more fields than its results need."""
    formula = _with_equal_fields_merged(formula)
    live, found = set[int](), _fields_read(nodes_in(formula.results))
    while found - live:
        live |= found
        found = _fields_read([g[n] for g in (formula.combine, formula.others) if g for n in live])
    if not _fields_read([formula.defeats_identity]) <= live:
        formula = formula._replace(defeats_identity=FALSE)
    return _with_fields(formula, sorted(live))


@functools.lru_cache(maxsize=1024)
def for_kernel(formula: Formula, scalars: int) -> Formula:
    """Without all that only a derivative reads. Any scalar after the first `scalars` is NaN."""

    def value(node: Node, args: list[Node]) -> Node | None:
        if node.op == "scalar" and node.detail[0] >= scalars:
            return number(math.nan, node.dtype)
        plain_value = OPERATIONS[node.op].value
        return plain_value(*args) if plain_value else None

    formula = formula._replace(others=(), may_round=False)
    return (loops.pruned if formula.body else simplified)(formula.rewritten(value))


@functools.lru_cache(maxsize=1024)
def with_counts_as_length(formula: Formula) -> Formula:
    """For a reduction of whole lines: a field that only counts elements ends as the length."""
    a, b, lengths = formula.state("a"), formula.state("b"), {}
    for n, field in enumerate(formula.fields):
        if field in (INDEX, "int64"):
            counting = number(0, field), number(1, field), apply("add", a[n], b[n])
            if (formula.identity[n], formula.lift[n], formula.combine[n]) == counting:
                lengths[a[n]] = cast(leaf("index", INDEX), field)
    results = tuple([substituted(result, lengths) for result in formula.results])
    return simplified(formula._replace(results=results)) if lengths else formula


def without_unread_inputs(
    formula: Formula, order: Sequence[int], at_least: int = 0
) -> tuple[Formula, list[int]]:
    """The rest come in the given order. Also returns their former numbers."""
    read = loops.numbers_read("x", nodes_in(formula))
    kept = [n for n in order if n in read] or list(order[len(order) - at_least :])
    new_numbers = loops.places_among(kept, len(formula.inputs))
    formula = formula._replace(inputs=tuple([formula.inputs[n] for n in kept]))
    return loops.renumbered(formula, "x", new_numbers), kept


def with_state_outputs(formula: Formula, fields: Sequence[int]) -> Formula:
    """One more output for each of these fields."""
    state = formula.state("a")
    return formula._replace(
        outputs=formula.outputs + formula.state_specs(fields),
        results=formula.results + tuple([(state[n],) for n in fields]),
    )


def with_outputs(formula: Formula, numbers: Sequence[int]) -> Formula:
    return formula._replace(
        outputs=tuple([formula.outputs[n] for n in numbers]),
        results=tuple([formula.results[n] for n in numbers]),
    )


def _start_from_inputs(formula: Formula, first: int) -> Nodes:
    """`formula.start`, with its initial values read from the inputs, from this one on."""
    moved: dict[Node, Node] = {}
    for n, spec in enumerate(formula.initials):
        moved |= zip(spec.leaves("initial", n), spec.leaves("x", first + n))
    return substituted(formula.start, moved)


def of_initial_values(formula: Formula) -> Formula:
    """From the initial values, as its inputs, to the results that stand for them."""
    start = _start_from_inputs(formula, 0)
    results = [
        substituted(result, dict(zip(formula.state("a"), start))) for result in formula.results
    ]
    name, inputs = f"{formula.name}_front", formula.initials
    return Formula(name, inputs, outputs=formula.outputs, results=tuple(results))


def _as_carry(formula: Formula, state: Nodes) -> tuple[Nodes, ...]:
    """The formula must return a carry, which is its last results."""
    known = dict(zip(formula.state("a"), state))
    return tuple([substituted(part, known) for part in formula.results[-len(formula.initials) :]])


def lifting_to_carries(formula: Formula) -> Formula:
    """From each element to its state and then the identity, both in the form of a carry."""
    results = _as_carry(formula, formula.lift) + _as_carry(formula, formula.identity)
    return Formula("lift", formula.inputs, outputs=formula.initials * 2, results=results)


def combining_carries(formula: Formula) -> Formula:
    """Its inputs are two carries, and its outputs the carry that `combine` makes of them."""
    specs = formula.initials
    a, b = (_start_from_inputs(formula, first) for first in (0, len(specs)))
    total = substituted(formula.combine, dict(zip(formula.state("a") + formula.state("b"), a + b)))
    return Formula("combine", specs * 2, outputs=specs, results=_as_carry(formula, total))


def giving_states(formula: Formula) -> Formula:
    """Its outputs are its fields."""
    return with_state_outputs(with_outputs(formula, ()), range(len(formula.fields)))


def _state_from(formula: Formula, op: str) -> tuple[Node, ...]:
    specs, state = formula.state_specs(range(len(formula.fields))), formula.state("a")
    return tuple([cast(spec.leaves(op, n)[0], state[n].dtype) for n, spec in enumerate(specs)])


def taking_states(formula: Formula) -> Formula:
    """Its inputs are its fields. Its results must not read the inputs."""
    specs = formula.state_specs(range(len(formula.fields)))
    return formula._replace(inputs=specs, lift=_state_from(formula, "x"))


def starting_from_state(formula: Formula) -> Formula:
    """Its initial values are its fields."""
    specs = formula.state_specs(range(len(formula.fields)))
    return formula._replace(initials=specs, start=_state_from(formula, "initial"))
