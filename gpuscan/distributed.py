"""Scans and sums of a sequence that is sharded along `dim` across a process group.

Shards follow in rank order and may be uneven or empty; all other dims must agree. Every rank makes
the same call, with its own shard of `mask` and `resets` and the same `initial`. If a gradient is
taken, every rank takes it, and it is that of the sum of the ranks' losses. Ranks that disagree all
raise the same ValueError.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import profiling
from .auxiliary import scalars
from .calls.request import Operands, Request, Results, kind_of
from .custom_operator import Operator, operator_form
from .operators import texts, traits_of
from .routing import agreement, arguments, sharded
from .routing.dispatch import run

__all__ = ["cumprod", "cumsum", "linear_recurrence", "scan", "sum"]

Group = dist.ProcessGroup | None

_SUM_OPTIONS = ("keepdim", "dtype", "mask", "accumulate", "config")
_SCAN_OPTIONS = ("exclusive", "reverse", "initial", "mask", "resets", "accumulate", "config")


def _parse(
    operator: str, given: Any, dim: int, *, options: dict[str, Any], reduce: bool
) -> tuple[Request, Operands]:
    traits, allowed = traits_of(operator), _SUM_OPTIONS if reduce else _SCAN_OPTIONS
    if traits.takes_dtype_of_out and not reduce:
        allowed = (*allowed, "dtype")  # type: ignore[assignment]
    for name in options:
        if name not in allowed:
            raise TypeError(
                f"{name}= is not supported across ranks; there are {', '.join(allowed)}"
            )
    arguments.optional_tensor(options.get("mask"), "a shard's mask")
    tensors = {name: value for name, value in options.items() if name in Operands._fields}
    others = {name: value for name, value in options.items() if name not in tensors}
    request, operands = arguments.parse(
        Operands(given, **tensors),
        arguments.Options(operator, reduce=reduce, dim=arguments.one_dim(dim), **others),
    )
    if any(hasattr(input, "device_mesh") for input in operands.inputs):
        raise TypeError("pass a DTensor to gpuscan's ordinary functions, or its .to_local() here")
    if operands.inputs[-1].ndim == 0:
        raise ValueError("a shard needs a dim to be sharded along, and this one is 0-d")
    return request, operands


def _call(
    operator: str,
    given: Any,
    dim: int,
    *,
    group: Group,
    options: dict[str, Any],
    reduce: bool = False,
) -> Results:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "gpuscan.distributed needs a process group: start with torchrun, and call "
            "torch.distributed.init_process_group() first"
        )
    if dist.get_rank(group) < 0:
        raise ValueError("this rank is not in `group`; call from its members only")
    if torch.compiler.is_compiling():  # a compiled program cannot wait for the ranks' answer
        request, operands = _parse(operator, given, dim, options=options, reduce=reduce)
    else:
        try:
            request, operands = _parse(operator, given, dim, options=options, reduce=reduce)
            description = agreement.description_of(request, operands)
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            # The others must hear of it, or they would wait for this rank for ever.
            last_input = given[-1] if isinstance(given, (tuple, list)) and given else given
            agreement.check({"error": str(error)}, group, getattr(last_input, "device", None))
            raise
        agreement.check(description, group, operands.inputs[-1].device)
    operands = scalars.on_one_device(operands)
    with profiling.event(f"distributed.{texts.function_name(operator, kind_of(request))}"):
        return (sharded.reduce if reduce else sharded.scan)(request, operands, group, run)


def cumsum(shard: Tensor, dim: int = -1, group: Group = None, **options: Any) -> Tensor:
    """This rank's shard of `y[i] = x[0] + ... + x[i]`, over the whole sequence.

    `group` is a process group, or the default one. The options are `exclusive`, `reverse`,
    `initial`, `mask`, `resets`, `accumulate`, `config` and `dtype`. On rank 0:

    >>> gpuscan.distributed.cumsum(torch.tensor([1.0, 2.0, 3.0])).tolist()
    [1.0, 3.0, 6.0]
    """
    return _call("sum", (shard,), dim, group=group, options=options)[0]


def cumprod(shard: Tensor, dim: int = -1, group: Group = None, **options: Any) -> Tensor:
    """This rank's shard of `y[i] = x[0] * ... * x[i]`, over the whole sequence.

    It takes what `cumsum` takes. On rank 0:

    >>> gpuscan.distributed.cumprod(torch.tensor([1.0, 2.0, 3.0])).tolist()
    [1.0, 2.0, 6.0]
    """
    return _call("prod", (shard,), dim, group=group, options=options)[0]


def linear_recurrence(
    a: Tensor | float, b: Tensor, dim: int = -1, group: Group = None, **options: Any
) -> Tensor:
    """This rank's shard of `h[t] = a[t] * h[t-1] + b[t]`, over the whole sequence.

    It takes the options of `cumsum`, except `dtype`. On rank 0:

    >>> gpuscan.distributed.linear_recurrence(0.5, torch.tensor([4.0, 0.0, 1.0])).tolist()
    [4.0, 2.0, 2.0]
    """
    return _call("recurrence", (a, b), dim, group=group, options=options)[0]


def scan(shard: Any, op: Operator, dim: int = -1, group: Group = None, **options: Any) -> Any:
    """This rank's shard of `y[i] = combine(x[0], ..., x[i])`, over the whole sequence.

    It takes the options of `cumsum`, except `dtype`. On rank 0:

    >>> either = gpuscan.Operator(lambda p, q: p + q - p * q, identity=0)
    >>> gpuscan.distributed.scan(torch.tensor([0.5, 0.5]), either).tolist()
    [0.5, 0.75]
    """
    operator, shard, structure = operator_form(op, shard, reduce=False)
    if op.runs_in_order:
        raise TypeError(
            "a Loop cannot be sharded along its steps; shard another dim, or pass its carry from "
            "rank to rank with gpuscan.scan"
        )
    if texts.uses_position(operator):
        raise ValueError(
            "position() would count within each shard; pass this rank's positions as an input"
        )
    if "initial" in options:
        options["initial"] = op.state.flatten(options["initial"], "initial")
    return structure.unflatten(_call(operator, shard, dim, group=group, options=options))


def sum(shard: Tensor, dim: int = -1, group: Group = None, **options: Any) -> Tensor:
    """`x[0] + ... + x[n-1]` of the whole sequence, with the same bits on every rank.

    The options are `keepdim`, `dtype`, `mask`, `accumulate` and `config`. With one rank:

    >>> gpuscan.distributed.sum(torch.tensor([1.0, 2.0, 3.0])).item()
    6.0
    """
    return _call("sum", (shard,), dim, group=group, options=options, reduce=True)[0]
