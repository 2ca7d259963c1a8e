"""The kernels that make up a call: usually one, and for two kinds of call a sequence.

Nothing here needs data or a GPU, so first use, `warm`, `render` and `tune` all share it.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from .. import operators
from ..calls.problem import Problem, describe
from ..calls.request import Operands, Results, changed, flat, mapped, roles_of, strategy_of
from ..expressions.nodes import INDEX
from ..operators import Formula, rewrites
from .cuda import sizes
from .cuda.cards import Card
from .kernel import Kernel, best_kernel
from .view import View, arrange

_SMALLEST_GROUP = 16


class Stage(NamedTuple):
    problem: Problem
    view: View
    kernel: Kernel
    # Where its operands are among the call's operands, then outputs, then temporaries.
    places: tuple[int, ...]


class Route(NamedTuple):
    stages: tuple[Stage, ...]
    temporaries: Results = ()  # on the meta device
    ends_in_cast: bool = False  # of the temporary, into the output


def blank_results(problem: Problem) -> Results:
    kinds = zip(problem.result_shapes, problem.result_dtypes)
    return tuple([torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in kinds])


def _stage(
    problem: Problem, operands: Operands, outputs: Results, card: Card | None, *places: int
) -> Stage:
    return Stage(problem, *best_kernel(problem, arrange(problem, operands, outputs), card), places)


def _wide_three_pass(problem: Problem, operands: Operands, card: Card) -> Route:
    """`three_pass` parks states in its output; if that is narrower, it runs wide and then casts."""
    wide = dataclasses.replace(problem, formula=rewrites.giving_states(problem.formula))
    count, temporaries = len(flat(operands)), blank_results(wide)
    stage = _stage(wide, operands, temporaries, card, *range(count), count + 1)
    return Route((stage,), temporaries, ends_in_cast=True)


def _group(view: View) -> int:
    """The largest node of the tree that never straddles two runs of the fastest reduced dim."""
    return view.positions[0].size & -view.positions[0].size


def _reads_against_memory(problem: Problem, view: View) -> bool:
    """Whether a reduction is worth regrouping, and keeps its bits that way."""
    steps = [axis.strides[0] for axis in view.positions]
    return (
        problem.request.reduce
        and operators.traits_of(problem.formula.name).regroups
        and not view.has("static_mask")
        and (view.length < 2**31 or INDEX not in problem.formula.fields)
        and steps[0] > 1
        and 1 in steps
        and _group(view) >= _SMALLEST_GROUP
        and sizes.size_class(problem) != "small"
    )


def _regrouped(direct: Stage, operands: Operands, outputs: Results, card: Card | None) -> Route:
    """A reduction over dims whose order is not memory's, such as all of a transposed matrix.

    Tiles that followed the tree would read one element of each sector. Totalling groups of the
    fastest dim first makes the other dims columns, and gives the same tree.
    """
    problem, view, group = direct.problem, direct.view, _group(direct.view)
    kept = [dim for dim in range(len(problem.shape)) if dim not in problem.dims]
    fastest, *slower = view.positions

    def in_groups(role: str, tensor: Tensor) -> Tensor:
        if role == "mask" and tensor.ndim == 0:
            return tensor
        n, whole = roles_of(operands).index(role), tensor.expand(problem.shape)
        sides = [(whole.shape[dim], whole.stride(dim)) for dim in kept]
        sides += [(axis.size, axis.strides[n]) for axis in reversed(slower)]
        sides += [(fastest.size // group, group * fastest.strides[n]), (group, fastest.strides[n])]
        shape, strides = zip(*sides)
        return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")

    def totalling(formula: Formula, dims: tuple[int, ...], operands: Operands) -> Problem:
        request = changed(problem.request, operator=formula.to_text(), dims=dims, keepdim=False)
        return describe(request, operands)

    grouped, count = mapped(operands, in_groups), len(flat(operands))
    first = totalling(rewrites.giving_states(problem.formula), (-1,), grouped)
    totals = blank_results(first)
    dims = tuple(range(len(kept), totals[0].ndim))
    second = totalling(rewrites.taking_states(problem.formula), dims, Operands(totals))
    if problem.request.keepdim:
        outputs = tuple([each.squeeze(problem.dims) for each in outputs])
    end = count + len(outputs)
    between = range(end, end + len(totals))
    stages = (
        _stage(first, grouped, totals, card, *range(count), *between),
        _stage(second, Operands(totals), outputs, card, *between, *range(count, end)),
    )
    return Route(stages, totals)


def routes(
    problem: Problem, operands: Operands, outputs: Results, card: Card | None
) -> list[Route]:
    """Ways to run a call on a GPU, or with None on the CPU; the quickest comes first.

    `outputs` says how the results are strided, if not densely.
    """
    request, outputs = problem.request, outputs or blank_results(problem)
    three_pass = strategy_of(request) == "three_pass"
    is_own_result = problem.formula.results == (problem.formula.state("a"),)
    has_segments = operands.resets is not None or operands.offsets is not None
    if three_pass and (len(problem.field_dtypes) != 1 or not is_own_result or has_segments):
        raise ValueError(
            "three_pass keeps its state in the output, so it takes neither segments nor an "
            "operator whose state is a tuple or is not its result; choose another strategy"
        )
    if card and three_pass and problem.result_dtypes != problem.field_dtypes:
        return [_wide_three_pass(problem, operands, card)]
    direct = _stage(problem, operands, outputs, card, *range(len(flat(operands)) + len(outputs)))
    if 0 not in problem.shape and _reads_against_memory(problem, direct.view):
        return [_regrouped(direct, operands, outputs, card), Route((direct,))]
    return [Route((direct,))]
