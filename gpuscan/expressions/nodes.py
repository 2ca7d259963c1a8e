"""The nodes of an expression graph. Equal expressions are one object, so they are computed once.

A node that has a dtype is folded as it is made. Folding never changes a bit of the result.
"""

from __future__ import annotations

import ctypes
import operator
import os
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

FLOATS = ("float32", "float64")
INDEX = "index"  # the dtype of positions and counts: int32 where a line is short enough
COMPARISONS = ("lt", "le", "eq", "ne")


class Node:
    """`detail` is a number's text, a leaf's place, or the dtype that an operation aims at."""

    __slots__ = ("__weakref__", "args", "detail", "dtype", "op")
    op: str
    args: tuple[Node, ...]
    dtype: str  # empty until the inputs' dtypes are known
    detail: Any

    @property
    def value(self) -> Any:
        """A number's value; None for any other node."""
        if self.op != "number":
            return None
        if self.detail in ("True", "False"):
            return self.detail == "True"
        return int(self.detail) if self.detail.lstrip("-").isdigit() else float(self.detail)

    def __add__(self, other: Node | float) -> Node:
        return apply("add", self, other)

    def __sub__(self, other: Node | float) -> Node:
        return apply("sub", self, other)

    def __mul__(self, other: Node | float) -> Node:
        return apply("mul", self, other)

    def __truediv__(self, other: Node | float) -> Node:
        return apply("div", self, other)

    def __rsub__(self, other: float) -> Node:
        return apply("sub", other, self)

    def __rtruediv__(self, other: float) -> Node:
        return apply("div", other, self)

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __and__(self, other: Node) -> Node:
        return apply("and", self, other)

    def __or__(self, other: Node) -> Node:
        return apply("or", self, other)

    def __invert__(self) -> Node:
        return apply("not", self)


Nodes = tuple[Node, ...]

_made: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()
_making = threading.Lock()
os.register_at_fork(
    before=_making.acquire, after_in_parent=_making.release, after_in_child=_making.release
)


def make(op: str, args: Sequence[Node] = (), dtype: str = "", detail: Any = None) -> Node:
    if dtype and args and (folded := _folded(op, args, dtype)):
        return folded
    key = (op, tuple(args), dtype, detail)
    with _making:
        if (node := _made.get(key)) is None:
            node = _made[key] = Node()
            node.op, node.args, node.dtype, node.detail = key
    return node


def leaf(op: str, dtype: str, *place: int) -> Node:
    return make(op, (), dtype, place)


def number(value: Any, dtype: str = "") -> Node:
    if dtype in FLOATS:
        value = ctypes.c_float(value).value if dtype == "float32" else float(value)
    elif dtype:
        value = bool(value) if dtype == "bool" else int(value)
    return make("number", (), dtype, repr(value))


TRUE, FALSE = number(True, "bool"), number(False, "bool")


