"""Finds a `Loop`'s wide dim, and rolls its traced graphs up along it.

Tracing unrolls every dim into scalars. Where all the entries along the last dim went through the
same operations, one wide node can stand for them, and a kernel's size no longer depends on how many
there are. A *column* is the scalar nodes that one such node would replace.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import NamedTuple

from ..expressions.nodes import Node, Nodes, leaf, make, rewritten, topological_order
from ..expressions.storage import nodes_in
from .definition import Array, Arrays, LoopDefinition

_REDUCTIONS = {"add": "wide_sum", "maximum": "wide_maximum", "minimum": "wide_minimum"}
_REDUCTIONS |= {"or": "wide_maximum", "and": "wide_minimum"}

Source = tuple[str, int]  # an input ("x", n), or a part of the state ("a", n)


class _Obstacle(NamedTuple):
    """Why something cannot be rolled up. It names a source, if the step picks entries from one."""

    source: Source | None = None


Rolled = Node | _Obstacle


def _source_of(node: Node) -> Source | None:
    if node.op not in ("x", "a", "initial"):
        return None
    return "x" if node.op == "x" else "a", node.detail[0]


def _in_tree_order(op: str, terms: Sequence[Node]) -> Node:
    if len(terms) == 1:
        return terms[0]
    half = 1 << (len(terms) - 1).bit_length() - 1
    return make(op, (_in_tree_order(op, terms[:half]), _in_tree_order(op, terms[half:])))


class _Attempt:
    """With a given set of sources taken to be wide. A column of one node is a scalar."""

    def __init__(self, definition: LoopDefinition, width: int, wide: set[Source]) -> None:
        self.width, self.wide = width, wide
        self.known: dict[Nodes, Rolled] = {}
        nodes = topological_order(nodes_in(definition))
        models = [node.args[1] for node in nodes if node.op == "cast_like"]
        self.models = dict(zip(models, rewritten(models, self._with_same_dtype)))

    def _rolled_leaf(self, node: Node) -> Node:
        return leaf(node.op, "", node.detail[0], node.detail[1] // self.width)

    def _with_same_dtype(self, node: Node, args: list[Node]) -> Node | None:
        """`cast_like` reads only a dtype, so it may pick any entry of a wide dim."""
        if node.op == "fold":
            distinct = list(dict.fromkeys(args))
            return _in_tree_order(node.detail, distinct + distinct[:1])
        return self._rolled_leaf(node) if _source_of(node) in self.wide else None

    def _columns(self, nodes: Nodes) -> list[Nodes]:
        return [nodes[first : first + self.width] for first in range(0, len(nodes), self.width)]

    def _leaves(self, column: Nodes) -> Rolled:
        first, source = column[0], _source_of(column[0])
        if len(column) == 1:
            return _Obstacle(source) if source in self.wide else first
        if first.op == "number":
            return make("table", detail=tuple([node.detail for node in column]))
        number, entry = first.detail
        row = [(number, entry - entry % self.width + n) for n in range(self.width)]
        is_row = source in self.wide and [node.detail for node in column] == row
        return self._rolled_leaf(first) if is_row else _Obstacle()

    def _reduction(self, fold: Node) -> Generator[Nodes, Rolled, Node | None]:
        if not self.wide or fold.detail not in _REDUCTIONS or len(fold.args) % self.width:
            return None
        totals = []
        for column in self._columns(fold.args):
            if isinstance(terms := (yield column), _Obstacle):
                return None
            totals.append(make(_REDUCTIONS[fold.detail], (terms,)))
        return _in_tree_order(fold.detail, totals)

    def _rolling(self, column: Nodes) -> Generator[Nodes, Rolled, Rolled]:
        """It yields each column that it needs, and is sent that column rolled up."""
        first, is_scalar = column[0], len(column) == 1
        if not is_scalar and len(set(column)) == 1:
            value = yield (first,)
            is_final = isinstance(value, _Obstacle) or value.op == "number"
            return value if is_final else make("broadcast", (value,))  # type: ignore[arg-type]
        if len({(node.op, len(node.args), node.detail if node.args else 0) for node in column}) > 1:
            return _Obstacle()
        if not first.args:
            return self._leaves(column)
        if is_scalar and first.op == "fold" and (total := (yield from self._reduction(first))):
            return total

        args: list[Node] = []
        for n, needed in enumerate(zip(*[node.args for node in column])):
            arg = self.models[needed[0]] if (first.op, n) == ("cast_like", 1) else (yield needed)
            if isinstance(arg, _Obstacle):
                return arg
            args.append(arg)
        if first.op == "fold":
            return _in_tree_order(first.detail, args)
        return make(first.op, args, "", first.detail)

    def _rolled(self, column: Nodes) -> Rolled:
        """With a stack of its own, since a step may be thousands of operations deep."""
        stack, result = [(column, self._rolling(column))], None
        while stack:
            try:
                needed = stack[-1][1].send(result)  # type: ignore[arg-type]
                if (result := self.known.get(needed)) is None:
                    stack.append((needed, self._rolling(needed)))
            except StopIteration as finished:
                result = self.known[stack.pop()[0]] = finished.value
        return self.known[column]

    def array(self, array: Array, is_wide: bool) -> Array | _Obstacle:
        entries = []
        for column in self._columns(array.entries) if is_wide else zip(array.entries):
            if isinstance(entry := self._rolled(column), _Obstacle):
                return entry
            entries.append(entry)
        return Array(array.shape, tuple(entries))


def _attempted(
    definition: LoopDefinition, width: int, wide: set[Source]
) -> LoopDefinition | Source:
    """The definition rolled up, or else one of the sources that cannot be wide."""
    attempt, graphs = _Attempt(definition, width, wide), dict[str, Arrays]()
    for name in ("combine", "identity", "start", "lift", "results"):
        arrays = []
        for n, array in enumerate(getattr(definition, name)):
            source = "x" if name == "lift" else "a", n
            if name != "results":
                rolled = attempt.array(array, is_wide=source in wide)
            else:
                rolled = attempt.array(array, is_wide=bool(wide) and array.shape[-1:] == (width,))
                if isinstance(rolled, _Obstacle):  # its last dim may be another of the same size
                    rolled = attempt.array(array, is_wide=False)
            if isinstance(rolled, _Obstacle):
                return rolled.source or source
            arrays.append(rolled)
        graphs[name] = tuple(arrays)
    return definition._replace(**graphs)  # type: ignore[arg-type]


def rerolled(definition: LoopDefinition, width: int) -> LoopDefinition:
    """With a wide last dim in each source that has this size there, and that the step allows."""
    shapes = {"x": definition.inputs, "a": definition.initials}
    wide = {
        (op, n) for op in shapes for n, shape in enumerate(shapes[op]) if shape[-1:] == (width,)
    }
    while True:
        if not any(op == "a" for op, _ in wide):
            wide.clear()
        if isinstance(found := _attempted(definition, width, wide), LoopDefinition):
            return found
        wide.remove(found)
