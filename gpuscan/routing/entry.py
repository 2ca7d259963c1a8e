"""The one function that every public scan and reduction calls."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import profiling
from .._torch import is_profiling
from ..calls.request import Operands, Results, flatten, kind_of
from ..native import extension
from ..native.launch_cache import NativeKey
from ..operators import texts
from . import arguments, dispatch, jagged, loops, numbers
from . import carry as carries
from . import out as out_rules
from .arguments import Options


def call(
    operator: str,
    inputs: Any,
    dim: Any,
    axis: Any = None,
    sequential: Any = False,
    groups: Any = None,
    # The rest are passed by name. They are not keyword-only, since Python is slow to default those.
    dtype: Any = None,
    out: Any = None,
    mask: Any = None,
    offsets: Any = None,
    accumulate: Any = None,
    config: Any = None,
    reduce: bool = False,
    keepdim: Any = False,
    keepdims: Any = None,
    resets: Any = None,
    initial: Any = None,
    include_initial: Any = False,
    exclusive: Any = False,
    reverse: Any = False,
    carry: Any = None,
    return_carry: Any = False,
    scalars: Any = None,
    transform: bool = False,
    profile_as: str | None = None,
) -> tuple[Any, ...]:
    """Returns the results. Under `return_carry`, one more item follows them: the tuple of carries.

    The arguments are unchecked. The native path sees them first, so a repeated call is not parsed.
    A caller should pass at most 13 by name: beyond that CPython builds a dict, which takes 0.6 µs.
    """
    order = None
    if groups is not None:
        offsets, order = arguments.grouped(groups, offsets)
    # The operands in their kernel's order, and `Options`: plain tuples take far less time to make.
    tensors: tuple[Any, ...]
    if sequential:
        caller, tensors = "loop", (mask, resets, inputs, offsets, order, initial, carry)
    else:
        if (carry is not None or return_carry) and _is_jagged(inputs):
            return_carry = return_carry and "segments"
        elif carry is not None and resets is None and offsets is None:
            initial, carry = carry, None  # without segments, they are the same thing
        caller, tensors = "call", (inputs, mask, resets, offsets, order, initial, scalars, carry)
    options = (
        operator, reduce, dim, axis, keepdim, keepdims, dtype, exclusive, reverse, include_initial,
        accumulate, config, return_carry, transform,
    )  # fmt: skip
    results = None
    if not is_dynamo_compiling() and not is_profiling():
        results = extension.repeat(caller, tensors, out, options)
    if results is None:
        given = Operands(inputs, mask, resets, offsets, order, initial, scalars)
        results = _in_python((caller, tensors, out, options), given, carry=carry, name=profile_as)
    if not return_carry:
        return results
    if sequential or type(return_carry) is str:
        return carries.split_off(results, operator, None)
    return carries.split_off(results, operator, arguments.one_dim(dim if axis is None else axis))


def _is_jagged(inputs: Any) -> bool:
    """`inputs` is unchecked."""
    for input in inputs if isinstance(inputs, (tuple, list)) else (inputs,):
        if isinstance(input, Tensor) and input.is_nested:
            return True
    return False


def _in_python(key: NativeKey, given: Operands, *, carry: Any, name: str | None) -> Results:
    if is_dynamo_compiling() or not is_profiling():
        return _parsed(key, given, carry)
    options = Options(*key[3])
    with profiling.event(name or texts.function_name(options.operator, kind_of(options))):
        return extension.repeat(*key) or _parsed(key, given, carry)


def _parsed(key: NativeKey, given: Operands, given_carry: Any) -> Results:
    in_order, out, options = key[0] == "loop", key[2], Options(*key[3])
    request, operands = arguments.parse(given, options, has_out=out is not None)
    outputs = () if out is None else arguments.tensors(out, "out")
    may_autocast = dispatch.would_autocast(request, operands.inputs[-1])
    is_jagged = jagged.is_among(flatten(operands))
    by_segment = arguments.is_by_segment(
        options.return_carry, is_jagged or given.offsets is not None
    )
    is_one_tree_call = given_carry is None and not by_segment and not in_order
    if is_one_tree_call and carries.is_last_state(request, operands, outputs):
        return dispatch.route(request, operands, outputs, native_key=key, may_autocast=may_autocast)

    request = dispatch.with_dtype(request, operands, outputs)
    carry = numbers.initial(given_carry, request, operands.inputs)
    if is_jagged:
        if len(outputs) > 0:
            raise ValueError("out= does not go with a jagged tensor; drop it, or pass .values()")
        results = jagged.run(request, operands, dispatch.run, carry=carry, in_order=in_order)
    elif not in_order:
        results = carries.scan(
            request, operands, dispatch.run, carry=carry or None, by_segment=by_segment
        )
    elif not loops.is_one_call(request, operands, outputs):
        results = loops.scan(request, operands, dispatch.run, carry=carry, by_segment=by_segment)
    else:
        one_call = loops.as_one_call(
            request, operands, dispatch.run, carry=carry, by_segment=by_segment
        )
        return dispatch.route(*one_call, outputs, native_key=key, may_autocast=may_autocast)
    shown = len(results) - request.return_carry * carries.count(request.operator)
    return out_rules.copy(results[:shown], outputs) + results[shown:] if outputs else results
