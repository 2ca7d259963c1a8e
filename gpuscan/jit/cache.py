"""The cache on disk: `<root>/<gpu>/<template>-<hash>.so`.

A file is a library, a line of JSON that says what the library is and needs, and a checksum.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from . import leftovers
from .source import Target, safe_name

STAGING_PREFIX = ".staging-"
_ENTRY_NAME = re.compile(r"[\w-]+-[0-9a-f]{32}\.so")
_CHECKSUM_BYTES = 32
_REREADS, _REREAD_SECONDS = 10, 0.02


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
    return [
        root() / folder / name for base in target.folders for folder in (base, _own_folder(base))
    ]


def _only_we_could_write(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022


def _checksum(name: str, data: bytes) -> bytes:
    # With the name in it, a sound entry under another entry's name is damaged too.
    return hashlib.sha256(name.encode() + data).digest()


def _is_sound(name: str, data: bytes) -> bool:
    return data[-_CHECKSUM_BYTES:] == _checksum(name, data[:-_CHECKSUM_BYTES])


class Unusable(Exception):
    """An entry is there, and must not be loaded. The message follows the entry's path."""


class Contents(NamedTuple):
    library: bytes
    cuda_major: int  # of the toolkit that built it; 0 for none
    runtime: str | None = None  # the entry that it links to, which lies in the same folder
    metadata: Any = None  # see `Source.metadata`


def _unpacked(data: bytes) -> Contents:
    if not data.endswith(b"}"):  # gpuscan 0.1 wrote one byte in place of the JSON
        return Contents(data[:-1], data[-1])
    library, _, line = data.rpartition(b"\n")
    fields = json.loads(line)
    return Contents(library, fields["cuda_major"], fields["runtime"], fields.get("metadata"))


def read(path: Path) -> Contents | None:
    """None if there is no such entry."""
    for _ in range(_REREADS):
        try:
            # Not blocking, in case a pipe has taken its place.
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                status = os.fstat(file.fileno())
                if not (_only_we_could_write(status) or is_set("GPUSCAN_TRUST_CACHE")):
                    raise Unusable(
                        "could have been written by another user "
                        "(GPUSCAN_TRUST_CACHE=1 accepts that)"
                    )
                data = file.read() if stat.S_ISREG(status.st_mode) else b""
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise Unusable(f"cannot be read ({error.strerror})") from None
        if _is_sound(path.name, data):
            return _unpacked(data[:-_CHECKSUM_BYTES])
        time.sleep(_REREAD_SECONDS)  # `cp` may be halfway through writing it
    raise Unusable("is damaged")


def metadata_of_entries(name: str, target: Target) -> Iterator[Any]:
    """That of each undamaged entry which was built from a source of this name."""
    for pattern in paths(f"{safe_name(name)}-*.so", target):
        with contextlib.suppress(OSError):
            for path in pattern.parent.glob(pattern.name):
                with contextlib.suppress(Unusable):
                    if contents := read(path):
                        yield contents.metadata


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


def cannot_store(error: OSError) -> str:
    return (
        f"cannot write to the kernel cache {root()} ({error.strerror or error}); "
        "set GPUSCAN_CACHE_DIR to a writable folder with room"
    )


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


def publish(path: Path, contents: Contents) -> None:
    fields = contents._asdict()
    data = fields.pop("library") + f"\n{json.dumps(fields)}".encode()
    write_atomically(path, data + _checksum(path.name, data))


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    built: float

    @property
    def is_damaged(self) -> bool:
        return not _is_sound(self.path.name, self.path.read_bytes())

    @property
    def runtime(self) -> Path | None:
        """The entry that it links to. It must not be damaged."""
        name = _unpacked(self.path.read_bytes()[:-_CHECKSUM_BYTES]).runtime
        return self.path.with_name(name) if name else None


def folders() -> list[Path]:
    """Each once, whatever links lead to it."""
    found = sorted((path for path in root().glob("*") if path.is_dir()), reverse=True)
    return sorted({path.resolve(): path for path in found}.values())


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
