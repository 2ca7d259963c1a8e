"""Forward mode: the same operator, on values and their tangents side by side."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor

from .. import dtypes
from ..calls import numbers
from ..calls.problem import leading_shape
from ..calls.request import Operands, Request, Run, changed
from ..expressions.derivatives import pushed_forward
from ..expressions.nodes import FLOATS, Node, leaf, number
from ..operators import Formula, rewrites


@functools.lru_cache(maxsize=1024)
def _dual(
    formula: Formula, inputs: tuple[int, ...], initials: tuple[int, ...]
) -> tuple[str, list[int], list[int]]:
    """For tangents of these inputs and initial values, which follow the operator's own.

    Returns its text, the inputs that it reads, and the outputs whose tangents it gives.
    """
    size, count = len(formula.fields), len(formula.inputs)
    tangents: dict[Node, Node] = {}
    for node in formula.state("a") + formula.state("b"):
        if node.dtype in FLOATS:
            tangents[node] = leaf(node.op, node.dtype, size + node.detail[0])
    for place, n in enumerate(inputs, start=count):
        tangents |= zip(formula.input_words(n), formula.input_words(n, place))
    for place, n in enumerate(initials, start=len(formula.initials)):
        port = formula.initials[n]
        tangents |= zip(port.leaves("initial", n), port.leaves("initial", place))

    moving = [n for n, port in enumerate(formula.outputs) if dtypes.is_inexact(port.torch_dtype)]
    dual = Formula(
        f"{formula.name}_tangent",
        inputs=formula.inputs + tuple([formula.inputs[n] for n in inputs]),
        initials=formula.initials + tuple([formula.initials[n] for n in initials]),
        outputs=tuple([formula.outputs[n] for n in moving]),
        fields=formula.fields * 2,
        identity=formula.identity + tuple([number(0, each.dtype) for each in formula.identity]),
        lift=formula.lift + pushed_forward(formula.lift, tangents),
        start=formula.start + pushed_forward(formula.start, tangents),
        combine=formula.combine + pushed_forward(formula.combine, tangents),
        results=tuple([pushed_forward(formula.results[n], tangents) for n in moving]),
        defeats_identity=formula.defeats_identity,
    )
    owners = [*range(count), *inputs]
    order = sorted(range(len(owners)), key=lambda place: owners[place])
    dual, read = rewrites.without_unread_inputs(rewrites.simplified(dual), order, at_least=1)
    return dual.to_text(), read, moving


def of_results(
    formula: Formula, request: Request, operands: Operands, tangents: Operands, run: Run
) -> list[Tensor | None]:
    """`tangents` has the form of `operands`, with None where there is none."""

    def present(tensors: Sequence[Tensor | None]) -> dict[int, Tensor]:
        return {n: each for n, each in enumerate(tensors) if each is not None}

    of_inputs, of_initial = present(tangents.inputs), present(tangents.initial)
    text, read, moving = _dual(formula, tuple(of_inputs), tuple(of_initial))
    found: list[Tensor | None] = [None] * len(formula.outputs)
    if moving:
        inputs = [*operands.inputs, *of_inputs.values()]
        *others, lead = [inputs[n] for n in read]
        # The inputs that are left must still give the call its shape and its device.
        shape = leading_shape([each.shape for each in operands.inputs], formula.inputs)
        trailing = formula.inputs[[*range(len(formula.inputs)), *of_inputs][read[-1]]].shape
        lead = numbers.moved(lead, operands.inputs[-1].device).expand((*shape, *trailing))
        initial = (*operands.initial, *of_initial.values())
        dual = operands._replace(inputs=(*others, lead), initial=initial)
        for n, each in zip(moving, run(changed(request, operator=text), dual)):
            found[n] = each
    return found
