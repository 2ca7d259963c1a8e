"""A reduction over dims that lie in memory in another order, such as all of a transposed matrix.

Tiles that followed tree order would read one element of each 32-byte sector. So it is made of two
calls. The first totals aligned groups along the last reduced dim, which turns the other dims into
columns; the second totals those totals. A group is a node of the tree, so the bits are the same.
"""

from __future__ import annotations

import math

from torch import Tensor

from .. import operators
from ..calls.problem import Problem
from ..calls.request import Operands, Results, map_operands, replace, roles_of
from ..expressions.nodes import INDEX
from ..operators import rewrites
from . import size_classes
from .runner import Chain, RunInto
from .view import View
from .work import has_long_lines

_MIN_GROUP = 16


def reads_against_memory(view: View) -> bool:
    """Whether the first input is contiguous along some axis of positions but the fastest."""
    strides = [axis.strides[0] for axis in view.positions]
    return strides[0] > 1 and 1 in strides


def _group_size(view: View) -> int:
    """The largest power of two that divides the fastest axis, so no group straddles its end."""
    return math.gcd(view.positions[0].size, 2**62)


def _is_worth_it(problem: Problem, view: View) -> bool:
    return (
        problem.request.reduce
        and operators.traits_of(problem.formula.name).regroups
        and 0 not in problem.shape
        and view.is_all_in_memory
        and not (has_long_lines(view) and INDEX in problem.formula.fields)
        and reads_against_memory(view)
        and _group_size(view) >= _MIN_GROUP
        and size_classes.of_problem(problem) != "small"
    )


def regrouping(problem: Problem, view: View) -> Chain | None:
    if not _is_worth_it(problem, view):
        return None
    kept = [dim for dim in range(len(problem.shape)) if dim not in problem.dims]
    (fastest, *slower), group = view.positions, _group_size(view)
    slower = [axis for axis in slower if axis.size != 1]
    request = replace(problem.request, keepdim=False)
    of_groups = replace(
        request, operator=rewrites.giving_states(problem.formula).to_text(), dims=(-1,)
    )
    of_totals = replace(
        request,
        operator=rewrites.taking_states(problem.formula).to_text(),
        dims=tuple(range(len(kept), len(kept) + len(slower) + 1)),
    )

    def chain(operands: Operands, outputs: Results, run: RunInto) -> None:
        def in_groups(role: str, tensor: Tensor) -> Tensor:
            """A view with the kept dims, the slower reduced ones, the groups and their elements."""
            if role == "mask" and tensor.ndim == 0:
                return tensor
            n, whole = roles_of(operands).index(role), tensor.detach().expand(problem.shape)
            axes = [(whole.shape[dim], whole.stride(dim)) for dim in kept]
            axes += [(axis.size, axis.strides[n]) for axis in reversed(slower)]
            axes += [(fastest.size // group, group * fastest.strides[n])]
            axes += [(group, fastest.strides[n])]
            return whole.as_strided([size for size, _ in axes], [stride for _, stride in axes])

        totals = run(of_groups, map_operands(operands, in_groups), ())
        if problem.request.keepdim:
            outputs = tuple([output.squeeze(problem.dims) for output in outputs])
        run(of_totals, Operands(totals), outputs)

    return chain
