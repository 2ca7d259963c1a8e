"""What a process remembers in memory. The cache on disk is `jit/cache.py`."""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Hashable
from typing import Any

_MAX_RUNNERS = 4096
_MAX_NATIVE_ENTRIES = 4 * _MAX_RUNNERS


@dataclasses.dataclass
class Caches:
    """Each table is derived from those above it, so forgetting one forgets those below it too."""

    # Loaded shared libraries, by the name of their cache entry. See `jit/loader.py`.
    libraries: dict[str, ctypes.CDLL] = dataclasses.field(default_factory=dict)
    # For each work and backend, the set of its loaded `Kernel`s. See `backends/fallbacks.py`.
    kernels: dict[Hashable, set[Any]] = dataclasses.field(default_factory=dict)
    # Those of its keys for which the disk has been searched.
    searched: set[Hashable] = dataclasses.field(default_factory=set)
    # For each call, whatever its sizes, its `BuildHistory`.
    histories: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    # For each call with its exact sizes and strides, its `Runner`. See `backends/planner.py`.
    runners: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    # The native path's `CachedLaunch`es. Its C++ holds this very dict, so it is never replaced.
    native: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def forget_plans(self) -> None:
        """Later calls are planned again, as they must be after tuning."""
        self.runners.clear()
        self.native.clear()

    def forget_kernels(self) -> None:
        """Later calls also look for their kernels again."""
        self.kernels.clear()
        self.searched.clear()
        self.histories.clear()
        self.forget_plans()

    def make_room_for_a_plan(self) -> None:
        """Bounds the memory of a job whose sizes keep changing."""
        if len(self.runners) >= _MAX_RUNNERS or len(self.native) >= _MAX_NATIVE_ENTRIES:
            self.forget_plans()


CACHES = Caches()
