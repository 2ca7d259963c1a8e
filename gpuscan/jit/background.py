"""Builds that nobody waits for. They make no CUDA call, so a graph capture cannot notice them."""

from __future__ import annotations

import collections
import contextlib
import multiprocessing.util
import os
import threading
import warnings

from . import build, cache, loader, processes
from .source import Source, Target

_MAX_AT_ONCE = 2
_CLEAN_UP_SECONDS = 2  # at the very most; stopping a compiler takes milliseconds


class _Builder:
    """Its threads end whenever the queue is empty."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.queue: collections.deque[tuple[Source, Target, bool]] = collections.deque()
        self.threads: set[threading.Thread] = set()
        self.submitted: set[tuple[str, Target]] = set()  # by digest
        self.ended: set[tuple[str, Target]] = set()
        self.has_warned = self.is_stopped = False

    def submit(self, source: Source, target: Target, quietly: bool) -> bool:
        with self.changed:
            if self.is_stopped or (source.digest, target) in self.submitted:
                return False
            if not self.submitted:
                build.import_everything()
                # Unlike atexit, this also runs when a worker process ends.
                multiprocessing.util.Finalize(None, self.stop, exitpriority=0)
            self.submitted.add((source.digest, target))
            self.queue.append((source, target, quietly))
            if len(self.threads) < _MAX_AT_ONCE:
                thread = threading.Thread(target=self.work, name="gpuscan-build", daemon=True)
                with contextlib.suppress(RuntimeError):  # Python is shutting down
                    thread.start()
                    self.threads.add(thread)
            return True

    def work(self) -> None:
        while True:
            with self.changed:
                if not self.queue:
                    self.threads.discard(threading.current_thread())
                    return self.changed.notify_all()
                source, target, quietly = self.queue.popleft()
            try:
                loader.load_library(source, target, quietly)
            except processes.Cancelled:
                pass
            except Exception as error:
                if not quietly:
                    self.warn(error)
            self.ended.add((source.digest, target))

    def warn(self, error: Exception) -> None:
        with self.changed:
            is_first, self.has_warned = not self.has_warned, True
        if is_first:
            message = f"gpuscan goes on with slower kernels, as a background build failed: {error}"
            with contextlib.suppress(RuntimeWarning):  # nobody is there to catch it as an error
                warnings.warn(message, RuntimeWarning, stacklevel=1)

    def wait(self, timeout: float | None) -> bool:
        with self.changed:
            return self.changed.wait_for(lambda: not self.threads, timeout)

    def stop(self) -> None:
        with self.changed:
            self.is_stopped = True
            self.queue.clear()
            processes.cancel(self.threads)
        self.wait(_CLEAN_UP_SECONDS)


_builder = _Builder()
# A fork copies none of the threads.
os.register_at_fork(after_in_child=lambda: _Builder.__init__(_builder))


def is_enabled() -> bool:
    return not cache.is_set("GPUSCAN_NO_BACKGROUND") and loader.may_build()


def submit(source: Source, target: Target, quietly: bool = False) -> bool:
    """Once it is built, `loader.try_load` finds it. Returns False if it has been tried before."""
    return _builder.submit(source, target, quietly)


def is_pending(source: Source, target: Target) -> bool:
    key = source.digest, target
    return key in _builder.submitted and key not in _builder.ended


def thread_ids() -> set[int | None]:
    with _builder.changed:
        return {thread.ident for thread in _builder.threads}


def wait(timeout: float | None = None) -> bool:
    """Whether every build has ended."""
    return _builder.wait(timeout)
