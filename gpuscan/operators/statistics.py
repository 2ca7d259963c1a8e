"""The operators behind `var`, `weights=`, `softmax` and `cdf`."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from .. import dtypes
from .built_in import MEAN, SUM, BuiltIn
from .definition import Traits
from .log_sums import LOGSUMEXP
from .primitives import position, quick_log1p, with_gradient_of
from .symbols import elementwise

_WEIGHTED_SUM = SUM._replace(
    traits=dataclasses.replace(
        SUM.traits,
        name="weighted_sum",
        scan_function=None,
        reduce_function="sum",
        has_weights=True,
        regroups=False,
    ),
    lift=lambda weight, x: weight * x,
    start=lambda x: x,
    inputs=2,
)
_WEIGHTED_MEAN = MEAN._replace(
    traits=dataclasses.replace(
        MEAN.traits, name="weighted_mean", reduce_function="mean", has_weights=True
    ),
    lift=lambda weight, x: (weight * x, weight),
    start=lambda x: (x, 1),
    finish=lambda state, empty: torch.where(state[1] == 0, empty.to(state[0]), state[0] / state[1]),
    inputs=2,
)

# Added to a count, so that 0 can be divided by. It changes no other count. Unlike a maximum, a sum
# lets nvcc fold the division where counts are known at compile time.
_TINY_COUNT = 2.0**-60


def _merge_moments(a: Any, b: Any) -> Any:
    """Chan's parallel form of Welford's update.

    The state is (count, pivot, mean - pivot, sum of squared deviations).

    The pivot is the element nearest zero. Differences from it are exact where those from a rounded
    mean would not be.
    """
    count, gap = a[0] + b[0], (b[1] - a[1]) - (a[2] - b[2])
    share = 1 / (count + _TINY_COUNT)
    from_b = (a[0] == 0) | ((b[0] > 0) & (abs(b[1]) < abs(a[1])))
    mean = (
        torch.where(from_b, b[2], a[2]) + gap * (torch.where(from_b, -a[0], b[0]) * share).detach()
    )
    squares = a[3] + b[3] + (gap * (a[0] * b[0] * share).detach() * gap.conj()).real
    return count.detach(), torch.where(from_b, b[1], a[1]).detach(), mean, squares


def _without_element(total: Any, element: Any) -> Any:
    count = total[0] - 1
    gap = (element[1] - total[1]) + (element[2] - total[2])
    return count, total[1], total[2] - gap * torch.where(count > 0, 1 / count, 0).detach(), total[3]


def _variance(state: Any, correction: Any) -> Any:
    freedom = (state[0] - correction.to(state[0])).clamp(min=0).detach()
    return torch.where((state[0] > 0) & state[1].isfinite(), state[3] / freedom, math.nan)


_VAR = BuiltIn(
    Traits("var", integers="refuse", takes_complex=True),
    _merge_moments,
    identity=(0, 0, 0, 0),
    lift=lambda x: (1.0, x.detach(), with_gradient_of(0.0, x), 0.0),
    finish=_variance,
    scalars=1,
    others=_without_element,
)


def _mean(state: Any) -> Any:
    """Differences from an infinite element are NaN, and then the plain sum gives the mean."""
    count, pivot, offset, _, total = state
    mean = pivot.detach() + offset
    return torch.where((count > 0) & mean.isfinite(), mean, total / count.detach())


_VAR_MEAN = BuiltIn(
    dataclasses.replace(_VAR.traits, name="var_mean"),
    lambda a, b: (*_merge_moments(a, b), a[4] + b[4]),
    identity=(*_VAR.identity, 0),
    lift=lambda x: (*_VAR.lift(x), x),
    finish=lambda state, correction: (_variance(state, correction), _mean(state)),
    scalars=1,
    others=lambda total, element: (*_without_element(total, element), total[4] - element[4]),
)


def _softmax(total: Any, x: Any) -> Any:
    """No kept element is above the peak, so unlike `quick_exp` this need not test its range."""
    peak, rest = total
    return elementwise("quick_exp", x - peak.detach()) * elementwise("quick_reciprocal", 1 + rest)


_SOFTMAX = LOGSUMEXP._replace(
    traits=Traits("softmax", integers="refuse"),
    finish=_softmax,
    finish_takes_inputs=True,
    bare=None,
    for_complex=None,
)
_LOG_SOFTMAX = _SOFTMAX._replace(
    traits=Traits("log_softmax", integers="refuse", masked_result=-math.inf),
    finish=lambda total, x: (x - total[0].detach()) - quick_log1p(total[1]),
)
# Programs that gpuscan 0.1 exported call this for the first half of a softmax.
_PEAK_AND_SCALE = LOGSUMEXP._replace(
    traits=Traits("softmax_total", integers="refuse"),
    lift=lambda x: LOGSUMEXP.lift(x.to((x + x.float()).dtype)),
    finish=lambda state: (state[0].detach(), 1 / (1 + state[1])),
    for_complex=None,
)

# A cdf adds fixed-point numbers, which is exact. A line's weights are scaled to add up to this.
_FIXED_POINT_SCALE = 2.0**62
# Where a float64 total would overflow, or the scale over it would, the weights are scaled first.
_SHRINK, _GROW = 2.0**-64, 2.0**256


def _weigh(weight: Any) -> Any:
    """The state is (total, shrunk total, the last position that has weight)."""
    wide = torch.where(weight >= 0, weight, math.nan).double()
    return wide, wide * _SHRINK, torch.where(weight > 0, position(), -1)


def _cdf_scales(state: Any) -> Any:
    """Two factors that turn weights into whole numbers. The second is 0 if there is no cdf."""
    total, shrunk, last = state
    one = with_gradient_of(1.0, total)
    first = torch.where(total == math.inf, _SHRINK, torch.where(total < 1 / _GROW, _GROW, one))
    scaled = torch.where(total == math.inf, shrunk, total * first)
    return first, torch.where(scaled > 0, _FIXED_POINT_SCALE / scaled, 0), last


def _cdf_value(so_far: Any, first: Any, second: Any, last: Any, dtype: Any) -> Any:
    """Rounding leaves the whole numbers a little off _FIXED_POINT_SCALE, so the end is set to 1.

    `dtype` is the result's, or a value that has it.
    """
    share = (so_far.to(dtype) * (1 / _FIXED_POINT_SCALE)).clamp(max=1)
    return torch.where(second > 0, torch.where(last <= position(), 1, share), math.nan)


_CDF_TOTAL = BuiltIn(
    Traits("cdf_total", is_custom=True),
    lambda a, b: (a[0] + b[0], a[1] + b[1], a[2].maximum(b[2])),
    identity=(0, 0, -1),
    lift=_weigh,
    start=lambda x: (x, x, -1),
    finish=_cdf_scales,
)
_CDF = BuiltIn(
    Traits("cdf", is_custom=True),
    lambda a, b: a + b,
    identity=0,
    lift=lambda first, second, last, weight: (weight.double() * first * second).long(),
    start=lambda x: x,
    finish=_cdf_value,
    inputs=4,
    finish_takes_inputs=True,
)


def _cdf_as(dtype: torch.dtype) -> BuiltIn:
    def finish(so_far: Any, first: Any, second: Any, last: Any, weight: Any) -> Any:
        return _cdf_value(so_far, first, second, last, dtypes.widened(dtype)).to(dtype)

    return _CDF._replace(
        traits=Traits(f"cdf_as_{dtypes.name(dtype)}", is_custom=True), finish=finish
    )


ALL = (
    _WEIGHTED_SUM,
    _WEIGHTED_MEAN,
    _VAR,
    _VAR_MEAN,
    _SOFTMAX,
    _LOG_SOFTMAX,
    _PEAK_AND_SCALE,
    _CDF_TOTAL,
    _CDF,
    *map(_cdf_as, dtypes.FLOATING),
)
