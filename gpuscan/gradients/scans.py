"""Gradients of scans.

With y[t] = f(y[t-1], x[t]), the whole gradient of y[t] is a recurrence in the other direction:
adjoint[t] = grad[t] + slope[t+1] * adjoint[t+1], where slope[t] is dy[t]/dy[t-1].
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..calls.problem import surely
from .forward import Forward, softmax_weight
from .lines import Lines

Gradients = list[Tensor | None]  # of the inputs, then of `initial`


class _Pass(NamedTuple):
    """The backward pass of a scan with one result for each element."""

    lines: Lines
    grad: Tensor
    result: Tensor | None
    exclusive: bool
    wants_first_input: bool
    wants_initial: bool

    def of_inclusive_results(self) -> tuple[Tensor, Tensor | int]:
        """Their gradient, and what of an exclusive scan's goes straight to `initial`."""
        lines, grad = self.lines, self.grad
        if not self.exclusive:
            return grad, 0
        direct = lines.at_starts(grad) if self.wants_initial else 0
        within = grad if lines.starts is None else grad.masked_fill(lines.starts, 0)
        return lines.later(within), direct

    def by_adjoint(self, slope: Tensor, of_inputs: Callable[[Tensor], Gradients]) -> Gradients:
        grad, direct = self.of_inclusive_results()
        adjoint, kept = self.lines.adjoint(slope, grad), self.lines.call.kept
        by_initial = direct + self.lines.at_starts(slope, adjoint) if self.wants_initial else None
        return [*(each if each is None else kept(each) for each in of_inputs(adjoint)), by_initial]


def _rule(formula: Callable[[_Pass], Gradients]) -> Callable[..., Gradients]:
    """Adds what every operator treats alike: `include_initial`, and lines with no elements."""

    def backward(call: Forward, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
        lines, result, direct = Lines(call), call.result, None
        if call.request.include_initial:
            direct, grad = lines.first(grad).squeeze(lines.dim), lines.rest(grad)
            result = None if result is None else lines.rest(result)
        if surely(lines.length == 0):
            return [*[grad] * len(call.inputs), grad.sum(lines.dim) if direct is None else direct]
        wants = wanted[0], lines.initial is not None and wanted[-1]
        *by_input, by_initial = formula(_Pass(lines, grad, result, call.request.exclusive, *wants))
        if direct is not None and by_initial is not None:
            by_initial = by_initial + direct
        return [*by_input, by_initial]

    return backward


@_rule
def sum(back: _Pass) -> Gradients:
    lines = back.lines
    found = lines.call.kept(lines.sum_back(back.grad, lines.starts, back.exclusive))
    return [found, lines.total(back.grad) if back.wants_initial else None]


@_rule
def prod(back: _Pass) -> Gradients:
    call, x = back.lines.call, back.lines.call.inputs[0]
    before = back.lines.scan("prod", x, exclusive=True, dtype=call.wide)
    return back.by_adjoint(call.kept(x, 1).to(call.wide), lambda adjoint: [adjoint * before])


@_rule
def logsumexp(back: _Pass) -> Gradients:
    lines, call, x = back.lines, back.lines.call, back.lines.call.inputs[0]
    y = lines.scan("logsumexp", x, dtype=call.wide)
    slope = softmax_weight(lines.earlier(y, -torch.inf), y)
    terms = call.kept(x.to(call.wide), -torch.inf)
    return back.by_adjoint(slope, lambda adjoint: [adjoint * softmax_weight(terms, y)])


@_rule
def extreme(back: _Pass) -> Gradients:
    """An element collects the gradients of the run of results that it wins."""
    lines, call, index = back.lines, back.lines.call, back.result
    grad, direct = back.of_inclusive_results()
    if index is None or back.exclusive:
        index = lines.scan(call.request.operator, call.inputs[0].detach())
    wins = index == lines.positions()
    runs = lines.sum_back(grad, wins if lines.starts is None else wins | lines.starts)
    by_initial = direct + lines.total(grad, index < 0) if back.wants_initial else None
    return [torch.where(wins, runs, 0), by_initial]


def _recurrence(back: _Pass) -> Gradients:
    lines, h = back.lines, back.result
    assert h is not None

    def of_inputs(adjoint: Tensor) -> Gradients:
        if not back.wants_first_input:
            return [None, adjoint]
        return [adjoint * h if back.exclusive else lines.times_earlier(adjoint, h), adjoint]

    return back.by_adjoint(lines.call.kept(lines.call.inputs[0], 1), of_inputs)


recurrence = _rule(_recurrence)


def last_of_recurrence(call: Forward, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
    """For the reduction that is a recurrence's last result."""
    lines = Lines(call)
    if surely(lines.length == 0):
        return [grad, grad]
    grad = lines.joined(lines.first(grad), torch.zeros_like(lines.rest(grad)), backwards=True)
    h = lines.scan("recurrence", *call.inputs)
    return _recurrence(_Pass(lines, grad, h, False, wanted[0], False))
