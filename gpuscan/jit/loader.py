"""From a source to a loaded library: memory, then disk, then a build."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from ..caches import CACHES
from . import cache, leftovers, machine, processes
from .build import build
from .compiler import Compiler, room_for
from .errors import BuildError, CacheMiss
from .source import Source, Target

LOCK_TIMEOUT_SECONDS = 60.0
_LOCK_POLL_SECONDS = 0.05


class _StderrUnlessConfigured(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers and logger.handlers == [self] and sys.stderr:
            sys.stderr.write(f"{self.format(record)}\n")


logger = logging.getLogger("gpuscan")
logger.addHandler(_StderrUnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)

_thread_locks: dict[str, threading.Lock] = {}
_unwritable: set[Path] = set()
# A fork copies locks but not the threads that would release them.
os.register_at_fork(after_in_child=_thread_locks.clear)


def _load_runtime(name: str, contents: cache.Contents) -> None:
    """Libraries that are loaded later find it by its soname."""
    if name not in CACHES.libraries:
        CACHES.libraries[name] = machine.load(name, contents)


def _open_runtime(path: Path) -> cache.Contents:
    """Loads a CUDA runtime from the cache, or raises `cache.Unusable`."""
    try:
        if (contents := cache.read(path)) is None:
            raise cache.Unusable("is missing")
        _load_runtime(path.name, contents)
    except cache.Unusable as problem:
        raise cache.Unusable(f"needs {path}, which {problem}") from None
    return contents


def open_entry(path: Path) -> ctypes.CDLL | None:
    """None if there is no such entry. Raises `cache.Unusable` if it cannot run here."""
    if (contents := cache.read(path)) is None:
        return None
    if contents.runtime:
        _open_runtime(path.with_name(contents.runtime))
    return machine.load(path.name, contents)


def _from_disk(name: str, target: Target, problems: list[str]) -> ctypes.CDLL | None:
    for path in cache.paths(name, target):
        try:
            if library := open_entry(path):
                return library
        except cache.Unusable as problem:
            problems.append(f"{path} {problem}")
    return None


@contextlib.contextmanager
def _one_builder(entry: Path) -> Iterator[None]:
    """Saves duplicate work where locks work. Nothing depends on it: publishing is atomic."""
    import filelock

    path = entry.with_name(f"{entry.name}.lock")
    with contextlib.ExitStack() as stack:
        lock, deadline = filelock.FileLock(path), time.monotonic() + LOCK_TIMEOUT_SECONDS
        with contextlib.suppress(OSError, NotImplementedError):
            while not lock.is_locked and time.monotonic() < deadline:
                processes.raise_if_cancelled()
                with contextlib.suppress(filelock.Timeout):
                    stack.enter_context(lock.acquire(timeout=_LOCK_POLL_SECONDS))
        try:
            yield
        finally:
            leftovers.remove(path)


def _usable_runtime(path: Path) -> cache.Contents | None:
    try:
        return _open_runtime(path)
    except cache.Unusable:
        return None


def _build(source: Source, target: Target, destination: Path | None) -> dict[str, cache.Contents]:
    """The new entries, by name. The CUDA runtime comes first, if `destination` lacks it."""
    built: dict[str, cache.Contents] = {}
    with room_for(source) as folder:
        compiler = Compiler(source, target, folder)
        if runtime := compiler.runtime:
            cached = _usable_runtime(destination / runtime.soname) if destination else None
            if cached is None:
                built = _build(runtime, Target(), destination=None)
            compiler.link_to_runtime((cached or built[runtime.soname]).library)
        return built | dict.fromkeys(source.entry_names(target), build(source, compiler))


def _publish(built: dict[str, cache.Contents], folder: Path) -> None:
    for name, contents in built.items():
        cache.publish(folder / name, contents)


def _warn_unwritable(error: OSError) -> None:
    if cache.root() not in _unwritable:
        _unwritable.add(cache.root())
        message = (
            f"gpuscan {cache.cannot_store(error)}. Until then every process builds its kernels."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _build_and_load(source: Source, target: Target, name: str, why: str, level: int) -> ctypes.CDLL:
    with contextlib.ExitStack() as stack:
        entry = None
        try:
            entry = cache.writable_folder(target) / name
        except OSError as error:
            _warn_unwritable(error)
        if entry:
            stack.enter_context(_one_builder(entry))
            if library := _from_disk(name, target, []):
                return library
        logger.log(level, "gpuscan: building %s for %s%s", source.name, target.folders[0], why)
        built = _build(source, target, entry.parent if entry else None)
        try:
            if entry:
                _publish(built, entry.parent)
        except OSError as error:
            _warn_unwritable(error)
    try:
        if (runtime := built[name].runtime) in built:
            _load_runtime(runtime, built[runtime])
        return machine.load(name, built[name])
    except cache.Unusable as problem:
        remedy = "add -Wl,-rpath,FOLDER to link_flags" if source.link_flags else "check CXX"
        raise BuildError(f"{source.name} was built, but {problem}; {remedy}") from None


def may_build() -> bool:
    return not cache.is_set("GPUSCAN_NO_BUILD")


def try_load(source: Source, target: Target) -> ctypes.CDLL | None:
    """The library if it is in memory or on disk. It never waits for a build."""
    name = source.entry_name(target)
    if name not in CACHES.libraries and (library := _from_disk(name, target, [])):
        CACHES.libraries.setdefault(name, library)
    return CACHES.libraries.get(name)


def load_library(source: Source, target: Target, quietly: bool = False) -> ctypes.CDLL:
    name, level = source.entry_name(target), logging.DEBUG if quietly else logging.INFO
    with _thread_locks.setdefault(name, threading.Lock()):
        if name not in CACHES.libraries:
            problems: list[str] = []
            library = _from_disk(name, target, problems)
            why = f": {problems[0]}" if problems else ""
            if library is None and not may_build():
                raise CacheMiss(
                    f"GPUSCAN_NO_BUILD is set and {cache.root()} has no usable {name} for "
                    f"{target.folders[0]}{why}. Run the job once with GPUSCAN_RECORD=FILE and "
                    "then `gpuscan warm --from FILE`, or unset GPUSCAN_NO_BUILD"
                )
            CACHES.libraries[name] = library or _build_and_load(source, target, name, why, level)
        return CACHES.libraries[name]


def store(source: Source, target: Target) -> bool:
    """Sees that the cache has an entry that this machine can load. Returns whether it was built."""
    name = source.entry_name(target)
    if _from_disk(name, target, []):
        return False
    try:
        # root warms images for other users.
        cache.make_root(readable_by_all=os.geteuid() == 0)
        entry = cache.writable_folder(target) / name
        with _one_builder(entry):
            if _from_disk(name, target, []):
                return False
            _publish(_build(source, target, entry.parent), entry.parent)
    except OSError as error:
        raise BuildError(cache.cannot_store(error)) from error
    return True
