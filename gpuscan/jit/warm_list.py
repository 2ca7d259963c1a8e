"""Warm-up lists: one JSON object a line, appended by any number of processes."""

from __future__ import annotations

import json
import os
import reprlib
import warnings
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

from .source import read_text

VERSION = 3
_READABLE = (1, 2, 3)

_noted: set[tuple[str, Hashable]] = set()


def note(key: Hashable, record: Callable[[], dict[str, Any]]) -> None:
    """Appends a record to the file that GPUSCAN_RECORD names, once in a process for each key."""
    path = os.environ.get("GPUSCAN_RECORD")
    if not path or (path, key) in _noted:
        return
    _noted.add((path, key))
    line = json.dumps({"version": VERSION, **record()}) + "\n"
    try:
        # One unbuffered append, so that the lines of several ranks never mix.
        with open(path, "ab+", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            unfinished = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" * unfinished + line.encode())
    except OSError as error:
        message = f"gpuscan cannot append to GPUSCAN_RECORD={path}: {error.strerror}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def read(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each record with its place in the file, for error messages."""
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        line = line.replace("\ufeff", "").strip()  # joined files keep their marks
        if not line or line.startswith("#"):
            continue
        place = f"{path}, line {number}"
        try:
            record = json.loads(line)
            version = record["version"]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise ValueError(
                f"{place}: {line[:60]!r} is not a line that GPUSCAN_RECORD writes; "
                "delete it, or record the job again"
            ) from None
        if version not in _READABLE:
            raise ValueError(
                f"{place}: format version {reprlib.repr(version)} is unknown to this gpuscan, "
                f"which reads up to version {VERSION}; upgrade gpuscan, or record the job again"
            )
        yield place, record
