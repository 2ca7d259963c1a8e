"""The operators behind `cumsum`, `amax` and the rest."""

from __future__ import annotations

import dataclasses

from .formula import Formula

_SUM = Formula(
    "sum",
    combine=("a0 + b0",),
    identity=("0",),
    integers="widen",
    takes_dtype_of_out=True,
    autocasts=(("cuda", "scan"), ("cuda", "reduce")),
    regroups=True,
    shards=("scan", "reduce"),
)

_PROD = dataclasses.replace(
    _SUM,
    name="prod",
    combine=("a0 * b0",),
    identity=("1",),
    autocasts=(*_SUM.autocasts, ("cpu", "reduce")),
)

# The state is (sum, count).
_MEAN = Formula(
    "mean",
    combine=("a0 + b0", "a1 + b1"),
    identity=("0", "0"),
    lift=("x0", "1"),
    results=("a1 > 0 ? a0 / a1 : decltype(a0)(if_empty)",),
    index_fields=(1,),
    integers="refuse",
    takes_dtype_of_out=True,
)

# The state (peak, rest) stands for exp(peak) * (1 + rest).
_LOGSUMEXP = Formula(
    "logsumexp",
    combine=("a0 >= b0 ? a0 : b0", "merged_rest(a0, a1, b0, b1)"),
    identity=("-inf", "-1"),
    lift=("x0", "0"),
    start=("x0", "0"),
    results=("a0 + log_one_plus(a1)",),
    integers="refuse",
    reduces_integers_as_floats=True,
    takes_dtype_of_out=True,
    autocasts=(("cuda", "reduce"),),
    shards=("scan", "reduce"),
    extra_registers=8,
)

# The state (slope, shift) stands for the map from h to slope * h + shift.
_RECURRENCE = Formula(
    "recurrence",
    combine=("a0 * b0", "a1 * b0 + b1"),
    identity=("1", "0"),
    lift=("x0", "x1"),
    start=("1", "x0"),
    results=("a1",),
    defeats_identity="a0 - a0 != 0",  # 0 times a slope that is not finite
    inputs=2,
    shards=("scan",),
    slope_total="prod",
)


def _extremes(suffix: str, is_max: str, identity: str) -> list[Formula]:
    def with_index(name: str, b_wins: str, *results: str) -> Formula:
        return Formula(
            name,
            combine=(f"{b_wins} ? b0 : a0", f"{b_wins} ? b1 : a1"),
            identity=(identity, "-1"),
            lift=("x0", "index"),
            start=("saturated<Element>(x0)", "-1"),
            results=results,
            index_fields=(1,),
            needs_elements=True,
            always_loses="low" if suffix == "max" else "high",
        )

    extreme = f"extreme<{is_max}>(a0, b0)"
    return [
        Formula(f"a{suffix}", (extreme,), (identity,), needs_elements=True, regroups=True),
        with_index(f"arg{suffix}", f"first_wins<{is_max}>(a0, a1, b0)", "a1"),
        with_index(f"cum{suffix}", f"last_wins<{is_max}>(a0, b0, b1)", "a0", "a1"),
    ]


BUILT_IN = {
    each.name: each
    for each in (
        _SUM,
        _PROD,
        _MEAN,
        _LOGSUMEXP,
        _RECURRENCE,
        *_extremes("max", "true", "-inf"),
        *_extremes("min", "false", "inf"),
    )
}
