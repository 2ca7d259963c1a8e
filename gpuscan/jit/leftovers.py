"""Temporary files, with names that say which process owns them, so that a later one can
remove what a killed builder left.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from .errors import BuildError

FOLDER_PREFIX = "gpuscan-build-"
_ROOM_BYTES = 64 << 20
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


def _temporary_root() -> Path:
    """Somewhere with room, where code may run, and whose name ninja and nvcc take literally."""
    roots = [tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"]
    for root in roots:
        with contextlib.suppress(OSError):
            if (
                re.fullmatch(r"[\w/.+-]+", root, re.ASCII)
                and os.access(root, os.W_OK | os.X_OK)
                and not os.statvfs(root).f_flag & getattr(os, "ST_NOEXEC", 0)
                and shutil.disk_usage(root).free >= _ROOM_BYTES
            ):
                return Path(root)
    raise BuildError(
        f"none of {', '.join(dict.fromkeys(roots))} can hold a build: set TMPDIR to a writable "
        "folder with 64 MB free, not mounted noexec, with no spaces or symbols in its path"
    )


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    root = _temporary_root()
    sweep(root, FOLDER_PREFIX)
    folder = root / fresh_name(FOLDER_PREFIX)
    try:
        folder.mkdir(mode=0o700)
        yield folder
    finally:
        remove(folder)
