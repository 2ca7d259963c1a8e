"""Graphs as JSON, which is how they enter exported programs and warm-up lists."""

from __future__ import annotations

import json
from typing import Any

from .nodes import Node, apply, make, topological_order

# Pickled operators are compared by their text, so these operations keep the names that it has.
_STORED_NAMES = {
    "stop_gradient": "stop",
    "with_gradient_of": "like",
    "mul_zero_wins": "scale",
    "add_gradients": "plus",
}
_OPERATIONS = {stored: op for op, stored in _STORED_NAMES.items()}


def nodes_in(tree: Any) -> list[Node]:
    """Those in nested tuples."""
    if isinstance(tree, tuple):
        return [node for branch in tree for node in nodes_in(branch)]
    return [tree] if isinstance(tree, Node) else []


def dumps(kind: str, tree: Any) -> str:
    """Nested tuples of nodes and plain values. Each node is listed once, and then named as "#7"."""
    places = {node: n for n, node in enumerate(topological_order(nodes_in(tree)))}
    listed = [
        [_STORED_NAMES.get(node.op, node.op), node.dtype, node.detail, *map(places.get, node.args)]
        for node in places
    ]
    record = {kind: tree, "nodes": listed}
    return json.dumps(record, separators=(",", ":"), default=lambda node: f"#{places[node]}")


def is_kind(text: str, kind: str) -> bool:
    return text.startswith(f'{{"{kind}":')


def loads(kind: str, text: str) -> Any:
    record, nodes = json.loads(text), list[Node]()

    def restored(value: Any) -> Any:
        if isinstance(value, list):
            return tuple([restored(item) for item in value])
        return nodes[int(value[1:])] if isinstance(value, str) and value[:1] == "#" else value

    for op, dtype, detail, *args in record["nodes"]:
        if op == "if_empty":  # gpuscan 0.1 had this one scalar
            op, detail = "scalar", [0, 0]
        args = [nodes[place] for place in args]
        if op == "excess":  # in gpuscan 0.1, a zero with the derivatives of exp(x - x.detach())
            op, args = "expm1", [apply("with_gradient_of", 0.0, *args)]
        nodes.append(make(_OPERATIONS.get(op, op), args, dtype, restored(detail)))
    return restored(record[kind])
