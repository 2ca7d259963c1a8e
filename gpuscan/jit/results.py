"""What tuning has found: versioned JSON files, beside a GPU's kernels."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from . import cache
from .source import Target, read_text

SUFFIX = "tuning.json"  # of every such file's name
_Parsed = TypeVar("_Parsed")


def read(
    name: str, target: Target, version: int, parse: Callable[[Any], _Parsed], remedy: str
) -> list[_Parsed]:
    """Every sound file of that name; later ones take precedence. `parse` raises on any other."""
    found = []
    for path in cache.paths(name, target):
        try:
            contents = json.loads(read_text(path))
            if contents["version"] != version:
                raise ValueError(f"its format version is {contents['version']!r}, not {version}")
            found.append(parse(contents))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            pass
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            message = f"gpuscan ignores {path} ({error!r:.200}); {remedy}, or delete it"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return found


def write(name: str, target: Target, version: int, contents: dict[str, Any]) -> Path:
    path = cache.writable_folder(target) / name
    text = json.dumps({"version": version, **contents}, indent=2, sort_keys=True)
    cache.write_atomically(path, f"{text}\n".encode())
    return path


def delete_all(folder: Path) -> None:
    for path in [folder / SUFFIX, *folder.glob(f"*-{'[0-9a-f]' * 32}.{SUFFIX}")]:
        path.unlink(missing_ok=True)
