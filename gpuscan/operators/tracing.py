"""Runs an operator's Python functions on symbols, once, to get its `Definition`."""

from __future__ import annotations

import contextlib
import inspect
import math
import numbers
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from .. import _torch
from . import functions, limits, symbols  # noqa: F401 (functions fills the symbols' table)
from .definition import Arrays, Definition
from .structure import Structure, leaves_of
from .symbols import DtypeOf, Function, Symbol, Trace, Untraceable

Shapes = tuple[tuple[int, ...], ...]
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
    return TypeError(f"gpuscan cannot trace {name}: {cause}{place}")


class Returned(NamedTuple):
    arrays: Arrays
    structure: Structure


@contextlib.contextmanager
def tracing(name: str, function: Function, trace: Trace) -> Iterator[None]:
    """For running a function on symbols. Any error becomes one that points into that function."""
    token = symbols.current.set(trace)
    try:
        yield
    except Exception as error:
        raise _explained(name, function, error) from None
    finally:
        symbols.current.reset(token)


def applied(function: Function, arguments: Sequence[Any]) -> Any:
    # A built-in is traced at its first call, which may come from inside torch's machinery.
    with _torch.torch_functions_enabled(), _Constants():
        return function(*arguments)


def run(
    name: str,
    function: Function,
    arguments: Sequence[Any],
    *,
    state: State | None = None,
    has_position: bool = False,
) -> Returned:
    """With `state`, the function must return such a state."""
    with tracing(f"the Operator's {name}", function, Trace(has_position)):
        returned = applied(function, arguments)
        if state:
            return Returned(state.arrays_of(returned), state.structure)
        return results_of(returned, limits.MAX_NUMBERS)


def results_of(returned: Any, max_numbers: int) -> Returned:
    arrays = tuple([symbols.symbol(value).array() for value in leaves_of(returned)])
    sizes = [len(array.entries) for array in arrays]
    if not 0 < len(arrays) <= limits.MAX_RESULTS or max(sizes) > max_numbers:
        raise Untraceable(
            f"it must return 1 to {limits.MAX_RESULTS} tensors of at most {max_numbers} "
            "numbers each; work out the rest from them, after the scan"
        )
    return Returned(arrays, Structure(returned))


class State:
    """The form that `identity` gives to every state. Messages call that argument `name`."""

    def __init__(
        self,
        identity: Any,
        name: str = "identity",
        check_size: Callable[[int], None] = limits.check_state,
    ) -> None:
        self.name, parts = name, leaves_of(identity)
        if not parts or not all(isinstance(p, (numbers.Complex, torch.Tensor)) for p in parts):
            raise TypeError(
                f"{name} must be a number or a small tensor, or tuples and dicts of them"
            )
        self.structure = Structure(identity)
        self.shapes = tuple([tuple(getattr(part, "shape", ())) for part in parts])
        check_size(sum(math.prod(shape) for shape in self.shapes))
        if any(0 in shape for shape in self.shapes):
            raise ValueError(f"a part of {name} has no elements; leave it out")
        self.identity = tuple([symbols.of_constant(part).array() for part in parts])

    def leaves(self, op: str) -> Any:
        """A new tree each time, since a function may change a dict in place."""
        return self.structure.unflatten(of_shapes(op, self.shapes))

    def arrays(self, op: str) -> Arrays:
        return tuple([part.array() for part in of_shapes(op, self.shapes)])

    def arrays_of(self, returned: Any) -> Arrays:
        """From what a function returned. A part that has no dims is copied across its shape."""
        values = self.structure.flatten(returned, "its result")
        parts = list(map(symbols.symbol, values if isinstance(values, (tuple, list)) else [values]))
        found, needed = [tuple(part.shape) for part in parts], list(self.shapes)
        if len(found) != len(needed) or any(f not in (n, ()) for f, n in zip(found, needed)):
            raise Untraceable(
                f"it returns parts of shapes {found}, and {self.name} has {needed}; make them agree"
            )
        return tuple([(p if p.shape == n else p.expand(n)).array() for p, n in zip(parts, needed)])

    def made_by(
        self, name: str, function: Function, *arguments: Any, has_position: bool = False
    ) -> Arrays:
        return run(name, function, arguments, state=self, has_position=has_position).arrays


