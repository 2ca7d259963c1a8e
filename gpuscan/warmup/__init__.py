"""Work ahead of time: building kernels, and tuning them."""

from .ahead import Warmed, warm

__all__ = ["Warmed", "warm"]
