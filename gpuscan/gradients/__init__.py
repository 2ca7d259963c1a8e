"""Derivatives of every operator. Each is another operator, so higher orders follow."""

from .call import Call, call_for
from .function import attacher

__all__ = ["Call", "attacher", "call_for"]
