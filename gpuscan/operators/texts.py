"""A call names its operator by a string, its *text*. This module reads those.

A text is a built-in's name, or the whole value of an `Operator` or of a `Formula`. So it is cheap
to hash, torch.compile can pass it on, and a file can hold it.
"""

from __future__ import annotations

import functools
from typing import Any

from .. import _torch
from ..expressions import storage
from ..expressions.nodes import topological_order
from ..expressions.operations import OPERATIONS
from . import built_in, cxx, formula, identity, log_sums, loop_lowering, lowering, statistics
from .built_in import Form
from .definition import Array, Definition, LoopDefinition, Traits
from .formula import Formula
from .lowering import Dtypes
from .promotion import COMPLEX, FLOAT, kind_of

BUILT_IN = {op.traits.name: op for op in (*built_in.ALL, log_sums.LOGSUMEXP, *statistics.ALL)}

_CUSTOM = Traits("custom", is_custom=True, has_narrow_positions=False, shards=("scan",))
_LONGEST_TEXT = 1 << 24


def traits_of(text: str) -> Traits:
    return BUILT_IN[text].traits if text in BUILT_IN else _CUSTOM


@_torch.constant_under_compile
def function_name(text: str, kind: str) -> str:
    """For the profiler: the public function behind the call, or a derived formula's name."""
    if text not in BUILT_IN:
        found = _parsed(text)
        return found.name if isinstance(found, Formula) else kind
    traits = traits_of(text)
    return (traits.reduce_function if kind == "reduce" else traits.scan_function) or traits.name


def of_definition(definition: Definition) -> str:
    kind = "loop" if isinstance(definition, LoopDefinition) else "definition"
    return storage.dumps(kind, definition)


def is_formula(text: str) -> bool:
    """Whether it is an operator that gpuscan derived, such as a gradient. Its dtypes are fixed."""
    return storage.is_kind(text, "formula")


@_torch.constant_under_compile
def is_loop(text: str) -> bool:
    """Whether it is a user's `Loop`."""
    return storage.is_kind(text, "loop")


def is_loop_formula(text: str) -> bool:
    return is_formula(text) and _parsed(text).body is not None  # type: ignore[union-attr]


@functools.lru_cache(maxsize=1024)
def checkpoint_outputs(text: str) -> tuple[int, ...]:
    found = _parsed(text)
    outputs = found.outputs if isinstance(found, Formula) else ()
    return tuple([n for n, spec in enumerate(outputs) if spec.indexing == "checkpoint"])


def _definition(text: str) -> Definition:
    kind = "loop" if is_loop(text) else "definition"
    inputs, initials, *graphs, defeats_identity = storage.loads(kind, text)
    arrays = [tuple([Array(*fields) for fields in graph]) for graph in graphs]
    make: Any = LoopDefinition if kind == "loop" else Definition
    return make(inputs, initials, *arrays, defeats_identity)


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> Definition | Formula | cxx.Expressions:
    if text in BUILT_IN:
        return built_in.traced(BUILT_IN[text])
    refusal = ValueError(f"{text[:60]!r} is neither a built-in operator nor an Operator")
    is_graph = any(storage.is_kind(text, kind) for kind in ("formula", "definition", "loop"))
    try:
        if not is_graph:
            return cxx.from_text(text)
        if len(text) <= _LONGEST_TEXT:
            return formula.from_text(text) if is_formula(text) else _definition(text)
    except (MemoryError, RecursionError, SyntaxError, TypeError, LookupError):  # deep nesting too
        pass
    except ValueError:
        if not is_graph:
            raise
    raise refusal


@_torch.constant_under_compile
def trailing_dims(text: str) -> tuple[tuple[tuple[int, ...], ...], tuple[tuple[int, ...], ...]]:
    """The trailing dims of each input, and those of each initial value."""
    found = _parsed(text)
    if isinstance(found, cxx.Expressions):
        return (((),) * len(found.combine),) * 2
    if isinstance(found, Formula):
        return tuple([p.shape for p in found.inputs]), tuple([p.shape for p in found.initials])
    return found.inputs, found.initials


@_torch.constant_under_compile
def wraps(text: str, part: int) -> bool:
    """Whether an integer that is too large for this part of the state may wrap round."""
    found = _parsed(text)
    if isinstance(found, cxx.Expressions):
        return found.wraps(part)
    if text in BUILT_IN or isinstance(found, Formula):
        return traits_of(text).always_loses is None and not is_loop_formula(text)
    graphs = storage.nodes_in((found.combine, found.results))
    return all(OPERATIONS[node.op].is_modular for node in topological_order(graphs))


@_torch.constant_under_compile
def part_dtype(text: str, part: int, inputs: tuple[str, ...]) -> str:
    """The dtype of a part of an `Operator`'s state, without `accumulate`. It checks nothing."""
    found = _parsed(text)
    parts = list(inputs)
    if isinstance(found, Definition) and len(inputs) == len(found.inputs):
        kind = (
            loop_lowering.LoopLowering if isinstance(found, LoopDefinition) else lowering.Lowering
        )
        parts = kind(found, _CUSTOM, Dtypes(inputs)).parts
    return parts[min(part, len(parts) - 1)]


@_torch.constant_under_compile
@_torch.cached
def uses_position(text: str) -> bool:
    """Whether a user's operator calls `position()`, which counts within one dense tensor."""
    nodes = topological_order(storage.nodes_in(_parsed(text)))
    return text not in BUILT_IN and any(node.op == "index" for node in nodes)


def _suited(op: built_in.BuiltIn, given: Dtypes, form: Form) -> Definition:
    """The form of a built-in that serves these dtypes."""
    kind = kind_of(given.common or given.inputs[-1])
    by_kind = op.for_complex if kind == COMPLEX else op.for_integers if kind < FLOAT else None
    op = (op.bare if form == "bare" else None) or by_kind or op
    is_forward = form == "forward" and not given.has_carry  # a carry is the full form's state
    return built_in.traced((op.forward if is_forward else None) or op)


@functools.lru_cache(maxsize=1024)
def formula_for(text: str, given: Dtypes, form: Form = "full") -> Formula:
    """An operator that lacks the form asked for gives its full one."""
    found = _parsed(text)
    if isinstance(found, Formula):
        if (given.inputs, given.initials) != tuple(
            [tuple([spec.dtype for spec in specs]) for specs in (found.inputs, found.initials)]
        ):
            raise TypeError(f"{found.name} was derived for other dtypes; export or record it again")
        return found
    if isinstance(found, LoopDefinition):
        return loop_lowering.lowered(found, _CUSTOM, given)
    if isinstance(found, cxx.Expressions):
        may_wrap = [found.wraps(part) for part in range(len(found.combine))]
        lowered = lowering.of_cxx(found.combine, found.identity, given, may_wrap=may_wrap)
        return lowered if found.is_finite_at_identity() else identity.guarded(lowered)
    if text in BUILT_IN:
        found = _suited(BUILT_IN[text], given, form)
    elif log_sums.is_plain_log_sum(found):
        found = _suited(log_sums.LOGSUMEXP, given, form)
    lowered = lowering.lowered(found, traits_of(text), given, may_wrap=wraps(text, 0))
    return lowered if text in BUILT_IN else identity.guarded(lowered)
