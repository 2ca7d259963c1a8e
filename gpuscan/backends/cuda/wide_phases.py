"""Splits a wide loop's step by what each part depends on.

Several threads share a line, and each would repeat the step's scalar work. So what needs no state
is *prepared* before a tile's steps, and what feeds no state is *concluded* after them. In those two
phases the threads share the positions, and not the entries. A reduction that only the last phase
reads is *deferred* to it, and so takes no shuffles.
"""

from __future__ import annotations

import collections
import functools
from typing import Any, NamedTuple

from ...expressions import printer
from ...expressions.nodes import Node, Nodes, topological_order
from ...expressions.operations import OPERATIONS
from ...expressions.storage import nodes_in
from ...operators import Formula
from ...operators.loops import EVERY_STEP, FINAL, outputs_with, wide_nodes
from ..loop_code import Function, statements_of


class Phases(NamedTuple):
    serial: Nodes  # all that each step works out in its turn
    prepared: Nodes = ()  # what the first phase hands to the steps
    deferred: Nodes = ()  # what the steps hand to the last phase
    late_outputs: tuple[int, ...] = ()  # those that the last phase writes
    # Scalar fields that only add up a term from each step, such as a constant's gradient. The last
    # phase adds those terms, in the same order.
    terms: tuple[tuple[int, Node], ...] = ()


def _reducer(node: Node) -> str | None:
    return OPERATIONS[node.op].reducer


def _terms(formula: Formula) -> dict[int, Node]:
    """By field. They have one dtype."""
    body = formula.body
    assert body is not None
    results = [r for spec, r in zip(formula.outputs, formula.results) if spec.indexing not in FINAL]
    roots = nodes_in((body.step, *results))
    uses = collections.Counter(roots)
    uses.update(arg for node in topological_order(roots) for arg in node.args)
    found: dict[int, Node] = {}
    for n, (field, step) in enumerate(zip(formula.state("a"), body.step)):
        adds = step.op == "add_gradients" and step.args[0] is field and formula.start[n].value == 0
        is_alike = all(term.dtype == step.dtype for term in found.values())
        if adds and is_alike and not body.wide_fields[n] and uses[field] == uses[step] == 1:
            found[n] = step.args[1]
    return found


@functools.lru_cache(maxsize=256)
def unsplit(formula: Formula) -> Phases:
    assert formula.body is not None
    results = [formula.results[n] for n in outputs_with(formula, EVERY_STEP)]
    roots = nodes_in((formula.body.step, formula.body.replay, *results))
    return Phases(serial=tuple(topological_order(roots)))


@functools.lru_cache(maxsize=256)
def split(formula: Formula, constant_inputs: frozenset[int]) -> Phases:
    body, wide, terms = formula.body, wide_nodes(formula), _terms(formula)
    assert body is not None
    nodes = unsplit(formula).serial
    ordered, varying = set[Node](), set[Node]()  # they need the state or the wide dim; a position
    for node in nodes:
        if node in wide or node.op in ("a", "b") or _reducer(node) or ordered & set(node.args):
            ordered.add(node)
        is_read = node.op == "x" and node.detail[0] not in constant_inputs
        if is_read or node.op in ("index", "is_in_tail") or varying & set(node.args):
            varying.add(node)

    written = outputs_with(formula, EVERY_STEP)
    late_outputs = tuple([n for n in written if not formula.outputs[n].is_wide])
    roots = [node for n, node in enumerate(body.step) if n not in terms] + list(body.replay)
    roots += [node for n in written if n not in late_outputs for node in formula.results[n]]
    roots += [node.args[0] for node in nodes if _reducer(node)]
    early = varying - ordered
    serial = topological_order(roots, early)

    handed = ordered & set(serial) | {n for n in nodes if _reducer(n) or n.op in ("a", "b")}
    late = nodes_in((*[formula.results[n] for n in late_outputs], *terms.values()))
    return Phases(
        serial=tuple(serial),
        prepared=tuple(
            sorted([node for node in serial if node in early], key=size_of, reverse=True)
        ),
        deferred=tuple([node for node in topological_order(late, handed) if node in handed]),
        late_outputs=late_outputs,
        terms=tuple(terms.items()),
    )


def size_of(node: Node) -> int:
    """In bytes, or a little more."""
    return 8 if node.dtype.endswith("64") else 4


def prepared_bytes(phases: Phases) -> int:
    """Of one position's values. A thread reads them in as few instructions as it can."""
    size = sum(map(size_of, phases.prepared))
    return size if size <= 8 else -(-size // 16) * 16


def parameters(formula: Formula, phases: Phases) -> dict[str, Any]:
    """For `wide_loop.cu.j2`. Some take the place of `loop_code`'s."""
    body, wide, terms = formula.body, wide_nodes(formula), dict(phases.terms)
    assert body is not None
    prepared = {node: f"lines.prepared.field{n}" for n, node in enumerate(phases.prepared)}
    replayed = {
        node: f"accessor[lines.replayed_next.field{n}]"
        for n, node in enumerate(body.replay)
        if node.args and node in wide
    }
    step = Function(formula, prepared | replayed, speculates=True)
    step.setting("state", [p for p in enumerate(body.step) if p[0] not in terms], body.wide_fields)
    step.writing([n for n in outputs_with(formula, EVERY_STEP) if n not in phases.late_outputs])
    deferred = []
    for n, node in enumerate(phases.deferred):
        reducer = None if node in phases.serial else _reducer(node)
        step.passing(f"defer<Deferred{n}>", node.args[0] if reducer else node, bool(reducer))
        deferred.append({"type": printer.cxx_type(node.dtype), "reducer": reducer or "void"})

    def setting_scalars(function: Function, nodes: Nodes) -> Function:
        return function.setting("next", enumerate(nodes), [False] * len(nodes))

    handed = {
        node: f"lines.template deferred<Deferred{n}>()" for n, node in enumerate(phases.deferred)
    }
    totals = {
        formula.state("a")[field]: f"lines.totals().field{n}" for n, field in enumerate(terms)
    }
    conclude = Function(formula, handed, speculates=True).writing(phases.late_outputs)
    functions = {
        "prepare": setting_scalars(Function(formula), phases.prepared),
        "replay": Function(formula, prepared).setting(
            "next", enumerate(body.replay), body.wide_replayed
        ),
        "step": step,
        "conclude": setting_scalars(conclude.watching(terms.values()), tuple(terms.values())),
        "finish": Function(formula, totals).writing(outputs_with(formula, FINAL)),
    }
    return {
        **statements_of(functions),
        "prepared": [printer.cxx_type(node.dtype) for node in phases.prepared],
        "prepared_alignment": min(max(prepared_bytes(phases), 4), 16),
        "deferred": deferred,
        "terms": [printer.cxx_type(node.dtype) for node in terms.values()],
        "speculates": any(node.op == "mul_zero_wins" for node in unsplit(formula).serial),
    }
