"""A digest of Python functions, which is the same in every process and changes when they do."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from ... import __version__
from ..source import digest_of

_VALUES = (bool, int, float, complex, str, bytes, types.NoneType, torch.dtype, torch.device)
# These change only with their versions, which are part of the compile cache's key.
_UNCHANGING_PACKAGES = {"gpuscan", "torch", *sys.stdlib_module_names}
_MAX_OBJECTS = 100_000  # so that a large table does not hold up a compilation

Names = tuple[str, ...]  # the globals and attributes that some code mentions


def _names_in(code: types.CodeType) -> Names:
    inner = [value for value in code.co_consts if isinstance(value, types.CodeType)]
    return sum(map(_names_in, inner), code.co_names)


def _is_unchanging(value: Any) -> bool:
    """Whether it is a module, class or function of one of those packages."""
    if not (inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)):
        return False
    module = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return (module or "builtins").partition(".")[0] in _UNCHANGING_PACKAGES


def _reached_from(value: Any, names: Names) -> Iterator[tuple[Any, Names]]:
    """What code that mentions `names` can reach through `value`, in one step."""
    reached: list[Any] = []
    if isinstance(value, types.CodeType):
        reached = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, functools.partial):
        reached = [value.func, value.args, value.keywords]
    elif isinstance(value, types.MethodType):
        code = getattr(value.__func__, "__code__", None)
        reached, names = [value.__func__, value.__self__], _names_in(code) if code else names
    elif isinstance(value, (staticmethod, classmethod)):
        reached = [value.__func__]
    elif isinstance(value, dict):
        reached = list(value.items())
    elif isinstance(value, (tuple, list)):
        reached = list(value)
    elif isinstance(value, (set, frozenset)):
        reached = sorted(map(repr, value))
    elif isinstance(value, torch.library.CustomOpDef):
        reached = list(getattr(value, "traced_functions", ()))
    elif _is_unchanging(value):
        reached = [value.__name__, getattr(value, "__wrapped__", None)]
    elif isinstance(value, types.FunctionType):
        names = _names_in(value.__code__)
        reached = [value.__code__, value.__defaults__, value.__kwdefaults__]
        reached += [value.__globals__.get(name) for name in names]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # nothing is bound to it yet
                reached.append(cell.cell_contents)
    else:
        if not (inspect.ismodule(value) or inspect.isclass(value)):  # such as an Operator's text
            reached = [x for x in getattr(value, "__dict__", {}).values() if isinstance(x, _VALUES)]
        # The last three are how an object is called: directly, by a decorator, or as a module.
        for name in (*names, "__call__", "__wrapped__", "forward"):
            attribute = inspect.getattr_static(value, name, None)
            is_method = inspect.isfunction(attribute) and name not in getattr(value, "__dict__", ())
            reached.append(types.MethodType(attribute, value) if is_method else attribute)
    return ((item, names) for item in reached if item is not None)


def digest_of_code(*functions: Any) -> str:
    """It covers their code, and the values and functions that they name, directly or not."""
    waiting: list[tuple[Any, Names]] = [(function, ()) for function in functions]
    seen: dict[tuple[int, Names], Any] = {}  # holds each object, so that its id is not reused
    described: list[str] = []
    while waiting and len(described) < _MAX_OBJECTS:
        value, names = waiting.pop()
        described.append(repr(value) if isinstance(value, _VALUES) else type(value).__qualname__)
        if not isinstance(value, _VALUES) and (id(value), names) not in seen:
            seen[id(value), names] = value
            waiting += _reached_from(value, names)
    return digest_of(__version__, described)[:16]
