"""Render a template, build it once, cache it and load it. Knows nothing about scans."""

from .errors import BuildError, CacheMiss, TemplateError
from .module import Module, load

__all__ = ["BuildError", "CacheMiss", "Module", "TemplateError", "load"]
