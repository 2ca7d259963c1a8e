"""Running compilers, in a program that may have threads, fork, or ignore its children."""

from __future__ import annotations

import os
import subprocess
import threading
from collections.abc import Sequence
from typing import Any

# A child forked while a compiler starts would inherit its pipes, and hold them open.
_starting = threading.Lock()
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)


def output_of(command: Sequence[str | os.PathLike[str]], timeout: float, **options: Any) -> str:
    """All that it prints. The exit code is left out: it is always 0 while SIGCHLD is ignored."""
    with _starting:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **options,
        )
    with process:
        try:
            return os.fsdecode(process.communicate(timeout=timeout)[0])
        finally:
            process.terminate()  # ninja passes it on to the compilers
