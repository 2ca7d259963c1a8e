"""The template parameters that describe a call on either device."""

from __future__ import annotations

import collections
from typing import Any

from .. import dtypes, masks
from ..problem import Problem
from ..view import View


def homes(view: View) -> list[int]:
    """Whose shared memory each operand uses: an output overwrites an input of its own kind."""
    found = list(range(len(view.operands)))
    free = {n: each for n, each in enumerate(view.operands) if each.role == "Input"}
    for n, output in enumerate(view.operands):
        twins = [m for m, each in free.items() if each[1:3] == output[1:3]]
        if output.role == "Output" and twins:
            found[n] = twins[0]
            del free[twins[0]]
    return found


def _static_mask(text: str) -> dict[str, Any]:
    """Row lengths if every row keeps a prefix; otherwise a table of bits."""
    shape, bits = masks.parse(text)
    width = shape[-1] if shape and bits else 1
    rows = [bits[start : start + width] for start in range(0, len(bits), width)] or ["0"]
    if width > 1 and not any("01" in row for row in rows):
        return {"width": width, "table": [row.count("1") for row in rows]}
    words = [bits[start : start + 32] for start in range(0, len(bits), 32)] or ["0"]
    return {"width": 0, "table": [hex(int(word[::-1], 2)) for word in words]}


def parameters(problem: Problem, view: View) -> dict[str, Any]:
    request, formula = problem.request, problem.formula
    operands: list[dict[str, Any]] = []
    by_role: dict[str, list[dict[str, Any]]] = collections.defaultdict(list)
    for each, home in zip(view.operands, homes(view)):
        operands.append(
            {
                "name": f"{each.role}{len(by_role[each.role])}",
                "type": dtypes.CXX_NAMES[each.dtype],
                "layout": each.layout,
                "dense": each.dense,
                "folded": each.folded,
                "home": home,
            }
        )
        by_role[each.role].append(operands[-1])
    for each_input, dtype in zip(by_role["Input"], problem.cast_dtypes):
        each_input["cast"] = dtypes.CXX_NAMES[dtype]
    empty = dtypes.literal(request.empty, dtypes.BY_NAME["float64"])
    return {
        "operands": operands,
        "inputs": by_role["Input"],
        "mask": by_role["Mask"],
        "resets": by_role["Resets"],
        "initial": by_role["Initial"],
        "outputs": by_role["Output"],
        "fields": [dtypes.CXX_NAMES[dtype] for dtype in problem.field_dtypes],
        "identity": [dtypes.literal(*pair) for pair in zip(formula.identity, problem.field_dtypes)],
        "combine": formula.combine,
        "lift": formula.lift,
        "start": formula.start,
        "results": [each.format(empty=empty) for each in formula.results],
        "indexed": formula.indexed,
        "needs_math": formula.name == "custom",
        "static_mask": request.static_mask and _static_mask(request.static_mask),
        "offset_type": view.offset_dtype and dtypes.CXX_NAMES[view.offset_dtype],
        "batch_rank": len(view.batch),
        "length_rank": len(view.positions),
        "reduce": request.reduce,
        "reverse": request.reverse,
        # n + 1 exclusive results are the initial value and the n inclusive ones.
        "exclusive": request.exclusive or request.include_initial,
    }


def name(problem: Problem) -> str:
    kind = "reduce" if problem.request.reduce else "scan"
    return f"{kind}_{problem.formula.name}_{dtypes.name(problem.cast_dtypes[-1])}"
