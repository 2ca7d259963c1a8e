"""An exported function as a torch operator."""

from __future__ import annotations

import re
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.library import CustomOpDef

from ... import _torch
from ...context import is_plain, needs_gradient
from ...memory import check_is_allocated
from .code_digest import digest_of_code
from .libraries import Libraries
from .parameters import NOTHING, NUMBER, POINTER_TO, STREAM, Parameter


class Function(Protocol):
    """What an operator needs of the exported function that it wraps."""

    name: str
    libraries: Libraries

    @property
    def signature(self) -> list[Parameter]: ...

    @property
    def parameters(self) -> list[Parameter]: ...

    def __call__(self, *arguments: Any) -> Any: ...


_latest: dict[str, Op] = {}  # by name. A notebook defines an operator again as its cell is rerun.


# torch's compile cache is keyed by Dynamo's graph, which names an operator but holds nothing of its
# `outputs` or `backward`. This operator does nothing, and carries a digest of those into the graph.
_library = torch.library.Library("gpuscan", "FRAGMENT")
_library.define("depends_on(str digest) -> ()", tags=[torch.Tag.pt2_compliant_tag])
_library.impl("depends_on", lambda digest: None, "CompositeImplicitAutograd")


@_torch.constant_under_compile
def _digest(name: str, definition_id: str) -> str:
    """Dynamo guards on `definition_id`, and so compiles again once the operator is redefined.

    An exported program gets no digest. `is_exporting` is called here, outside the trace, because
    torch 2.11's Dynamo evaluates it as True under torch.compile too.
    """
    return "" if torch.compiler.is_exporting() else digest_of_code(_latest[name])


class _Attached(torch.autograd.Function):
    """Attaches a derivative to results that the kernel has already made."""

    @staticmethod
    def forward(ctx: Any, op: Op, results: tuple[Tensor, ...], *arguments: Any) -> Any:
        ctx.op = op
        if op.setup_context:
            op.setup_context(ctx=ctx, inputs=arguments, output=_one_or_all(results))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        if ctx.op.autograd_formula is None:
            raise RuntimeError(f"{ctx.op.name} has no autograd formula; pass backward= to as_op")
        wanted = ctx.needs_input_grad
        ctx.needs_input_grad = wanted[2:]  # as if it had only the operator's arguments
        try:
            found = ctx.op.autograd_formula(ctx, *grads)
        finally:
            ctx.needs_input_grad = wanted
        return None, None, *(found if isinstance(found, tuple) else (found,))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise RuntimeError(f"{ctx.op.name} has no forward-mode derivative; use reverse mode")


_attach = _torch.bare_apply(_Attached)


def _schema_type(kind: Parameter) -> str:
    if kind.form != NUMBER:
        return "Tensor?"
    return "SymInt" if kind.family.endswith("int") else kind.family


def _check(function: Function, name: Any, outputs: Any, backward: Any) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII)):
        raise ValueError(f'an operator is named like "mine::{function.name}", not {name!r}')
    if not (callable(outputs) and (backward is None or callable(backward))):
        raise TypeError("outputs and backward must be functions of the operator's arguments")
    if not any(parameter.is_written for parameter in function.parameters):
        raise TypeError(f"{function} has no outputs; give it a pointer or Tensor that is not const")
    if function.signature[0].form != NOTHING:
        raise TypeError(f"{function} returns a number, which an operator would drop; return void")


