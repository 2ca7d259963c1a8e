"""`Operator`, a user's own associative operation."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from .custom_loop import Loop
from .operators import cxx, samples, texts, tracing
from .operators.definition import Definition
from .operators.structure import Structure, plain
from .routing import laws


class Operator:
    """An associative operation, for `scan` and `reduce`.

    `combine(a, b)` joins the earlier state `a` and the later state `b`; under `reverse`, the
    earlier has the higher index. A state has the form of `identity`: numbers and small tensors,
    alone or nested in tuples, namedtuples and dicts, with at most 64 real numbers in all.
    `lift(*inputs)` makes an element's state; without it, the inputs are the state.
    `finish(state, *inputs)` makes the results; a reduction passes the state alone.
    `shapes` gives each of lift's inputs its trailing dims, such as `((), (3, 3))`.

    The functions run once, here, on symbols that stand for one element. What they do becomes part
    of the kernel, and its gradient is derived.

    >>> decayed = gpuscan.Operator(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (1, 0),
    ...                            lift=lambda x: (0.5, x), finish=lambda state: state[1])
    >>> gpuscan.scan(torch.tensor([8.0, 0.0, 1.0]), decayed).tolist()
    [8.0, 4.0, 3.0]

    They may use Python's arithmetic, comparisons and indexing; gpuscan's `position`,
    `with_gradient_of`, `quick_exp`, `quick_exp2`, `quick_log1p` and `quick_sigmoid`; and these of
    torch's, also as methods:

    - where, masked_fill, maximum, minimum, fmax, fmin, clamp, clamp_min, clamp_max, relu, abs,
      sign, copysign, isnan, isinf, isfinite, nan_to_num, logical_and and its kin
    - exp, exp2, expm1, log, log2, log1p, logaddexp, sqrt, rsqrt, pow, square, reciprocal, hypot,
      sigmoid, logsigmoid, softplus, silu, tanh, sin, cos, tan, asin, acos, atan, atan2, erf, lerp,
      addcmul, addcdiv, floor, ceil, trunc, round, fmod
    - real, imag, conj, angle, complex, polar
    - to, type_as, float and its kin, detach, zeros_like, ones_like, full_like, new_zeros, new_ones,
      new_full, new_tensor
    - stack, cat, hstack, vstack, T, mT, H, mH, transpose, permute, movedim, reshape, view, flatten,
      unflatten, squeeze, unsqueeze, expand, expand_as, repeat, tile, flip, roll, narrow, select,
      unbind, chunk, split, pad, diagonal, diag, diag_embed, block_diag, tril, triu
    - gather, take_along_dim, index_select, one_hot
    - over a value's own dims: sum, prod, mean, amax, amin, max, min, argmax, argmin, logsumexp,
      all, any, cumsum, cumprod, softmax, log_softmax, norm, vector_norm, matrix_norm, normalize
    - matmul, outer, vecdot, linear, einsum, cross, trace
    - solve, solve_triangular, inv, det, logdet, slogdet, cholesky, cholesky_solve

    `combine` may also be a C++ expression in `a` and `b`, or a tuple of up to 64 of them in `a0`,
    `a1`, ... and `b0`, `b1`, ... Such an operator has no gradient.
    """

    # By the number of inputs and whether the call reduces: the text and the results' structure, or
    # else what is wrong. An operator in C++ has none.
    forms: dict[tuple[int, bool], tuple[str, Structure] | str] | None = None
    runs_in_order = False

    def __init__(
        self,
        combine: Callable[[Any, Any], Any] | str | tuple[str, ...],
        identity: Any,
        *,
        lift: Callable[..., Any] | None = None,
        finish: Callable[..., Any] | None = None,
        shapes: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self.combine, self.identity, self.has_lift = combine, identity, lift is not None
        if not callable(combine):
            if lift or finish or shapes:
                raise TypeError(
                    "lift, finish and shapes need a combine that is a Python function too"
                )
            self.text = cxx.text_of(combine, identity)
            self.state = plain(isinstance(identity, (tuple, list)))
            return
        for name, function in (("lift", lift), ("finish", finish)):
            if not (function is None or callable(function)):
                raise TypeError(f"{name} must be a function, not {type(function).__name__}")
        state = tracing.State(identity)
        forms = tracing.forms(state, combine, lift=lift, finish=finish, shapes=shapes)
        traced = {key: form for key, form in forms.items() if isinstance(form, tracing.Form)}
        self.state = state.structure
        self.forms = {key: problem for key, problem in forms.items() if isinstance(problem, str)}
        for key, (definition, results) in traced.items():
            self.forms[key] = texts.of_definition(definition), results
        first = next(iter(traced.values())).definition
        self.text = texts.of_definition(first)
        self._warn_if_plainly_not_associative(first)

    def _warn_if_plainly_not_associative(self, definition: Definition) -> None:
        if example := samples.plain_counterexample(definition):
            a, b, c, left, right = (
                ", ".join([f"{number:.4g}" for number in state]) for state in example
            )
            warnings.warn(
                f"combine is not associative, so scans with it will give nonsense. For a = ({a}), "
                f"b = ({b}) and c = ({c}), combine(combine(a, b), c) is ({left}) but "
                f"combine(a, combine(b, c)) is ({right}). It must join two states; to step a "
                "state by an input, use gpuscan.Loop. op.check(*inputs) tests it on your own data",
                UserWarning,
                stacklevel=3,
            )

    def check(self, *inputs: Any, dim: int | None = None) -> None:
        """Raises a ValueError, with the states that show it, unless the operator suits this data.

        That is if `combine` is not associative, or the identity changes a state from either side.
        It joins neighbours along `dim`; by default all the elements form one line. It takes the
        first four million numbers of state, and builds two CPU kernels.

        >>> op = gpuscan.Operator(torch.maximum, 0)
        >>> op.check(torch.tensor([3.0, -1.0, 2.0]))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: the identity must leave every state unchanged, ...
          identity = 0.0
          a = -1.0
          combine(identity, a) = 0.0
        """
        text, flat, _ = operator_form(self, inputs[0] if len(inputs) == 1 else inputs, reduce=False)
        laws.check(text, flat, dim=dim, state=self.state)

    def __getstate__(self) -> dict[str, Any]:
        """The trace is all that a call needs, and a lambda cannot be pickled."""
        return vars(self) | ({"combine": None} if self.forms else {})

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored)
        # In gpuscan 0.1 nothing was nested, and a form said only if its results were a tuple.
        if "state" not in stored:
            self.state, self.has_lift = plain(isinstance(self.identity, (tuple, list))), True
            self.forms = self.forms and {
                key: form if isinstance(form, str) else (form[0], plain(bool(form[1])))
                for key, form in self.forms.items()
            }

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Operator):
            return False
        return (self.text, self.forms, self.state) == (other.text, other.forms, other.state)

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"Operator(combine={self.combine!r}, identity={self.identity!r})"


def operator_form(op: Any, input: Any, reduce: bool) -> tuple[str, Any, Structure]:
    """The operator's text for this call, the input without its nesting, and that of the results."""
    if not isinstance(op, (Loop, Operator)):
        raise TypeError(
            "op must be a gpuscan.Operator such as Operator(torch.add, 0), or a gpuscan.Loop, "
            f"not {type(op).__name__}"
        )
    if not (op.state.is_flat or op.has_lift):
        input = op.state.flatten(input, "without lift, the input")
    elif isinstance(input, dict):
        raise TypeError("this operator takes its inputs by position; pass a tuple, not a dict")
    is_tuple = isinstance(input, (tuple, list))
    if op.forms is None:
        return op.text, input, plain(is_tuple)
    count = len(input) if is_tuple else 1
    form = op.forms.get((count, reduce))
    if form is None:
        counts = sorted([n for n, reduces in op.forms if reduces])
        taken = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
        raise ValueError(f"the operator takes {taken} inputs, not {count}")
    if isinstance(form, str):
        raise TypeError(form)
    return form[0], input, form[1]
