"""Formulas that run in order, from a `Loop` or from an operator.

Masks, resets and carries all become part of the formula, so a loop's kernels know only of offsets.
"""

from __future__ import annotations

import functools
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
    make,
    select_each,
    substituted,
    topological_order,
)
from ..expressions.operations import OPERATIONS
from ..expressions.storage import nodes_in
from .formula import IN_TAIL, Body, Formula, Indexing, TensorSpec, computed_in

FINAL = ("line", "segment")  # outputs with these are written once, after the last step
EVERY_STEP = ("own", "partial_sum")


class LoopOptions(NamedTuple):
    """All about a call, apart from its dtypes, that its formula depends on."""

    mask: str | None  # its dtype
    resets: str | None
    order: str | None  # with groups, if the operator reads positions
    has_offsets: bool
    reverse: bool
    exclusive: bool
    initial: tuple[Indexing, ...]  # "line" or "segment" for each part, if it is given
    carry: tuple[Indexing, ...]
    last_state: Indexing  # that of the outputs that hold it


def in_first_and_last_segment(reverse: bool) -> tuple[Node, Node]:
    """Whether a segment is its line's first, and its last, in the direction of the loop."""
    lowest, highest = leaf("in_lowest_segment", "bool"), leaf("in_highest_segment", "bool")
    return (highest, lowest) if reverse else (lowest, highest)


def outputs_with(formula: Formula, indexings: Sequence[str]) -> list[int]:
    return [n for n, spec in enumerate(formula.outputs) if spec.indexing in indexings]


@functools.lru_cache(maxsize=256)
def wide_nodes(formula: Formula) -> frozenset[Node]:
    """Those of a kernel's formula, which broadcasts a scalar wherever it meets a wide value."""
    assert formula.body is not None
    sources = {
        "a": formula.body.wide_fields,
        "b": formula.body.wide_replayed,
        "x": [spec.is_wide for spec in formula.inputs],
        "initial": [spec.is_wide for spec in formula.initials],
    }
    wide: set[Node] = set()
    for node in topological_order(nodes_in(formula)):
        is_wide_leaf = (
            sources[node.op][node.detail[0]] if node.op in sources else node.op == "table"
        )
        if is_wide_leaf or not (wide.isdisjoint(node.args) or OPERATIONS[node.op].reducer):
            wide.add(node)
    return frozenset(wide)


def renumbered(formula: Formula, op: str, numbers: Sequence[int | None]) -> Formula:
    """With the leaves of this kind moved: those of tensor or field n, to `numbers[n]`."""

    def moved(node: Node, args: list[Node]) -> Node | None:
        if node.op != op:
            return None
        return make(op, args, node.dtype, (numbers[node.detail[0]], *node.detail[1:]))

    return formula.rewritten(moved)


def numbers_read(op: str, roots: Sequence[Node]) -> set[int]:
    """The tensors or fields that these nodes read through leaves of this kind."""
    return {node.detail[0] for node in topological_order(roots) if node.op == op}


def fields_needed(op: str, step: Nodes, roots: Sequence[Node]) -> list[int]:
    """Those that the roots read, and those that the steps to them read."""
    needed, found = set[int](), numbers_read(op, roots)
    while found - needed:
        needed |= found
        found = numbers_read(op, [step[n] for n in needed])
    return sorted(needed)


def places_among(kept: Sequence[int], count: int) -> list[int | None]:
    return [kept.index(n) if n in kept else None for n in range(count)]


def pruned(formula: Formula) -> Formula:
    """With no more fields than its results need, in its own state and in the replayed one."""
    body, results = formula.body, nodes_in(formula.results)
    assert body is not None
    own = fields_needed("a", body.step, results)
    step = tuple([body.step[n] for n in own])
    replayed = fields_needed("b", body.replay, [*results, *step])
    smaller = formula._replace(
        fields=tuple([formula.fields[n] for n in own]),
        start=tuple([formula.start[n] for n in own]),
        body=body._replace(
            step=step,
            restore=tuple([body.restore[n] for n in replayed]),
            replay=tuple([body.replay[n] for n in replayed]),
            wide_fields=tuple([body.wide_fields[n] for n in own]),
            wide_replayed=tuple([body.wide_replayed[n] for n in replayed]),
        ),
    )
    smaller = renumbered(smaller, "a", places_among(own, len(body.step)))
    return renumbered(smaller, "b", places_among(replayed, len(body.replay)))


