"""Fits the coefficients to the logarithms of the times, and to each call's quickest tile."""

from __future__ import annotations

import json
import math
import statistics
from typing import NamedTuple

import torch
from torch import Tensor

from gpuscan.backends.cuda import cost
from gpuscan.backends.cuda.cards import Card
from gpuscan.backends.cuda.cost import Coefficients
from gpuscan.backends.cuda.tiles import Tiling
from gpuscan.backends.cuda.workload import Workload, workload_of

from .data import Group, Planner

# The model mainly has to rank one call's tiles, so an error that they all share counts for less.
_WEIGHT_OF_A_SHARED_ERROR = 0.3
_CONTENDER_SLOWDOWN = 1.25  # a tile that is slower than this, against the best, counts for less too
# A wrong choice counts as much as this many wrong times. Estimates within about 1% are a toss-up.
_TIMES_THAT_REGRET_COUNTS, _CHOICE_TEMPERATURE = 10, 0.01
_HUBER_ERROR = 0.03  # larger errors count linearly
_PRIOR_WEIGHT = 0.05  # holds a coefficient that the data says little about near its old value
_ITERATIONS, _STEP = 25, 1e-4


class Timed(NamedTuple):
    load: Workload
    tiling: Tiling
    card: Card
    microseconds: float

    def estimate(self, fit: Coefficients) -> float:
        return cost.microseconds(self.load, self.tiling, self.card, fit)


def timed(group: Group) -> list[Timed]:
    planner = Planner(group.call, group.backend)
    plans = [(planner.plan(tile), time) for tile, time in group.times.items()]
    return [
        Timed(workload_of(p.problem, p.view), p.kernel.variant.settings, group.backend.card, time)
        for p, time in plans
        if p
    ]


def log_errors(rows: list[Timed], fit: Coefficients) -> list[float]:
    return [math.log(row.estimate(fit) / row.microseconds) for row in rows]


def _regret(slowdowns: list[float], errors: list[float]) -> float:
    """What choosing by the model would lose. A softmax of the estimates makes the choice smooth."""
    estimates = [slowdown + error for slowdown, error in zip(slowdowns, errors)]
    chances = [
        math.exp((min(estimates) - estimate) / _CHOICE_TEMPERATURE) for estimate in estimates
    ]
    return sum(chance * slowdown for chance, slowdown in zip(chances, slowdowns)) / sum(chances)


def _residuals(calls: list[list[Timed]], logs: Tensor) -> Tensor:
    fit, residuals = Coefficients(*logs.exp().tolist()), []
    for rows in calls:
        best, errors = min(row.microseconds for row in rows), log_errors(rows, fit)
        weights = [min(_CONTENDER_SLOWDOWN * best / row.microseconds, 1) ** 2 for row in rows]
        shared = sum(w * error for w, error in zip(weights, errors)) / sum(weights)
        residuals += [w * (error - shared) for w, error in zip(weights, errors)]
        residuals.append(_WEIGHT_OF_A_SHARED_ERROR * shared)
        slowdowns = [math.log(row.microseconds / best) for row in rows]
        residuals += [_regret(slowdowns, errors)] * _TIMES_THAT_REGRET_COUNTS
    return torch.tensor(residuals, dtype=torch.float64)


def fitted(calls: list[list[Timed]], start: Coefficients) -> Coefficients:
    """By Levenberg-Marquardt on the coefficients' logarithms, which keeps them positive."""
    prior = logs = torch.tensor(start, dtype=torch.float64).log()
    identity, damping = torch.eye(len(start), dtype=torch.float64), 0.1

    def loss(logs: Tensor) -> float:
        residuals = _residuals(calls, logs)
        huber = torch.nn.functional.huber_loss(residuals, 0 * residuals, "sum", _HUBER_ERROR)
        return float(huber + (_PRIOR_WEIGHT * (logs - prior)).square().sum() / 2)

    for _ in range(_ITERATIONS):
        residuals, current = _residuals(calls, logs), loss(logs)
        nudged = torch.stack([_residuals(calls, logs + _STEP * unit) for unit in identity], 1)
        jacobian = (nudged - residuals[:, None]) / _STEP
        weighted = jacobian.T * (_HUBER_ERROR / residuals.abs()).clamp(max=1)
        gradient = weighted @ residuals + _PRIOR_WEIGHT**2 * (logs - prior)
        curvature = weighted @ jacobian + _PRIOR_WEIGHT**2 * identity
        while damping < 1e3:
            trial = logs - torch.linalg.solve(curvature + damping * identity, gradient)
            if loss(trial) < current:
                logs, damping = trial, damping / 4
                break
            damping *= 4
    return Coefficients(*[float(f"{value:.3g}") for value in logs.exp().tolist()])


def refit(groups: list[Group]) -> None:
    calls = [rows for rows in map(timed, groups) if rows]
    fit = fitted(calls, cost.FITTED)
    errors = [abs(error) for rows in calls for error in log_errors(rows, fit)]
    provenance = {
        "cards": sorted({str(group.backend.card.name) for group in groups}),
        "timings": len(errors),
        "median_error": round(statistics.median(errors), 3),
    }
    text = json.dumps(provenance | {"coefficients": fit._asdict()}, indent=2)
    cost.COEFFICIENTS_FILE.write_text(text + "\n")
    print(f"wrote {cost.COEFFICIENTS_FILE}: {provenance}")


def slowdowns_of_chosen_tiles(groups: list[Group]) -> list[float]:
    """Beside each call's quickest tile. A call is left out if its chosen tile was not timed."""
    chosen = [(Planner(group.call, group.backend).chosen(), group.times) for group in groups]
    return [times[tile] / min(times.values()) for tile, times in chosen if tile in times]


def report(groups: list[Group]) -> str:
    errors = [abs(error) for group in groups for error in log_errors(timed(group), cost.FITTED)]
    slowdowns = slowdowns_of_chosen_tiles(groups)
    return (
        f"{len(errors)} timings of {len(groups)} calls. The model's median error is "
        f"{statistics.median(errors):.1%}.\n"
        f"The chosen tile was timed for {len(slowdowns)} calls. Beside the quickest tile timed, it "
        f"takes {statistics.geometric_mean(slowdowns):.3f} times as long on average, "
        f"{statistics.quantiles(slowdowns, n=10)[-1]:.3f} at the 90th percentile, and "
        f"{max(slowdowns):.2f} at worst."
    )
