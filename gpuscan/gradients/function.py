"""Attaches derivatives to results that a kernel has already made, as torch's own operators do."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch, profiling
from ..calls import three_pass
from ..calls.problem import formula_of
from ..calls.request import Results, unflatten
from ..operators import texts
from . import backward, loops, reductions, scans, tangents, transforms
from .autograd_call import AutogradCall, ReverseCall, check_is_differentiable


def _version_watcher(result: Tensor) -> Tensor:
    """A tensor that shares its version counter, but not its memory."""
    watcher = result.detach()
    watcher.data = result.new_empty(0)
    return watcher


def _save(
    ctx: Any, call: ReverseCall, results: Results, *, tensors: Results, is_eager: bool
) -> None:
    states = [] if call.recomputes_states else [results[n] for n in call.states]
    ctx.watchers = None
    if is_eager and call.can_recompute:  # so that its results may be changed in place
        ctx.watchers, states = (
            [_version_watcher(state) for state in states],
            [state.data for state in states],
        )
    ctx.save_for_backward(*[tensors[call.places[key]] for key in call.saved], *states)


def _saved(ctx: Any, call: ReverseCall) -> backward.Tensors:
    tensors = dict(zip(call.saved_keys, ctx.saved_tensors))
    if ctx.watchers is None:
        must_recompute = call.recomputes_states and not call.rescans
    else:
        must_recompute = torch.is_grad_enabled() or any(map(_torch.version_of, ctx.watchers))
    if must_recompute:
        tensors |= backward.recomputed_states(call, tensors, three_pass.replaced(call.request))
    return tensors


def _gradients(ctx: Any, grads: tuple[Tensor | None, ...]) -> list[Tensor | None]:
    """The gradient of each operand, from `grads`, which are those of the results."""
    call, shapes = ctx.call, ctx.shapes
    if isinstance(call, loops.LoopCall):
        return call.gradients(ctx, grads)
    found: list[Tensor | None] = [None] * len(shapes)
    given = tuple([n for n, grad in enumerate(grads) if grad is not None])
    if not given:
        return found
    tensors = _saved(ctx, call) if call.saved_keys else {}
    for n in given:
        tensors[call.grads[n]] = grads[n]  # type: ignore[assignment]
    kind = reductions if call.request.reduce else transforms if call.request.transform else scans
    for key, gradient in kind.gradients(call, call.derivative(given), tensors, shapes).items():
        place = call.places[key]
        found[place] = backward.summed_to(gradient, shapes[place], call)
    return found


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: AutogradCall, is_eager: bool, results: Results, *tensors: Tensor
    ) -> Results:
        ctx.call, ctx.shapes = call, [tensor.shape for tensor in tensors]
        ctx.set_materialize_grads(False)
        if not is_eager:
            ctx.save_for_forward(*tensors)
        if checkpoints := texts.checkpoint_outputs(call.forward_request.operator):
            ctx.mark_non_differentiable(*[results[n] for n in checkpoints])
        if isinstance(call, loops.LoopCall):
            call.save(ctx, results, tensors)
        elif call.saved_keys:
            _save(ctx, call, results, tensors=tensors, is_eager=is_eager)  # type: ignore[arg-type]
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if not isinstance(ctx.call, (ReverseCall, loops.LoopCall)):
            return (None,) * (3 + len(ctx.shapes))
        if not _torch.is_profiling():  # even an empty `with` shows in a small call's time
            return None, None, None, *_gradients(ctx, grads)
        with profiling.event(ctx.call.backward_name):
            return None, None, None, *_gradients(ctx, grads)

    @staticmethod
    def jvp(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        call = ctx.call
        with _torch.outer_tangents():
            operands = unflatten(
                call.roles, [_torch.primal_of(tensor) for tensor in ctx.saved_tensors]
            )
            formula = formula_of(call.forward_request, operands)
            check_is_differentiable(formula)
            request, changes = three_pass.replaced(call.request), unflatten(call.roles, given[3:])
            of_results = loops.tangents_of_results if formula.body else tangents.of_results
            return tuple(of_results(formula, request, operands, tangents=changes, run=call.run))


_apply = _torch.bare_apply(_Attached)


def attacher(call: AutogradCall, is_eager: bool) -> Callable[..., Results]:
    """A function from the forward pass's results and operands to the caller's results.

    `is_eager` says that the tensors are plain, and have no tangents.
    """
    attach = functools.partial(_apply, call, is_eager)
    return attach if call.visible is None else lambda *given: attach(*given)[: call.visible]
