"""What a loop's forward pass saves, and how its derived loops are run on those tensors."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..calls.problem import leading_shape
from ..calls.request import Operands, Request, Results, Run, replace, resolved_dims, with_roles
from ..calls.shapes import guard_or_false
from ..operators import Formula, TensorSpec
from . import loop_formulas, loop_sizes
from .autograd_call import AutogradCall, check_is_differentiable
from .backward import OFFSETS, Shape, Tensors, summed_to, unread_input
from .loop_formulas import Options
from .reverse import SHAPE, Derived, Key

_text_of = functools.lru_cache(maxsize=1024)(Formula.to_text)


def _keys(roles: Sequence[str]) -> list[Key]:
    return [Key(role, roles[:n].count(role)) for n, role in enumerate(roles)]


def _run_derived(
    derived: Derived, tensors: Tensors, request: Request, *, shape: Shape, like: Tensor, run: Run
) -> Tensors:
    """`request` gives the dim and the direction, `shape` the call's, and `like` its device."""
    if SHAPE in derived.keys:
        tensors = tensors | {SHAPE: unread_input(like).expand(shape)}
    given, count = [tensors[key] for key in derived.keys], len(derived.formula.inputs)
    operands = Operands(
        tuple(given[:count]), offsets=tensors.get(OFFSETS), initial=tuple(given[count:])
    )
    results = run(replace(request, operator=_text_of(derived.formula)), operands)
    return dict(zip(derived.targets, results))


