"""A graph as the statements of a C++ function. `include/functions.h` has what they call."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from .. import dtypes
from .nodes import FLOATS, INDEX, Node, topological_order
from .operations import OPERATIONS

# For the leaves that read a tensor, how the names of their C++ `Operand`s begin.
OPERANDS = {"x": "Inputs", "initial": "Initial", "scalar": "Scalars"}


def cxx_type(dtype: str) -> str:
    return "Count" if dtype == INDEX else dtypes.CXX_NAMES[dtypes.BY_NAME[dtype]]


def _literal(node: Node) -> str:
    if node.dtype not in FLOATS:
        return f"{node.value % 2**64}ull"
    special = {"inf": "infinity()", "-inf": "-infinity()", "nan": "not_a_number()"}
    return special.get(repr(node.value), repr(node.value))


def _users_expression(node: Node, args: list[str], label: str) -> str:
    """A lambda of a0, a1, ... and b0, b1, ... Its #line makes errors point into the user's text."""
    names = [f"{letter}{n}" for letter in "ab" for n in range(len(args) // 2)]
    bound = [*zip(names, node.args, args), *(zip("ab", node.args, args) if len(args) == 2 else ())]
    parameters = [f"[[maybe_unused]] const {cxx_type(arg.dtype)} {name}" for name, arg, _ in bound]
    body = f'return cast<{cxx_type(node.dtype)}>((\n#line 1 "{label}"\n{node.detail}\n));'
    return f"[]({', '.join(parameters)}) {{ {body} }}({', '.join([v for _, _, v in bound])})"


def _pattern(node: Node, speculates: bool) -> str:
    operation = OPERATIONS[node.op]
    if node.op == "mul_zero_wins":  # it need not test for a zero that cannot matter
        if any(arg.op == "number" and math.isfinite(arg.value) for arg in node.args):
            operation = OPERATIONS["mul"]
        elif speculates:
            return "lines.mul_zero_wins({all})"
        elif OPERATIONS[node.args[1].op].is_never_zero:
            return "math::mul_first_zero_wins({all})"
    pattern = (node.dtype == "bool" and operation.cxx_on_bools) or operation.cxx
    if not pattern:
        raise ValueError(f"{node.op} has no C++")
    return pattern


def _expression(node: Node, args: list[str], *, label: str, speculates: bool) -> str:
    if node.op == "text":
        return _users_expression(node, args, label)
    detail = cxx_type(node.detail) if isinstance(node.detail, str) else None
    return _pattern(node, speculates).format(
        *args, all=", ".join(args), type=cxx_type(node.dtype), detail=detail
    )


def function(
    roots: Sequence[Node],
    label: str,
    *,
    given: Mapping[Node, str] | None = None,
    speculates: bool = False,
) -> dict[str, Any]:
    """Its `statements`, and the names of its `roots`.

    They may use the states' fields a0, a1, ... and b0, b1, ..., and read operands from `accessor`.
    `given` has the C++ of nodes to read and not work out. With `speculates`, the kernel decides
    whether to test for zeros in a product; see include/loops/wide/kernel.cuh.
    """
    given = given or {}
    names: dict[Node, str] = {}
    statements: dict[str, None] = {}  # an ordered set, so that each operand is read once
    for node in topological_order(roots, given):
        type, args = cxx_type(node.dtype), [names[arg] for arg in node.args if node not in given]
        if node.op == "number":
            names[node] = f"{type}({_literal(node)})"
        elif node.op in ("a", "b") and node not in given:
            names[node] = f"{node.op}{node.detail[0]:d}"
        else:
            if node in given:
                value = given[node]
            elif node.op in OPERANDS:
                operand, component = f"{OPERANDS[node.op]}{node.detail[0]:d}", node.detail[1]
                read = f"look_up<{operand}>({args[0]})" if args else f"read<{operand}>()"
                statements[f"const auto of{operand} = accessor.template {read};"] = None
                value = f"component_of<{type}>(of{operand}, {component:d})"
            else:
                value = _expression(node, args, label=label, speculates=speculates)
            names[node] = f"v{len(statements)}"
            statements[f"const {type} {names[node]} = {value};"] = None
    return {"statements": list(statements), "roots": [names[root] for root in roots]}
