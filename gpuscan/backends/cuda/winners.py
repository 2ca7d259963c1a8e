"""Winners of `gpuscan tune`, kept beside a GPU's kernels as `tuning.json`."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Any

from ...config import Config
from ...jit import cache, results
from ...jit.source import Target

VERSION = 1
FILE_NAME = "tuning.json"


def _parse(contents: dict[str, Any]) -> dict[str, Config]:
    winners = {kind: Config(**fields) for kind, fields in contents["winners"].items()}
    if any(config.strategy == "three_pass" for config in winners.values()):
        raise ValueError("three_pass would change results")
    return winners


def stored(target: Target) -> dict[str, Config]:
    return _in_cache(cache.root(), target)


@functools.cache
def _in_cache(root: Path, target: Target) -> dict[str, Config]:
    files = results.read(FILE_NAME, target, VERSION, _parse, "run `gpuscan tune` again")
    return {kind: config for each in files for kind, config in each.items()}


def save(target: Target, new: dict[str, Config]) -> Path:
    """Adds to what is stored."""
    _in_cache.cache_clear()
    merged = {kind: dataclasses.asdict(each) for kind, each in (stored(target) | new).items()}
    path = results.write(FILE_NAME, target, VERSION, {"winners": merged})
    _in_cache.cache_clear()
    return path
