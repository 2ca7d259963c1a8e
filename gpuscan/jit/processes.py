"""Running compilers, in a program that may have threads, fork, or ignore its children."""

from __future__ import annotations

import os
import subprocess
import threading
from collections.abc import Iterable, Sequence
from typing import Any

_running: dict[threading.Thread, subprocess.Popen[bytes]] = {}
_cancelled: set[threading.Thread] = set()

# A child forked while a compiler starts would inherit its pipes, and hold them open.
_starting = threading.Lock()
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)


class Cancelled(Exception):
    """This thread's build is no longer wanted."""


def cancel(threads: Iterable[threading.Thread]) -> None:
    """Stops their compilers, and lets them start no more."""
    with _starting:
        for thread in threads:
            _cancelled.add(thread)
            if process := _running.get(thread):
                process.terminate()


def raise_if_cancelled() -> None:
    if threading.current_thread() in _cancelled:
        raise Cancelled


def output_of(command: Sequence[str | os.PathLike[str]], timeout: float, **options: Any) -> str:
    """All that it prints. The exit code is left out: it is always 0 while SIGCHLD is ignored."""
    with _starting:
        raise_if_cancelled()
        process = _running[threading.current_thread()] = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that Ctrl-C stops only the build being waited for
            **options,
        )
    with process:
        try:
            output = process.communicate(timeout=timeout)[0]
        finally:
            process.terminate()  # ninja passes it on to the compilers
            del _running[threading.current_thread()]
    raise_if_cancelled()
    return os.fsdecode(output)
