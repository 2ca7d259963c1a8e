"""Everything about a call that does not depend on where its tensors' memory is."""

from __future__ import annotations

import abc
import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from ..call import Operands, Results
from ..jit import BuildError, record
from ..jit.loader import load_library
from ..jit.rendering import BundledSource
from ..jit.source import Source, Target
from ..problem import Problem
from ..view import arrange
from . import kernel

Entry = Callable[[bytes], "bytes | None"]

_sources: dict[tuple[str, str], Source] = {}


class Plan(abc.ABC):
    """The part that the devices share. `outputs` says how results are strided, if not densely."""

    template: ClassVar[str]
    target: Target
    entry: Entry | None = None

    def __init__(
        self, problem: Problem, operands: Operands, outputs: Sequence[torch.Tensor] = ()
    ) -> None:
        self.problem, self.device = problem, operands.inputs[-1].device
        shape = problem.result_shape
        blank = [torch.empty(shape, dtype=dtype, device="meta") for dtype in problem.result_dtypes]
        self.view = arrange(problem, operands, outputs or blank)
        self.parameters = kernel.parameters(problem, self.view)
        self.is_empty = 0 in shape
        self.blanks = [(shape, each.stride(), each.dtype) for each in blank]
        self.record: dict[str, Any] = {}  # the call, for a warm-up list

        numbers = self.view.numbers()
        self.packed_view = struct.pack(f"{len(numbers)}Q", *numbers)
        # Offsets have a pointer even when absent, and a static mask has one it never uses.
        self.unused_pointers = [0] * (1 + (problem.request.static_mask is not None))
        self.tensors_format = f"{len(self.packed_view)}s{1 + len(self.view.operands)}Q"

    def source(self) -> Source:
        key = self.template, repr(self.parameters)
        if key not in _sources:
            _sources[key] = BundledSource(kernel.name(self.problem), self.template, self.parameters)
        return _sources[key]

    def load(self) -> Entry:
        """The kernel's entry point, built if need be. Planning alone builds nothing."""
        source, formula = self.source(), self.problem.formula
        try:
            entry = load_library(source, self.target).run
        except BuildError as error:
            if formula.name != "custom" or not error.log:
                raise
            raise BuildError(
                f"the Operator with combine={formula.combine} and identity={formula.identity} "
                f"does not compile for {', '.join(self.parameters['fields'])}; {error}",
                error.log,
            ) from None
        entry.restype = ctypes.c_char_p
        record.note(source.entry_name(self.target), self.record)
        self.entry = entry
        return entry

    def __call__(self, operands: Operands, outputs: Results = (), eager: bool = True) -> Results:
        """Runs the call. Only an eager one may keep memory for later calls."""
        outputs = outputs or tuple([self.allocate(*blank) for blank in self.blanks])
        inputs, mask, resets, offsets, initial = operands
        pointers = list(self.unused_pointers)
        if offsets is not None:
            offsets = offsets.contiguous()
            pointers[0] = offsets.data_ptr()
        if self.is_empty:
            return outputs
        for tensor in (mask, resets, *inputs, *initial, *outputs):
            if tensor is not None:
                pointers.append(tensor.data_ptr())
        self.launch(pointers, eager)
        return outputs

    def on(self, input: torch.Tensor) -> Results:
        """The same for a call whose only tensor is its input."""
        if self.is_empty or len(self.blanks) > 1:
            return self(Operands((input,)))
        output = self.allocate(*self.blanks[0])
        self.launch([*self.unused_pointers, input.data_ptr(), output.data_ptr()], True)
        return (output,)

    def allocate(self, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    @abc.abstractmethod
    def launch(self, pointers: list[int], eager: bool) -> None: ...
