"""Times each call on several tiles: the planner's own, and its nearest rivals."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from gpuscan import timing
from gpuscan.backends import devices
from gpuscan.backends.backend import Plan
from gpuscan.backends.cuda import tiling
from gpuscan.backends.cuda.backend import CudaBackend
from gpuscan.backends.cuda.tiler import best_first
from gpuscan.calls.request import Results, map_operands
from gpuscan.memory import spanned_bytes
from gpuscan.progress import progress_bar
from gpuscan.warmup import ahead

from .data import DEFAULT, GENERAL, Call, Group, Planner, Tile

_RIVALS = 6
_GENERAL_EVERY = 4  # calls; the general kernels are there to price fallbacks
_OVERSIZED = (8, 2)  # a small call may fall back on a large call's kernel
_KEPT_SHARE, _RESET_SHARE = 0.9, 0.01  # of a mask, and of resets


def tiles_for(planner: Planner) -> list[Tile]:
    """The chosen tile, the default one, and the best of each other arrangement and size."""
    names = {tiler: name for name, tiler in planner.tilers.items()}
    default = planner.tilers[DEFAULT].of_default_size()
    if planner.tilers[DEFAULT].size_class == "small":
        starts, resizings = default[:1], [*tiling.RESIZINGS[:2], _OVERSIZED]
    else:
        starts = best_first(best for tiler in names for best in tiler.of_default_size()[:1])
        resizings = list(tiling.RESIZINGS)
    rivals = [*starts, *default[1:2]]
    for start in starts[:2]:
        for factors in resizings:
            rivals += start.tiler.resized(start.tiling, *factors)[:1]
    candidates = [default[0], *best_first(r for r in rivals if r != default[0])[:_RIVALS]]
    tiles = [Tile(names[c.tiler], c.tiling.shape, c.tiling.warps) for c in candidates]
    return list(dict.fromkeys([planner.chosen(), *tiles]))


def plans_for(call: Call, backend: CudaBackend, with_general: bool) -> dict[Tile, Plan]:
    planner = Planner(call, backend)
    plans = {tile: plan for tile in tiles_for(planner) if (plan := planner.plan(tile))}
    if with_general and (general := planner.general()):
        settings = general.kernel.variant.settings
        plans[Tile(GENERAL, settings.shape, settings.warps)] = general
    return plans


def _like(meta: Tensor, values: Callable[[int], Tensor]) -> Tensor:
    memory = values(spanned_bytes(meta) // meta.itemsize).to(meta.dtype)
    return memory.as_strided(meta.shape, meta.stride())


def _with_data(plan: Plan, role: str, meta: Tensor) -> Tensor:
    problem = plan.problem

    def values(count: int) -> Tensor:
        if role == "offsets":
            length = problem.shape[problem.dims[0]]
            inner = torch.randint(length + 1, (count - 2,), device="cuda").sort().values
            return torch.cat([inner.new_zeros(1), inner, inner.new_full((1,), length)])
        if meta.dtype == torch.int32 and problem.segments and len(problem.formula.inputs) > 1:
            return torch.arange(count, device="cuda") * problem.segments // count  # segment ids
        if meta.is_floating_point() or meta.is_complex():
            return 1 + torch.randn(count, device="cuda") / 64
        return torch.rand(count, device="cuda") < (
            _RESET_SHARE if role == "resets" else _KEPT_SHARE
        )

    return _like(meta, values)


def _bytes(results: Results) -> list[Tensor]:
    return [result.flatten().view(torch.uint8) for result in results]


def times_of(call: Call, plans: dict[Tile, Plan]) -> dict[Tile, float]:
    """It also checks that all the tiles give the same bits."""
    torch.manual_seed(0)
    operands = map_operands(call[1], functools.partial(_with_data, next(iter(plans.values()))))
    outputs = tuple([_like(out, lambda n: torch.zeros(n, device="cuda")) for out in call[2]])
    times, expected = {}, list[Tensor]()
    for tile, plan in plans.items():
        launch = functools.partial(plan.kernel.backend.launch(plan, operands), operands, outputs)
        found = _bytes(launch())
        expected = expected or [result.clone() for result in found]
        if not all(map(torch.equal, found, expected)):
            raise RuntimeError(f"{tile} changes the bits of {plan.problem.name}")
        times[tile] = timing.microseconds(launch)
    return times


def measure(calls: list[Call]) -> list[Group]:
    if not (gpus := devices.visible_gpus()):
        raise SystemExit("measuring needs a GPU, and torch sees none")
    backend = gpus[0]
    planned = [plans_for(call, backend, n % _GENERAL_EVERY == 0) for n, call in enumerate(calls)]
    builds = [
        (plan.kernel.source(), backend.target) for plans in planned for plan in plans.values()
    ]
    with progress_bar() as progress:
        ahead.build_all(builds, None, progress)
    return [Group(call, backend, times_of(call, plans)) for call, plans in zip(calls, planned)]
