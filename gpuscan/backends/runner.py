"""What is remembered for a planned call: a callable that checks its tensors and runs it."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..calls.problem import Problem
from ..calls.request import Operands, Request, Results, flatten, roles_of
from ..memory import check_is_allocated

# Makes one call. It writes to the outputs that it is given, or allocates them if there are none.
RunInto = Callable[[Request, Operands, Results], Results]
# Fills the outputs by making other calls.
Chain = Callable[[Operands, Results, RunInto], None]
Allocation = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides and dtype


def _check_offsets(offsets: Tensor, length: int, are_of_groups: bool) -> None:
    first, last = offsets[0].item(), offsets[-1].item()
    if first != 0 and are_of_groups:
        raise ValueError(f"the index of groups is not in range({len(offsets) - 1}); raise count")
    if first != 0 or last > length:
        raise ValueError(f"offsets must run from 0 to at most {length}, not from {first} to {last}")
    falls = (offsets[1:] < offsets[:-1]).nonzero()
    if falls.numel():
        raise ValueError(f"offsets must not decrease, and do after offsets[{int(falls[0])}]")


class Runner(abc.ABC):
    """It serves every call whose tensors have the same shapes, strides, dtypes and device."""

    fallback: Any = None  # a `fallbacks.Fallback`, while quicker kernels are wanted
    is_repeatable = False  # whether the native path can do all that `__call__` does

    def __init__(self, problem: Problem, operands: Operands, checks_offsets: bool) -> None:
        self.problem, self.device = problem, operands.inputs[-1].device
        self.checks_offsets = checks_offsets and operands.offsets is not None
        self.names = ["input" if role == "inputs" else role for role in roles_of(operands)]
        self.names += ["out"] * len(problem.formula.outputs)
        self.allocations: list[Allocation] = [
            (tuple(result.shape), result.stride(), result.dtype)
            for result in problem.meta_results()
        ]

    def __call__(self, operands: Operands, outputs: Results = (), eager: bool = True) -> Results:
        """Only an eager call may keep scratch memory for later calls."""
        for name, tensor in zip(self.names, (*flatten(operands), *outputs)):
            check_is_allocated(tensor, name)
        if self.checks_offsets and operands.offsets is not None:
            length = self.problem.shape[self.problem.dims[0]]
            _check_offsets(operands.offsets, length, are_of_groups=operands.order is not None)
        outputs = outputs or tuple([self.allocate(*result) for result in self.allocations])
        self.fill(operands, outputs, eager)
        return outputs

    def allocate(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    @abc.abstractmethod
    def fill(self, operands: Operands, outputs: Results, eager: bool) -> None: ...


class EmptyRunner(Runner):
    """For a call whose results have no elements, and so needs no kernel."""

    def fill(self, operands: Operands, outputs: Results, eager: bool) -> None:
        # An output that keeps each line's last result has elements even so, and gets 0.
        for output in outputs:
            if output.numel():
                output.zero_()
