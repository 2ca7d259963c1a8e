"""Derivatives of every operator. Each is another operator, so higher orders follow."""

from .autograd_call import prepare
from .function import attacher

__all__ = ["attacher", "prepare"]
