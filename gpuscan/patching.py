"""`patch`: gpuscan in place of torch's own kernels, beneath autograd and every mode."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from . import _torch, backends
from .calls import arguments
from .calls.request import Operands, Request, Results
from .dtypes import is_inexact, widened
from .jit import background
from .native import extension, learning
from .routing import out as out_rules

# gpuscan's operator for each of torch's. Other overloads call these.
_SCANS = {
    "sum": ("cumsum", "cumsum.out", "cumsum_"),
    "prod": ("cumprod", "cumprod.out", "cumprod_"),
    "cummax": ("cummax", "cummax.out"),
    "cummin": ("cummin", "cummin.out"),
    "logsumexp": ("logcumsumexp", "logcumsumexp.out"),
}
_REDUCTIONS = {
    "sum": ("sum.dim_IntList", "sum.IntList_out"),
    "mean": ("mean.dim", "mean.out"),
    "prod": ("prod", "prod.dim_int", "prod.int_out"),
    "logsumexp": ("logsumexp", "logsumexp.out"),
}
_DISPATCH_KEYS = {"cpu": "CPU", "cuda": "CUDA"}
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)

Group = tuple[str, bool]  # a kind of device, and whether its operators reduce


def _check_dtypes(request: Request, input: Tensor, result: torch.dtype) -> None:
    """Raises where torch would refuse, warn, or convert in another way than gpuscan."""
    is_accumulated_scan = not request.reduce and request.operator in ("sum", "prod")
    if result in _WIDE_UNSIGNED or (result == torch.bool and is_accumulated_scan):
        raise TypeError("torch has no such kernel")
    if input.is_complex() and not result.is_complex:
        raise TypeError("torch warns that it drops the imaginary parts")
    converts_to_16_bits = result != input.dtype and result != widened(result)
    if request.operator == "mean" and input.is_cpu and converts_to_16_bits:
        raise TypeError("torch rounds the mean to 16 bits, and not each element")


def _parse(
    input: Tensor, out: Results, operator: str, dim: Any, reduce: bool, keepdim: bool, dtype: Any
) -> Request:
    """Raises if the call is not one for gpuscan."""
    arguments.tensor(input, "input")
    if operator == "mean" and not is_inexact(dtype or input.dtype):
        raise TypeError("torch takes no mean of integers, whatever the dtype of `out`")
    if operator != "logsumexp":
        dtype = dtype or (out[0].dtype if len(out) == 1 else None)
    elif reduce and not is_inexact(input.dtype):
        dtype = torch.get_default_dtype()
    request = Request(operator, arguments.dims(dim), reduce, keepdim, dtype=dtype)
    problem = backends.problem_for(request, Operands((input,)), ())
    _check_dtypes(request, input, problem.result_dtypes[0])
    if any(each.shape != problem.result_shape and each.numel() for each in out):
        raise ValueError("torch warns in its own words before it resizes")
    return request


def _run(given: tuple[Any, ...]) -> Results | None:
    """None if gpuscan cannot take the call. `given` is laid out as the native path expects."""
    input, out, options = given[0], given[len(Operands._fields)], given[len(Operands._fields) + 1 :]
    operands = Operands((input,))
    try:
        request = _parse(input, out, *options)
        is_direct = not out or out_rules.can_write_directly(request, operands, out)
    except (TypeError, ValueError, IndexError, RuntimeError):
        return None
    plan = backends.plan_for(request, operands, out if is_direct else ())
    if not is_direct:
        return out_rules.copy(plan(operands), out)
    results = plan(operands, out)
    if extension.is_ready() and learning.can_repeat(plan):
        learning.remember(_parse, given, plan, operands, out, None, False)
    return results


class _Override:
    """The kernels of one group, and the patches that want them. With none, they call torch's."""

    def __init__(self, device: str, reduce: bool) -> None:
        self.patches: tuple[Patch, ...] = ()
        self.library, key = torch.library.Library("aten", "IMPL"), _DISPATCH_KEYS[device]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for operator, names in (_REDUCTIONS if reduce else _SCANS).items():
                for name in names:
                    kernel = self._kernel(name, key, operator, reduce)
                    self.library.impl(name, _torch.never_compiled(kernel), key)

    def _kernel(self, name: str, key: str, operator: str, reduce: bool) -> Callable[..., Any]:
        original, is_in_place = torch.library.get_kernel(f"aten::{name}", key), name[-1] == "_"
        keys = _torch.dispatch_keys(key)

        # torch leaves out the arguments that have their defaults.
        def kernel(input: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not self.patches:
                return original.call_boxed(keys, input, *args, **kwargs)
            dim, keepdim, dtype = args[0] if args else None, len(args) > 1, kwargs.get("dtype")
            written: Results = ()
            out = written
            if is_in_place or kwargs:
                written = (input,) * is_in_place + tuple(filter(torch.is_tensor, kwargs.values()))
                # torch counts the change itself, and `.data` has a count of its own.
                out = tuple([each.data if each.numel() else each for each in written])
            given = input, None, None, None, None, None, out, operator, dim, reduce, keepdim, dtype
            if not (results := extension.repeat(_parse, given) or _run(given)):
                for patch in self.patches:
                    patch.torch_calls += 1
                return original.call_boxed(keys, input, *args, **kwargs)
            for patch in self.patches:
                patch.gpuscan_calls += 1
            return (written or results) if len(results) > 1 else (written or results)[0]

        return kernel


_overrides: dict[Group, _Override] = {}
_changing = threading.Lock()


def _is_the_only_thread() -> bool:
    """Apart from those that build kernels, which never call an operator."""
    return set(sys._current_frames()) - background.thread_ids() == {threading.get_ident()}


class Patch:
    """What `patch` returns. It counts the calls that gpuscan took, and those left to torch."""

    def __init__(self, groups: Iterable[Group]) -> None:
        self.gpuscan_calls = self.torch_calls = 0
        self._groups = tuple(groups)
        self._apply()

    def _apply(self) -> None:
        with _changing:
            for group in self._groups:
                if group not in _overrides:
                    _overrides[group] = _Override(*group)
                if self not in _overrides[group].patches:
                    _overrides[group].patches += (self,)

    def remove(self) -> None:
        """Gives torch its kernels back, except those that another patch still wants."""
        with _changing:
            for group, override in list(_overrides.items()):
                override.patches = tuple([each for each in override.patches if each is not self])
                # torch frees an unregistered kernel at once, even if another thread is entering it.
                can_unregister = not override.patches and _is_the_only_thread()
                if can_unregister and _torch.unregister(override.library):
                    del _overrides[group]

    def __enter__(self) -> Patch:
        self._apply()
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"Patch(gpuscan_calls={self.gpuscan_calls}, torch_calls={self.torch_calls})"


def patch(reductions: bool = False, devices: str | Iterable[str] = ("cpu", "cuda")) -> Patch:
    """Makes torch's own scans run on gpuscan, in every thread, until the patch is removed.

    They are `cumsum`, `cumprod`, `cummax`, `cummin` and `logcumsumexp`; `reductions=True` adds
    `sum`, `mean`, `prod` and `logsumexp`. `devices` names the kinds of device. What gpuscan cannot
    take goes to torch's kernel. Use it in a `with`, or call `remove()` on the result.

    >>> with gpuscan.patch() as calls:
    ...     torch.ones(3).cumsum(0).tolist()
    [1.0, 2.0, 3.0]
    >>> calls
    Patch(gpuscan_calls=1, torch_calls=0)
    """
    kinds = [
        str(each) for each in ([devices] if isinstance(devices, (str, torch.device)) else devices)
    ]
    if unknown := [each for each in kinds if each not in _DISPATCH_KEYS]:
        raise ValueError(f'devices may name "cpu" and "cuda", each as a whole, not {unknown[0]!r}')
    if not hasattr(torch.library, "get_kernel"):
        raise RuntimeError(f"gpuscan.patch needs torch 2.9 or later, not {torch.__version__}")
    kinds = [each for each in kinds if each == "cpu" or torch.backends.cuda.is_built()]
    both = (False, True) if reductions else (False,)
    return Patch([(kind, reduce) for kind in dict.fromkeys(kinds) for reduce in both])
