"""Forward mode: the same operator, on values and their tangents side by side."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor

from .. import dtypes
from ..auxiliary import scalars
from ..calls.problem import leading_shape
from ..calls.request import Operands, Request, Run, replace
from ..expressions.derivatives import jvp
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
        tangents |= zip(formula.input_components(n), formula.input_components(n, place))
    for place, n in enumerate(initials, start=len(formula.initials)):
        spec = formula.initials[n]
        tangents |= zip(spec.leaves("initial", n), spec.leaves("initial", place))

    inexact = [n for n, spec in enumerate(formula.outputs) if dtypes.is_inexact(spec.torch_dtype)]
    dual = Formula(
        f"{formula.name}_tangent",
        inputs=formula.inputs + tuple([formula.inputs[n] for n in inputs]),
        initials=formula.initials + tuple([formula.initials[n] for n in initials]),
        outputs=tuple([formula.outputs[n] for n in inexact]),
        fields=formula.fields * 2,
        identity=formula.identity + tuple([number(0, field.dtype) for field in formula.identity]),
        lift=formula.lift + jvp(formula.lift, tangents),
        start=formula.start + jvp(formula.start, tangents),
        combine=formula.combine + jvp(formula.combine, tangents),
        results=tuple([jvp(formula.results[n], tangents) for n in inexact]),
        defeats_identity=formula.defeats_identity,
        restarts_itself=formula.restarts_itself,
    )
    ids = [*range(count), *inputs]
    order = sorted(range(len(ids)), key=lambda place: ids[place])
    dual, read = rewrites.without_unread_inputs(rewrites.simplified(dual), order, at_least=1)
    if dual.inputs[-1].indexing == "segment":  # a table cannot give the call its shape
        dual, read = dual._replace(inputs=(*dual.inputs, formula.inputs[-1])), [*read, count - 1]
    return dual.to_text(), read, inexact


def of_results(
    formula: Formula, request: Request, operands: Operands, *, tangents: Operands, run: Run
) -> list[Tensor | None]:
    """`tangents` has the form of `operands`, with None where there is none."""

    def present(tensors: Sequence[Tensor | None]) -> dict[int, Tensor]:
        return {n: tensor for n, tensor in enumerate(tensors) if tensor is not None}

    of_inputs, of_initial = present(tangents.inputs), present(tangents.initial)
    text, read, inexact = _dual(formula, tuple(of_inputs), tuple(of_initial))
    found: list[Tensor | None] = [None] * len(formula.outputs)
    if inexact:
        inputs = [*operands.inputs, *of_inputs.values()]
        *others, last_input = [inputs[n] for n in read]
        # The inputs that are left must still give the call its shape and its device.
        shape = leading_shape([input.shape for input in operands.inputs], formula.inputs)
        trailing = formula.inputs[[*range(len(formula.inputs)), *of_inputs][read[-1]]].shape
        last_input = scalars.to_device(last_input, operands.inputs[-1].device).expand(
            (*shape, *trailing)
        )
        initial = (*operands.initial, *of_initial.values())
        dual = operands._replace(inputs=(*others, last_input), initial=initial)
        for n, tangent in zip(inexact, run(replace(request, operator=text), dual)):
            found[n] = tangent
    return found
