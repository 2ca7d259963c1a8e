"""Runs an operator's Python functions on symbols, once, to get its `Definition`."""

from __future__ import annotations

import inspect
import math
import numbers
import os
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from . import functions, symbols  # noqa: F401 (functions fills the symbols' table)
from .definition import Arrays, Definition
from .symbols import DtypeOf, Symbol, Trace, Untraceable

MAX_COMPONENTS = 32  # in a state, and in one result
MAX_INPUTS = 32
_MAX_GUESSED_INPUTS = 8  # where a signature leaves the count open

Function = Callable[..., Any]
_LIBRARIES = (os.path.dirname(os.path.dirname(__file__)), os.path.dirname(torch.__file__))


def _flattened(value: Any) -> list[Any]:
    if isinstance(value, (tuple, list)):
        return [item for element in value for item in _flattened(element)]
    return [value]


class _Constants(TorchFunctionMode):
    """Tells tensors that a function makes from those that it captures."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace, given = symbols.current.get(), _flattened([args, list((kwargs or {}).values())])
        if func.__name__ == "__get__":  # an attribute: a shape, or a view that stays as it was
            is_constant = id(args[0]) in trace.constants
        else:
            is_constant = not func.__name__.startswith("rand")
            for argument in given:
                if isinstance(argument, torch.Tensor):
                    trace.check_is_constant(argument)
        if any(isinstance(argument, Symbol) for argument in given) or func.__name__.startswith(
            "rand"
        ):
            return Symbol.__torch_function__(func, types, args, kwargs)
        if isinstance(dtype := (kwargs or {}).get("dtype"), DtypeOf):
            return symbols.of_constant(func(*args, **kwargs | {"dtype": torch.float64})).to(dtype)
        result = func(*args, **kwargs or {})
        if is_constant:
            trace.constants |= {id(t): t for t in _flattened(result) if isinstance(t, torch.Tensor)}
        return result


def _explained(name: str, function: Function, error: Exception) -> TypeError:
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if not f.filename.startswith(tuple(p + os.sep for p in _LIBRARIES))]
    code = getattr(function, "__code__", None)
    if not own and code:  # the fault is in what it returned
        own = [traceback.FrameSummary(code.co_filename, code.co_firstlineno, name)]
    place = "".join(f'\n  File "{f.filename}", line {f.lineno}\n    {f.line}' for f in own[-1:])
    cause = error if isinstance(error, Untraceable) else f"{type(error).__name__}: {error}"
    return TypeError(f"gpuscan cannot trace the Operator's {name}: {cause}{place}")


def run(
    name: str, function: Function, arguments: Sequence[Any], like: Arrays | None = None
) -> tuple[Arrays, bool]:
    """What it returns, and whether that is a tuple. With `like`, it must return such a state."""
    token = symbols.current.set(Trace())
    try:
        with _Constants():
            returned = function(*arguments)
        is_tuple = isinstance(returned, (tuple, list))
        parts = [symbols.symbol(value) for value in (returned if is_tuple else [returned])]
        if like is not None:
            parts = _as_state(parts, like)
        if (
            not parts
            or len(parts) > MAX_COMPONENTS
            or max(len(p.entries) for p in parts) > MAX_COMPONENTS
        ):
            raise Untraceable(
                f"it must return 1 to {MAX_COMPONENTS} tensors of at most as many numbers"
            )
        return tuple([part.array() for part in parts]), is_tuple
    except Exception as error:
        raise _explained(name, function, error) from None
    finally:
        symbols.current.reset(token)


def _as_state(parts: list[Symbol], like: Arrays) -> list[Symbol]:
    found, needed = [tuple(part.shape) for part in parts], [part.shape for part in like]
    if len(found) != len(needed) or any(f not in (n, ()) for f, n in zip(found, needed)):
        raise Untraceable(
            f"it returns parts of shapes {found}, and identity has {needed}; make them agree"
        )
    return [p if p.shape == n else p.expand(n) for p, n in zip(parts, needed)]


def check_components(components: int) -> None:
    if components > MAX_COMPONENTS:
        raise ValueError(
            f"an Operator's state holds at most {MAX_COMPONENTS} real numbers, not {components}; "
            "put parts that do not depend on each other along a dim of the input"
        )


class State:
    """The form that `identity` gives to every state."""

    def __init__(self, identity: Any) -> None:
        self.is_tuple = isinstance(identity, (tuple, list))
        parts = identity if self.is_tuple else [identity]
        if not parts or not all(isinstance(p, (numbers.Complex, torch.Tensor)) for p in parts):
            raise TypeError("identity must be a number or a small tensor, or a tuple of them")
        self.shapes = tuple([tuple(getattr(part, "shape", ())) for part in parts])
        check_components(sum(math.prod(shape) for shape in self.shapes))
        if any(0 in shape for shape in self.shapes):
            raise ValueError("a part of identity has no elements; leave it out")
        self.identity = tuple([symbols.of_constant(part).array() for part in parts])

    def leaves(self, op: str) -> Any:
        parts = tuple([Symbol.of_leaves(op, *pair) for pair in enumerate(self.shapes)])
        return parts if self.is_tuple else parts[0]

    def made_by(self, name: str, function: Function, *arguments: Any) -> Arrays:
        return run(name, function, arguments, self.identity)[0]


def scalars(op: str, count: int) -> list[Symbol]:
    return [Symbol.of_leaves(op, n, ()) for n in range(count)]


def _takes(function: Function, count: int) -> bool | None:
    """None if it has no signature to say so, as torch's own functions have none."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:
        return None
    return True


