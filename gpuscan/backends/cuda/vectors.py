"""Lets a thread take several neighbouring columns, as one element with a state for each.

With offsets, most instructions go on finding segments and addresses, and those columns then share
them. The kernels need know nothing of it: it is a wider formula on a narrower view. An operand's
*width* is how many columns one of its elements holds: 1 if it is broadcast along them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from ...calls.problem import Problem
from ...expressions.nodes import Node, make
from ...operators import Formula, TensorSpec, rewrites
from .. import size_classes
from ..backend import Plan
from ..view import Axis, Operand, View
from ..work import Work
from .layouts import VECTOR_BYTES

Widths = tuple[int, ...]  # one for each operand; none if threads take single columns

_MAX_FIELDS = 8  # of the wider state; more would cost too many registers


def suits(view: View, widths: Widths) -> bool:
    """Whether the vectors are whole, contiguous, and aligned if the first one is."""
    others = [view.rows, *view.batch, *view.positions]
    return not widths or all(
        view.columns.strides[n] == (width > 1)
        and view.columns.size % width == 0
        and all(axis.strides[n] % width == 0 for axis in others)
        for n, width in enumerate(widths)
    )


def _can_widen(operand: Operand) -> bool:
    is_a_number = operand.entries == 1 and not operand.dtype.is_complex
    return is_a_number and operand.role in ("inputs", "outputs")


def best_widths(problem: Problem, view: View) -> Widths:
    is_worth_it = problem.has_offsets and not problem.is_scan
    is_worth_it &= size_classes.of_problem(problem) != "small" and view.is_all_in_memory
    varying = [operand for operand, stride in zip(view.operands, view.columns.strides) if stride]
    if not (is_worth_it and varying and all(map(_can_widen, varying))):
        return ()
    own = [operand.itemsize for operand in varying if operand.indexing == "own"]
    count = VECTOR_BYTES // max(own)
    while count > 1:
        widths = tuple([count if stride else 1 for stride in view.columns.strides])
        fields = _widened_formula(problem.formula, _of_formula(view.operands, widths)).fields
        if suits(view, widths) and len(fields) <= _MAX_FIELDS:
            return widths
        count //= 2
    return ()


def _of_formula(operands: Sequence[Operand], widths: Widths) -> Widths:
    return tuple([w for o, w in zip(operands, widths) if o.role in ("inputs", "outputs")])


@functools.lru_cache(maxsize=256)
def _widened_formula(formula: Formula, widths: Widths) -> Formula:
    """`widths` has the inputs' and then the outputs'. Equal fields, such as counts, are merged."""

    def for_column(column: int) -> Formula:
        def moved(node: Node, args: list[Node]) -> Node | None:
            if node.op in ("a", "b"):
                field = column * len(formula.fields) + node.detail[0]
                return make(node.op, args, node.dtype, (field,))
            if node.op == "x" and widths[node.detail[0]] > 1:
                return make("x", args, node.dtype, (node.detail[0], column))
            return None

        return formula.rewritten(moved)

    def widened(spec: TensorSpec, width: int) -> TensorSpec:
        return spec._replace(shape=(width,)) if width > 1 else spec

    copies = list(map(for_column, range(max(widths))))
    by_field = ("fields", "identity", "lift", "combine")
    wide = formula._replace(
        inputs=tuple(map(widened, formula.inputs, widths)),
        outputs=tuple(map(widened, formula.outputs, widths[len(formula.inputs) :])),
        results=tuple([sum(same, ()) for same in zip(*[copy.results for copy in copies])]),
        **{name: sum([getattr(copy, name) for copy in copies], ()) for name in by_field},
    )
    return rewrites.simplified(wide)


def _widened_operands(operands: Sequence[Operand], widths: Widths) -> tuple[Operand, ...]:
    return tuple([o._replace(entries=o.entries * width) for o, width in zip(operands, widths)])


def widened_work(work: Work, widths: Widths) -> Work:
    if not widths:
        return work
    formula = _widened_formula(work.formula, _of_formula(work.operands, widths))
    return work._replace(formula=formula, operands=_widened_operands(work.operands, widths))


def widened(problem: Problem, view: View, widths: Widths) -> tuple[Problem, View]:
    """As the kernel sees them. The problem's shape is left, since only its size class is read."""
    if not widths:
        return problem, view

    def in_vectors(axis: Axis) -> Axis:
        return axis._replace(strides=tuple([s // w for s, w in zip(axis.strides, widths)]))

    formula = _widened_formula(problem.formula, _of_formula(view.operands, widths))
    return dataclasses.replace(problem, formula=formula), view._replace(
        operands=_widened_operands(view.operands, widths),
        rows=in_vectors(view.rows),
        columns=view.columns._replace(size=view.columns.size // max(widths)),
        batch=list(map(in_vectors, view.batch)),
        positions=list(map(in_vectors, view.positions)),
    )


def as_run(plan: Plan) -> Plan:
    """For costing and checking. A loop has no widths."""
    widths = getattr(plan.kernel.variant.settings, "widths", ())
    return Plan(*widened(plan.problem, plan.view, widths), plan.kernel)


def as_launched(plan: Plan) -> Plan:
    """The kernel takes the narrower view, and the results have the call's own shapes."""
    return plan._replace(view=as_run(plan).view)
