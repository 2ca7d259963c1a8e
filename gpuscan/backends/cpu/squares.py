"""Which kernels keep several levels of the tree in AVX2's registers (`include/cpu/square.h`)."""

from __future__ import annotations

from ...expressions.nodes import Nodes, topological_order
from ...expressions.operations import OPERATIONS
from ..view import has_restart_flag, has_role
from ..work import Work, field_dtypes

_MAX_SIMPLE_NODES = 32
_MAX_FIELDS, _MAX_ELEMENT_BYTES = 3, 128  # more would not fit in the registers
_RESTART_FLAG_BYTES = 4


def _is_simple(nodes: Nodes) -> bool:
    """Whether they vectorise, and are few enough to be unrolled for a square."""
    operations = [OPERATIONS[node.op] for node in topological_order(nodes)]
    return len(operations) <= _MAX_SIMPLE_NODES and all(each.vectorises for each in operations)


def suits_squares(work: Work, long_lines: bool) -> bool:
    formula = work.formula
    field_sizes = [dtype.itemsize for dtype in field_dtypes(formula, long_lines)]
    field_sizes += [_RESTART_FLAG_BYTES] * has_restart_flag(work.operands, formula)
    return (
        bool(formula.fields)
        and set(field_sizes) in ({4}, {8})  # all the fields are shuffled alike
        and len(field_sizes) <= _MAX_FIELDS
        and sum(operand.itemsize for operand in work.operands) <= _MAX_ELEMENT_BYTES
        and not formula.has_cxx()
        and _is_simple(formula.combine)
    )


def suits_leaves(work: Work, long_lines: bool) -> bool:
    """Whether `lift` and `finish` can be fused with the lowest squares."""
    formula = work.formula
    # A reduction by offsets picks its results from among the states of all the elements.
    needs_every_state = work.reduce and has_role(work.operands, "offsets")
    finish = (node for output in formula.results for node in output)
    return (
        not needs_every_state
        and suits_squares(work, long_lines)
        and _is_simple((*formula.lift, *finish))
    )