def _as_held(state: Nodes, fields: Sequence[str]) -> Nodes:
    """A loop holds a 16-bit field as a float32 that has been rounded."""
    return tuple(
        [
            node if computed_in(field) == field else make("rounded", [node], "float32", field)
            for node, field in zip(state, fields)
        ]
    )


def _masked_loop(formula: Formula, is_kept: Node) -> tuple[Nodes, list[Nodes]]:
    """The step and the results. A dropped step keeps the state, and outputs 0."""
    assert formula.body is not None
    stepped = _as_held(formula.body.step, formula.fields)
    results = [
        select_each(is_kept, result, [0] * len(result)) if spec.indexing == "own" else result
        for spec, result in zip(formula.outputs, formula.results)
    ]
    return select_each(is_kept, stepped, formula.state("a")), results


def _masked_operator(formula: Formula, is_kept: Node, exclusive: bool) -> tuple[Nodes, list[Nodes]]:
    """The same for an operator. One more field says that the state is still the identity.

    A plain loop begins with its first element, whose bits combine(identity, element) may not keep.
    """
    a, is_fresh = formula.state("a"), leaf("a", "bool", len(formula.fields))
    element = _as_held(formula.lift, formula.fields)
    combined = substituted(formula.combine, dict(zip(formula.state("b"), element)))
    exact = select_each(is_fresh, element, _as_held(combined, formula.fields))
    stepped = [apply("with_gradient_of", *pair) for pair in zip(exact, combined)]
    after = select_each(is_kept, stepped, a)
    shown = dict(zip(a, a if exclusive else after))
    results = [
        substituted(result, shown) if spec.indexing == "own" else result
        for spec, result in zip(formula.outputs, formula.results)
    ]
    return (*after, is_fresh & ~is_kept), results


def _start_of(formula: Formula) -> Nodes:
    start = _as_held(formula.start or formula.identity, formula.fields)
    return start if formula.body else (*start, FALSE if formula.start else TRUE)


def as_loop(formula: Formula, with_carry: Formula, options: LoopOptions) -> Formula:
    """`formula` takes the call's `initial`, and `with_carry` takes its carry in that place.

    The loop's inputs are the mask, the resets, the order and then the formula's own. Its initial
    values are those of `initial` and then of the carry.
    """
    flags = [TensorSpec(dtype) for dtype in (options.mask, options.resets, options.order) if dtype]
    values = iter([spec.leaves("x", n)[0] for n, spec in enumerate(flags)])
    # A Loop's tail gives 0 and needs no steps. An operator's gives results for its initial state.
    in_tail = IN_TAIL if options.has_offsets and not formula.body else FALSE
    is_kept = cast(next(values) if options.mask else TRUE, "bool") & ~in_tail
    is_reset = cast(next(values) if options.resets else FALSE, "bool") & ~in_tail
    formula = renumbered(formula, "x", range(len(flags), len(flags) + len(formula.inputs)))
    if options.order:
        formula = formula.substituted({leaf("index", INDEX): cast(next(values), INDEX)})
    initials = formula.initials + with_carry.initials

    start = restart = _start_of(formula)
    if options.carry:
        moved = renumbered(with_carry, "initial", range(len(formula.initials), len(initials)))
        in_first_segment, _ = in_first_and_last_segment(options.reverse)
        applies = TRUE if "segment" in options.carry else in_first_segment
        start = select_each(applies, _start_of(moved), restart)

    if formula.body:
        step, results = _masked_loop(formula, is_kept)
    else:
        step, results = _masked_operator(formula, is_kept, options.exclusive)
    state = tuple([leaf("a", node.dtype, n) for n, node in enumerate(step)])
    after_reset = dict(zip(state, select_each(is_reset, restart, state)))
    shown = dict(zip(state, select_each(is_reset | in_tail, restart, state)))
    outputs = [
        (spec, substituted(result, shown))
        if spec.indexing == "own"
        else (spec._replace(indexing=options.last_state), result)
        for spec, result in zip(formula.outputs, results)
    ]
    indexings = options.initial + options.carry
    body = formula.body or Body((), wide_fields=(False,) * len(state))
    return Formula(
        name=formula.name if formula.body else f"{formula.name}_sequential",
        inputs=(*flags, *formula.inputs),
        initials=tuple([spec._replace(indexing=own) for spec, own in zip(initials, indexings)]),
        outputs=tuple([spec for spec, _ in outputs]),
        fields=tuple([node.dtype for node in state]),
        start=start,
        results=tuple([result for _, result in outputs]),
        body=body._replace(step=substituted(step, after_reset)),
    )
