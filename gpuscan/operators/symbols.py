"""`Symbol`, the proxy for a tensor that an operator's functions get while they are traced."""

from __future__ import annotations

import contextvars
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from ..expressions.nodes import Node, leaf, make, number
from .definition import Array
from .limits import MAX_OPERATIONS

Function = Callable[..., Any]

# What each of torch's functions does to symbols, by its name. `functions/` fills this in.
FUNCTIONS: dict[str, Function] = {}
PROPERTIES = ("T", "mT", "H", "mH", "real", "imag")


class Untraceable(Exception):
    """It is not a TypeError, since torch's operators turn those into NotImplemented."""


@dataclass
class Trace:
    """What is known of the function that is being traced."""

    has_position: bool = False
    is_loop: bool = False
    max_operations: int = MAX_OPERATIONS
    operations: int = 0
    constants: dict[int, torch.Tensor] = field(default_factory=dict)  # made inside it, by id

    def count(self, operations: int) -> None:
        self.operations += operations
        if self.operations > self.max_operations:
            raise Untraceable(
                f"a function may have {self.max_operations:,} scalar operations; shorten it, or do "
                "some of the work before the scan"
            )

    def check_is_constant(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self.constants:
            raise Untraceable(
                "this uses a tensor from outside the function, which the kernel could neither "
                "follow nor differentiate; pass it as an input (see lift= and shapes=), or write a "
                "constant as a Python number or make it inside the function"
            )


current: contextvars.ContextVar[Trace] = contextvars.ContextVar("trace")


@dataclass(frozen=True)
class DtypeOf:
    """A symbol's dtype, which is not known until the call."""

    node: Node

    @classmethod
    def __torch_function__(cls, *arguments: Any, **options: Any) -> Any:
        """Its presence makes torch's functions accept it. `tracing._Constants` handles the call."""
        return NotImplemented


class Symbol:
    """A small tensor whose entries are nodes, in row-major order."""

    device = torch.device("cpu")

    def __init__(self, shape: Sequence[int], entries: Sequence[Node]) -> None:
        if not entries:
            raise Untraceable("this makes a tensor with no elements; index within the part's dims")
        self.shape, self.entries = torch.Size(shape), tuple(entries)

    @classmethod
    def of_leaves(cls, op: str, number: int, shape: Sequence[int]) -> Symbol:
        return cls(shape, [leaf(op, "", number, entry) for entry in range(math.prod(shape))])

    def array(self) -> Array:
        return Array(tuple(self.shape), self.entries)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DtypeOf:
        return DtypeOf(self.entries[0])

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Symbol]:
        return iter(self.unbind(0))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        _check_is_supported(name)
        return _call(name, self) if name in PROPERTIES else functools.partial(_call, name, self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Those of torch's functions that are written in Python pass on every default.
        given = {k: v for k, v in (kwargs or {}).items() if v is not None and k != "_stacklevel"}
        _check_is_supported(func.__name__)
        if "input" in given and not args:
            args = [given.pop("input")]
        return _call(func.__name__, *args, **given)

    def __bool__(self) -> NoReturn:
        raise Untraceable(
            "a value is not known until the kernel runs, so it cannot steer `if`, `and`, `or`, "
            "`max` or `min`; use torch.where, & and |, or torch.maximum"
        )

    def __float__(self) -> NoReturn:
        raise Untraceable(
            "a value is not known until the kernel runs, so it cannot become a Python number or "
            "a size; use torch's functions in place of math's, and index a tensor, not a list"
        )

    __int__ = __complex__ = __index__ = __float__

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise Untraceable("nothing may be changed in place; build the result with torch.stack")


def named(*names: str) -> Callable[[Function], Function]:
    """Makes it what torch's functions of these names do to symbols."""

    def register(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def _check_is_supported(name: str) -> None:
    if name in ("tensor", "as_tensor"):
        raise Untraceable(f"torch.{name} takes only constants here; join values with torch.stack")
    if name not in FUNCTIONS:
        raise Untraceable(
            f"{name} is not supported in a kernel; write it with the functions that are, which "
            "help(gpuscan.Operator) lists, and change nothing in place"
        )


def _call(name: str, /, *args: Any, **options: Any) -> Any:
    function = FUNCTIONS[name]
    parameters = inspect.signature(function).parameters if options else {}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    unknown = [] if takes_any else [option for option in options if option not in parameters]
    if unknown == ["dtype"]:  # as in torch's reductions, it is that of the input and of the result
        dtype = options.pop("dtype")
        return function(symbol(args[0]).to(dtype), *args[1:], **options).to(dtype)
    if unknown:
        raise Untraceable(
            f"{name} takes no {unknown[0]}= in a kernel; pass it by position, or spell it out"
        )
    return function(*args, **options)


def _constant(value: Any) -> Node:
    if isinstance(value, numbers.Integral):
        return number(value if isinstance(value, bool) else int(value))
    if isinstance(value, numbers.Real):
        return number(float(value))
    return make("complex", (number(float(value.real)), number(float(value.imag))))


def of_constant(value: Any) -> Symbol:
    if isinstance(value, torch.Tensor):
        return Symbol(value.shape, [_constant(item) for item in value.flatten().tolist()])
    if not isinstance(value, numbers.Complex):
        raise Untraceable(f"a tensor or a number is needed here, not {type(value).__name__}")
    return Symbol((), [_constant(value)])


def symbol(value: Any) -> Any:
    """From a symbol, a number, or a tensor that the traced function made."""
    if isinstance(value, torch.Tensor):
        current.get().check_is_constant(value)
        current.get().count(value.numel())
    return value if isinstance(value, Symbol) else of_constant(value)


def rearranged(move: Function, *values: Any) -> Any:
    """For views and the like. torch applies `move` to tensors of indices, which pick the nodes."""
    entries: list[Node] = []

    def indices_of(operand: Symbol) -> torch.Tensor:
        entries.extend(operand.entries)
        first = len(entries) - len(operand.entries)
        return torch.arange(first, len(entries), device="cpu").view(operand.shape)

    def picked(result: torch.Tensor) -> Symbol:
        Trace().count(result.numel())  # refuses a huge result, without counting it as work
        return Symbol(result.shape, [entries[index] for index in result.flatten().tolist()])

    found = move(*[indices_of(symbol(value)) for value in values])
    return picked(found) if isinstance(found, torch.Tensor) else tuple(map(picked, found))


def elementwise(op: str, *values: Any, detail: Any = None) -> Any:
    operands: Sequence[Symbol] = [symbol(value) for value in values]
    if len({operand.shape for operand in operands}) > 1:
        operands = rearranged(torch.broadcast_tensors, *operands)
    current.get().count(len(operands[0].entries))
    columns = zip(*[operand.entries for operand in operands])
    return Symbol(operands[0].shape, [make(op, args, "", detail) for args in columns])
