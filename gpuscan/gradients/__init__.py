"""Derivatives of every operator. Each is another operator, so higher orders follow."""

from .function import attacher
from .preparation import prepare

__all__ = ["attacher", "prepare"]
