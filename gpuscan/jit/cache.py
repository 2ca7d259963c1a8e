"""The cache on disk: `<root>/<gpu>/<template>-<hash>.so`, each file ending in its checksum."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from . import leftovers
from .source import Target

STAGING_PREFIX = ".staging-"
_ENTRY_NAME = re.compile(r"[\w-]+-[0-9a-f]{32}\.so")
_CHECKSUM_BYTES = 32


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


def root() -> Path:
    if chosen := os.environ.get("GPUSCAN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "gpuscan").absolute()


def _own_folder(folder: str) -> str:
    """Used on a shared volume, where another user got to `folder` first."""
    return f"{folder}@{os.geteuid()}"


def paths(name: str, target: Target) -> list[Path]:
    return [root() / each / name for base in target.folders for each in (base, _own_folder(base))]


def _only_we_could_write(status: os.stat_result) -> bool:
    sticky = stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX
    return status.st_uid in (0, os.geteuid()) and bool(sticky or not status.st_mode & 0o022)


def cannot_be_swapped(path: Path) -> bool:
    """Whether the file will still be the one we checked when it is opened again."""
    real = path.resolve()
    return is_set("GPUSCAN_TRUST_CACHE") or all(
        _only_we_could_write(each.stat()) for each in {real, *real.parents, *path.parents}
    )


def _checksum(name: str, library: bytes) -> bytes:
    # With the name in it, a sound entry under another entry's name is damaged too.
    return hashlib.sha256(name.encode() + library).digest()


class Unusable(Exception):
    """An entry is there, and must not be loaded."""


def read(path: Path) -> bytes | None:
    """An entry's library, or None if there is no such entry."""
    try:
        # Not blocking, in case a pipe has taken its place.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if not (_only_we_could_write(status) or is_set("GPUSCAN_TRUST_CACHE")):
                raise Unusable(
                    f"{path} could have been written by another user "
                    "(GPUSCAN_TRUST_CACHE=1 accepts that)"
                )
            data = file.read() if stat.S_ISREG(status.st_mode) else b""
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise Unusable(f"{path} cannot be read ({error.strerror})") from None
    library = data[:-_CHECKSUM_BYTES]
    if data[-_CHECKSUM_BYTES:] != _checksum(path.name, library):
        raise Unusable(f"{path} is damaged")
    return library


def make_root(readable_by_all: bool = False) -> Path:
    """Creates the cache if need be. Its own mode alone decides who may read the entries."""
    folder = root()
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700, parents=True)
        if readable_by_all:
            folder.chmod(0o755)
    return folder


def writable_folder(target: Target) -> Path:
    """Where this user's new entries go. Raises OSError if there is no such place."""
    base = target.folders[0]
    for folder in (make_root() / base, root() / _own_folder(base)):
        with contextlib.suppress(FileExistsError):
            folder.mkdir(mode=0o755)
            folder.chmod(0o755)  # whatever the umask
        ours = folder.stat().st_uid == os.geteuid() or is_set("GPUSCAN_TRUST_CACHE")
        if ours and folder.is_dir() and os.access(folder, os.W_OK):
            return folder
    raise PermissionError(f"{root() / base} is not writable")


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, whenever we are killed."""
    leftovers.sweep(path.parent, STAGING_PREFIX)
    staged = path.with_name(leftovers.fresh_name(STAGING_PREFIX))
    try:
        with open(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            os.fchmod(file.fileno(), 0o644)
            os.fsync(file.fileno())
        staged.replace(path)
    finally:
        leftovers.remove(staged)


def publish(path: Path, library: bytes) -> None:
    write_atomically(path, library + _checksum(path.name, library))


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    built: float

    @property
    def is_damaged(self) -> bool:
        data = self.path.read_bytes()
        return data[-_CHECKSUM_BYTES:] != _checksum(self.path.name, data[:-_CHECKSUM_BYTES])


def folders() -> list[Path]:
    return sorted(path for path in root().glob("*") if path.is_dir() and not path.is_symlink())


def entries() -> Iterator[Entry]:
    for path in (path for folder in folders() for path in sorted(folder.glob("*.so"))):
        with contextlib.suppress(FileNotFoundError):
            status = path.lstat()
            if _ENTRY_NAME.fullmatch(path.name) and stat.S_ISREG(status.st_mode):
                yield Entry(path, status.st_size, status.st_mtime)


def sweep(folder: Path) -> None:
    """Removes what killed builders left in one folder. A lock only saves work, so any may go."""
    leftovers.sweep(folder, STAGING_PREFIX)
    for lock in folder.glob("*.so.lock"):
        if _ENTRY_NAME.fullmatch(lock.stem):
            leftovers.remove(lock)
