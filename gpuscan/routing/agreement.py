"""Checks that every rank makes the same call, before any of them sends data.

A rank that repeats an agreed call cannot know that the others do, so the check is never skipped.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from typing import Any

import torch
import torch.distributed as dist

from ..calls.problem import describe
from ..calls.request import Operands, Request, is_cpu_scalar
from ..context import needs_gradient

Description = dict[str, str]

_LONGEST_QUOTE = 200


def description_of(request: Request, operands: Operands) -> Description:
    """All that must be the same on every rank."""
    problem = describe(request, operands)
    facts = {
        "the operator": request.operator,
        "reducing": request.reduce,
        "dim": problem.dims[0],
        "the other dims": [n for dim, n in enumerate(problem.shape) if dim not in problem.dims],
        "the result's dtype": problem.result_dtypes,
        "the state's dtype": problem.field_dtypes,
        "the kind of device": operands.inputs[-1].device.type,
        "exclusive": request.exclusive,
        "reverse": request.reverse,
        "keepdim": request.keepdim,
        "having resets": operands.resets is not None,
        "having initial": bool(operands.initial),
        "initial": [start.item() + 0.0 for start in operands.initial if is_cpu_scalar(start)],
        "needing a gradient": needs_gradient(operands.inputs),
    }
    return {name: str(value) for name, value in facts.items()}


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _first_difference(descriptions: list[Description]) -> str:
    for rank, description in enumerate(descriptions):
        if "error" in description:
            return f"rank {rank} cannot make the call: {description['error']}"
    first = descriptions[0]
    rank, other = next(pair for pair in enumerate(descriptions) if pair[1] != first)
    name = next(name for name in first if first[name] != other[name])
    return (
        f"the ranks disagree on {name}: {first[name][:_LONGEST_QUOTE]} on rank 0, and "
        f"{other[name][:_LONGEST_QUOTE]} on rank {rank}. Make the same call on every rank, "
        "with shards that differ only in their length along dim"
    )


def check(description: Description, group: Any, device: torch.device | None) -> None:
    """Raises the same ValueError on every rank, unless all give this description."""
    with contextlib.ExitStack() as stack:
        if "cpu:" in dist.get_backend_config(group):
            device = torch.device("cpu")
        else:
            device = device if device and device.type == "cuda" else torch.device("cuda")
            stack.enter_context(torch.cuda.device(device))
            if torch.cuda.is_current_stream_capturing():
                return  # the host cannot read an answer now
            # So that the host waits for this message, and not for the work queued before it.
            stack.enter_context(torch.cuda.stream(_side_stream(device)))
        digest = int.from_bytes(hashlib.sha256(repr(description).encode()).digest()[:7], "little")
        extremes = torch.tensor([digest, -digest], device=device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
        if extremes.tolist() != [digest, -digest]:
            descriptions = [description] * dist.get_world_size(group)
            dist.all_gather_object(descriptions, description, group)
            raise ValueError(_first_difference(descriptions))
