"""The operators behind `cumsum`, `amax` and the rest, written as users write theirs."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..expressions.nodes import INDEX, leaf, make, number
from . import tracing
from .definition import Array, Definition, Traits
from .functions import stop_gradient, where, with_gradient_of
from .symbols import Symbol, elementwise

Function = Callable[..., Any]

POSITION = Symbol((), [leaf("index", "")])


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
    bare: BuiltIn | None = None  # the same with only its result as the state, for `three_pass`

    def traced(self) -> Definition:
        state = tracing.State(self.identity)
        a, b = state.leaves("a"), state.leaves("b")
        inputs = tracing.scalars("x", self.inputs)
        after_state = inputs * self.finish_takes_inputs + tracing.scalars("scalar", self.scalars)
        defeats = self.defeats_identity and tracing.run("test", self.defeats_identity, [a])[0]
        return Definition(
            inputs=((),) * self.inputs,
            initials=((),),
            identity=state.identity,
            lift=state.made_by("lift", self.lift, *inputs),
            start=state.made_by("start", self.start or self.lift, *tracing.scalars("initial", 1)),
            combine=state.made_by("combine", self.combine, a, b),
            results=tracing.run("finish", self.finish, [a, *after_state])[0],
            others=state.made_by("others", self.others, a, b) if self.others else (),
            defeats_identity=defeats[0].entries[0] if defeats else None,
        )


def _count(value: int) -> Any:
    return elementwise("cast", value, detail=INDEX)


# A subtree's product can overflow where a loop would have met a zero first, and 0 x inf is NaN. So
# products carry a *probe*: their factors times 0. It has their sign, and is NaN only if some factor
# is itself infinite or NaN.
_probe = functools.partial(elementwise, "probe")
# The first argument's value with the second's derivative. For integers it is simply the second.
_guarded = functools.partial(elementwise, "guarded")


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
    product, sign = a[0] * b[0], stop_gradient(a[1] * b[1])
    return _guarded(where(sign == 0, sign, product), product), sign


def _sign(x: Any) -> Any:
    probe = _probe(x)
    return (x != 0).to(probe).copysign(probe) + probe


_PRODUCTS = dataclasses.replace(
    _SUMS,
    name="prod",
    scan_function="cumprod",
    autocasts=(*_SUMS.autocasts, ("cpu", "reduce")),
    may_round=True,
)
_PROD = BuiltIn(
    _PRODUCTS,
    _multiply,
    identity=(1, 1),
    lift=lambda x: (x, _sign(x)),
    finish=lambda state: state[0],
    bare=BuiltIn(_PRODUCTS, lambda a, b: a * b, 1),
)

MEAN = BuiltIn(
    Traits("mean", integers="refuse", takes_complex=True, takes_dtype_of_out=True),
    combine=lambda a, b: (a[0] + b[0], a[1] + b[1]),
    identity=(0, 0),
    lift=lambda x: (x, _count(1)),
    finish=lambda state, empty: where(state[1] > 0, state[0] / state[1], empty.to(state[0])),
    scalars=1,
)


def _add_logarithms(a: Any, b: Any) -> Any:
    """(peak, rest) stands for exp(peak) * (1 + rest): one exp a combine, and one log a result.

    The peak is only a scale. All of the derivative goes through `rest`, and so stays exact at
    peaks too large for their logarithm to show it.
    """
    a_peak, b_peak = stop_gradient(a[0]), stop_gradient(b[0])
    a_leads = a_peak >= b_peak
    weight = elementwise("quick_exp", -where(a_peak == b_peak, 0, abs(a_peak - b_peak)))
    rest = where(a_leads, a[1], b[1]) + (1 + where(a_leads, b[1], a[1])) * weight
    return where(a_leads, a_peak, b_peak), rest


LOGSUMEXP = BuiltIn(
    Traits(
        "logsumexp",
        scan_function="logcumsumexp",
        integers="refuse",
        reduces_integers_as_floats=True,
        takes_dtype_of_out=True,
        autocasts=(("cuda", "reduce"),),
        shards=("scan", "reduce"),
    ),
    _add_logarithms,
    identity=(-math.inf, -1),
    lift=lambda x: (stop_gradient(x * 1.0), where(x == -math.inf, 0, elementwise("excess", x))),
    finish=lambda state: stop_gradient(state[0]) + elementwise("quick_log1p", state[1]),
    others=lambda total, element: total,
)


def _compose(a: Any, b: Any) -> Any:
    """(slope, shift, the slope's probe) stands for the map from h to slope * h + shift."""
    slope, shift = (_guarded(h * where(h == b[2], b[2], b[0]), h * b[0]) for h in a[:2])
    return slope, shift + b[1], stop_gradient(a[2] * b[2])


_RECURRENCE = BuiltIn(
    Traits(
        "recurrence",
        scan_function="linear_recurrence",
        takes_complex=True,
        may_round=True,
        shards=("scan",),
    ),
    _compose,
    identity=(1, 0, 0),
    lift=lambda a, b: (a, b, _probe(a)),
    start=lambda h: (1, h, 0),
    finish=lambda state: state[1],
    defeats_identity=lambda state: ~state[0].isfinite(),
    inputs=2,
)


def _extremes(suffix: str, sign: str, strictly: str, identity: float) -> list[BuiltIn]:
    def holds(x: Any, y: Any) -> Any:
        """Whether x beats or ties y. A NaN beats every number, as in torch."""
        return getattr(x, sign)(y) | x.isnan()

    def with_count(a: Any, b: Any) -> Any:
        """The state is (extreme, ties). The ties share its derivative evenly, as in torch."""
        extreme = elementwise(f"{suffix}imum", a[0], b[0])
        a_holds, b_holds = (~getattr(extreme, strictly)(state[0]) for state in (a, b))
        a_share, b_share = (
            stop_gradient(where(a_holds & b_holds, own[1] / (a[1] + b[1]), own_holds.to(a[1])))
            for own, own_holds in ((a, a_holds), (b, b_holds))
        )
        ties = stop_gradient(a_holds.to(a[1]) * a[1] + b_holds.to(b[1]) * b[1])
        return with_gradient_of(extreme, a_share * a[0] + b_share * b[0]), ties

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
            lambda a, b: tuple(where(b_wins(a, b), b[n], a[n]) for n in (0, 1)),
            identity=(identity, -1),
            lift=lambda x: (x, POSITION),
            start=lambda x: (elementwise("saturated", x), -1),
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
            finish=lambda state, empty: where(state[2], state[0], empty.to(state[0])),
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
    LOGSUMEXP,
    _RECURRENCE,
    *_extremes("max", "ge", "gt", -math.inf),
    *_extremes("min", "le", "lt", math.inf),
)
traced = functools.cache(BuiltIn.traced)


def improved(definition: Definition) -> Definition:
    """Log-sums are quicker and more exact with the built-in's wider state."""
    a, b, x = (leaf(op, "", 0, 0) for op in "abx")
    spelled = (number(-math.inf), x, make("logaddexp", (a, b)), a)
    graphs = (definition.identity, definition.lift, definition.combine, definition.results)
    is_log_sum = graphs == tuple([(Array((), (node,)),) for node in spelled])
    return traced(LOGSUMEXP) if is_log_sum and len(definition.inputs) == 1 else definition
