"""Render a template, build it once, cache it and load it. Knows nothing about scans."""

import sys

if sys.platform != "linux":
    raise RuntimeError(f"gpuscan runs on Linux, not {sys.platform}; on Windows, use WSL 2")

from .errors import BuildError, CacheMiss, TemplateError
from .module import Module, load

__all__ = ["BuildError", "CacheMiss", "Module", "TemplateError", "load"]
