"""torch's functions and Python's operators, for symbols.

Importing this package fills `symbols.FUNCTIONS`. Its keys are the `__name__`s of torch's functions,
so `torch.linalg.solve` is "linalg_solve"; a method has the name of its function.
"""

from __future__ import annotations

from typing import Any

from ..symbols import FUNCTIONS, Symbol, current
from . import elementwise, indexing, linear_algebra, products, rearranging, reductions  # noqa: F401

_ALIASES = {"multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub"}
_ALIASES |= {"negative": "neg", "absolute": "abs", "concat": "cat", "special_expit": "sigmoid"}
_BINARY_SIGNS = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow"}
_BINARY_SIGNS |= {"floordiv": "floor_divide", "mod": "remainder", "matmul": "matmul"}
_BINARY_SIGNS |= {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
_BINARY_SIGNS |= {"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"}
_OTHER_SIGNS = {name: name for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs")}
_OTHER_SIGNS |= {"pos": "positive", "invert": "bitwise_not", "getitem": "getitem"}

FUNCTIONS |= {alias: FUNCTIONS[name] for alias, name in _ALIASES.items()}
FUNCTIONS |= {f"__{sign}__": FUNCTIONS[n] for sign, n in (_BINARY_SIGNS | _OTHER_SIGNS).items()}
FUNCTIONS |= {
    f"__r{sign}__": lambda a, b, name=name: FUNCTIONS[name](b, a)
    for sign, name in _BINARY_SIGNS.items()
}


def _number_over(x: Any, number: Any) -> Any:
    """torch multiplies by the reciprocal, and a Loop must have the bits of torch's loop."""
    divide = FUNCTIONS["div"]
    return divide(1, x) * number if current.get().is_loop else divide(number, x)


FUNCTIONS["__rtruediv__"] = _number_over
for _name, _function in FUNCTIONS.items():
    if _name.startswith("__"):
        setattr(Symbol, _name, lambda *args, function=_function: function(*args))
# As a method, the condition comes second.
Symbol.where = lambda x, condition, other: elementwise.where(condition, x, other)  # type: ignore[attr-defined]