def of_shapes(op: str, shapes: Sequence[tuple[int, ...]]) -> list[Symbol]:
    return [Symbol.of_leaves(op, n, shape) for n, shape in enumerate(shapes)]


def scalars(op: str, count: int) -> list[Symbol]:
    return of_shapes(op, [()] * count)


def takes(function: Function, count: int) -> bool | None:
    """None if it has no signature to say so, as torch's own functions have none."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:
        return None
    return True


def checked_shapes(shapes: Any, max_each: int, max_in_all: int) -> Shapes:
    def is_shape(shape: Any) -> bool:
        return isinstance(shape, (tuple, list)) and all(type(n) is int and n > 0 for n in shape)

    if not (isinstance(shapes, (tuple, list)) and shapes and all(map(is_shape, shapes))):
        raise TypeError(
            "shapes must hold a tuple of positive sizes for each input, such as ((3,),) for one "
            "vector, or ((), (3, 3)) for a number and a matrix"
        )
    sizes = list(map(math.prod, shapes))
    if max(sizes) > max_each or sum(sizes) > max_in_all:
        raise ValueError(
            f"an input may hold {max_each} numbers at each position, and all of them "
            f"{max_in_all}; do the wide part of the work in torch, before the scan"
        )
    return tuple(map(tuple, shapes))


def _possible_shapes(state: State, lift: Function | None, shapes: Any) -> list[Shapes]:
    """The inputs' trailing dims, for each number of inputs that the operator may be given."""
    if shapes is not None:
        shapes = checked_shapes(shapes, limits.MAX_NUMBERS, limits.MAX_INPUT_NUMBERS)
    if lift is None:
        if shapes not in (None, state.shapes):
            raise ValueError(
                f"without lift the inputs are the state, whose shapes are {state.shapes}; "
                "leave out shapes, or add a lift"
            )
        return [state.shapes]
    counts = [n for n in range(1, limits.MAX_INPUTS + 1) if takes(lift, n) is not False]
    if not counts:
        raise TypeError(
            f"lift must take the inputs as 1 to {limits.MAX_INPUTS} positional arguments; "
            "to pass more, stack them and say so with shapes="
        )
    if shapes and len(shapes) not in counts:
        raise TypeError(f"shapes has {len(shapes)} entries; give one for each of lift's inputs")
    return [shapes] if shapes else [((),) * count for count in counts]


class Form(NamedTuple):
    """An operator as traced for one number of inputs, and for scans or for reductions."""

    definition: Definition
    results: Structure


def forms(
    state: State, combine: Function, *, lift: Function | None, finish: Function | None, shapes: Any
) -> dict[tuple[int, bool], Form | str]:
    """By the number of inputs and whether the call reduces: a form, or why there is none.

    Raises if there is none at all.
    """
    possible = _possible_shapes(state, lift, shapes)
    combined = state.made_by("combine", combine, state.leaves("a"), state.leaves("b"))

    def finished(shapes: Shapes, reduces: bool) -> Returned:
        if finish is None:
            return Returned(state.arrays("a"), state.structure)
        if reduces and takes(finish, 1) is False:
            raise TypeError("a reduction passes finish the state alone; let it take just that")
        inputs = of_shapes("x", shapes) if lift else state.leaves("x")
        inputs = inputs if isinstance(inputs, (tuple, list)) else [inputs]
        if reduces or not takes(finish, 1 + len(inputs)):
            inputs = []
        return run("finish", finish, [state.leaves("a"), *inputs], has_position=not reduces)

    found: dict[tuple[int, bool], Form | str] = {}
    for shapes in possible:
        lifted = None if lift else state.arrays("x")
        for reduces in (False, True):
            try:
                inputs = of_shapes("x", shapes)
                lifted = lifted or state.made_by("lift", lift, *inputs, has_position=True)  # type: ignore[arg-type]
                results = finished(shapes, reduces)
            except TypeError as error:
                found[len(shapes), reduces] = str(error)
                continue
            definition = Definition(
                inputs=shapes,
                initials=state.shapes,
                identity=state.identity,
                lift=lifted,
                start=state.arrays("initial"),
                combine=combined,
                results=results.arrays,
            )
            found[len(shapes), reduces] = Form(definition, results.structure)
    if all(isinstance(form, str) for form in found.values()):
        raise TypeError(next(iter(found.values())))
    return found
