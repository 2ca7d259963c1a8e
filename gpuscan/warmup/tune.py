"""Measures configs on the current GPU and stores the fastest."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .. import backends, timing
from ..backends.cuda import tiling, winners
from ..backends.cuda.cards import card_at
from ..calls.request import Operands, Request, changed, mapped
from ..config import Config
from ..progress import Progress
from . import ahead, catalog

# three_pass has its own bits, so it is no candidate.
CANDIDATES = [
    Config(strategy, block_size, warps)
    for strategy in ("lookback", "persistent", "two_pass")
    for block_size, warps in itertools.product((2048, 4096, 8192, 16384), (4, 8))
]
_COLUMNS = 256
_MOST_TENSORS = 8  # of 4-byte or wider elements, alive at once while a case is measured


class Outcome(NamedTuple):
    kind: str
    winner: Config
    microseconds: float
    before: float  # with the settings in use until now


def _with_data(operands: Operands) -> Operands:
    def filled(role: str, like: torch.Tensor) -> torch.Tensor:
        # Near 1, so that products stay finite and comparing bits means something.
        values = torch.randn(like.shape, device="cuda")
        return (1 + values / 2**14 if like.is_floating_point() else values * 3).to(like.dtype)

    return mapped(operands, filled)


def _measure(request: Request, blank: Operands, configs: dict[Config, Request]) -> Outcome:
    operands = _with_data(blank)
    backends.wait_for_builds()  # compilers would disturb the timing
    plan = backends.plan_for(request, operands)
    expected, times = plan(operands), {}
    for config, configured in configs.items():
        candidate = backends.plan_for(configured, operands)
        if not all(map(torch.equal, candidate(operands), expected)):
            raise RuntimeError(f"{config} changes the bits of {request.operator}; please report it")
        times[config] = timing.microseconds(lambda run=candidate: run(operands))  # type: ignore[misc]
    winner = min(times, key=times.__getitem__)
    before = timing.microseconds(lambda: plan(operands))
    return Outcome(
        tiling.kind(plan.problem, plan.route.stages[0].view), winner, times[winner], before
    )


def tune(
    ops: Sequence[str],
    dtypes: Sequence[str],
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Iterator[Outcome]:
    """Tunes rows and columns of each size class that fits, and stores winners as it goes."""
    if not torch.cuda.is_available():
        raise RuntimeError("tuning needs a GPU, and torch sees none; see `gpuscan doctor`")
    card = card_at(torch.cuda.current_device())
    shapes = [shape for n in catalog.LENGTHS for shape in ((n,), (n // _COLUMNS, _COLUMNS))]
    free_bytes, _ = torch.cuda.mem_get_info()
    cases, kernels = [], []
    for op, dtype, shape in itertools.product(ops, dtypes, shapes):
        request, blank = catalog.call(op, catalog.dtype_named(dtype), shape)
        x = blank.inputs[0]
        if _MOST_TENSORS * x.numel() * max(x.itemsize, 4) > free_bytes:
            continue
        kernels += ahead.builds_for(request, blank, (), card)
        configs = {}
        for config in CANDIDATES:
            configured = changed(request, **dataclasses.asdict(config))
            with contextlib.suppress(ValueError):  # too large for this card's shared memory
                kernels += ahead.builds_for(configured, blank, (), card)
                configs[config] = configured
        cases.append((request, blank, configs))
    ahead.build_all(kernels, jobs, progress)
    for case in cases:
        outcome = _measure(*case)
        if outcome.microseconds < outcome.before:
            winners.save(card.target, {outcome.kind: outcome.winner})
            backends.forget_plans()
        yield outcome
