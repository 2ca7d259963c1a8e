"""`load`, and the `Module` that it returns."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any

from .function import Function, extension
from .libraries import Libraries  # older pickles name it in this module
from .options import Options
from .template import Template, specialise

if TYPE_CHECKING:
    from .inspection import Report, Resources


def load(
    template: str | os.PathLike[str], options: Options | None = None, /, **parameters: Any
) -> Module:
    """Fills in a Jinja template of CUDA or C++, builds it unless it is cached, and loads it.

    `template` is a path or the text itself, and every keyword is one of its parameters. Each
    `extern "C"` function becomes an attribute of the result. Pointers and `gpuscan::Tensor`s take
    tensors; a `cudaStream_t` is left out of the call, and receives the current stream.

    >>> module = gpuscan.jit.load('''
    ... extern "C" double trace(gpuscan::Tensor<const {{ dtype }}, 2> x) {
    ...   double total = 0;
    ...   for (long i = 0; i < x.shape[0]; ++i) total += x(i, i);
    ...   return total;
    ... }''', dtype=torch.float32)
    >>> module.trace(torch.eye(3))
    3.0
    """
    return module_of(specialise(template, options, parameters))


def module_of(template: Template) -> Module:
    extension.is_ready()  # so that it is built meanwhile
    return Module(template, list(Libraries(template, template.is_cuda).exports()), template.is_cuda)


class Module:
    """A loaded template, with an attribute for each export. It can be pickled and copied.

    >>> module = gpuscan.jit.load('extern "C" int answer() { return {{ n }}; }', n=42)
    >>> module.answer, module.source
    (answer() -> int32, 'extern "C" int answer() { return 42; }')
    """

    def __init__(self, source: Template, names: list[str], is_cuda: bool) -> None:
        self.__names, self.__libraries = names, Libraries(source, is_cuda)
        # An export named `source`, say, hides the attribute below.
        vars(self).update({name: Function(self.__libraries, name) for name in names})

    def __reduce__(self) -> tuple[Any, ...]:
        return Module, (self.__libraries.template, self.__names, self.__libraries.is_cuda)

    def __getattr__(self, name: str) -> Function:
        raise AttributeError(f"the template exports {', '.join(self.__names)}, but no {name}")

    def __repr__(self) -> str:
        return f"<gpuscan.jit.Module {self.__libraries.template.name}: {', '.join(self.__names)}>"

    @functools.cached_property
    def source(self) -> str:
        """The rendered text."""
        return self.__libraries.template.own.text

    @functools.cached_property
    def _report(self) -> Report:
        from .inspection import inspect

        return inspect(self.__libraries.template, self.__libraries.template.target())

    @functools.cached_property
    def ptx(self) -> str:
        """It needs nvcc, as `resources` does."""
        return self._report.ptx

    @functools.cached_property
    def resources(self) -> dict[str, Resources]:
        """Each kernel's registers, shared memory, stack and spills."""
        return self._report.resources
