"""`patch`: gpuscan in place of torch's own kernels, beneath autograd and every mode."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _torch, backends
from .calls.request import Operands, Request, Results
from .dtypes import is_inexact, widened
from .jit import background
from .native import extension, launch_cache
from .native.launch_cache import NativeKey
from .routing import arguments
from .routing import out as out_rules


class _Function(NamedTuple):
    """One of torch's functions, and where its rules for dtypes differ from gpuscan's."""

    operator: str  # gpuscan's
    overloads: tuple[str, ...]  # the others call these
    reduce: bool = False
    has_dtype: bool = True  # so `out` can choose it
    takes_bool: bool = True  # as the result's dtype
    needs_floats: bool = False  # whatever the dtype of `out`
    casts_last_on_cpu: bool = False  # for a 16-bit `dtype` it rounds the result, not the elements


_FUNCTIONS = (
    _Function("sum", ("cumsum", "cumsum.out", "cumsum_"), takes_bool=False),
    _Function("prod", ("cumprod", "cumprod.out", "cumprod_"), takes_bool=False),
    _Function("cummax", ("cummax", "cummax.out")),
    _Function("cummin", ("cummin", "cummin.out")),
    _Function("logsumexp", ("logcumsumexp", "logcumsumexp.out"), has_dtype=False),
    _Function("sum", ("sum.dim_IntList", "sum.IntList_out"), reduce=True),
    _Function("prod", ("prod", "prod.dim_int", "prod.int_out"), reduce=True),
    _Function("logsumexp", ("logsumexp", "logsumexp.out"), reduce=True, has_dtype=False),
    _Function(
        "mean", ("mean.dim", "mean.out"), reduce=True, needs_floats=True, casts_last_on_cpu=True
    ),
)
_DISPATCH_KEYS = {"cpu": "CPU", "cuda": "CUDA"}
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)

Group = tuple[str, bool]  # a kind of device, and whether its operators reduce


def _check_dtypes(function: _Function, input: Tensor, result: torch.dtype) -> None:
    """Raises where torch would refuse, warn, or convert in another way than gpuscan."""
    if result in _WIDE_UNSIGNED or (result == torch.bool and not function.takes_bool):
        raise TypeError("torch has no such kernel")
    if input.is_complex() and not result.is_complex:
        raise TypeError("torch warns that it drops the imaginary parts")
    if result.is_complex and function.operator == "logsumexp":
        raise TypeError("torch's imaginary parts may differ from gpuscan's by multiples of 2 pi")
    converts_to_16_bits = result != input.dtype and result != widened(result)
    if function.casts_last_on_cpu and input.is_cpu and converts_to_16_bits:
        raise TypeError("torch rounds the result to 16 bits, and not each element")


def _request(function: _Function, input: Tensor, out: Results, *, options: Any) -> Request:
    """Raises if the call is not one for gpuscan."""
    dim, keepdim, dtype = options
    arguments.tensor(input, "input")
    if function.needs_floats and not is_inexact(dtype or input.dtype):
        raise TypeError("torch takes no integers here")
    if function.has_dtype:
        dtype = dtype or (out[0].dtype if len(out) == 1 else None)
    elif function.reduce and not is_inexact(input.dtype):
        dtype = torch.get_default_dtype()
    request = Request(
        function.operator, arguments.dims(dim), reduce=function.reduce, keepdim=keepdim, dtype=dtype
    )
    problem = backends.problem_for(request, Operands((input,)), ())
    _check_dtypes(function, input, problem.result_dtypes[0])
    if any(tensor.shape != problem.result_shape and tensor.numel() for tensor in out):
        raise ValueError("torch warns in its own words before it resizes")
    return request


def _run(function: _Function, key: NativeKey) -> Results | None:
    """None if gpuscan cannot take the call."""
    _, input, out, options = key
    operands = Operands((input,))
    try:
        request = _request(function, input, out, options=options)
        is_direct = not out or out_rules.can_write_directly(request, operands, out)
    except (TypeError, ValueError, IndexError, RuntimeError):
        return None
    runner = backends.runner_for(request, operands, out if is_direct else ())
    if not is_direct:
        return out_rules.copy(runner(operands), out)
    results = runner(operands, out)
    if extension.is_ready():
        launch_cache.add(key, runner, operands, out=out)
    return results


class _Override:
    """The kernels of one group, and the patches that want them. With none, they call torch's."""

    def __init__(self, device: str, reduce: bool) -> None:
        self.patches: tuple[Patch, ...] = ()
        self.library, key = torch.library.Library("aten", "IMPL"), _DISPATCH_KEYS[device]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for function in _FUNCTIONS:
                for name in function.overloads if function.reduce == reduce else ():
                    kernel = self._kernel(function, name, key)
                    self.library.impl(name, _torch.never_compiled(kernel), key)

    def _kernel(self, function: _Function, name: str, key: str) -> Callable[..., Any]:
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
                # torch bumps the version counter itself, and `.data` has a counter of its own.
                out = tuple([tensor.data if tensor.numel() else tensor for tensor in written])
            native_key = name, input, out, (dim, keepdim, dtype)
            if not (results := extension.repeat(*native_key) or _run(function, native_key)):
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
                override.patches = tuple([patch for patch in override.patches if patch is not self])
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
        str(device)
        for device in ([devices] if isinstance(devices, (str, torch.device)) else devices)
    ]
    if unknown := [kind for kind in kinds if kind not in _DISPATCH_KEYS]:
        raise ValueError(f'devices may name "cpu" and "cuda", each as a whole, not {unknown[0]!r}')
    if not hasattr(torch.library, "get_kernel"):
        raise RuntimeError(f"gpuscan.patch needs torch 2.9 or later, not {torch.__version__}")
    kinds = [kind for kind in kinds if kind == "cpu" or torch.backends.cuda.is_built()]
    both = (False, True) if reductions else (False,)
    return Patch([(kind, reduce) for kind in dict.fromkeys(kinds) for reduce in both])
