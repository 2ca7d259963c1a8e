"""The operators behind `cumsum`, `amax` and the rest. Their functions are written as users' are."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from . import tracing
from .definition import Definition, Traits
from .primitives import position, with_gradient_of

Function = Callable[..., Any]
Form = Literal["full", "bare", "forward"]  # see `BuiltIn`


class BuiltIn(NamedTuple):
    """`Formula` explains the functions."""

    traits: Traits
    combine: Function
    identity: Any
    lift: Function = lambda x: x
    finish: Function = lambda state: state
    start: Function | None = None  # the same as lift
    others: Function | None = None
    defeats_identity: Function | None = None
    inputs: int = 1
    finish_takes_inputs: bool = False
    scalars: int = 0  # how many of the call's scalars `finish` takes, after the state
    bare: BuiltIn | None = None  # with only its result as the state: for `three_pass`, and in order
    forward: BuiltIn | None = None  # the same results for less work, but not their derivatives
    # What takes its place for other kinds of dtype.
    for_integers: BuiltIn | None = None
    for_complex: BuiltIn | None = None

    def traced(self) -> Definition:
        state = tracing.State(self.identity)
        a, b = state.leaves("a"), state.leaves("b")
        inputs = tracing.scalars("x", self.inputs)
        after_state = inputs * self.finish_takes_inputs + tracing.scalars("scalar", self.scalars)
        defeats = self.defeats_identity and tracing.run("test", self.defeats_identity, [a]).arrays
        return Definition(
            inputs=((),) * self.inputs,
            initials=((),),
            identity=state.identity,
            lift=state.made_by("lift", self.lift, *inputs, has_position=True),
            start=state.made_by("start", self.start or self.lift, *tracing.scalars("initial", 1)),
            combine=state.made_by("combine", self.combine, a, b),
            results=tracing.run("finish", self.finish, [a, *after_state], has_position=True).arrays,
            others=state.made_by("others", self.others, a, b) if self.others else (),
            defeats_identity=defeats[0].entries[0] if defeats else None,
        )


traced = functools.cache(BuiltIn.traced)


# A subtree's product can overflow where a loop would have met a zero first, and 0 x inf is NaN. So
# floating products carry a *probe*: their factors times 0. It has their sign, and is NaN only if
# some factor is itself infinite or NaN.
def _real_probe(x: Any) -> Any:
    return (x * 0).detach()


def _complex_probe(z: Any) -> Any:
    return ((z.real * 0) * (z.imag * 0)).detach()


_SUMS = Traits(
    "sum",
    scan_function="cumsum",
    integers="widen",
    takes_complex=True,
    takes_dtype_of_out=True,
    autocasts=(("cuda", "scan"), ("cuda", "reduce")),
    regroups=True,
    shards=("scan", "reduce"),
)
SUM = BuiltIn(_SUMS, lambda a, b: a + b, 0)


def _multiply(a: Any, b: Any) -> Any:
    """The state is (product, sign). The sign is -1, 0 or 1, or NaN like a probe."""
    product, sign = a[0] * b[0], (a[1] * b[1]).detach()
    return with_gradient_of(torch.where(sign == 0, sign, product), product), sign


def _with_sign(x: Any, probe: Any) -> Any:
    return x, (x != 0).to(probe).copysign(probe) + probe


_PRODUCTS = dataclasses.replace(
    _SUMS,
    name="prod",
    scan_function="cumprod",
    autocasts=(*_SUMS.autocasts, ("cpu", "reduce")),
    may_round=True,
)
_PLAIN_PRODUCT = BuiltIn(_PRODUCTS, lambda a, b: a * b, 1)
_REAL_PRODUCT = BuiltIn(
    _PRODUCTS,
    _multiply,
    identity=(1, 1),
    lift=lambda x: _with_sign(x, _real_probe(x)),
    finish=lambda state: state[0],
)
_PROD = _REAL_PRODUCT._replace(
    bare=_PLAIN_PRODUCT,
    # A zero sign outlasts every finite factor, so it is enough to test it once, at the end.
    forward=_REAL_PRODUCT._replace(
        combine=lambda a, b: (a[0] * b[0], a[1] * b[1]),
        finish=lambda state: torch.where(state[1] == 0, state[1], state[0]),
    ),
    for_integers=_PLAIN_PRODUCT,
    for_complex=_REAL_PRODUCT._replace(lift=lambda z: _with_sign(z, _complex_probe(z))),
)

MEAN = BuiltIn(
    Traits("mean", integers="refuse", takes_complex=True, takes_dtype_of_out=True),
    combine=lambda a, b: (a[0] + b[0], a[1] + b[1]),
    identity=(0, 0),
    lift=lambda x: (x, torch.ones_like(position())),
    start=lambda x: (x, 1),
    finish=lambda state, empty: torch.where(state[1] > 0, state[0] / state[1], empty.to(state[0])),
    scalars=1,
)


def _compose(a: Any, b: Any) -> Any:
    """(slope, shift, the slope's probe) stands for the map from h to slope * h + shift."""
    slope, shift = (
        with_gradient_of(h * torch.where(h == b[2], b[2], b[0]), h * b[0]) for h in a[:2]
    )
    return slope, shift + b[1], (a[2] * b[2]).detach()


_REAL_RECURRENCE = BuiltIn(
    Traits(
        "recurrence",
        scan_function="linear_recurrence",
        takes_complex=True,
        may_round=True,
        shards=("scan",),
    ),
    _compose,
    identity=(1, 0, 0),
    lift=lambda a, b: (a, b, _real_probe(a)),
    start=lambda h: (1, h, 0),
    finish=lambda state: state[1],
    defeats_identity=lambda state: ~state[0].isfinite(),
    inputs=2,
)
_RECURRENCE = _REAL_RECURRENCE._replace(
    for_integers=_REAL_RECURRENCE._replace(
        combine=lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]),
        identity=(1, 0),
        lift=lambda a, b: (a, b),
        start=lambda h: (1, h),
    ),
    for_complex=_REAL_RECURRENCE._replace(lift=lambda a, b: (a, b, _complex_probe(a))),
)


