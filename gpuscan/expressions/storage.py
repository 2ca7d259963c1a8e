"""Graphs as JSON, which is how they enter exported programs and warm-up lists."""

from __future__ import annotations

import json
from typing import Any

from .nodes import Node, in_order, make


def nodes_in(tree: Any) -> list[Node]:
    """Those in nested tuples."""
    if isinstance(tree, tuple):
        return [node for each in tree for node in nodes_in(each)]
    return [tree] if isinstance(tree, Node) else []


def dumps(kind: str, tree: Any) -> str:
    """Nested tuples of nodes and plain values. Each node is listed once, and then named as "#7"."""
    places = {node: n for n, node in enumerate(in_order(nodes_in(tree)))}
    listed = [[n.op, n.dtype, n.detail, *[places[each] for each in n.args]] for n in places]
    record = {kind: tree, "nodes": listed}
    return json.dumps(record, separators=(",", ":"), default=lambda node: f"#{places[node]}")


def is_kind(text: str, kind: str) -> bool:
    return text.startswith(f'{{"{kind}":')


def loads(kind: str, text: str) -> Any:
    record, nodes = json.loads(text), list[Node]()

    def restored(value: Any) -> Any:
        if isinstance(value, list):
            return tuple([restored(each) for each in value])
        return nodes[int(value[1:])] if isinstance(value, str) and value[:1] == "#" else value

    for op, dtype, detail, *args in record["nodes"]:
        nodes.append(make(op, [nodes[each] for each in args], dtype, restored(detail)))
    return restored(record[kind])
