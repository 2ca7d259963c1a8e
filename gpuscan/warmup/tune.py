"""Measures configs on the current GPU and stores the fastest."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .. import backends, timing
from ..backends import devices
from ..backends.cuda import winners
from ..caches import CACHES
from ..calls.request import Operands, Request, map_operands, replace
from ..config import TREE_ORDER_STRATEGIES, Config
from ..progress import Progress
from . import ahead, catalog

CANDIDATES = [
    Config(strategy, block_size, warps)
    for strategy in TREE_ORDER_STRATEGIES
    for block_size, warps in itertools.product((2048, 4096, 8192, 16384), (4, 8))
]
_COLUMNS = 256
_MAX_TENSORS = 8  # of 4-byte or wider elements, alive at once while a case is measured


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

    return map_operands(operands, filled)


def _measure(request: Request, meta_operands: Operands, configs: dict[Config, Request]) -> Outcome:
    operands = _with_data(meta_operands)
    backends.wait_for_builds()  # compilers would disturb the timing
    current = backends.runner_for(request, operands)
    expected, times = current(operands), {}
    for config, configured in configs.items():
        candidate = backends.runner_for(configured, operands)
        if not all(map(torch.equal, candidate(operands), expected)):
            raise RuntimeError(f"{config} changes the bits of {request.operator}; please report it")
        times[config] = timing.microseconds(lambda run=candidate: run(operands))  # type: ignore[misc]
    winner = min(times, key=times.__getitem__)
    before = timing.microseconds(lambda: current(operands))
    problem, view, _ = devices.backend_for(current.device).plan(request, operands)
    return Outcome(
        winners.kind_of(problem, view), winner, microseconds=times[winner], before=before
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
    backend = devices.backend_for(torch.device("cuda", torch.cuda.current_device()))
    shapes = [shape for n in catalog.LENGTHS for shape in ((n,), (n // _COLUMNS, _COLUMNS))]
    free_bytes, _ = torch.cuda.mem_get_info()
    cases, kernels = [], []
    for op, dtype, shape in itertools.product(ops, dtypes, shapes):
        request, meta_operands = catalog.call(op, catalog.dtype_named(dtype), shape)
        x = meta_operands.inputs[0]
        if _MAX_TENSORS * x.numel() * max(x.itemsize, 4) > free_bytes:
            continue
        kernels += ahead.builds_for(backend, request, meta_operands)
        configs = {}
        for config in CANDIDATES:
            configured = replace(request, **dataclasses.asdict(config))
            with contextlib.suppress(ValueError):  # too large for this card's shared memory
                kernels += ahead.builds_for(backend, configured, meta_operands)
                configs[config] = configured
        cases.append((request, meta_operands, configs))
    ahead.build_all(kernels, jobs, progress)
    for case in cases:
        outcome = _measure(*case)
        if outcome.microseconds < outcome.before:
            winners.save(backend.target, {outcome.kind: outcome.winner})
            CACHES.forget_plans()
        yield outcome