def apply(op: str, *operands: Node | float) -> Node:
    """An operation on nodes of one dtype, which plain numbers take too."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Node))
    args = [
        operand if isinstance(operand, Node) else number(operand, dtype) for operand in operands
    ]
    return make(op, args, "bool" if op in (*COMPARISONS, "isfinite") else dtype)


def select(condition: Node, yes: Node | float, no: Node | float) -> Node:
    dtype = yes.dtype if isinstance(yes, Node) else no.dtype  # type: ignore[union-attr]
    sides = [side if isinstance(side, Node) else number(side, dtype) for side in (yes, no)]
    return make("select", (condition, *sides), dtype)


def select_each(condition: Node, yes: Sequence[Node], no: Sequence[Node | float]) -> Nodes:
    return tuple([select(condition, *pair) for pair in zip(yes, no)])


def cast(node: Node, dtype: str) -> Node:
    return make("cast", (node,), dtype)


_EXACT_ON_FLOATS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_EXACT_ON_FLOATS |= {op: getattr(operator, op) for op in ("neg", "abs")}
_EXACT_AT_ZERO = {"exp": 1.0, "expm1": 0.0}


def _of_numbers(op: str, values: list[Any], source: str, dtype: str) -> Any:
    if op in COMPARISONS:
        return getattr(operator, op)(*values)
    if op == "isfinite":
        return abs(values[0]) < float("inf")
    if op == "cast" and (dtype in (*FLOATS, "bool") or values[0] in range(128)):
        return values[0] if source in FLOATS or abs(values[0]) <= 2**53 else None
    if op in _EXACT_AT_ZERO and repr(values[0]) == "0.0":
        return _EXACT_AT_ZERO[op]
    if dtype in FLOATS and op in _EXACT_ON_FLOATS:
        return _EXACT_ON_FLOATS[op](*values)
    return not values[0] if (op, dtype) == ("not", "bool") else None


def _folded_select(condition: Node, yes: Node, no: Node) -> Node | None:
    if condition.op == "number" or yes is no:
        return yes if condition.value else no
    if yes.op == "select" and yes.args[0] is condition:
        return select(condition, yes.args[1], no)
    if no.op == "select" and no.args[0] is condition:
        return select(condition, yes, no.args[2])
    return None


def _folded_pair(op: str, a: Node, b: Node) -> Node | None:
    """For operations whose operands may swap."""
    for one, other in ((a, b), (b, a)):
        if (op, one.value) in (("mul", 1), ("mul_zero_wins", 1), ("add_gradients", 0)):
            return other
        if (op, one.value) == ("mul_zero_wins", 0):
            return number(0, one.dtype)
        if op in ("and", "or") and one in (TRUE, FALSE):
            return other if one.value == (op == "and") else one
    if op == "add_gradients" and a.op == b.op == "select" and a.args[0] is b.args[0]:
        return select(a.args[0], *[apply("add_gradients", a.args[n], b.args[n]) for n in (1, 2)])
    return None


def _folded(op: str, args: Sequence[Node], dtype: str) -> Node | None:
    first, values = args[0], [arg.value for arg in args]
    is_whole = first.dtype not in FLOATS
    if (op == "cast" and first.dtype == dtype) or (op, first.op) == ("broadcast", "number"):
        return first
    if None not in values and (value := _of_numbers(op, values, first.dtype, dtype)) is not None:
        return number(value, dtype)
    if op == "select":
        return _folded_select(*args)
    if op in ("stop_gradient", "with_gradient_of") and (
        is_whole or (op == "stop_gradient" and first.op in ("stop_gradient", "number"))
    ):
        return first
    if is_whole and (op == "isfinite" or (op in ("eq", "ne") and first is args[1])):
        return FALSE if op == "ne" else TRUE
    return _folded_pair(op, *args) if len(args) == 2 else None


def topological_order(roots: Iterable[Node], given: Container[Node] = ()) -> list[Node]:
    """Every node that the roots need, each after its arguments. `given` nodes count as leaves."""
    done: dict[Node, None] = {}
    stack = list(roots)[::-1]
    while stack:
        waiting = [arg for arg in stack[-1].args if arg not in done]
        if waiting and stack[-1] not in done and stack[-1] not in given:
            stack += waiting[::-1]
        else:
            done[stack.pop()] = None
    return list(done)


def rewritten(roots: Sequence[Node], change: Callable[[Node, list[Node]], Node | None]) -> Nodes:
    """`change` gets a node and its new arguments, and gives its replacement or None."""
    new: dict[Node, Node] = {}
    for node in topological_order(roots):
        args = [new[arg] for arg in node.args]
        new[node] = change(node, args) or make(node.op, args, node.dtype, node.detail)
    return tuple([new[root] for root in roots])


def substituted(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> Nodes:
    """All at once: nothing inside a replacement is replaced."""
    return rewritten(roots, lambda node, args: replacements.get(node))
