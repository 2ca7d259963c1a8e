"""Forward-mode and reverse-mode differentiation of a graph, by the rules in `operations.py`.

The chain rule multiplies with `mul_zero_wins`. So an overflow or a NaN in a branch that is not
taken, or behind a zero, never reaches a gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

from .nodes import COMPARISONS, FLOATS, Node, Nodes, apply, cast, number, topological_order
from .operations import OPERATIONS, Operation
from .partials import Partial


def add_gradients(a: Node, b: Node) -> Node:
    return apply("add_gradients", a, b)


def _operation_of(node: Node) -> Operation:
    return OPERATIONS.get(node.op, Operation())


def _partials(node: Node, is_reverse: bool) -> Iterable[tuple[Node, Partial]]:
    if transpose := _operation_of(node).transpose:
        return [(node.args[0], functools.partial(apply, transpose if is_reverse else node.op))]
    if (derivative := _operation_of(node).derivative) is None:
        raise NotImplementedError(f"gpuscan has no derivative for {node.op}")
    return zip(node.args, derivative(node, *node.args))


def _times(partial: Partial, change: Node) -> Node:
    assert partial is not None
    return partial(change) if callable(partial) else apply("mul_zero_wins", change, partial)


def _active(nodes: Sequence[Node], sources: Iterable[Node]) -> set[Node]:
    """The floating sources, and those of `nodes` that have a derivative with respect to them."""
    active = {source for source in sources if source.dtype in FLOATS}
    for node in nodes:
        is_differentiable = node.dtype in FLOATS and not _operation_of(node).is_piecewise_constant
        if is_differentiable and not active.isdisjoint(node.args):
            active.add(node)
    return active


def jvp(outputs: Sequence[Node], tangents: Mapping[Node, Node]) -> Nodes:
    """The outputs' tangents, from those of some leaves."""
    nodes, known = topological_order(outputs), dict(tangents)
    active = _active(nodes, tangents)
    for node in nodes:
        if node in active and node not in tangents:
            total = number(0, node.dtype)
            for arg, partial in _partials(node, is_reverse=False):
                if arg in known and partial is not None:
                    total = add_gradients(total, _times(partial, cast(known[arg], node.dtype)))
            known[node] = total
    return tuple([known.get(output) or number(0, output.dtype) for output in outputs])


def vjp(seeds: Iterable[tuple[Node, Node]], leaves: Sequence[Node]) -> Nodes:
    """The leaves' cotangents, from pairs of an output and its cotangent."""
    seeds, cotangents = list(seeds), dict[Node, Node]()
    nodes = topological_order([output for output, _ in seeds])
    active = _active(nodes, leaves)

    def accumulate(node: Node, cotangent: Node) -> None:
        if node in active and cotangent.value != 0:
            term = cast(cotangent, node.dtype)
            cotangents[node] = add_gradients(cotangents[node], term) if node in cotangents else term

    for output, cotangent in seeds:
        accumulate(output, cotangent)
    interior = active - set(leaves)
    for node in reversed(nodes):
        if node in cotangents and node in interior:
            for arg, partial in _partials(node, is_reverse=True):
                if arg in active and partial is not None:
                    accumulate(arg, _times(partial, cotangents[node]))
    return tuple([cotangents.get(leaf) or number(0, leaf.dtype) for leaf in leaves])


def is_discontinuous(graphs: Sequence[Node], leaves: Sequence[Node]) -> bool:
    """Whether they compare values that depend on the leaves, and so may jump as those change."""
    nodes = topological_order(graphs)
    active = _active(nodes, leaves)
    return any(node.op in COMPARISONS and not active.isdisjoint(node.args) for node in nodes)
