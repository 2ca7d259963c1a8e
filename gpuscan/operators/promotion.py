"""Gives a traced graph its dtypes, by torch's rules, and turns it into real scalars."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .. import dtypes
from ..expressions import nodes
from ..expressions.nodes import FLOATS, INDEX, Node, Nodes, cast, make, number
from . import complex
from .formula import computed_in

BOOL, INTEGER, FLOAT, COMPLEX = range(4)
_DEFAULTS = ("bool", "int64", "float32", "complex64")
_OF_NUMBERS = ("bool", "int64", "float64", "complex128")

_ALWAYS_FLOATING = (
    "div sqrt exp expm1 log log1p logaddexp sigmoid tanh sin cos erf atan2 hypot copysign angle "
    "complex"
)
_BITWISE = ("and", "or", "xor", "not", "shift_left", "shift_right")
_WHOLE_ALREADY = ("floor", "ceil", "trunc", "round")


class Value(NamedTuple):
    dtype: str  # as torch would have it; its words may be wider
    words: Nodes  # two if it is complex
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
        return max(a, b, key=lambda each: (kind_of(each), each == INDEX))
    return dtypes.name(torch.promote_types(dtypes.BY_NAME[a], dtypes.BY_NAME[b]))


def common_dtype(values: Sequence[Value], least_kind: int = BOOL) -> str:
    kind = max(least_kind, *[kind_of(each.dtype) for each in values])
    tensors = [each.dtype for each in values if not each.is_number]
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
    accumulate: str | None  # arithmetic of its kind runs in it
    leaf: Callable[[Node], Value]
    element: str = ""  # the dtype that "saturated" keeps within

    def is_accumulated(self, dtype: str) -> bool:
        if self.accumulate is None or dtype in ("bool", INDEX):
            return False
        return min(kind_of(dtype), FLOAT) == min(kind_of(self.accumulate), FLOAT)

    def stored_as(self, dtype: str) -> str:
        """The dtype of a field that holds such a word."""
        if self.accumulate and self.is_accumulated(dtype):
            return real(self.accumulate)
        return computed_in(dtype)

    def converted(self, value: Value, dtype: str) -> Value:
        """It keeps the precision of the running state."""
        precision, words = computed_in(self.stored_as(dtype)), value.words
        if dtype == "bool" and len(words) == 2:
            return Value(dtype, (cast(words[0], dtype) | cast(words[1], dtype),))
        words = (*words, number(0, precision))[: 1 + (kind_of(dtype) == COMPLEX)]
        return Value(dtype, tuple([cast(each, precision) for each in words]))

    def rounded(self, value: Value, dtype: str) -> Value:
        """As by `Tensor.to`."""
        if value.dtype != dtype:
            words = Typing(None, self.leaf).converted(value, dtype).words
            if dtype in ("float16", "bfloat16"):
                words = (make("rounded", words, "float32", dtype),)
            value = Value(dtype, words)
        return self.converted(value, dtype)

    def values(self, roots: Sequence[Node]) -> list[Value]:
        found: dict[Node, Value] = {}
        for node in nodes.in_order(roots):
            if node.args:
                found[node] = self._applied(node, [found[each] for each in node.args])
            else:
                found[node] = _of_number(node.value) if node.op == "number" else self.leaf(node)
        return [found[each] for each in roots]

    def _applied(self, node: Node, args: list[Value]) -> Value:
        op, first = node.op, args[0]
        if op == "cast":
            return self.rounded(first, node.detail)
        if op == "cast_like":
            return self.converted(first, args[1].dtype)
        if op == "widened":
            return first if kind_of(first.dtype) >= FLOAT else self.converted(first, "int64")
        if op == "computed":
            return self.converted(first, computed_in(first.dtype))
        if op == "guarded":
            return self._arithmetic("like", args) if kind_of(args[1].dtype) >= FLOAT else args[1]
        if op == "probe":
            if kind_of(first.dtype) < FLOAT:
                return Value("float32", (number(0, "float32"),))
            probe = functools.reduce(Node.__mul__, [each * 0 for each in first.words])
            return Value(real(first.dtype), (nodes.apply("stop", probe),))
        if op == "saturated":
            if max(kind_of(first.dtype), kind_of(self.element)) >= FLOAT:
                return first
            return Value(self.element, (make(op, first.words, self.element, self.element),))
        if op == "select":
            (condition,) = self.converted(first, "bool").words
            dtype = common_dtype(args[1:])
            if args[1].is_number and args[2].is_number:
                dtype = _DEFAULTS[kind_of(dtype)]
            sides = zip(*[self.converted(each, dtype).words for each in args[1:]])
            return Value(dtype, tuple([nodes.select(condition, *each) for each in sides]))
        if all(each.is_number for each in args):
            return Typing(None, self.leaf)._arithmetic(op, args)._replace(is_number=True)
        return self._arithmetic(op, args)

    def _arithmetic(self, op: str, args: list[Value]) -> Value:
        if op == "like" and kind_of(args[0].dtype) < FLOAT:
            return args[0]
        dtype = common_dtype(args, FLOAT if op in _ALWAYS_FLOATING.split() else BOOL)
        if op in nodes.COMPARISONS and dtype != INDEX and any(_overflows(v, dtype) for v in args):
            dtype = "int64"
        operands = [self.converted(each, dtype).words for each in args]
        if op == "pow" and (power := args[1].words[0].value) in (2, 3) and not args[1].words[1:]:
            square = self._arithmetic("mul", [Value(dtype, operands[0])] * 2)
            return square if power == 2 else self._arithmetic("mul", [square, args[0]])
        if kind_of(dtype) == COMPLEX:
            return _of_complex(op, dtype, args, operands)
        return _of_real(op, dtype, [word for (word,) in operands])


def _overflows(value: Value, dtype: str) -> bool:
    if not value.is_number or kind_of(dtype) != INTEGER or dtype == "uint64":
        return False
    lowest, highest = dtypes.integer_range(dtypes.BY_NAME[dtype])
    return not lowest <= (value.words[0].value or 0) <= highest


def _of_real(op: str, dtype: str, words: list[Node]) -> Value:
    is_float = words[0].dtype in FLOATS
    if op in ("real", "conj") or (op in _WHOLE_ALREADY and not is_float):
        return Value(dtype, (words[0],))
    if op in ("imag", "angle"):
        zero = number(0, words[0].dtype)
        # Adding 0 turns -0.0, whose angle is 0 in torch, into 0.0.
        return Value(dtype, (zero if op == "imag" else nodes.apply("atan2", zero, words[0] + 0),))
    if op == "complex":
        return Value("complex128" if dtype == "float64" else "complex64", tuple(words))
    if (op in _BITWISE and is_float) or (op in ("sub", "neg") and dtype == "bool"):
        raise TypeError(f"the Operator applies `{op}` to {dtype}; convert that value with .to()")
    word = nodes.apply("mul" if op == "scale" and not is_float else op, *words)
    return Value("bool" if word.dtype == "bool" else dtype, (word,))


def _of_complex(op: str, dtype: str, args: list[Value], operands: list[Nodes]) -> Value:
    is_real = [kind_of(each.dtype) != COMPLEX for each in args]
    if op in ("mul", "div") and is_real[1]:
        return Value(dtype, tuple([nodes.apply(op, w, operands[1][0]) for w in operands[0]]))
    if op == "mul" and is_real[0]:
        return Value(dtype, tuple([operands[0][0] * each for each in operands[1]]))
    if op not in complex.RULES:
        raise TypeError(f"the Operator applies `{op}` to {dtype}; take .real or .abs() first")
    words = complex.RULES[op](*operands)
    if len(words) == 1:
        dtype = "bool" if words[0].dtype == "bool" else real(dtype)
    return Value(dtype, words)
