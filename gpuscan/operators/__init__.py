"""Operators: users' and built-in. Each is traced to a `Definition`, and typed to a `Formula`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import cxx, texts, tracing
from .definition import Traits
from .formula import Formula, TensorSpec
from .lowering import Dtypes
from .texts import formula_for, traits_of, wraps

__all__ = [
    "Dtypes",
    "Formula",
    "Operator",
    "TensorSpec",
    "Traits",
    "formula_for",
    "traits_of",
    "wraps",
]


class Operator:
    """An associative operation, for `scan` and `reduce`.

    `combine(a, b)` joins the earlier state `a` and the later state `b`; under `reverse`, the
    earlier has the higher index. A state has the form of `identity`: a number or a small tensor,
    or a tuple of them, with at most 32 real numbers in all.
    `lift(*inputs)` makes an element's state; without it, the inputs are the state.
    `finish(state, *inputs)` makes the results; a reduction passes the state alone.

    The functions run once, here, on symbols that stand for one element. What they do becomes part
    of the kernel, and its gradient is derived.

    >>> decayed = gpuscan.Operator(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (1, 0),
    ...                            lift=lambda x: (0.5, x), finish=lambda state: state[1])
    >>> gpuscan.scan(torch.tensor([8.0, 0.0, 1.0]), decayed).tolist()
    [8.0, 4.0, 3.0]

    They may use Python's arithmetic, comparisons and indexing by constants, and these functions of
    torch's, also as methods:

    - where, masked_fill, maximum, minimum, clamp, clamp_min, clamp_max, relu, abs, sign, copysign,
      isnan, isinf, isfinite, logical_and, logical_or, logical_xor, logical_not
    - exp, exp2, expm1, log, log2, log1p, logaddexp, sqrt, rsqrt, pow, square, reciprocal, hypot,
      sigmoid, logsigmoid, softplus, silu, tanh, sin, cos, atan2, erf, lerp, floor, ceil, trunc,
      round, fmod
    - real, imag, conj, angle, complex, polar
    - to, type_as, float and its kin, detach, zeros_like, ones_like, full_like, new_zeros, new_ones
    - stack, cat, T, mT, H, mH, transpose, permute, movedim, reshape, view, flatten, unflatten,
      squeeze, unsqueeze, expand, repeat, tile, flip, roll, narrow, select, diagonal, unbind, chunk,
      split
    - over a part's own dims: sum, prod, mean, amax, amin, max, min, argmax, argmin, logsumexp, all,
      any, matmul, outer

    `combine` may also be a C++ expression in `a` and `b`, or a tuple of up to 64 of them in `a0`,
    `a1`, ... and `b0`, `b1`, ... Such an operator has no gradient.
    """

    # For each form of call: the text and whether the results are a tuple, or else what is wrong.
    forms: dict[tuple[int, bool], tuple[str, bool] | str] | None = None

    def __init__(
        self,
        combine: Callable[[Any, Any], Any] | str | tuple[str, ...],
        identity: Any,
        *,
        lift: Callable[..., Any] | None = None,
        finish: Callable[..., Any] | None = None,
    ) -> None:
        self.combine, self.identity = combine, identity
        if not callable(combine):
            if lift or finish:
                raise TypeError("lift and finish need a combine that is a Python function too")
            self.text = cxx.text_of(combine, identity)
            return
        for name, function in (("lift", lift), ("finish", finish)):
            if not (function is None or callable(function)):
                raise TypeError(f"{name} must be a function, not {type(function).__name__}")
        self.forms = {
            form: traced if isinstance(traced, str) else (texts.of_definition(traced[0]), traced[1])
            for form, traced in tracing.definitions(combine, identity, lift, finish).items()
        }
        self.text = next(form[0] for form in self.forms.values() if not isinstance(form, str))

    def __getstate__(self) -> dict[str, Any]:
        """The trace is all that a call needs, and a lambda cannot be pickled."""
        return vars(self) | ({"combine": None} if self.forms else {})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operator) and (self.text, self.forms) == (other.text, other.forms)

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"Operator(combine={self.combine!r}, identity={self.identity!r})"
