"""A transform as a reduction and an elementwise call, for a backend that cannot fuse them."""

from __future__ import annotations

from ..calls.problem import Problem
from ..calls.request import Operands, Results, replace
from ..operators import transforms
from .runner import Chain, RunInto


def chain_of(problem: Problem) -> Chain:
    formula, request = problem.formula, problem.request
    reduction, finishing = transforms.in_two_passes(formula, problem.has_offsets)
    first = replace(
        request, operator=reduction.to_text(), transform=False, reduce=True, keepdim=True
    )
    second, totals = replace(request, operator=finishing.to_text()), transforms.totals_of(formula)

    def chain(operands: Operands, outputs: Results, run: RunInto) -> None:
        found = run(first, operands, ())
        for n, total in zip(totals, found):
            outputs[n].copy_(total)
        inputs = (*found[len(totals) :], *operands.inputs)
        own = tuple([output for n, output in enumerate(outputs) if n not in totals])
        run(second, operands._replace(inputs=inputs), own)

    return chain
