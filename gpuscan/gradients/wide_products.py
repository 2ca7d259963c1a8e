"""Regroups the products of a wide loop's VJP, where each costs an instruction for every entry."""

from __future__ import annotations

from collections.abc import Container

from ..expressions.nodes import Node, Nodes, apply, rewritten, topological_order

_PRODUCT = "mul_zero_wins"


def split_factor(node: Node) -> tuple[Node, float]:
    """The node as another node times a number."""
    if node.op == _PRODUCT and node.args[1].op == "number":
        return node.args[0], node.args[1].value
    return node, 1.0


def _with_numbers_last(roots: Nodes, summed: Container[Node]) -> Nodes:
    """Where products are only added up, a constant factor of theirs is applied to the sum."""
    needed_exactly = {root for root in roots if root not in summed}
    for node in reversed(topological_order(roots)):
        if node.op != "wide_sum" and (node.op != _PRODUCT or node in needed_exactly):
            needed_exactly.update(node.args)

    def change(node: Node, args: list[Node]) -> Node | None:
        if node.op == "wide_sum" and args[0].op == _PRODUCT:
            terms, factor = split_factor(args[0])
            return apply(_PRODUCT, apply("wide_sum", terms), factor)
        if node.op != _PRODUCT or node in needed_exactly:
            return None
        (a, of_a), (b, of_b) = map(split_factor, args)
        if b.op == "number":
            return apply(_PRODUCT, a, of_a * b.value)
        return apply(_PRODUCT, apply(_PRODUCT, a, b), of_a * of_b)

    return rewritten(roots, change)


def _sharing_products(roots: Nodes) -> Nodes:
    """(a b) c becomes (a c) b, if a c is needed anyway."""
    needed = set(topological_order(roots))

    def change(node: Node, args: list[Node]) -> Node | None:
        if node.op == _PRODUCT and args[0].op == _PRODUCT:
            a, b = args[0].args
            if (shared := apply(_PRODUCT, a, args[1])) in needed and shared.op == _PRODUCT:
                return apply(_PRODUCT, shared, b)
        return None

    return rewritten(roots, change)


def regrouped(roots: Nodes, summed: Container[Node]) -> Nodes:
    """`summed` are the roots that are only added up over the steps."""
    return _sharing_products(_with_numbers_last(roots, summed))
