"""A call that is ready to run: what it allocates, and its steps."""

from __future__ import annotations

import ctypes
import math

import torch
from torch import Tensor

from .. import _torch
from ..calls.problem import Problem
from ..calls.request import Operands, Results, flat, roles_of
from ..memory import check_is_allocated
from . import elements, pool
from .cuda.cards import Card
from .stages import Route, blank_results
from .steps import CheckOffsets, ClearOutputs, Launch, Step, cast_temporary

_LOSS_BETWEEN_LOOKS = 1000  # microseconds

Blank = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides and dtype


def _blank(like: Tensor) -> Blank:
    return tuple(like.shape), like.stride(), like.dtype


class Plan:
    """It serves every call whose tensors have the same shapes, strides, dtypes and device."""

    def __init__(
        self, problem: Problem, operands: Operands, choice: pool.Choice | None, card: Card | None
    ) -> None:
        """A call with no results needs no choice of kernels."""
        self.problem, self.choice, self.device = problem, choice, operands.inputs[-1].device
        self.is_on_cpu = self.device.type == "cpu"
        self.names = ["input" if role == "inputs" else role for role in roles_of(operands)]
        self.names += ["out"] * len(problem.formula.outputs)
        self.route = route = choice.route if choice else Route(())
        self.results = [_blank(each) for each in blank_results(problem)]
        self.temporaries = [_blank(each) for each in route.temporaries]
        ports = elements.ports(problem.formula, roles_of(operands))
        needs = [elements.preparation(*each, self.device) for each in zip(flat(operands), ports)]
        self.preparations = [(place, each) for place, each in enumerate(needs) if each]
        self.steps: list[Step] = []
        if card is None and operands.offsets is not None:
            length = problem.shape[problem.dims[0]]
            self.steps.append(CheckOffsets(roles_of(operands).index("offsets"), length))
        self.steps += [Launch(stage, card, self.device) for stage in route.stages]
        self.steps += [cast_temporary] * route.ends_in_cast
        if choice is None:
            self.steps.append(ClearOutputs(len(ports)))

        # On a stand-in, the native path repeats it only so often before Python has another look.
        self.uncounted_calls = ctypes.c_int64()
        loss = choice.loss if choice else 0
        self.most_uncounted = math.ceil(_LOSS_BETWEEN_LOOKS / loss) if loss else 0

    def count_call(self) -> bool:
        """Returns whether there now are quicker kernels for it."""
        if self.choice is None or not self.choice.wishes:
            return False
        calls, self.uncounted_calls.value = 1 + self.uncounted_calls.value, 0
        return pool.charge(self.choice, calls)

    def _allocate(self, blank: Blank) -> Tensor:
        if self.is_on_cpu:
            return _torch.empty_on_cpu(*blank)
        if _torch.current_gpu() == self.device.index:
            return _torch.empty_on_current_gpu(*blank)
        shape, strides, dtype = blank
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def __call__(self, operands: Operands, outputs: Results = (), eager: bool = True) -> Results:
        """Runs the call. Only an eager one may keep memory for later calls."""
        for name, tensor in zip(self.names, (*flat(operands), *outputs)):
            check_is_allocated(tensor, name)
        outputs = outputs or tuple([self._allocate(blank) for blank in self.results])
        if operands.offsets is not None:
            operands = operands._replace(offsets=operands.offsets.contiguous())
        tensors = [*flat(operands), *outputs]
        tensors += [self._allocate(blank) for blank in self.temporaries]
        for place, prepare in self.preparations:
            tensors[place] = prepare(tensors[place])
        for step in self.steps:
            step(tensors, eager)
        return outputs
