"""An exported function. C++ takes the calls that are plainly right, and Python the rest."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.compiler import is_dynamo_compiling

from ... import _torch, profiling
from ..._torch import is_profiling
from ..errors import KernelError
from ..extension import Extension
from .libraries import Libraries
from .parameters import STREAM, UNSUPPORTED, USE_AS_OP, Argument, Export, Parameter

if TYPE_CHECKING:
    from .op import Op


def _raise_failure(name: bytes, message: bytes) -> NoReturn:
    raise KernelError(f"{name.decode()} failed: {message.decode(errors='replace')}")


def _own_call(export: int, gpu: int, arguments: tuple[Any, ...]) -> Any:
    return NotImplemented


def _install(own_call: Callable[..., Any]) -> None:
    global _own_call
    _own_call = own_call


_shared = {"current_gpu": _torch.current_gpu, "raise_failure": _raise_failure}
extension = Extension("own_call", "own_call.cpp.j2", shared=_shared, install=_install)


def _is_being_recorded() -> bool:
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return _torch.is_tracing() or bool(proxies and proxies.get_proxy_mode())


class Function:
    """Call it with a tensor or None for each pointer and `gpuscan::Tensor`, and with numbers."""

    def __init__(self, libraries: Libraries, name: str) -> None:
        self.libraries, self.name = libraries, name
        self._latest: tuple[int, int] | None = None  # an Export's address, and its GPU or -1

    def __reduce__(self) -> tuple[Any, ...]:
        return Function, (self.libraries, self.name)

    @functools.cached_property
    def signature(self) -> list[Parameter]:
        """The result, and then every parameter."""
        export = self.libraries.exports()[self.name]
        return export.parameters[: export.count]

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        """Those that a caller passes."""
        for place, parameter in enumerate(self.signature):
            if parameter.form == UNSUPPORTED:
                raise TypeError(
                    f"{f'parameter {place}' if place else 'the result'} of {self.name} has a type "
                    "that Python cannot pass. A function returns a number or nothing, and takes "
                    "numbers, pointers to numbers or vectors, gpuscan::Tensors of numbers and a "
                    "cudaStream_t"
                )
        return [parameter for parameter in self.signature[1:] if parameter.form != STREAM]

    def __repr__(self) -> str:
        result, *others = (
            str(parameter) for parameter in self.signature if parameter.form != STREAM
        )
        return f"{self.name}({', '.join(others)}) -> {result}"

    @_torch.never_compiled
    def __call__(self, *arguments: Any) -> Any:
        if is_dynamo_compiling():
            _torch.break_graph(f"{self.name} is a raw kernel; {USE_AS_OP}")
        if is_profiling():
            with profiling.event(f"jit.{self.name}"):
                return self._checked_call(arguments)
        latest = self._latest
        if latest and (result := _own_call(latest[0], latest[1], arguments)) is not NotImplemented:
            return result
        return self._checked_call(arguments)

    def _checked_call(self, arguments: tuple[Any, ...]) -> Any:
        if _is_being_recorded():
            raise RuntimeError(f"a trace would leave out {self.name}, a raw kernel; {USE_AS_OP}")
        if len(arguments) != len(self.parameters):
            raise TypeError(f"{self} takes {len(self.parameters)} arguments, not {len(arguments)}")
        gpu = self.libraries.gpu_for(arguments)
        device = torch.device("cpu") if gpu < 0 else torch.device("cuda", gpu)
        pairs = list(zip(self.parameters, arguments))
        packed = [
            kind.pack(value, device, f"argument {number} of {self.name}")
            for number, (kind, value) in enumerate(pairs, start=1)
        ]
        for place, kind in enumerate(self.signature[1:]):
            if kind.form == STREAM:
                packed.insert(place, Argument(_torch.current_stream(gpu)))
        export: Export = self.libraries.exports(gpu)[self.name]
        for kind, value in pairs:
            if kind.is_written and value is not None:
                torch.autograd.graph.increment_version(value)
        result = Argument()
        with torch.cuda.device(gpu):
            error = export.call((Argument * len(packed))(*packed), result)
        if error is not None:
            _raise_failure(export.name, error)
        if extension.is_ready():
            self._latest = ctypes.addressof(export), gpu
        return self.signature[0].unpack(result)

    def as_op(
        self, name: str, outputs: Callable[..., Any], backward: Callable[..., Any] | None = None
    ) -> Op:
        """Makes it the torch operator `name`, for autograd, `torch.compile`, export and graphs.

        The tensors that it may write to are the outputs, and the operator takes the other
        arguments. `outputs(*arguments)` allocates them. `backward(*grads, *arguments)` takes a
        gradient for each output, and returns one, or None, for each argument.

        >>> module = gpuscan.jit.load('''
        ... extern "C" void scale(gpuscan::Tensor<const float, 1> x, float by, float* y) {
        ...   for (long i = 0; i < x.shape[0]; ++i) y[i] = by * x(i);
        ... }''')
        >>> scale = module.scale.as_op(
        ...     "mine::scale",
        ...     outputs=lambda x, by: x.new_empty(x.shape),
        ...     backward=lambda grad, x, by: (by * grad, None),
        ... )
        >>> x = torch.ones(2, requires_grad=True)
        >>> torch.autograd.grad(scale(x, 3.0).sum(), x)
        (tensor([3., 3.]),)
        """
        from .op import Op

        return Op(self, name, outputs, backward)
