"""One table of derivatives, for forward and reverse mode alike.

Rules multiply by `scale`, for which 0 times anything is 0. So an overflow or a NaN in a branch
that is not taken, or behind a zero, never reaches a gradient. Ties follow torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from .nodes import COMPARISONS, FLOATS, Node, Nodes, apply, cast, in_order, number, select

# For each argument: the partial derivative, or a linear function of a change, or None for none.
Partial = Node | float | Callable[[Node], Node] | None


def plus(a: Node, b: Node) -> Node:
    """A sum from which a zero may be dropped, whatever its sign."""
    return apply("plus", a, b)


def _where(condition: Node) -> tuple[Partial, Partial]:
    return lambda d: select(condition, d, 0), lambda d: select(condition, 0, d)


def _shared_at_ties(y: Node, a_loses: Node, b_loses: Node, tie: Node) -> tuple[Partial, Partial]:
    share = select(tie, 0.5, number(1, y.dtype))
    return select(a_loses, 0, share), select(b_loses, 0, share)


def _maximum(y: Node, a: Node, b: Node) -> tuple[Partial, Partial]:
    return _shared_at_ties(y, apply("lt", a, b), apply("lt", b, a), apply("eq", a, b))


def _sign(x: Node) -> Node:
    return cast(apply("lt", 0, x), x.dtype) - cast(apply("lt", x, 0), x.dtype)


def _logaddexp(y: Node, a: Node, b: Node) -> tuple[Partial, Partial]:
    peak = apply("stop", a)
    gap = select(apply("eq", peak, apply("stop", b)) & ~apply("isfinite", peak), 0, a - b)
    return apply("sigmoid", gap), apply("sigmoid", -gap)


def _atan2(y: Node, a: Node, b: Node) -> tuple[Partial, Partial]:
    inverse = 1 / (a * a + b * b)
    return apply("scale", b, inverse), -apply("scale", a, inverse)


def _pow(y: Node, a: Node, b: Node) -> tuple[Partial, Partial]:
    # As in torch, the derivative of 0 ** b in b is 0 for b >= 0, even at the jump at b = 0.
    is_flat = apply("eq", apply("stop", a), 0) & apply("le", 0, apply("stop", b))
    in_exponent = select(is_flat, 0, apply("scale", y, apply("log", a)))
    return apply("scale", b, apply("pow", a, b - 1)), in_exponent


# Each gets the result and the arguments.
RULES: dict[str, Callable[..., Sequence[Partial]]] = {
    "add": lambda y, a, b: (1, 1),
    "plus": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "neg": lambda y, x: (-1,),
    "mul": lambda y, a, b: (b, a),
    "scale": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1 / b, -(y / b)),
    "remainder": lambda y, a, b: (1, -apply("floor_divide", a, b)),
    "fmod": lambda y, a, b: (1, -apply("trunc", a / b)),
    "pow": _pow,
    "abs": lambda y, x: (_sign(x),),
    "maximum": _maximum,
    "minimum": lambda y, a, b: _maximum(y, b, a),
    "select": lambda y, condition, yes, no: (None, *_where(condition)),
    "cast": lambda y, x: (1,),
    "rounded": lambda y, x: (1,),
    "sqrt": lambda y, x: (0.5 / y,),
    "exp": lambda y, x: (y,),
    "expm1": lambda y, x: (apply("exp", x),),
    "log": lambda y, x: (1 / x,),
    "log1p": lambda y, x: (1 / (x + 1),),
    "logaddexp": _logaddexp,
    "sigmoid": lambda y, x: (y * (1 - y),),
    "tanh": lambda y, x: (1 - y * y,),
    "sin": lambda y, x: (apply("cos", x),),
    "cos": lambda y, x: (-apply("sin", x),),
    "erf": lambda y, x: (apply("exp", -(x * x)) * (2 / math.sqrt(math.pi)),),
    "atan2": _atan2,
    "hypot": lambda y, a, b: (apply("scale", a, 1 / y), apply("scale", b, 1 / y)),
    "copysign": lambda y, a, b: (_sign(a) * apply("copysign", 1, b), None),
    "quick_exp": lambda y, x: (y,),
    "quick_log1p": lambda y, x: (apply("quick_reciprocal", x + 1),),
    "quick_reciprocal": lambda y, x: (-(y * y),),
    "like": lambda y, value, model: (None, 1),  # the one's value with the other's derivative
    "excess": lambda y, x: (y + 1,),  # expm1(x - stop(x)), which is 0 even where x is infinite
}
_FLAT = ("stop", "floor", "ceil", "trunc", "round", "floor_divide")


def _partials(node: Node) -> Iterable[tuple[Node, Partial]]:
    if node.op not in RULES:
        raise NotImplementedError(f"gpuscan has no derivative for {node.op}")
    return zip(node.args, RULES[node.op](node, *node.args))


def _through(partial: Partial, change: Node) -> Node:
    assert partial is not None
    return partial(change) if callable(partial) else apply("scale", change, partial)


def _moving(nodes: Sequence[Node], sources: Iterable[Node]) -> set[Node]:
    """The sources, and the nodes that change smoothly with them."""
    moving = {each for each in sources if each.dtype in FLOATS}
    for node in nodes:
        if node.dtype in FLOATS and node.op not in _FLAT and not moving.isdisjoint(node.args):
            moving.add(node)
    return moving


def pushed_forward(outputs: Sequence[Node], tangents: Mapping[Node, Node]) -> Nodes:
    """The outputs' tangents, from those of some leaves."""
    nodes, found = in_order(outputs), dict(tangents)
    moving = _moving(nodes, tangents)
    for node in nodes:
        if node in moving and node not in tangents:
            total = number(0, node.dtype)
            for arg, partial in _partials(node):
                if arg in found and partial is not None:
                    total = plus(total, _through(partial, cast(found[arg], node.dtype)))
            found[node] = total
    return tuple([found.get(each) or number(0, each.dtype) for each in outputs])


def pulled_back(seeds: Iterable[tuple[Node, Node]], leaves: Sequence[Node]) -> Nodes:
    """The leaves' gradients, from pairs of an output and its gradient."""
    seeds, found = list(seeds), dict[Node, Node]()
    nodes = in_order([output for output, _ in seeds])
    moving = _moving(nodes, leaves)

    def send(node: Node, gradient: Node) -> None:
        if node in moving and gradient.value != 0:
            gradient = cast(gradient, node.dtype)
            found[node] = plus(found[node], gradient) if node in found else gradient

    for output, gradient in seeds:
        send(output, gradient)
    between = moving - set(leaves)
    for node in reversed(nodes):
        if node in found and node in between:
            for arg, partial in _partials(node):
                if arg in moving and partial is not None:
                    send(arg, _through(partial, found[node]))
    return tuple([found.get(each) or number(0, each.dtype) for each in leaves])


def has_corners(gradients: Sequence[Node], leaves: Sequence[Node]) -> bool:
    """Whether these gradients jump somewhere as the leaves move."""
    nodes = in_order(gradients)
    moving = _moving(nodes, leaves)
    return any(node.op in COMPARISONS and not moving.isdisjoint(node.args) for node in nodes)
