"""Render a template, build it once, cache it and load it. Knows nothing about scans."""

import sys

if sys.platform != "linux":
    raise RuntimeError(f"gpuscan runs on Linux, not {sys.platform}; on Windows, use WSL 2")

from .errors import BuildError, CacheMiss, KernelError, TemplateError
from .own.module import Module, load
from .own.options import Options
from .own.tuning import tune

__all__ = [
    "BuildError",
    "CacheMiss",
    "KernelError",
    "Module",
    "Options",
    "TemplateError",
    "load",
    "tune",
]
