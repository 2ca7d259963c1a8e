"""Formulas made from formulas: narrower ones, and ones that show or take their state."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ..expressions.nodes import (
    FALSE,
    Node,
    cast,
    in_order,
    leaf,
    make,
    number,
    substituted,
)
from ..expressions.storage import nodes_in
from .formula import Formula, computed_in


def _with_fields(formula: Formula, kept: Sequence[int]) -> Formula:
    """Nothing may refer to the others."""

    def picked(items: Sequence[Any]) -> Any:
        return tuple([items[n] for n in kept]) if items else ()

    renumbered = {
        formula.state(letter)[old]: leaf(letter, computed_in(formula.fields[old]), new)
        for letter in "ab"
        for new, old in enumerate(kept)
    }
    by_field = ("fields", "identity", "lift", "start", "combine", "others")
    formula = formula._replace(**{name: picked(getattr(formula, name)) for name in by_field})
    return formula.substituted(renumbered)


def _without_twins(formula: Formula) -> Formula:
    """Fields that always equal a number, or an earlier field, are no longer read.

    It supposes so of all that begin alike, and withdraws what `combine` does not bear out.
    """
    fields, states = range(len(formula.fields)), (formula.state("a"), formula.state("b"))
    origins = list(zip(formula.identity, formula.lift, formula.start or formula.identity))
    constants = {n: o[0] for n, o in enumerate(origins) if len(set(o)) == 1 and o[0].op == "number"}
    kinds: list[object] = list(zip(formula.fields, origins))
    while True:
        firsts: dict[object, int] = {}
        twins = [firsts.setdefault(kinds[n], n) for n in fields]
        supposed = {s[n]: constants.get(n) or s[twins[n]] for s in states for n in fields}
        combined = substituted(formula.combine, supposed)
        still = {n: each for n, each in constants.items() if combined[n] is each}
        kinds = list(zip(twins, combined))
        if still == constants and len(set(kinds)) == len(firsts):
            return formula.substituted(supposed)
        constants = still


def _fields_read(roots: Sequence[Node]) -> set[int]:
    return {node.detail[0] for node in in_order(roots) if node.op in ("a", "b")}


def simplified(formula: Formula) -> Formula:
    """With no more fields than its results need."""
    formula = _without_twins(formula)
    live, found = set[int](), _fields_read(nodes_in(formula.results))
    while found - live:
        live |= found
        found = _fields_read([g[n] for g in (formula.combine, formula.others) if g for n in live])
    if not _fields_read([formula.defeats_identity]) <= live:
        formula = formula._replace(defeats_identity=FALSE)
    return _with_fields(formula, sorted(live))


@functools.lru_cache(maxsize=1024)
def for_kernel(formula: Formula) -> Formula:
    """Without all that only a derivative reads."""

    def value(node: Node, args: list[Node]) -> Node | None:
        if node.op == "excess":
            return number(0, node.dtype)
        return args[0] if node.op in ("stop", "like") else None

    formula = formula._replace(others=(), may_round=False)
    return simplified(formula.rewritten(value))


def without_unread_inputs(
    formula: Formula, order: Sequence[int], at_least: int = 0
) -> tuple[Formula, list[int]]:
    """The rest come in the given order. Also returns their former numbers."""
    read = {node.detail[0] for node in in_order(nodes_in(formula)) if node.op == "x"}
    kept = [n for n in order if n in read] or list(order[len(order) - at_least :])

    def renumbered(node: Node, args: list[Node]) -> Node | None:
        if node.op != "x":
            return None
        return make("x", args, node.dtype, (kept.index(node.detail[0]), node.detail[1]))

    formula = formula._replace(inputs=tuple([formula.inputs[n] for n in kept]))
    return formula.rewritten(renumbered), kept


def with_state_outputs(formula: Formula, fields: Sequence[int]) -> Formula:
    """One more output for each of these fields."""
    state = formula.state("a")
    return formula._replace(
        outputs=formula.outputs + formula.state_ports(fields),
        results=formula.results + tuple([(state[n],) for n in fields]),
    )


def with_outputs(formula: Formula, numbers: Sequence[int]) -> Formula:
    return formula._replace(
        outputs=tuple([formula.outputs[n] for n in numbers]),
        results=tuple([formula.results[n] for n in numbers]),
    )


def of_front(formula: Formula) -> Formula:
    """From the initial values, as its inputs, to the results that stand for them."""
    ports = list(enumerate(formula.initials))
    words = [zip(port.leaves("initial", n), port.leaves("x", n)) for n, port in ports]
    start = substituted(formula.start, {old: new for each in words for old, new in each})
    results = [substituted(each, dict(zip(formula.state("a"), start))) for each in formula.results]
    name, inputs = f"{formula.name}_front", formula.initials
    return Formula(name, inputs, (), formula.outputs, (), (), (), (), (), tuple(results))


def giving_states(formula: Formula) -> Formula:
    """Its outputs are its fields."""
    return with_state_outputs(with_outputs(formula, ()), range(len(formula.fields)))


def _state_from(formula: Formula, op: str) -> tuple[Node, ...]:
    ports, state = formula.state_ports(range(len(formula.fields))), formula.state("a")
    return tuple([cast(port.leaves(op, n)[0], state[n].dtype) for n, port in enumerate(ports)])


def taking_states(formula: Formula) -> Formula:
    """Its inputs are its fields. Its results must not read the inputs."""
    ports = formula.state_ports(range(len(formula.fields)))
    return formula._replace(inputs=ports, lift=_state_from(formula, "x"))


def starting_from_state(formula: Formula) -> Formula:
    """Its initial values are its fields."""
    ports = formula.state_ports(range(len(formula.fields)))
    return formula._replace(initials=ports, start=_state_from(formula, "initial"))
