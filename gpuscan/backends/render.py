"""The parameters of `templates/spec.j2`, which every backend's template extends."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import torch

from .. import dtypes, masks
from ..calls.request import Operands
from ..expressions import nodes, printer
from ..expressions.nodes import Node
from ..expressions.storage import nodes_in
from ..jit import BuildError
from ..jit.source import digest_of
from ..operators import Formula, transforms
from . import loop_code, structs
from .view import Operand, has_role
from .work import Variant, Work, field_dtypes

# Of combine. If a longer one were inlined, a build would take minutes.
_MAX_INLINED_STATEMENTS = 400


def digest_of_work(work: Work) -> str:
    """The same in every process."""
    name, formula, *options = work
    return digest_of(name, formula.to_text(), repr(options))[:16]


def _element_type(operand: Operand) -> str:
    # Any byte but 0 is true, and C++ may assume that a bool in memory is 0 or 1.
    is_byte = operand.dtype == torch.bool and operand.role != "outputs"
    component = dtypes.CXX_NAMES[torch.uint8 if is_byte else dtypes.real(operand.dtype)]
    count = operand.entries * (1 + operand.dtype.is_complex)
    return f"Pack<{component}, {count}>" if count > 1 else component


def _writing(formula: Formula, outputs: Sequence[int], given: dict[Node, str]) -> dict[str, Any]:
    """A function whose `results` are these outputs' numbers, each with its components."""
    results = tuple([formula.results[n] for n in outputs])
    function = printer.function(nodes_in(results), "finish", given=given)
    values = iter(function["roots"])
    components = [[next(values) for _ in result] for result in results]
    return function | {"results": list(zip(outputs, components))}


def _finishing(formula: Formula, has_summary: bool) -> dict[str, Any]:
    """The functions that give the results."""
    outputs = range(len(formula.outputs))
    if not has_summary:
        return {"summary": None, "finish": _writing(formula, outputs, {})}
    summary, totals = transforms.summary_of(formula), transforms.totals_of(formula)
    types = [printer.cxx_type(node.dtype) for node in summary]
    fields = {node: f"summary.field{n}" for n, node in enumerate(summary)}
    return {
        "summary": printer.function(summary, "finish") | {"types": types},
        "store_totals": _writing(formula, totals, {}),
        "finish": _writing(formula, [n for n in outputs if n not in totals], fields),
    }


def _operator(work: Work, long_lines: bool) -> dict[str, Any]:
    """The parameters of `operator.j2`."""
    formula, has_offsets = work.formula, has_role(work.operands, "offsets")
    is_elementwise = transforms.is_elementwise(formula) if work.transform else not formula.fields
    graphs = {name: getattr(formula, name) for name in ("identity", "lift", "start", "combine")}
    graphs["defeats_identity"] = [formula.defeats_identity]
    has_outputs_by_segment = any(spec.indexing == "segment" for spec in formula.outputs)
    needs_numbers = work.transform or has_outputs_by_segment or formula.reads("segment")
    return {
        **{name: printer.function(roots, name) for name, roots in graphs.items()},
        **_finishing(formula, has_summary=work.transform and not is_elementwise),
        "fields": [dtypes.CXX_NAMES[dtype] for dtype in field_dtypes(formula, long_lines)],
        "count_type": "int64_t" if long_lines else "int32_t",
        "has_cxx": formula.has_cxx(),
        "is_elementwise": is_elementwise and not work.reduce,
        "restarts_itself": formula.restarts_itself,
        "numbers_segments": has_offsets and needs_numbers,
        "outlines_combine": len(nodes.topological_order(formula.combine)) > _MAX_INLINED_STATEMENTS,
    }


def parameters(work: Work, variant: Variant, shared_owners: Sequence[int]) -> dict[str, Any]:
    """`shared_owners` has, for each operand, the operand whose shared memory it uses."""
    operands: list[dict[str, Any]] = []
    by_role: dict[str, list[dict[str, Any]]] = collections.defaultdict(list)
    for operand, access, owner in zip(work.operands, variant.accesses, shared_owners):
        described = {
            "name": f"{operand.role.title()}{len(by_role[operand.role])}",
            "role": operand.role if operand.is_in_memory else "static_mask",
            "stored": _element_type(operand),
            "indexing": operand.indexing,
            "shared_owner": owner,
            **access._asdict(),
        }
        operands.append(described)
        by_role[operand.role].append(described)
    axes = 1 + variant.column_rank + variant.batch_rank + variant.length_rank
    interface = structs.geometry(len(operands), axes), structs.buffers(len(operands))
    return {
        "operands": operands,
        **{role: by_role[role] for role in (*Operands._fields, "outputs")},
        **(
            loop_code.parameters(work.formula, [operand.role for operand in work.operands])
            if work.formula.body
            else _operator(work, variant.long_lines)
        ),
        "static_mask": work.static_mask and masks.as_table(work.static_mask),
        "column_rank": variant.column_rank,
        "batch_rank": variant.batch_rank,
        "length_rank": variant.length_rank,
        "reduce": work.reduce,
        "transform": work.transform,
        "reverse": work.reverse,
        "exclusive": work.exclusive,
        "structs": [struct.layout() for struct in interface],
    }


def blamed_on_operator(error: BuildError, formula: Formula) -> BuildError:
    """If the formula holds a user's C++, that is what failed to compile, so the error quotes it."""
    if not (formula.has_cxx() and error.log):
        return error
    texts = [node for node in nodes.topological_order(nodes_in(formula)) if node.op == "text"]
    combine = list(dict.fromkeys(node.detail for node in texts if node.args))
    identity = [node.detail for node in formula.identity or formula.start[: len(combine)]]
    types = ", ".join(map(printer.cxx_type, formula.fields[: len(identity)]))
    return BuildError(
        f"the Operator with combine={combine} and identity={identity} "
        f"does not compile for {types}; {error}",
        error.log,
    )
