"""Formulas for `transform`, whose results are from each element and its line's or segment's total.

Such a formula may also have *totals* among its outputs, which a gradient saves. They depend on the
state alone, and are indexed by "segment", or without offsets by "last".
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ..expressions.nodes import INDEX, Node, Nodes, cast, select_each, topological_order
from ..expressions.storage import nodes_in
from . import loops, rewrites
from .formula import IS_KEPT, SEGMENT, Formula, TensorSpec

# The leaves that are the same for all the elements of a segment.
_SHARED_LEAVES = ("number", "a", "scalar", "segment")


@functools.lru_cache(maxsize=1024)
def with_masked_results(formula: Formula, value: float) -> Formula:
    """An element that the mask drops, or that lies in the tail, gives `value`."""
    results = [select_each(IS_KEPT, result, [value] * len(result)) for result in formula.results]
    return formula._replace(results=tuple(results))


def totals_of(formula: Formula) -> list[int]:
    return loops.outputs_with(formula, ("segment", "last"))


def is_elementwise(formula: Formula) -> bool:
    """Whether it needs no total. It may still look tables up by segment."""
    return not formula.fields and not totals_of(formula)


def with_totals(formula: Formula, fields: Sequence[int], has_offsets: bool) -> Formula:
    """One more output for each of these fields."""
    count, formula = len(formula.outputs), rewrites.with_state_outputs(formula, fields)
    totals = [
        spec._replace(indexing="segment" if has_offsets else "last")
        for spec in formula.outputs[count:]
    ]
    return formula._replace(outputs=(*formula.outputs[:count], *totals))


def _own_results(formula: Formula) -> list[Node]:
    return nodes_in(tuple([formula.results[n] for n in loops.outputs_with(formula, ("own",))]))


@functools.lru_cache(maxsize=1024)
def summary_of(formula: Formula, with_tables: bool = True) -> Nodes:
    """The largest parts of the results that are the same for a whole segment, such as 1 / total.

    Unless `with_tables`, a look-up by segment does not count as such.
    """
    roots, shared = _own_results(formula), set[Node]()
    nodes = topological_order(roots)
    for node in nodes:
        is_shared_leaf = node.op in _SHARED_LEAVES and (with_tables or node is not SEGMENT)
        if shared.issuperset(node.args) and (node.args or is_shared_leaf):
            shared.add(node)
    used = {arg for node in nodes if node not in shared for arg in node.args} | set(roots)
    return tuple([node for node in nodes if node in shared & used and node.op != "number"])


def in_two_passes(formula: Formula, has_offsets: bool) -> tuple[Formula, Formula]:
    """A reduction that gives the totals and then the summary, and a transform with no state.

    The transform's inputs are the summary, followed by the formula's own.
    """
    summary, totals = summary_of(formula, with_tables=False), totals_of(formula)
    specs = [TensorSpec("int64" if node.dtype == INDEX else node.dtype) for node in summary]
    reduction = formula._replace(
        name=f"{formula.name}_totals",
        outputs=(*[formula.outputs[n]._replace(indexing="own") for n in totals], *specs),
        results=(*[formula.results[n] for n in totals], *[(node,) for node in summary]),
    )

    count, own = len(formula.inputs), loops.outputs_with(formula, ("own",))
    tables = [spec._replace(indexing="segment") if has_offsets else spec for spec in specs]
    read = {
        node: cast(spec.leaves("x", count + n, SEGMENT if has_offsets else None)[0], node.dtype)
        for n, (node, spec) in enumerate(zip(summary, tables))
    }
    finishing = Formula(
        name=formula.name,
        inputs=(*tables, *formula.inputs),
        outputs=tuple([formula.outputs[n] for n in own]),
        results=tuple([formula.results[n] for n in own]),
    ).substituted(read)
    places = [*range(len(tables), len(tables) + count), *range(len(tables))]
    return reduction, loops.renumbered(finishing, "x", places)