def _extremes(suffix: str, sign: str, strictly: str, identity: float) -> list[BuiltIn]:
    def holds(x: Any, y: Any) -> Any:
        """Whether x beats or ties y. A NaN beats every number, as in torch."""
        return getattr(x, sign)(y) | x.isnan()

    def with_count(a: Any, b: Any) -> Any:
        """The state is (extreme, ties). The ties share its derivative evenly, as in torch."""
        extreme = getattr(torch, f"{suffix}imum")(a[0], b[0])
        a_holds, b_holds = (~getattr(extreme, strictly)(state[0]) for state in (a, b))
        a_share, b_share = (
            torch.where(a_holds & b_holds, own[1] / (a[1] + b[1]), own_holds.to(a[1])).detach()
            for own, own_holds in ((a, a_holds), (b, b_holds))
        )
        ties = (a_holds.to(a[1]) * a[1] + b_holds.to(b[1]) * b[1]).detach()
        return with_gradient_of(extreme, (a_share * a[0] + b_share * b[0]).to(extreme)), ties

    def with_index(name: str, b_wins: Function, scans: bool) -> BuiltIn:
        """An index of -1 marks a value that is no element."""
        return BuiltIn(
            Traits(
                name,
                scan_function=name if scans else None,
                returns_positions=True,
                needs_elements=True,
                always_loses="low" if suffix == "max" else "high",
                may_round=True,
            ),
            lambda a, b: tuple(torch.where(b_wins(a, b), b[n], a[n]) for n in (0, 1)),
            identity=(identity, -1),
            lift=lambda x: (x, position()),
            start=lambda x: (x, -1),
            finish=lambda state: state if scans else state[1],
        )

    return [
        BuiltIn(
            Traits(f"a{suffix}", needs_elements=True, regroups=True, may_round=True),
            with_count,
            identity=(identity, 0),
            lift=lambda x: (x, 1.0),
            finish=lambda state: state[0],
            others=lambda total, element: (total[0], total[1] - element[1]),
        ),
        BuiltIn(
            Traits(f"a{suffix}_or_empty", reduce_function=f"a{suffix}"),
            lambda a, b: (*with_count(a, b), a[2] | b[2]),
            identity=(identity, 0, False),
            lift=lambda x: (x, 1.0, True),
            finish=lambda state, empty: torch.where(state[2], state[0], empty.to(state[0])),
            scalars=1,
            others=lambda total, element: (total[0], total[1] - element[1], total[2]),
        ),
        with_index(f"arg{suffix}", lambda a, b: (a[1] < 0) | ~holds(a[0], b[0]), scans=False),
        with_index(f"cum{suffix}", lambda a, b: (b[1] >= 0) & holds(b[0], a[0]), scans=True),
    ]


ALL = (
    SUM,
    _PROD,
    MEAN,
    _RECURRENCE,
    *_extremes("max", "ge", "gt", -math.inf),
    *_extremes("min", "le", "lt", math.inf),
)
