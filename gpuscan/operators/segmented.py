"""A formula that does its own masking and restarting, from flags among its inputs.

A kernel puts one `initial` in front of every segment, and its reductions take no resets. This lets
a line's front differ from its segments', and a segmented span be totalled like any other.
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
from .formula import Formula, Port, computed_in


class Flags(NamedTuple):
    """The dtypes of those that a call has. They come first among the inputs, in this order."""

    mask: str | None = None
    resets: str | None = None
    marks: str | None = None  # 1 where offsets begin a segment, and more if they are bad
    ends_empty: str | None = None  # one flag: the offsets' last segment has no elements


def _either(condition: Node, yes: Sequence[Node], no: Sequence[Node]) -> Nodes:
    return tuple([select(condition, *each) for each in zip(yes, no)])


def _poisoned(word: Node, port: Port, is_bad: Node) -> Node:
    """As by a kernel that is given bad offsets. A product poisons the gradient too."""
    if is_bad is FALSE:
        return word
    word = cast(word, computed_in(port.dtype))
    if word.dtype in FLOATS:
        return word * select(is_bad, number(math.nan, word.dtype), 1)
    lowest, highest = dtypes.integer_range(port.torch_dtype)
    return select(is_bad, lowest or highest // 2 + 1, word)


def segmented(
    formula: Formula,
    flags: Flags,
    fresh: Formula,
    exclusive: bool = False,
    first: str | None = None,
) -> Formula:
    """Segments begin from `fresh.start`. Its initial values become inputs, after the flags.

    If the line itself begins from those too, `first` names the leaf that marks its first element.
    A reset there is then treated as a kernel treats it, which keeps the bits.
    """
    ports = [Port(each) for each in flags if each]
    words = iter([port.leaves("x", n)[0] for n, port in enumerate(ports)])
    mask, resets, marks, ends_empty = [next(words) if each else None for each in flags]
    moved: dict[Node, Node] = {}
    for n, port in enumerate(fresh.initials):
        moved |= zip(port.leaves("initial", n), port.leaves("x", len(ports)))
        ports.append(port)
    restart = substituted(fresh.start, moved) or formula.identity

    def renumbered(node: Node, args: list[Node]) -> Node | None:
        if node.op != "x":
            return None
        return make("x", args, node.dtype, (len(ports) + node.detail[0], node.detail[1]))

    formula = formula.rewritten(renumbered)
    a, b = formula.state("a"), formula.state("b")

    def at(graph: Sequence[Node], earlier: Nodes, later: Nodes = ()) -> Nodes:
        return substituted(graph, dict(zip(a + b, earlier + later)))

    element = _either(cast(mask or TRUE, "bool"), formula.lift, formula.identity)
    restarts = cast(resets or FALSE, "bool") | cast(marks or FALSE, "bool")
    if first:
        (spoils,) = at([FALSE if fresh.start else formula.defeats_identity], element)
        restarts &= spoils | ~leaf(first, "bool")
    if fresh.start:
        element = _either(restarts, at(formula.combine, restart, element), element)

    shown = through = a
    if exclusive:
        shown = _either(restarts, restart, a)
        through = _either(restarts, element, at(formula.combine, a, element))
    carried = _either(ends_empty or FALSE, restart, through)
    is_bad = apply("lt", 1, marks) if marks else FALSE
    results = [
        [_poisoned(w, port, is_bad) for w in at(each, carried if port.reach == "last" else shown)]
        for port, each in zip(formula.outputs, formula.results)
    ]
    a_restarts, b_restarts = (leaf(letter, "bool", len(a)) for letter in "ab")
    return Formula(
        f"{formula.name}_segmented",
        (*ports, *formula.inputs),
        formula.initials,
        formula.outputs,
        (*formula.fields, "bool"),
        identity=(*formula.identity, FALSE),
        lift=(*element, restarts),
        start=(*formula.start, FALSE) if formula.start else (),
        combine=(*_either(b_restarts, b, formula.combine), a_restarts | b_restarts),
        results=tuple(map(tuple, results)),
    )
