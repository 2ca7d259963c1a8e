"""The operators behind `logcumsumexp` and `logsumexp`."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..expressions.nodes import leaf, make, number
from .built_in import BuiltIn
from .definition import Array, Definition, Traits
from .primitives import quick_exp, quick_log1p, with_gradient_of


def _peaks(a: Any, b: Any) -> tuple[Any, Any, Any]:
    """The higher peak, whether it is a's, and the weight of the lower one beside it.

    A peak is only a scale. All of the derivative goes through the rest of the state, and so stays
    exact at peaks too large for their logarithm to show it.
    """
    a_peak, b_peak = a[0].detach(), b[0].detach()
    a_leads = a_peak >= b_peak
    weight = quick_exp(-torch.where(a_peak == b_peak, 0, abs(a_peak - b_peak)))
    return torch.where(a_leads, a_peak, b_peak), a_leads, weight


def _add_real(a: Any, b: Any) -> Any:
    """(peak, rest) stands for exp(peak) * (1 + rest): one exp a combine, and one log a result."""
    peak, a_leads, weight = _peaks(a, b)
    return peak, torch.where(a_leads, a[1], b[1]) + (1 + torch.where(a_leads, b[1], a[1])) * weight


def _lift_real(x: Any) -> Any:
    """The rest is expm1(x - peak). That is 0, even for an infinite x, but has x's derivatives."""
    return (x * 1.0).detach(), torch.where(x == -math.inf, 0, with_gradient_of(0.0, x).expm1())


def _add_complex(a: Any, b: Any) -> Any:
    """(peak, total) stands for exp(peak) * total, with a real peak. So combine needs no sine."""
    peak, a_leads, weight = _peaks(a, b)
    return peak, torch.where(a_leads, a[1], b[1]) + torch.where(a_leads, b[1], a[1]) * weight


def _lift_complex(z: Any) -> Any:
    total = torch.polar(with_gradient_of(0.0, z.real).exp(), z.imag)
    return z.real.detach(), torch.where(z.real == -math.inf, 0, total)


_TRAITS = Traits(
    "logsumexp",
    scan_function="logcumsumexp",
    integers="refuse",
    takes_complex=True,
    reduces_integers_as_floats=True,
    takes_dtype_of_out=True,
    autocasts=(("cuda", "reduce"),),
    shards=("scan", "reduce"),
)
LOGSUMEXP = BuiltIn(
    _TRAITS,
    _add_real,
    identity=(-math.inf, -1),
    lift=_lift_real,
    finish=lambda state: state[0].detach() + quick_log1p(state[1]),
    others=lambda total, element: total,
    bare=BuiltIn(_TRAITS, torch.logaddexp, -math.inf),
    for_complex=BuiltIn(
        _TRAITS,
        _add_complex,
        identity=(-math.inf, 0),
        lift=_lift_complex,
        finish=lambda state: state[0].detach() + state[1].log(),
        others=lambda total, element: total,
    ),
)


def is_plain_log_sum(definition: Definition) -> bool:
    """Whether it is `Operator(torch.logaddexp, -inf)`, which runs as the built-in.

    A state of one number would take a logarithm in every combine, and round away small terms.
    """
    a, b, x = (leaf(op, "", 0, 0) for op in "abx")
    spelled = (number(-math.inf), x, make("logaddexp", (a, b)), a)
    graphs = (definition.identity, definition.lift, definition.combine, definition.results)
    return definition.inputs == ((),) and graphs == tuple([(Array((), (n,)),) for n in spelled])
