"""Events for `torch.profiler`. A plain call skips the dispatcher, which would have recorded one."""

from __future__ import annotations

import contextlib
from typing import Any

from torch.compiler import is_dynamo_compiling

from . import _torch


def event(function: str) -> Any:
    """A context manager whose event, `gpuscan::<function>`, owns the kernels launched inside it."""
    if is_dynamo_compiling() or not _torch.is_profiling():
        return contextlib.nullcontext()
    return _torch.record_function(f"gpuscan::{function}")
