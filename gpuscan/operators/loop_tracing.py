"""Runs a `Loop`'s step on symbols, once, to get its `LoopDefinition`."""

from __future__ import annotations

from typing import Any

import torch

from .. import dtypes
from ..expressions.nodes import make, topological_order
from ..expressions.storage import nodes_in
from . import limits, rerolling, tracing
from .definition import Array, Arrays, LoopDefinition
from .structure import Structure, leaves_of
from .symbols import Function, Trace, Untraceable
from .tracing import Form, Returned, Shapes, State

_MAX_INPUT_NUMBERS = limits.MAX_LOOP_NUMBERS, limits.MAX_LOOP_INPUT_NUMBERS  # in one, and in all


def state_of(initial: Any) -> State:
    state = State(
        initial, "initial", lambda size: limits.check_loop_state(size, limits.MAX_WIDE_NUMBERS)
    )
    for part in leaves_of(initial):
        if isinstance(part, torch.Tensor):
            dtypes.check(part.dtype, "initial")
            if part.requires_grad:
                raise ValueError(
                    "a Loop's initial is compiled in, and so cannot be learned; give the Loop "
                    "zeros of this shape, and pass the tensor to scan or reduce as initial="
                )
    return state


def _with_dtypes(state: State, initial: Any) -> Arrays:
    """A tensor keeps its dtype, as it would in a Python loop. A number has none yet."""

    def typed(array: Array, part: Any) -> Array:
        if not isinstance(part, torch.Tensor):
            return array
        dtype = dtypes.name(part.dtype)
        return Array(array.shape, tuple([make("cast", [x], "", dtype) for x in array.entries]))

    return tuple(map(typed, state.identity, leaves_of(initial)))


def _possible_shapes(step: Function, shapes: Any, may_be_wide: bool) -> list[Shapes]:
    """The inputs' trailing dims, for each number of inputs that the loop may be given."""
    counts = [n for n in range(1, limits.MAX_INPUTS + 1) if tracing.takes(step, 1 + n) is not False]
    if not counts:
        raise TypeError(
            f"step must take the state and then 1 to {limits.MAX_INPUTS} inputs, by position, as "
            "in step(state, x); to pass more, stack them and say so with shapes="
        )
    if shapes is None:
        return [((),) * count for count in counts]
    most = (limits.MAX_WIDE_INPUT_NUMBERS,) * 2 if may_be_wide else _MAX_INPUT_NUMBERS
    shapes = tracing.checked_shapes(shapes, *most)
    if len(shapes) not in counts:
        raise TypeError(f"shapes has {len(shapes)} entries; give one for each of step's inputs")
    return [shapes]


def _traced(step: Function, state: State, shapes: Shapes, width: int) -> tuple[Arrays, Returned]:
    """The next state, and the outputs. `width` is that of the dim that may turn out to be wide."""
    most = limits.MAX_WIDE_OPERATIONS if width else limits.MAX_OPERATIONS
    trace = Trace(has_position=True, is_loop=True, max_operations=most)
    with tracing.tracing("the Loop's step", step, trace):
        returned = tracing.applied(step, [state.leaves("a"), *tracing.of_shapes("x", shapes)])
        if not (isinstance(returned, (tuple, list)) and len(returned) == 2):
            raise Untraceable(
                "it must return a pair, (state, output); to output the state, return it twice"
            )
        stepped, output = state.arrays_of(returned[0]), returned[1]
        if output is None:
            return stepped, Returned((), Structure(()))
        most = limits.MAX_WIDE_NUMBERS if width else limits.MAX_LOOP_NUMBERS
        return stepped, tracing.results_of(output, most)


def _check_size(definition: LoopDefinition) -> None:
    """Tracing allowed for a wide dim. Only now is it known what has one."""
    limits.check_loop_state(sum(len(part.entries) for part in definition.start))
    inputs, outputs = ([len(a.entries) for a in x] for x in (definition.lift, definition.results))
    graphs = topological_order(nodes_in((definition.combine, definition.results)))
    for what, count, most in (
        ("numbers in an input or an output", max(inputs + outputs), limits.MAX_LOOP_NUMBERS),
        ("numbers in all its inputs", sum(inputs), limits.MAX_LOOP_INPUT_NUMBERS),
        ("scalar operations", sum(bool(node.args) for node in graphs), limits.MAX_OPERATIONS),
    ):
        if count > most:
            raise ValueError(
                f"a Loop may have {most:,} {what}, not {count:,}; {limits.WIDE_DIM_RULE}. "
                "Otherwise do some of the work in torch, before or after the scan"
            )


def forms(step: Function, initial: Any, shapes: Any) -> dict[tuple[int, bool], Form | str]:
    """By the number of inputs and whether the call reduces: a form, or why there is none.

    Raises if there is none at all.
    """
    state = state_of(initial)
    found: dict[tuple[int, bool], Form | str] = {}
    last_dims = [shape[-1] for shape in state.shapes if shape]
    width = max([size for size in last_dims if size in limits.WIDTHS], default=0)
    if not width:
        limits.check_loop_state(sum(len(part.entries) for part in state.identity))
    for inputs in _possible_shapes(step, shapes, may_be_wide=width > 0):
        scans, reduces = (len(inputs), False), (len(inputs), True)
        try:
            stepped, outputs = _traced(step, state, inputs, width)
        except TypeError as error:
            found[scans] = found[reduces] = str(error)
            continue
        unrolled = LoopDefinition(
            inputs=inputs,
            initials=state.shapes,
            identity=_with_dtypes(state, initial),
            lift=tuple([input.array() for input in tracing.of_shapes("x", inputs)]),
            start=state.arrays("initial"),
            combine=stepped,
            results=outputs.arrays,
        )
        definition = rerolling.rerolled(unrolled, width)
        _check_size(definition)
        found[reduces] = Form(definition._replace(results=()), state.structure)
        found[scans] = "this Loop's output is None, so it has nothing to scan; use reduce"
        if outputs.arrays:
            found[scans] = Form(definition, outputs.structure)
    if all(isinstance(form, str) for form in found.values()):
        raise TypeError(next(iter(found.values())))
    return found
