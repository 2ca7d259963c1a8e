"""Temporary names that say which process owns them, so a killed builder's can be removed."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import shutil
import time
import uuid
from pathlib import Path

_ABANDONED_AFTER_SECONDS = 24 * 3600


def _pid_space() -> str:
    """Processes that share this can look each other up by number."""
    try:
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        namespace = ""
    return hashlib.sha256(f"{platform.node()} {namespace}".encode()).hexdigest()[:12]


def fresh_name(prefix: str) -> str:
    return f"{prefix}{_pid_space()}-{os.getpid()}-{uuid.uuid4().hex[:12]}"


def _is_abandoned(path: Path, prefix: str) -> bool:
    space, pid, _ = path.name.removeprefix(prefix).split("-")
    status = path.lstat()
    if status.st_uid != os.geteuid():
        return False
    if space == _pid_space():
        try:
            os.kill(int(pid), 0)
        except ProcessLookupError:
            return True
    return time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS


def remove(path: Path) -> None:
    """Removes a file or a folder; clean-up never raises."""
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


def sweep(folder: Path, prefix: str) -> None:
    with contextlib.suppress(OSError):
        for path in list(folder.glob(f"{prefix}*")):
            with contextlib.suppress(OSError, ValueError):
                if _is_abandoned(path, prefix):
                    remove(path)
