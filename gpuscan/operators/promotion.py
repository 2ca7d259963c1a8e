"""Gives a traced graph its dtypes, by torch's rules, and turns it into real scalars."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .. import dtypes
from ..expressions import nodes
from ..expressions.nodes import FLOATS, INDEX, Node, Nodes, cast, make, number
from ..expressions.operations import OPERATIONS
from .formula import computed_in

BOOL, INTEGER, FLOAT, COMPLEX = range(4)
_DEFAULTS = ("bool", "int64", "float32", "complex64")
_OF_NUMBERS = ("bool", "int64", "float64", "complex128")


class Value(NamedTuple):
    dtype: str  # as torch would have it; its components may be wider
    components: Nodes  # two if it is complex
    is_number: bool = False  # a Python number, which yields to a tensor of its own kind


def kind_of(dtype: str) -> int:
    if dtype in ("bool", INDEX):
        return BOOL if dtype == "bool" else INTEGER
    known = dtypes.BY_NAME[dtype]
    return COMPLEX if known.is_complex else FLOAT if known.is_floating_point else INTEGER


def real(dtype: str) -> str:
    return dtypes.name(dtypes.real(dtypes.BY_NAME[dtype]))


def promoted(a: str, b: str) -> str:
    if a == b or INDEX in (a, b):
        return max(a, b, key=lambda dtype: (kind_of(dtype), dtype == INDEX))
    return dtypes.name(torch.promote_types(dtypes.BY_NAME[a], dtypes.BY_NAME[b]))


def common_dtype(values: Sequence[Value], least_kind: int = BOOL) -> str:
    kind = max(least_kind, *[kind_of(value.dtype) for value in values])
    tensors = [value.dtype for value in values if not value.is_number]
    if not tensors:
        return _OF_NUMBERS[kind]
    dtype = functools.reduce(promoted, tensors)
    if kind_of(dtype) < kind:
        return "complex128" if dtype == "float64" else _DEFAULTS[kind]
    return dtype


def _of_number(value: float) -> Value:
    dtype = _OF_NUMBERS[BOOL if isinstance(value, bool) else 1 + isinstance(value, float)]
    if dtype == "int64" and not -(2**63) <= value < 2**64:
        dtype = "float64"
    return Value(dtype, (number(value, dtype),), is_number=True)


class Typing(NamedTuple):
    """Gives each node of a traced graph its `Value`."""

    accumulate: str | None  # arithmetic of its kind, integer or floating, runs in this dtype
    leaf: Callable[[Node], Value]

    def is_accumulated(self, dtype: str) -> bool:
        if self.accumulate is None or dtype in ("bool", INDEX):
            return False
        return min(kind_of(dtype), FLOAT) == min(kind_of(self.accumulate), FLOAT)

    def stored_as(self, dtype: str) -> str:
        """The dtype of a field that holds such a component."""
        if self.accumulate and self.is_accumulated(dtype):
            return real(self.accumulate)
        return computed_in(dtype)

    def converted(self, value: Value, dtype: str) -> Value:
        """To `dtype`, but held with the precision of the running state."""
        precision, components = computed_in(self.stored_as(dtype)), value.components
        if dtype == "bool" and len(components) == 2:
            return Value(dtype, (cast(components[0], dtype) | cast(components[1], dtype),))
        components = (*components, number(0, precision))[: 1 + (kind_of(dtype) == COMPLEX)]
        return Value(dtype, tuple([cast(component, precision) for component in components]))

    def rounded(self, value: Value, dtype: str) -> Value:
        """As by `Tensor.to`."""
        if value.dtype != dtype:
            components = Typing(None, self.leaf).converted(value, dtype).components
            if dtype in ("float16", "bfloat16"):
                components = (make("rounded", components, "float32", dtype),)
            value = Value(dtype, components)
        return self.converted(value, dtype)

    def values(self, roots: Sequence[Node]) -> list[Value]:
        found: dict[Node, Value] = {}
        for node in nodes.topological_order(roots):
            if node.args:
                found[node] = self._applied(node, [found[arg] for arg in node.args])
            else:
                found[node] = _of_number(node.value) if node.op == "number" else self.leaf(node)
        return [found[root] for root in roots]

    def _applied(self, node: Node, args: list[Value]) -> Value:
        if rule := _CONVERSIONS.get(OPERATIONS[node.op].promotion):
            return rule(self, node, *args)
        if all(arg.is_number for arg in args):
            return Typing(None, self.leaf).arithmetic(node.op, args)._replace(is_number=True)
        return self.arithmetic(node.op, args)

    def arithmetic(self, op: str, args: list[Value]) -> Value:
        """For an operation whose arguments are first promoted to one dtype."""
        promotion = OPERATIONS[op].promotion
        if promotion == "with_gradient_of" and kind_of(args[0].dtype) < FLOAT:
            return args[0]
        dtype = common_dtype(args, FLOAT if promotion in ("floating", "complex") else BOOL)
        if promotion == "comparison" and dtype != INDEX and any(_overflows(v, dtype) for v in args):
            dtype = "int64"
        operands = [self.converted(arg, dtype).components for arg in args]

        exponent = [part.value for part in args[1].components] if promotion == "power" else None
        if exponent in ([2], [3]):  # as in torch, these powers are products
            square = self.arithmetic("mul", [Value(dtype, operands[0])] * 2)
            return square if exponent == [2] else self.arithmetic("mul", [square, args[0]])
        if kind_of(dtype) == COMPLEX:
            are_real = [kind_of(arg.dtype) != COMPLEX for arg in args]
            return _of_complex(op, dtype, operands, are_real)
        return _of_real(op, dtype, [component for (component,) in operands])


def _overflows(value: Value, dtype: str) -> bool:
    """Whether it is a Python integer that `dtype` cannot hold."""
    if not value.is_number or kind_of(dtype) != INTEGER or dtype == "uint64":
        return False
    lowest, highest = dtypes.integer_range(dtypes.BY_NAME[dtype])
    return not lowest <= (value.components[0].value or 0) <= highest


def _of_real(op: str, dtype: str, args: list[Node]) -> Value:
    operation, is_float = OPERATIONS[op], args[0].dtype in FLOATS
    if operation.promotion == "complex":
        return Value("complex128" if dtype == "float64" else "complex64", tuple(args))
    is_refused = {"integer": is_float, "signed": dtype == "bool"}.get(operation.promotion)
    if is_refused:
        raise TypeError(
            f"the traced function applies `{op}` to {dtype}; convert that value with .to()"
        )
    rewrite = operation.on_reals or (None if is_float else operation.on_integers)
    result = rewrite(*args) if rewrite else nodes.apply(op, *args)
    return Value("bool" if result.dtype == "bool" else dtype, (result,))


def _of_complex(op: str, dtype: str, operands: list[Nodes], are_real: list[bool]) -> Value:
    # A real factor scales both parts, and its imaginary 0 never meets an infinity.
    if op in ("mul", "div") and are_real[1]:
        return Value(dtype, tuple([nodes.apply(op, part, operands[1][0]) for part in operands[0]]))
    if op == "mul" and are_real[0]:
        return Value(dtype, tuple([operands[0][0] * part for part in operands[1]]))
    if (on_complex := OPERATIONS[op].on_complex) is None:
        raise TypeError(
            f"the traced function applies `{op}` to {dtype}; take .real or .abs() first"
        )
    components = on_complex(*operands)
    if len(components) == 1:
        dtype = "bool" if components[0].dtype == "bool" else real(dtype)
    return Value(dtype, components)


def _select(typing: Typing, node: Node, condition: Value, yes: Value, no: Value) -> Value:
    (flag,), dtype = typing.converted(condition, "bool").components, common_dtype([yes, no])
    if yes.is_number and no.is_number:
        dtype = _DEFAULTS[kind_of(dtype)]
    sides = zip(typing.converted(yes, dtype).components, typing.converted(no, dtype).components)
    return Value(dtype, tuple([nodes.select(flag, *pair) for pair in sides]))


def _widened(typing: Typing, node: Node, x: Value) -> Value:
    return x if kind_of(x.dtype) >= FLOAT else typing.converted(x, "int64")


def _as_index(typing: Typing, node: Node, x: Value) -> Value:
    if kind_of(x.dtype) != INTEGER:
        remedy = "torch.where" if x.dtype == "bool" else ".long()"
        raise TypeError(f"the traced function indexes by a value of {x.dtype}; use {remedy}")
    dtype = "int32" if x.dtype in ("int8", "uint8", "int16", "uint16", "int32") else "int64"
    return Value(dtype, (cast(x.components[0], dtype),))


def _constant_like(typing: Typing, value: float, model: Value) -> Value:
    components = (number(value, computed_in(model.dtype)),) * len(model.components)
    return typing.converted(Value(model.dtype, components), model.dtype)


def _largest(typing: Typing, node: Node, x: Value) -> Value:
    dtype = dtypes.BY_NAME[x.dtype]
    value = torch.finfo(dtype).max if dtypes.is_inexact(dtype) else dtypes.integer_range(dtype)[1]
    return _constant_like(typing, value, x)


def _invalid(typing: Typing, node: Node, x: Value) -> Value:
    """It must survive both the result's dtype and `accumulate`, so the narrower decides."""
    holders = [dtypes.BY_NAME[dtype] for dtype in (x.dtype, typing.stored_as(x.dtype))]
    return _constant_like(typing, dtypes.invalid_value(min(holders, key=lambda d: d.itemsize)), x)


# The promotions that do not begin by giving all arguments one dtype.
_CONVERSIONS: dict[str, Callable[..., Value]] = {
    "cast": lambda typing, node, x: typing.rounded(x, node.detail),
    "cast_like": lambda typing, node, x, model: typing.converted(x, model.dtype),
    "widened": _widened,
    "select": _select,
    "as_index": _as_index,
    "largest": _largest,
    "invalid": _invalid,
}
