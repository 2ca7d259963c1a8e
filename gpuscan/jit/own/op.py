"""An exported function as a torch operator."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad
from torch.library import CustomOpDef

from ... import _torch
from ...context import is_plain, needs_gradient
from .function import Function
from .parameters import NOTHING, NUMBER, POINTER_TO, STREAM, Parameter

_latest: dict[str, Op] = {}  # by name. A notebook defines an operator again as its cell is rerun.


def _schema_type(kind: Parameter) -> str:
    if kind.form != NUMBER:
        return "Tensor?"
    return "SymInt" if kind.family.endswith("int") else kind.family


def _check(function: Function, name: Any, outputs: Any, backward: Any) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII)):
        raise ValueError(f'an operator is named like "mine::{function.name}", not {name!r}')
    if not (callable(outputs) and (backward is None or callable(backward))):
        raise TypeError("outputs and backward must be functions of the operator's arguments")
    if not any(each.is_written for each in function.parameters):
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
        self.taken = [each for each in function.parameters if not each.is_written]
        self.places = [n for n, each in enumerate(function.parameters) if each.is_written]
        has_stream = any(each.form == STREAM for each in function.signature)
        self.ignores_streams = function.libraries.is_cuda and not has_stream

        taken = ", ".join(f"{_schema_type(each)} arg{n}" for n, each in enumerate(self.taken, 1))
        made = ", ".join(["Tensor"] * len(self.places))
        schema = f"({taken}) -> {made if len(self.places) == 1 else f'({made})'}"
        namespace, own_name = name.split("::")
        super().__init__(namespace, own_name, schema, self._run)
        self.register_kernel(None, self._run)
        self.register_fake(lambda *given: _one_or_all(self._allocate(self._dense(given))))
        if backward is not None:
            self.register_autograd(self._gradients, setup_context=_save)
        _latest[name] = self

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
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        if is_plain(tensors) and not (needs_gradient(tensors) or _torch.is_autocasting()):
            return self._run(*arguments)
        if _torch.is_in_forward_mode() and any(
            [forward_ad.unpack_dual(each).tangent is not None for each in tensors]
        ):
            raise RuntimeError(f"{self.name} has no forward-mode derivative; use reverse mode")
        return CustomOpDef.__call__(latest, *arguments)

    def _dense(self, arguments: Sequence[Any]) -> list[Any]:
        """A compiler may choose any strides, so a pointer's tensor is made contiguous."""
        return [
            each.contiguous() if kind.form == POINTER_TO and isinstance(each, Tensor) else each
            for kind, each in zip(self.taken, arguments)
        ]

    def _allocate(self, arguments: list[Any]) -> tuple[Tensor, ...]:
        made = self.outputs(*arguments)
        made = tuple(made) if isinstance(made, (tuple, list)) else (made,)
        if len(made) != len(self.places) or not all([isinstance(x, Tensor) for x in made]):
            raise TypeError(
                f"outputs must return {len(self.places)} new tensor(s) for {self.function}, not "
                f"({', '.join(type(each).__name__ for each in made)})"
            )
        if any([each is other for each in made for other in arguments]):
            raise ValueError(f"outputs returned an input of {self.name}; allocate a new tensor")
        return made

    def _run(self, *given: Any) -> Any:
        arguments = self._dense(given)
        made = self._allocate(arguments)
        if self.ignores_streams and made[0].is_cuda and _torch.current_stream(made[0].device.index):
            raise RuntimeError(
                f"{self.name} cannot follow torch onto another stream, or into a graph; give "
                f"{self.function.name} a cudaStream_t parameter, and launch on that"
            )
        for place, (kind, each) in enumerate(zip(self.taken, arguments)):
            if (
                kind.form != NUMBER
                and isinstance(each, Tensor)
                and each.data_ptr() % kind.alignment
            ):
                arguments[place] = each.clone()
        for place, each in zip(self.places, made):
            arguments.insert(place, each)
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
            [each if wanted else None for each, wanted in zip(found, ctx.needs_input_grad)]
        )


def _one_or_all(tensors: tuple[Tensor, ...]) -> Any:
    return tensors[0] if len(tensors) == 1 else tensors


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*[each if isinstance(each, Tensor) else None for each in inputs])
    ctx.numbers = [None if isinstance(each, Tensor) else each for each in inputs]
