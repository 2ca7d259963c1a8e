"""What an operator's functions may call that torch lacks. The built-ins use nothing else."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..expressions.nodes import Node, leaf
from .symbols import Symbol, Untraceable, current, elementwise, symbol

_MAX_QUICK_EXPONENT = 80


def position() -> Any:
    """The element's index along `dim`, as an int64, inside `lift` or a scan's `finish`.

    It counts from the start of the line, whatever `reverse`, `resets` and `offsets` say. In a
    reduction over several dims it is the index into those dims, flattened.

    >>> last_nonzero = gpuscan.Operator(
    ...     torch.maximum, -1, lift=lambda x: torch.where(x != 0, gpuscan.position(), -1))
    >>> gpuscan.scan(torch.tensor([0, 7, 0, 0, 9]), last_nonzero).tolist()
    [-1, 1, 1, 1, 4]
    """
    trace = current.get(None)
    if trace is None:
        raise RuntimeError("position() is for an Operator's lift and finish; here use torch.arange")
    if not trace.has_position:
        raise Untraceable(
            "only lift and a scan's finish have a position(); let lift put it in the state"
        )
    return Symbol((), [leaf("index", "")])


def with_gradient_of(value: Any, surrogate: Any) -> Any:
    """`value`, with the derivatives of `surrogate`, and the dtype and shape of their sum.

    Unlike `surrogate + (value - surrogate).detach()`, it is exact, and a forward kernel does not
    compute the surrogate. It takes plain tensors too.

    >>> spikes = gpuscan.Operator(
    ...     torch.add, 0, lift=lambda x: gpuscan.with_gradient_of(x > 0, x.sigmoid()))
    >>> x = torch.tensor([0.0, 200.0], requires_grad=True)
    >>> count = gpuscan.reduce(x, spikes)
    >>> count.item(), torch.autograd.grad(count, x)[0].tolist()
    (1.0, [0.25, 0.0])
    """
    if isinstance(value, Symbol) or isinstance(surrogate, Symbol):
        value = symbol(value)
        return elementwise("with_gradient_of", value.to(value + surrogate), surrogate)
    surrogate = torch.as_tensor(surrogate)
    zero = torch.where(surrogate.isfinite(), surrogate - surrogate.detach(), 0)
    return (value.detach() if isinstance(value, torch.Tensor) else value) + zero


def _is_never_positive(node: Node) -> bool:
    """For -abs(x), and for that with a 0 in place of some values."""
    if node.op != "neg":
        return False
    (size,) = node.args
    choices = size.args[1:] if size.op == "select" else (size,)
    return all(choice.op == "abs" or choice.value == 0 for choice in choices)


def quick_exp(x: Any) -> Any:
    """`exp(x)` for the terms of a sum of exponentials, in one GPU instruction for float32.

    Its relative error is a few roundings plus one for each unit of `|x|`. It gives 0 where the
    result would be denormal, and NaN above 80. On a plain tensor it is torch's `exp`.

    >>> total = gpuscan.Operator(torch.add, 0, lift=gpuscan.quick_exp)
    >>> gpuscan.scan(torch.tensor([0.0, -1.0, -200.0]), total)
    tensor([1.0000, 1.3679, 1.3679])
    """
    if not isinstance(x, Symbol):
        return torch.exp(x)
    result = elementwise("quick_exp", x)
    if all(map(_is_never_positive, x.entries)):  # then its range needs no test
        return result
    return torch.where(x.detach() > _MAX_QUICK_EXPONENT, math.nan, result)


def quick_exp2(x: Any) -> Any:
    """`2 ** x` for any `x`, in one GPU instruction for float32, to about two roundings.

    It gives 0 where the result would be denormal. On a plain tensor it is torch's `exp2`.

    >>> total = gpuscan.Operator(torch.add, 0, lift=gpuscan.quick_exp2)
    >>> gpuscan.scan(torch.tensor([0.0, -1.0, 200.0]), total).tolist()
    [1.0, 1.5, inf]
    """
    return elementwise("quick_exp2", x) if isinstance(x, Symbol) else torch.exp2(x)


def quick_sigmoid(x: Any) -> Any:
    """`sigmoid(x)` in four GPU instructions for float32, where `torch.sigmoid` takes about 16.

    Below 0 its relative error is a few roundings plus one for each unit of `|x|`. It may give 0
    where the result would be denormal. On a plain tensor it is torch's `sigmoid`.

    >>> total = gpuscan.Operator(torch.add, 0, lift=gpuscan.quick_sigmoid)
    >>> gpuscan.scan(torch.tensor([0.0, -200.0, 200.0]), total).tolist()
    [0.5, 0.5, 1.5]
    """
    return elementwise("quick_sigmoid", x) if isinstance(x, Symbol) else torch.sigmoid(x)


def quick_log1p(x: Any) -> Any:
    """`log1p(x)` without a branch, to a few roundings for `x` from 0 to 2^100.

    From -1 to 0 its error is a few roundings of 1, which may be large beside the result. Beyond
    2^100 it may give NaN. On a plain tensor it is torch's `log1p`.

    >>> total = gpuscan.Operator(torch.add, 0, finish=gpuscan.quick_log1p)
    >>> gpuscan.scan(torch.tensor([0.0, 1.0]), total)
    tensor([0.0000, 0.6931])
    """
    return elementwise("quick_log1p", x) if isinstance(x, Symbol) else torch.log1p(x)
