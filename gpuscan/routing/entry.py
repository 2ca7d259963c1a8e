"""The one function that every public scan and reduction calls."""

from __future__ import annotations

from typing import Any

from torch.compiler import is_dynamo_compiling

from .. import profiling
from .._torch import is_profiling
from ..calls.request import Operands, Results
from ..native import extension
from ..operators import texts
from . import arguments, dispatch, numbers
from . import carry as carries
from . import out as out_rules
from .arguments import Options


def call(
    operator: str,
    inputs: Any,
    dim: Any,
    axis: Any = None,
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
    profile_as: str | None = None,
) -> tuple[Any, ...]:
    """Returns the results. Under `return_carry`, one more item follows them: the tuple of carries.

    The arguments are unchecked. The native path sees them first, so a repeated call is not parsed.
    A caller should pass at most 13 by name: beyond that CPython builds a dict, which takes 0.6 µs.
    """
    if carry is not None or return_carry:
        carries.refuse_jagged(inputs)
        if carry is not None and resets is None and offsets is None:
            initial, carry = carry, None  # without segments, they are the same thing

    # The fields of `Operands` and of `Options`, as plain tuples, which take far less time to make.
    given = inputs, mask, resets, offsets, initial, scalars
    options = (
        operator, reduce, dim, axis, keepdim, keepdims, dtype, exclusive, reverse, include_initial,
        accumulate, config, return_carry,
    )  # fmt: skip
    results = None
    if carry is None and not is_dynamo_compiling() and not is_profiling():
        results = extension.repeat("call", given, out, options)
    if results is None:
        results = _in_python(Operands(*given), out, Options(*options), carry=carry, name=profile_as)
    if return_carry:
        return carries.split_off(
            results, operator, arguments.one_dim(dim if axis is None else axis)
        )
    return results


def _in_python(
    given: Operands, out: Any, options: Options, *, carry: Any, name: str | None
) -> Results:
    if is_dynamo_compiling() or not is_profiling():
        return _parsed(given, out, options, carry=carry)
    with profiling.event(name or texts.function_name(options.operator, options.reduce)):
        repeated = carry is None and extension.repeat("call", given, out, options)
        return repeated or _parsed(given, out, options, carry=carry)


def _parsed(given: Operands, out: Any, options: Options, *, carry: Any) -> Results:
    request, operands = arguments.parse(given, options, has_out=out is not None)
    outputs = () if out is None else arguments.tensors(out, "out")
    if carry is None and carries.is_last_state(request, operands, outputs):
        key = "call", given, out, options
        return dispatch.route(request, operands, outputs, native_key=key, autocasts=True)

    request = dispatch.with_dtype(request, operands, outputs)
    line_start = numbers.initial(carry, request, operands.inputs) or None
    results = carries.scan(request, operands, dispatch.run, line_start=line_start)
    shown = len(results) - request.return_carry * carries.count(request.operator)
    return out_rules.copy(results[:shown], outputs) + results[shown:] if outputs else results
