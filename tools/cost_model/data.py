"""`timings.jsonl`: a line for each call and card, as in a warm-up list, with the tiles' times."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from gpuscan.backends import devices, records
from gpuscan.backends.backend import Plan
from gpuscan.backends.cuda import arrangements, tiling
from gpuscan.backends.cuda.backend import CudaBackend, variant_of
from gpuscan.backends.cuda.layouts import with_best_accesses
from gpuscan.backends.cuda.tiler import Tiler
from gpuscan.backends.cuda.tiles import Shape
from gpuscan.backends.cuda.walks import Walk
from gpuscan.backends.view import with_default_sides
from gpuscan.calls.request import Operands, Request, Results
from gpuscan.config import Config

FILE = Path(__file__).with_name("timings.jsonl")
DEFAULT, GENERAL = "default", "general"  # beside the names of `arrangements.alternatives`

Call = tuple[Request, Operands, Results]


class Tile(NamedTuple):
    """With the call and the card, it determines a kernel."""

    arrangement: str
    shape: Shape
    warps: int


class Group(NamedTuple):
    """One call's times in microseconds, which were taken one after another on one card."""

    call: Call
    backend: CudaBackend
    times: dict[Tile, float]


class Planner:
    """Makes a call's plan for any `Tile`."""

    def __init__(self, call: Call, backend: CudaBackend) -> None:
        self.backend, (problem, view, kernel) = backend, backend.plan(*call)
        if isinstance(kernel.variant.settings, Walk):  # tiles stand in while that is being built
            view, settings = tiling.choose(problem, with_default_sides(problem, view), backend.card)
            kernel = kernel._replace(variant=variant_of(view, settings))
        self.best = Plan(problem, view, kernel)
        default = with_best_accesses(problem, with_default_sides(problem, self.best.view))
        views = {DEFAULT: default} | arrangements.alternatives(problem, default)
        self.tilers = {
            name: Tiler(problem, view, backend.card, tuned=Config()) for name, view in views.items()
        }

    def chosen(self) -> Tile:
        """The tile that gpuscan prefers for the call."""
        name = next(name for name, tiler in self.tilers.items() if tiler.view == self.best.view)
        settings = self.best.kernel.variant.settings
        return Tile(name, settings.shape, settings.warps)

    def general(self) -> Plan | None:
        kernel = self.backend.general_kernel(self.best)
        return self.backend.adapt(self.best, kernel) if kernel else None

    def plan(self, tile: Tile) -> Plan | None:
        """None if the planner no longer has such an arrangement."""
        if tile.arrangement not in self.tilers:
            return self.general() if tile.arrangement == GENERAL else None
        tiler = self.tilers[tile.arrangement]
        variant = variant_of(tiler.view, tiler.candidate(tile.shape, tile.warps).tiling)
        return Plan(self.best.problem, tiler.view, self.best.kernel._replace(variant=variant))


def read(path: Path) -> list[Group]:
    groups = []
    for line in map(json.loads, path.read_text().splitlines()):
        backend = devices.from_record(line)
        assert isinstance(backend, CudaBackend)
        times = {
            Tile(name, Shape(*shape), warps): time for name, shape, warps, time in line["times"]
        }
        groups.append(Group(records.decode(line), backend, times))
    return groups


def _key(call: Call) -> str:
    return json.dumps(records.encode(*call))


def distinct(calls: list[Call]) -> list[Call]:
    return list({_key(call): call for call in calls}.values())


def write(path: Path, groups: list[Group]) -> None:
    """Of several groups for one call and card, it keeps the last."""
    latest = {(_key(group.call), group.backend.card.name): group for group in groups}
    lines = [
        records.encode(*call)
        | backend.to_record()
        | {"times": [[*tile, round(time, 2)] for tile, time in times.items()]}
        for call, backend, times in latest.values()
    ]
    path.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
