"""A formula that does its own masking and restarting.

A kernel starts every segment from one `initial`, and its reductions take no resets. With this, a
line or a segment can start from a carry, and a shard with resets has a total.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..expressions.nodes import (
    FALSE,
    INDEX,
    TRUE,
    Node,
    Nodes,
    apply,
    cast,
    leaf,
    select_each,
    substituted,
)
from .formula import IN_TAIL, SEGMENT, Formula, TensorSpec, segment_ends
from .loops import renumbered


class Flags(NamedTuple):
    """The dtypes of the flags that a call has. They come first among the inputs, in this order."""

    mask: str | None = None
    resets: str | None = None
    # For a line's own carry, the two offsets of its first segment, and those of its last.
    first_begin: str | None = None
    first_end: str | None = None
    last_begin: str | None = None
    last_end: str | None = None


class Segmenting(NamedTuple):
    flags: Flags
    exclusive: bool = False
    reverse: bool = False
    has_offsets: bool = False
    has_tail: bool = False  # there may be one, unless the offsets are those of groups
    # The line begins from the same values as its segments. A restart at its first element is then
    # treated as a kernel treats it, which keeps the bits.
    begins_alike: bool = False


def _start_from_inputs(formula: Formula, specs: list[TensorSpec]) -> Nodes:
    """`formula.start`, with its initial values read from inputs that it appends to `specs`."""
    moved: dict[Node, Node] = {}
    for n, spec in enumerate(formula.initials):
        entry = SEGMENT if spec.indexing == "segment" else None
        moved |= zip(spec.leaves("initial", n), spec.leaves("x", len(specs), entry))
        specs.append(spec)
    return substituted(formula.start, moved)


def segmented(
    formula: Formula,
    options: Segmenting,
    *,
    of_restarts: Formula,
    of_carries: Formula | None = None,
) -> Formula:
    """Restarts begin from `of_restarts.start`, but offsets from `of_carries.start` if given.

    The initial values of both become inputs, after the flags.
    """
    specs = [TensorSpec(flag) for flag in options.flags if flag]
    components = iter([spec.leaves("x", n)[0] for n, spec in enumerate(specs)])
    mask, resets, *bounds = [next(components) if flag else None for flag in options.flags]
    starts_empty, ends_empty = [
        apply("eq", begin, end) if begin and end else None
        for begin, end in (bounds[:2], bounds[2:])
    ]
    restart = _start_from_inputs(of_restarts, specs) or formula.identity
    carried_in = _start_from_inputs(of_carries, specs) if of_carries else restart

    formula = renumbered(formula, "x", range(len(specs), len(specs) + len(formula.inputs)))
    a, b = formula.state("a"), formula.state("b")

    def at(graph: Sequence[Node], earlier: Nodes, later: Nodes = ()) -> Nodes:
        return substituted(graph, dict(zip(a + b, earlier + later)))

    is_first = leaf("is_highest" if options.reverse else "is_lowest", "bool")
    # The state passes through the tail, as through masked elements, but its results do not show it.
    in_tail = IN_TAIL if options.has_tail else FALSE
    is_reset = cast(resets or FALSE, "bool") & ~in_tail
    at_offset = segment_ends(options.reverse)[0] & ~in_tail if options.has_offsets else FALSE
    if starts_empty:  # the first segment continues from the line's carry
        opens_first_segment = is_first
        if options.reverse and options.has_tail and (end := bounds[1]):
            opens_first_segment = apply("eq", cast(leaf("index", INDEX), end.dtype) + 1, end)
        at_offset &= starts_empty | ~opens_first_segment
    restarts, resumes = is_reset | at_offset, at_offset & ~is_reset if of_carries else FALSE

    element = select_each(cast(mask or TRUE, "bool") & ~in_tail, formula.lift, formula.identity)
    if options.begins_alike:
        (spoils,) = at([FALSE if of_restarts.start else formula.defeats_identity], element)
        restarts &= spoils | ~is_first
    in_front = select_each(resumes, carried_in, restart)
    has_front = restarts if of_restarts.start else resumes
    element = select_each(has_front, at(formula.combine, in_front, element), element)

    shown = through = a
    if options.exclusive:
        shown = select_each(restarts, in_front, a)
        through = select_each(restarts, element, at(formula.combine, a, element))
    shown = select_each(in_tail, restart, shown)
    carried_out = select_each(ends_empty or FALSE, restart, through)
    results = [
        at(result, shown if spec.indexing == "own" else carried_out)
        for spec, result in zip(formula.outputs, formula.results)
    ]
    a_restarts, b_restarts = (leaf(letter, "bool", len(a)) for letter in "ab")
    return Formula(
        name=f"{formula.name}_segmented",
        inputs=(*specs, *formula.inputs),
        initials=formula.initials,
        outputs=formula.outputs,
        fields=(*formula.fields, "bool"),
        identity=(*formula.identity, FALSE),
        lift=(*element, restarts),
        start=(*formula.start, FALSE) if formula.start else (),
        combine=(*select_each(b_restarts, b, formula.combine), a_restarts | b_restarts),
        results=tuple(results),
        restarts_itself=options.has_offsets,
    )
