"""A formula that does its own masking and restarting, from flags among its inputs.

A kernel starts every segment from one `initial`, and its reductions take no resets. With this, a
line can start from another value than its segments, and a shard with resets has a total.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from .. import dtypes
from ..expressions.nodes import (
    FALSE,
    FLOATS,
    TRUE,
    Node,
    Nodes,
    apply,
    cast,
    leaf,
    make,
    number,
    select,
    substituted,
)
from .formula import Formula, TensorSpec, computed_in


class Flags(NamedTuple):
    """The dtypes of the flags that a call has. They come first among the inputs, in this order."""

    mask: str | None = None
    resets: str | None = None
    starts: str | None = None  # 1 where offsets begin a segment, and more if they are bad
    ends_empty: str | None = None  # one flag: the offsets' last segment has no elements


def _selected(condition: Node, yes: Sequence[Node], no: Sequence[Node]) -> Nodes:
    return tuple([select(condition, *pair) for pair in zip(yes, no)])


def _poisoned(component: Node, spec: TensorSpec, is_bad: Node) -> Node:
    """What a kernel writes for bad offsets. Multiplying by NaN makes the gradient NaN too."""
    if is_bad is FALSE:
        return component
    component = cast(component, computed_in(spec.dtype))
    if component.dtype in FLOATS:
        return component * select(is_bad, number(math.nan, component.dtype), 1)
    return select(is_bad, dtypes.invalid_value(spec.torch_dtype), component)


def segmented(
    formula: Formula,
    flags: Flags,
    of_segments: Formula,
    *,
    exclusive: bool = False,
    first: str | None = None,
) -> Formula:
    """Segments begin from `of_segments.start`. Its initial values become inputs, after the flags.

    If the line itself begins from those too, `first` names the leaf that marks its first element.
    A reset there is then treated as a kernel treats it, which keeps the bits.
    """
    specs = [TensorSpec(flag) for flag in flags if flag]
    components = iter([spec.leaves("x", n)[0] for n, spec in enumerate(specs)])
    mask, resets, starts, ends_empty = [next(components) if flag else None for flag in flags]
    moved: dict[Node, Node] = {}
    for n, spec in enumerate(of_segments.initials):
        moved |= zip(spec.leaves("initial", n), spec.leaves("x", len(specs)))
        specs.append(spec)
    restart = substituted(of_segments.start, moved) or formula.identity

    def renumbered(node: Node, args: list[Node]) -> Node | None:
        if node.op != "x":
            return None
        return make("x", args, node.dtype, (len(specs) + node.detail[0], node.detail[1]))

    formula = formula.rewritten(renumbered)
    a, b = formula.state("a"), formula.state("b")

    def at(graph: Sequence[Node], earlier: Nodes, later: Nodes = ()) -> Nodes:
        return substituted(graph, dict(zip(a + b, earlier + later)))

    element = _selected(cast(mask or TRUE, "bool"), formula.lift, formula.identity)
    restarts = cast(resets or FALSE, "bool") | cast(starts or FALSE, "bool")
    if first:
        (spoils,) = at([FALSE if of_segments.start else formula.defeats_identity], element)
        restarts &= spoils | ~leaf(first, "bool")
    if of_segments.start:
        element = _selected(restarts, at(formula.combine, restart, element), element)

    shown = through = a
    if exclusive:
        shown = _selected(restarts, restart, a)
        through = _selected(restarts, element, at(formula.combine, a, element))
    carried = _selected(ends_empty or FALSE, restart, through)
    is_bad = apply("lt", 1, starts) if starts else FALSE
    results = [
        [
            _poisoned(w, spec, is_bad)
            for w in at(result, carried if spec.indexing == "last" else shown)
        ]
        for spec, result in zip(formula.outputs, formula.results)
    ]
    a_restarts, b_restarts = (leaf(letter, "bool", len(a)) for letter in "ab")
    return Formula(
        f"{formula.name}_segmented",
        (*specs, *formula.inputs),
        formula.initials,
        formula.outputs,
        (*formula.fields, "bool"),
        identity=(*formula.identity, FALSE),
        lift=(*element, restarts),
        start=(*formula.start, FALSE) if formula.start else (),
        combine=(*_selected(b_restarts, b, formula.combine), a_restarts | b_restarts),
        results=tuple(map(tuple, results)),
    )
