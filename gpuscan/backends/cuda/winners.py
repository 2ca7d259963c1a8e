"""Winners of `gpuscan tune`, kept beside a GPU's kernels as `tuning.json`."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Any

from ...calls.problem import Problem
from ...config import TREE_ORDER_STRATEGIES, Config
from ...jit import cache, results
from ...jit.source import Target
from .. import size_classes
from ..view import View, with_default_sides

VERSION = 1
FILE_NAME = "tuning.json"


def kind_of(problem: Problem, view: View) -> str:
    """The key of a call's winner, such as "scan_sum_float32 mask rows large"."""
    options = [role for role in ("mask", "resets", "offsets", "order") if view.has(role)]
    direction = "columns" if with_default_sides(problem, view).columns.size > 1 else "rows"
    return " ".join([problem.name, *options, direction, size_classes.of_problem(problem)])


def config_for(problem: Problem, view: View, target: Target) -> Config:
    """A huge call that has no winner of its own takes that of large ones."""
    winners, kind = stored(target), kind_of(problem, view)
    return winners.get(kind) or winners.get(kind.replace(" huge", " large"), Config())


def _parse(contents: dict[str, Any]) -> dict[str, Config]:
    winners = {kind: Config(**fields) for kind, fields in contents["winners"].items()}
    for config in winners.values():
        if config.strategy not in (None, *TREE_ORDER_STRATEGIES):
            raise ValueError(f"{config.strategy} would change results")
    return winners


def stored(target: Target) -> dict[str, Config]:
    return _in_cache(cache.root(), target)


@functools.cache
def _in_cache(root: Path, target: Target) -> dict[str, Config]:
    files = results.read(FILE_NAME, target, VERSION, _parse, "run `gpuscan tune` again")
    return {kind: config for file in files for kind, config in file.items()}


def save(target: Target, new: dict[str, Config]) -> Path:
    """Adds to what is stored."""
    _in_cache.cache_clear()
    merged = {kind: dataclasses.asdict(config) for kind, config in (stored(target) | new).items()}
    path = results.write(FILE_NAME, target, VERSION, {"winners": merged})
    _in_cache.cache_clear()
    return path
