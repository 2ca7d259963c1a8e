"""The options that a family of functions shares, for `help` to show with each of them."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def with_options(family: str | None) -> Callable[[_Function], _Function]:
    """`family` is a docstring with a line "- `name`: ..." for each option."""
    lines = re.findall(r"^(- `(\w+)`.*)$", family or "", re.MULTILINE)

    def document(function: _Function) -> _Function:
        code = function.__code__
        taken = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        own = [line for line, name in lines if name in taken]
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Options:", *own])
        return function

    return document