class Op(CustomOpDef):
    """What `as_op` returns. It is also `torch.ops.<namespace>.<name>`."""

    def __init__(
        self,
        function: Function,
        name: str,
        outputs: Callable[..., Any],
        backward: Callable[..., Any] | None,
    ) -> None:
        _check(function, name, outputs, backward)
        self.function, self.name, self.outputs, self.backward = function, name, outputs, backward
        self.kernel = function.libraries.template.identity, function.name
        self.taken = [parameter for parameter in function.parameters if not parameter.is_written]
        self.places = [n for n, parameter in enumerate(function.parameters) if parameter.is_written]
        self.tensor_parameters = [
            (place, kind.form == POINTER_TO, kind.alignment)
            for place, kind in enumerate(self.taken)
            if kind.form != NUMBER
        ]
        has_stream = any(parameter.form == STREAM for parameter in function.signature)
        self.ignores_streams = function.libraries.is_cuda and not has_stream

        taken = ", ".join(
            f"{_schema_type(parameter)} arg{n}" for n, parameter in enumerate(self.taken, 1)
        )
        made = ", ".join(["Tensor"] * len(self.places))
        schema = f"({taken}) -> {made if len(self.places) == 1 else f'({made})'}"
        namespace, own_name = name.split("::")
        super().__init__(namespace, own_name, schema, self._run)
        self.register_kernel(None, torch.no_grad()(self._run))  # a raw kernel refuses gradients
        self.register_fake(lambda *given: _one_or_all(self._allocate(self._dense(given))))
        # What `register_autograd` was given. It takes a ctx, which the user's `backward` does not.
        self.autograd_formula: Callable[..., Any] | None = None
        self.setup_context: Callable[..., Any] | None = None
        if backward is not None:
            self.register_autograd(self._gradients, setup_context=_save)
        # These override torch's own autograd kernel, which drops tangents and refuses torch.func.
        self._overload = getattr(getattr(torch.ops, namespace), own_name).default
        self._library = _torch.library_of(self, namespace)
        for key in ("AutogradCPU", "AutogradCUDA"):
            self._library.impl(own_name, self._with_derivative, key, with_keyset=True)
        self.definition_id = uuid.uuid4().hex
        _latest[name] = self

    def register_autograd(
        self, backward: Callable[..., Any], /, *, setup_context: Callable[..., Any] | None = None
    ) -> None:
        super().register_autograd(backward, setup_context=setup_context)
        self.autograd_formula, self.setup_context = backward, setup_context

    @property
    def traced_functions(self) -> tuple[Callable[..., Any] | None, ...]:
        """The Python that torch.compile traces for it."""
        return self.outputs, self.backward, self.autograd_formula, self.setup_context

    def __reduce__(self) -> tuple[Any, ...]:
        return Op, (self.function, self.name, self.outputs, self.backward)

    def __deepcopy__(self, memo: Any) -> Op:
        return self

    def __call__(self, *arguments: Any) -> Any:
        latest = _latest[self.name]
        if latest.kernel != self.kernel:
            raise RuntimeError(
                f"{self.name} has since been defined by another kernel; give each its own name"
            )
        if len(arguments) != len(self.taken):
            raise TypeError(f"{self.name} takes {len(self.taken)} arguments, not {len(arguments)}")
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if is_plain(tensors) and not (
            needs_gradient(tensors) or _torch.is_autocasting() or _torch.is_profiling()
        ):
            return self._run(*arguments)
        if is_dynamo_compiling() and (digest := _digest(self.name, latest.definition_id)):
            torch.ops.gpuscan.depends_on(digest)
        return CustomOpDef.__call__(latest, *arguments)

    def _with_derivative(self, keys: Any, *arguments: Any) -> Any:
        """The autograd kernel. Under torch.func it runs once for each level, as torch's own do."""
        with _torch.below_autograd():
            results = self._overload.redispatch(_torch.after_autograd(keys), *arguments)
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        if not (_torch.is_transforming() or needs_gradient(tensors)):
            return results
        results = (results,) if isinstance(results, Tensor) else tuple(results)
        with _torch.one_level_of_autograd():
            return _one_or_all(_attach(self, results, *arguments))

    def _dense(self, arguments: Sequence[Any]) -> list[Any]:
        """A compiler may choose any strides, so a pointer's tensor is made contiguous."""
        return [
            argument.contiguous()
            if kind.form == POINTER_TO and isinstance(argument, Tensor)
            else argument
            for kind, argument in zip(self.taken, arguments)
        ]

    def _allocate(self, arguments: list[Any]) -> tuple[Tensor, ...]:
        made = self.outputs(*arguments)
        made = tuple(made) if isinstance(made, (tuple, list)) else (made,)
        if len(made) != len(self.places) or not all([isinstance(x, Tensor) for x in made]):
            raise TypeError(
                f"outputs must return {len(self.places)} new tensor(s) for {self.function}, not "
                f"({', '.join(type(value).__name__ for value in made)})"
            )
        return made

    def _check_are_new(self, made: tuple[Tensor, ...], inputs: list[Tensor]) -> None:
        for output in made:
            for tensor in inputs:
                if _torch.shares_storage(output, tensor) and output.numel():
                    raise ValueError(
                        f"outputs returned an input of {self.name}, or a view of one, which the "
                        "kernel would overwrite; allocate a new tensor"
                    )
        if len(made) > 1:
            addresses = [output.data_ptr() for output in made if output.numel()]
            if len(set(addresses)) < len(addresses):
                raise ValueError(
                    f"outputs returned one tensor twice for {self.name}; allocate one for each"
                )

    def _run(self, *given: Any) -> Any:
        arguments, inputs = list(given), []
        for place, is_pointer, alignment in self.tensor_parameters:
            if isinstance(tensor := arguments[place], Tensor):
                must_be_dense = is_pointer and not tensor.is_contiguous()
                if must_be_dense or tensor.data_ptr() % alignment:
                    check_is_allocated(tensor, f"an argument of {self.name}")  # or the copy crashes
                    arguments[place] = tensor.contiguous() if must_be_dense else tensor.clone()
                inputs.append(arguments[place])
        made = self._allocate(arguments)
        self._check_are_new(made, inputs)
        if self.ignores_streams and made[0].is_cuda and _torch.current_stream(made[0].device.index):
            raise RuntimeError(
                f"{self.name} cannot follow torch onto another stream, or into a graph; give "
                f"{self.function.name} a cudaStream_t parameter, and launch on that"
            )
        for place, output in zip(self.places, made):
            arguments.insert(place, output)
        self.function(*arguments)
        return _one_or_all(made)

    def _gradients(self, ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        assert self.backward is not None
        pairs = zip(ctx.saved_tensors, ctx.numbers)
        found = self.backward(*grads, *[number if x is None else x for x, number in pairs])
        found = tuple(found) if isinstance(found, (tuple, list)) else (found,)
        if len(found) != len(self.taken):
            raise TypeError(
                f"backward must return a gradient or None for each of the {len(self.taken)} "
                f"arguments of {self.name}, not {len(found)}"
            )
        return tuple(
            [gradient if wanted else None for gradient, wanted in zip(found, ctx.needs_input_grad)]
        )


def _one_or_all(tensors: tuple[Tensor, ...]) -> Any:
    return tensors[0] if len(tensors) == 1 else tensors


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*[input if isinstance(input, Tensor) else None for input in inputs])
    ctx.numbers = [None if isinstance(input, Tensor) else input for input in inputs]