class LoopCall(AutogradCall):
    """For reverse mode. The forward pass also writes checkpoints, if the VJP reads any state."""

    def __init__(
        self,
        request: Request,
        roles: tuple[str, ...],
        run: Run,
        *,
        formula: Formula,
        wanted: tuple[Key, ...],
    ) -> None:
        super().__init__(request, roles, run)
        check_is_differentiable(formula)
        self.backward_name, self.formula = f"{formula.name}_backward", formula
        self.options = Options(
            wanted, loop_formulas.differentiable_outputs(formula), request.reverse
        )
        self.stored = loop_formulas.checkpoints_for(formula, self.options)
        read = {OFFSETS, *loop_formulas.backward(formula, self.options, self.stored).keys}
        if self.stored.fields:
            read.update(loop_formulas.every_state(formula, self.stored).keys)
            storing = loop_formulas.storing(formula, self.stored)
            self.forward_request = replace(request, operator=storing.to_text())
            self.visible = len(formula.outputs)
        self.places = {key: n for n, key in enumerate(_keys(roles))}
        self.saved = [key for key in self.places if key in read]
        self.saved_keys = self.saved + [Key("result", n) for n in range(len(self.stored.fields))]

    def save(self, ctx: Any, results: Results, tensors: Results) -> None:
        checkpoints = results[len(self.formula.outputs) :]
        ctx.save_for_backward(*[tensors[self.places[key]] for key in self.saved], *checkpoints)

    def gradients(self, ctx: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradient of each operand, from `grads`, which are those of the results."""
        found: list[Tensor | None] = [None] * len(ctx.shapes)
        given = {n: grad for n in self.options.given if (grad := grads[n]) is not None}
        if not given:
            return found
        tensors = dict(zip(self.saved_keys, ctx.saved_tensors))
        tensors |= {Key("grad", n): grad for n, grad in given.items()}
        shape = leading_shape(ctx.shapes, self.formula.inputs)
        (dim,) = resolved_dims(self.request.dims, len(shape))
        run = functools.partial(
            _run_derived, shape=shape, like=next(iter(given.values())), run=self.run
        )

        # Checkpoints have no derivative. So a gradient that may be differentiated takes every state
        # from a loop that has one.
        stored = self.stored
        is_differentiated = torch.is_grad_enabled() or _torch.is_in_forward_mode()
        if is_differentiated and stored.fields:
            tensors |= run(loop_formulas.every_state(self.formula, stored), tensors, self.request)
            stored = stored._replace(interval=0)

        given_shapes = {key: ctx.shapes[self.places[key]] for key in self.options.wanted}
        shapes = {
            key: _with_all_dims(
                own, loop_formulas.spec_of(self.formula, key), rank=len(shape), dim=dim
            )
            for key, own in given_shapes.items()
        }
        options = self.options._replace(given=tuple(given))
        request = replace(self.request, reverse=not self.request.reverse)
        summed_lines = functools.partial(loop_sizes.summed_lines, self.formula, shape, dim)
        for one_pass in _passes(
            options,
            shapes,
            shape=shape,
            dim=dim,
            summed_lines=None if is_differentiated else summed_lines,
        ):
            derived = loop_formulas.backward(self.formula, one_pass, stored)
            for key, gradient in run(derived, tensors, request).items():
                gradient, own = summed_to(gradient, shapes[key], self), given_shapes[key]
                found[self.places[key]] = (
                    gradient.reshape(own) if len(own) < gradient.ndim else gradient
                )
        return found


def _with_all_dims(shape: Shape, spec: TensorSpec, *, rank: int, dim: int) -> Shape:
    """An operand's shape, with size 1 for each of the call's dims that it lacks."""
    lacks_dim = spec.indexing == "line"
    padded = (*[1] * (rank - lacks_dim + len(spec.shape) - len(shape)), *shape)
    return (*padded[:dim], 1, *padded[dim:]) if lacks_dim else padded


def _passes(
    options: Options,
    shapes: dict[Key, Shape],
    *,
    shape: Shape,
    dim: int,
    summed_lines: Callable[[int], int] | None,
) -> list[Options]:
    """The backward loops to run, so that no broadcast input's gradient is made at full size.

    `summed_lines` gives the lines in a partial sum along a dim, if those are allowed. They run
    along one dim, so inputs that share no broadcast dim take a pass each.
    """
    is_one = [guard_or_false(size == 1) for size in shape]
    broadcast = {
        key: [n for n in range(len(shape)) if guard_or_false(own[n] == 1) and not is_one[n]]
        for key, own in shapes.items()
        if key.kind == "inputs"
    }
    constant = tuple([key for key, dims in broadcast.items() if dim in dims])
    left = {key: dims for key, dims in broadcast.items() if dims and dim not in dims}
    wanted = [key for key in options.wanted if key not in left]
    if not (left and summed_lines):
        return [options._replace(constant=constant)]

    passes = []
    while left:
        counts = collections.Counter(n for dims in left.values() for n in dims)
        summed = max(counts, key=lambda n: (counts[n], summed_lines(n), n))
        shared = [key for key in left if summed in left[key]]
        passes.append(
            options._replace(
                wanted=(*wanted, *shared),
                constant=constant,
                shared=tuple(shared),
                summed_dim=summed - len(shape),
                summed_lines=summed_lines(summed),
            )
        )
        wanted, left = [], {key: dims for key, dims in left.items() if key not in shared}
    return passes


def tangents_of_results(
    formula: Formula, request: Request, operands: Operands, *, tangents: Operands, run: Run
) -> list[Tensor | None]:
    """`tangents` has the form of `operands`, with None where there is none."""
    roles, values = zip(*with_roles(operands))
    tensors, changed = dict(zip(_keys(roles), values)), []
    for role in ("inputs", "initial"):
        for n, tangent in enumerate(getattr(tangents, role)):
            if tangent is not None:
                changed.append(Key(role, n))
                tensors[Key(f"tangent of {role}", n)] = tangent
    device = operands.inputs[-1].device
    like = [tensor for tensor in tensors.values() if tensor.device == device][-1]
    found: Tensors = {}
    if loop_formulas.differentiable_outputs(formula):
        shape = leading_shape([input.shape for input in operands.inputs], formula.inputs)
        dual = loop_formulas.tangent(formula, tuple(changed))
        found = _run_derived(dual, tensors, request, shape=shape, like=like, run=run)
    return [found.get(Key("output", n)) for n in range(len(formula.outputs))]
