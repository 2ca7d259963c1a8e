"""`Operator.check`: tests associativity and the identity on a user's data.

Two elementwise CPU kernels run the operator's own `lift` and `combine`, so what is tested is what a
scan computes. The states that they join are neighbours along the line, at every level of the tree,
since some operators are associative only in that order, such as a sum by sorted keys.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .. import dtypes
from ..calls.problem import formula_of, input_shape
from ..calls.request import Operands, Request, Results, resolved_dims
from ..operators import Formula, rewrites, texts
from ..operators.structure import Structure
from . import arguments, dispatch

MAX_NUMBERS = 2**22  # in the states that are tested
# Relative to the largest entry of a part. The arithmetic is in float64, so these allow for data
# that meets a constraint only to its own precision, as unit quaternions do.
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 5e-2}


def _lines(text: str, inputs: Results, dim: int | None) -> Results:
    """As (lines, positions, trailing dims) on the CPU, cut to a size that is quick to test."""
    shape, (trailing, parts) = input_shape(text, inputs) or (1,), texts.trailing_dims(text)
    along = resolved_dims(() if dim is None else (arguments.one_dim(dim),), len(shape))
    order = [*[n for n in range(len(shape)) if n not in along], *along]
    room, kept = MAX_NUMBERS // sum(map(math.prod, parts)), [0] * len(shape)
    for n in reversed(order):
        kept[n] = min(shape[n], room)
        room //= max(kept[n], 1)
    length = math.prod(kept[n] for n in along)
    if length < 3 or 0 in kept:
        raise ValueError(f"check needs a line of 3 elements or more, and got shape {shape}")
    corners = [
        x.detach().expand(shape + own)[tuple(map(slice, kept))] for x, own in zip(inputs, trailing)
    ]
    moved = [corner.movedim(tuple(order), tuple(range(len(shape)))).cpu() for corner in corners]
    return tuple([x.reshape(-1, length, *own) for x, own in zip(moved, trailing)])


def _formula(text: str, inputs: Results) -> tuple[Formula, float]:
    """A scan that takes and returns a carry, which is a state as users see it; and a tolerance."""
    request = Request(text, (1,), return_carry=True)
    inputs = tuple([torch.empty((), dtype=input.dtype, device="cpu") for input in inputs])
    formula = formula_of(request, Operands(inputs))
    involved = [dtypes.real(spec.torch_dtype) for spec in formula.inputs + formula.outputs]
    if not formula.has_cxx() and any(dtypes.BY_NAME[f].is_floating_point for f in formula.fields):
        request = request._replace(accumulate=torch.float64)
    specs = [s for s in formula_of(request, Operands(inputs)).outputs if s.indexing == "last"]
    carry = tuple([torch.empty(s.shape, dtype=s.torch_dtype, device="cpu") for s in specs])
    tolerance = max(_TOLERANCES.get(dtype, 0) for dtype in involved)
    return formula_of(request, Operands(inputs, initial=carry)), tolerance


def _run(formula: Formula, inputs: Results) -> Results:
    return dispatch.run(Request(formula.to_text(), (1,)), Operands(inputs))


def _by_element(part: Tensor) -> Tensor:
    return part.reshape(*part.shape[:2], -1)


def _is_finite(state: Results) -> Tensor:
    return torch.cat([_by_element(part.isfinite()) for part in state], 2).all(2)


def _sliced(states: Results, *positions: int | None) -> Results:
    return tuple([part[:, slice(*positions)] for part in states])


class _Tester:
    def __init__(self, state: Structure, formula: Formula, tolerance: float) -> None:
        self.structure, self.tolerance = state, tolerance
        self.combining = rewrites.combining_carries(formula)

    def combine(self, a: Results, b: Results) -> Results:
        return _run(self.combining, a + b)

    def differ(
        self, found: Results, expected: Results, *operands: Results, slack: float = 1
    ) -> Tensor:
        """For each element. Only entries that are finite in both states are compared."""
        flags = []
        for x, y, *others in zip(*[map(_by_element, s) for s in (found, expected, *operands)]):
            if dtypes.is_inexact(x.dtype):
                sizes = torch.cat([x, y, *others], 2).abs().nan_to_num(0, 0).amax(2, True)
                is_far = (x - y).abs() > slack * self.tolerance * sizes
                flags.append(is_far & x.isfinite() & y.isfinite())
            else:
                flags.append(x != y)
        return torch.cat(flags, 2).any(2)

    def refuse_if(self, is_broken: Tensor, problem: str, states: dict[str, Results]) -> None:
        if is_broken.any():
            line, position = is_broken.nonzero()[0].tolist()
            shown = [
                f"{name} = {self.structure.unflatten([p[line, position].tolist() for p in state])}"
                for name, state in states.items()
            ]
            raise ValueError("\n  ".join([problem, *shown]))

    def check_identity(self, states: Results, identity: Results) -> None:
        for name, found in (
            ("combine(identity, a)", self.combine(identity, states)),
            ("combine(a, identity)", self.combine(states, identity)),
        ):
            self.refuse_if(
                self.differ(found, states) | (_is_finite(states) & ~_is_finite(found)),
                f"the identity must leave every state unchanged, and {name} does not; choose "
                "another, or add a part to the state that marks it as empty",
                {"identity": identity, "a": states, name: found},
            )

    def check_associativity(self, states: Results) -> None:
        elements = 1  # in each state. Their departures from a constraint add up as random errors do
        while states[0].shape[1] >= 3:
            pairs = self.combine(_sliced(states, -1), _sliced(states, 1, None))
            a, b, c = _sliced(states, -2), _sliced(states, 1, -1), _sliced(states, 2, None)
            left = self.combine(_sliced(pairs, -1), c)
            right = self.combine(a, _sliced(pairs, 1, None))
            totals = {"combine(combine(a, b), c)": left, "combine(a, combine(b, c))": right}
            self.refuse_if(
                self.differ(left, right, a, b, c, slack=math.sqrt(elements)),
                "combine is not associative, so a scan's results would depend on its bracketing; "
                "let the state be the map that a range of steps applies, and compose those maps",
                {"a": a, "b": b, "c": c} | totals,
            )
            states, elements = _sliced(pairs, None, None, 2), 2 * elements


def check(text: str, given: Any, *, dim: int | None, state: Structure) -> None:
    inputs = arguments.tensors(given, "input")
    if any(input.is_nested or input.is_meta or input.layout != torch.strided for input in inputs):
        raise TypeError("check takes dense tensors that hold data; see .values(), or .to_dense()")
    formula, tolerance = _formula(text, inputs)
    inputs = _lines(text, inputs, dim)
    lifted = _run(rewrites.lifting_to_carries(formula), inputs)
    states, identity = lifted[: len(formula.initials)], lifted[len(formula.initials) :]
    tester = _Tester(state, formula, tolerance)
    tester.check_associativity(states)
    tester.check_identity(states, identity)