def _input_counts(lift: Function) -> list[int]:
    counts = [n for n in range(1, MAX_INPUTS + 1) if _takes(lift, n) is not False]
    if not counts:
        raise TypeError(f"lift must take the inputs as 1 to {MAX_INPUTS} positional arguments")
    return counts[:_MAX_GUESSED_INPUTS]


def _arrays(values: Any) -> Arrays:
    return tuple([value.array() for value in _flattened(values)])


def definitions(
    combine: Function, identity: Any, lift: Function | None, finish: Function | None
) -> dict[tuple[int, bool], tuple[Definition, bool] | str]:
    """By the number of inputs and whether the call reduces: a definition and whether its results
    are a tuple, or why there is none. Raises if there is none at all."""
    state = State(identity)
    combined = state.made_by("combine", combine, state.leaves("a"), state.leaves("b"))
    start = _arrays(state.leaves("initial"))

    def definition(count: int, reduces: bool) -> tuple[Definition, bool]:
        inputs = scalars("x", count) if lift else _flattened(state.leaves("x"))
        lifted = state.made_by("lift", lift, *inputs) if lift else _arrays(inputs)
        results, is_tuple = _arrays(state.leaves("a")), state.is_tuple
        if finish:
            takes_inputs = not reduces and _takes(finish, 1 + count)
            if reduces and _takes(finish, 1) is False:
                raise TypeError("a reduction passes finish the state alone; let it take just that")
            results, is_tuple = run(
                "finish", finish, [state.leaves("a"), *inputs * bool(takes_inputs)]
            )
        shapes = tuple([tuple(input.shape) for input in inputs])
        made = Definition(shapes, state.shapes, state.identity, lifted, start, combined, results)
        return made, is_tuple

    found: dict[tuple[int, bool], tuple[Definition, bool] | str] = {}
    for count in _input_counts(lift) if lift else [len(state.shapes)]:
        for reduces in (False, True):
            try:
                found[count, reduces] = definition(count, reduces)
            except TypeError as error:
                found[count, reduces] = str(error)
    if all(isinstance(form, str) for form in found.values()):
        raise TypeError(next(iter(found.values())))
    return found
