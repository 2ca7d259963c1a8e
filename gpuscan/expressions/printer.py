"""A graph as the statements of a C++ function. `include/functions.h` has what they call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .. import dtypes
from .nodes import FLOATS, INDEX, Node, in_order

_INFIX = {"add": "+", "plus": "+", "sub": "-", "mul": "*", "div": "/"}
_INFIX |= {"and": "&", "or": "|", "xor": "^", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_CALLED = (
    "abs maximum minimum floor ceil trunc round floor_divide remainder fmod pow sqrt exp expm1 log "
    "log1p logaddexp sigmoid tanh sin cos erf atan2 hypot isfinite shift_left shift_right scale "
    "scale_by_nonzero copysign quick_exp quick_log1p quick_reciprocal"
)
_PATTERNS = {op: f"{{0}} {sign} {{1}}" for op, sign in _INFIX.items()}
_PATTERNS |= {op: f"math::{op}({{all}})" for op in _CALLED.split()}
_PATTERNS |= {"neg": "-{0}", "not": "~{0}", "select": "{0} ? {1} : {2}"}
_PATTERNS |= {"cast": "cast<{type}>({0})", "if_empty": "if_empty"}
_PATTERNS |= {name: f"at.{name}" for name in ("index", "is_lowest", "is_highest")}
# With & and |, nvcc takes bools out of their predicate registers and back.
_LOGICAL = {"not": "!{0}", "and": "{0} && {1}", "or": "{0} || {1}"}
_WITH_A_DTYPE = {"rounded": "widen(cast<{}>({}))", "saturated": "math::saturated<{}>({})"}
# These are 0 only by underflow, so a product need not test them for 0. They can still be NaN.
_NEVER_EXACTLY_ZERO = ("quick_exp", "quick_reciprocal")
_OPERANDS = {"x": "Inputs", "initial": "Initial"}


def cxx_type(dtype: str) -> str:
    return "Count" if dtype == INDEX else dtypes.CXX_NAMES[dtypes.BY_NAME[dtype]]


def _literal(node: Node) -> str:
    if node.dtype not in FLOATS:
        return f"{node.value % 2**64}ull"
    special = {"inf": "infinity()", "-inf": "-infinity()", "nan": "not_a_number()"}
    return special.get(repr(node.value), repr(node.value))


def _is_finite(node: Node) -> bool:
    return node.op == "number" and math.isfinite(node.value)


def _users_own(node: Node, args: list[str], label: str) -> str:
    """C++ in a0, a1, ... and b0, b1, ..., which the compiler's errors should point into."""
    names = [f"{letter}{n}" for letter in "ab" for n in range(len(args) // 2)]
    bound = [*zip(names, node.args, args), *(zip("ab", node.args, args) if len(args) == 2 else ())]
    parameters = [f"[[maybe_unused]] const {cxx_type(each.dtype)} {n}" for n, each, _ in bound]
    body = f'return cast<{cxx_type(node.dtype)}>((\n#line 1 "{label}"\n{node.detail}\n));'
    return f"[]({', '.join(parameters)}) {{ {body} }}({', '.join([v for _, _, v in bound])})"


def _expression(node: Node, args: list[str], label: str) -> str:
    op, type = node.op, cxx_type(node.dtype)
    if op == "text":
        return _users_own(node, args, label)
    if op in _WITH_A_DTYPE:
        return _WITH_A_DTYPE[op].format(cxx_type(node.detail), *args)
    if node.dtype == "bool" and op in _LOGICAL:
        return _LOGICAL[op].format(*args)
    if op == "scale" and any(map(_is_finite, node.args)):
        op = "mul"
    elif op == "scale" and node.args[1].op in _NEVER_EXACTLY_ZERO:
        op = "scale_by_nonzero"
    return _PATTERNS[op].format(*args, all=", ".join(args), type=type)


def function(roots: Sequence[Node], label: str) -> dict[str, Any]:
    """Its `statements`, and the names of its `roots`.

    The fields of the states are at hand as a0, a1, ... and b0, b1, ..., and operands in `place`.
    """
    names: dict[Node, str] = {}
    statements: dict[str, None] = {}
    for node in in_order(roots):
        type, args = cxx_type(node.dtype), [names[each] for each in node.args]
        if node.op == "number":
            names[node] = f"{type}({_literal(node)})"
        elif node.op in ("a", "b"):
            names[node] = f"{node.op}{node.detail[0]:d}"
        else:
            if node.op in _OPERANDS:
                operand, word = f"{_OPERANDS[node.op]}{node.detail[0]:d}", node.detail[1]
                how = f"look_up<{operand}>({args[0]})" if args else f"read<{operand}>()"
                statements[f"const auto of{operand} = place.template {how};"] = None
                value = f"word_of<{type}>(of{operand}, {word:d})"
            else:
                value = _expression(node, args, label)
            names[node] = f"v{len(statements)}"
            statements[f"const {type} {names[node]} = {value};"] = None
    return {"statements": list(statements), "roots": [names[each] for each in roots]}
