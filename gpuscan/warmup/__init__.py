"""Work ahead of time: building kernels, and tuning them."""

from ..backends import wait_for_builds
from .ahead import Warmed, warm

__all__ = ["Warmed", "wait_for_builds", "warm"]
