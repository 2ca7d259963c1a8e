"""Winners of `gpuscan tune`, kept beside a GPU's kernels as `tuning.json`."""

from __future__ import annotations

import dataclasses
import functools
import json
import warnings
from pathlib import Path

from ...config import Config
from ...jit import cache
from ...jit.source import Target, read_text

VERSION = 1
FILE_NAME = "tuning.json"


def _read(path: Path) -> dict[str, Config]:
    try:
        contents = json.loads(read_text(path))
        if contents["version"] != VERSION:
            raise ValueError(f"its format version is {contents['version']!r}, not {VERSION}")
        winners = {kind: Config(**fields) for kind, fields in contents["winners"].items()}
        if any(config.strategy == "three_pass" for config in winners.values()):
            raise ValueError("three_pass would change results")
        return winners
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return {}
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        message = f"gpuscan ignores {path} ({error!r:.200}); run `gpuscan tune` again, or delete it"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return {}


def stored(target: Target) -> dict[str, Config]:
    return _in_cache(cache.root(), target)


@functools.cache
def _in_cache(root: Path, target: Target) -> dict[str, Config]:
    found: dict[str, Config] = {}
    for path in cache.paths(FILE_NAME, target):
        found |= _read(path)
    return found


def save(target: Target, new: dict[str, Config]) -> Path:
    """Adds to what is stored."""
    _in_cache.cache_clear()
    merged = {kind: dataclasses.asdict(each) for kind, each in (stored(target) | new).items()}
    path = cache.writable_folder(target) / FILE_NAME
    text = json.dumps({"version": VERSION, "winners": merged}, indent=2, sort_keys=True)
    cache.write_atomically(path, f"{text}\n".encode())
    _in_cache.cache_clear()
    return path
