"""Every private name of torch's that a call uses, and what serves if a release drops it.

Most are here for speed, and have a public equivalent. Where one asks about a state of torch's, the
fallback gives the cautious answer, which sends the call the slower way through the dispatcher.
Forward mode and `is_grads_batched` have no public way in, so there a missing name is a clear error.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree  # noqa: F401 (torch's trees of containers have no other name)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _private(path: str, fallback: Callable[..., Any] | None = None) -> Callable[..., Any]:
    def missing(*arguments: Any) -> Any:
        raise RuntimeError(
            f"gpuscan needs torch.{path} for this, and torch {torch.__version__} lacks it; "
            "upgrade gpuscan, or use an earlier torch"
        )

    try:
        return cast(Any, functools.reduce(getattr, path.split("."), torch))
    except AttributeError:
        return fallback or missing


def _check_now(condition: bool) -> None:
    if not condition:
        raise RuntimeError("two sizes that must be equal are not")


def _keep_gpu_busy(cycles: int) -> None:
    memory = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    for _ in range(1 + cycles // 100_000):  # each takes at least 50 microseconds
        memory.zero_()


def _empty_on(device: str) -> Callable[..., torch.Tensor]:
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


is_transforming = _private("_C._are_functorch_transforms_active", lambda: True)
dispatch_modes = _private("_C._len_torch_dispatch_stack", lambda: 1)
is_tracing = _private("_C._is_tracing", _private("jit.is_tracing", lambda: False))
is_autocasting = _private("_C._is_any_autocast_enabled", lambda: True)
has_storage = _private("_C._has_storage", lambda tensor: False)
is_zero_tensor = _private("Tensor._is_zerotensor", lambda tensor: True)

# What Inductor's code allocates with: half the time of torch.empty.
empty_on_cpu = _private("_C._dynamo.guards._empty_strided_cpu", _empty_on("cpu"))
empty_on_current_gpu = _private("_C._dynamo.guards._empty_strided_cuda", _empty_on("cuda"))

current_gpu = _private("_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _private(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
is_capturing = _private("_C._cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing)
increment_version = _private("_C._increment_version", torch.autograd.graph.increment_version)
is_profiling = functools.partial(vars(torch.autograd.profiler).get, "_is_profiler_enabled", False)
shares_storage = _private(
    "_C._is_alias_of", lambda a, b: a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
)
record_function = _private("_C._profiler._RecordFunctionFast", torch.profiler.record_function)
assume = _private("_check", _check_now)
idle_gpu = _private("cuda._sleep", _keep_gpu_busy)
torch_functions_enabled = _private("_C._EnableTorchFunction", contextlib.nullcontext)
below_autograd = _private("_C._AutoDispatchBelowAutograd", torch.no_grad)
one_level_of_autograd = _private(
    "_functorch.utils.enable_single_level_autograd_function", contextlib.nullcontext
)
# The vmap behind `is_grads_batched`, which is older than torch.func's.
add_old_batch_dim = _private("_add_batch_dim")
remove_old_batch_dim = _private("_remove_batch_dim")
_has_old_batch_dim = _private("_C._functorch.is_legacy_batchedtensor")


def old_vmap_level(tensor: torch.Tensor) -> int:
    """The innermost level at which it is mapped, or 0. torch's own count is for another thread."""
    level = 0
    while _has_old_batch_dim(tensor):
        level += 1
        tensor = remove_old_batch_dim(tensor, level, 1, 0)
    return level


def after_autograd(keys: Any) -> Any:
    """From the keys that an autograd kernel is given, those to redispatch with."""
    try:
        return keys & torch._C._after_autograd_keyset
    except AttributeError:
        return keys.remove(torch.DispatchKey.AutogradFunctionality)


def version_of(tensor: torch.Tensor) -> int:
    return getattr(tensor, "_version", 1)


def outer_tangents() -> Any:
    """Autograd hides all tangents from a `jvp`, and with them those of an outer transform."""
    return _private("autograd.forward_ad._set_fwd_grad_enabled")(True)


def primal_of(tensor: torch.Tensor) -> torch.Tensor:
    """Names the level, since Python does not know of one that a compiled program has entered."""
    return cast(torch.Tensor, forward_ad.unpack_dual(tensor, level=0).primal)


# It is -1 outside forward mode. As a partial of a C function, it is quick to call from C++.
forward_mode_level: Callable[[], Any] = functools.partial(vars(forward_ad).get, "_current_level", 0)


def is_in_forward_mode() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0  # in a form that Dynamo traces


def watchers_in_cxx() -> tuple[int, ...]:
    """`is_transforming`, `dispatch_modes` and `is_tracing` at a tenth of the cost, or nothing.

    The address of a C++ function that says whether a dispatch key is switched on, then their keys.
    """
    try:
        is_on = ctypes.CDLL("libc10.so")[
            "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE"
        ]
        names = ("FuncTorchDynamicLayerFrontMode", "Python", "Tracer", "PreDispatch")
        keys = [int(torch._C._dispatch_key_parse(name)) for name in names]  # type: ignore[call-overload]
    except (AttributeError, OSError, RuntimeError):
        return ()
    return (ctypes.cast(is_on, ctypes.c_void_p).value or 0, *keys)


def thread_pool_in_cxx() -> tuple[int, ...]:
    """The addresses of its OpenMP's parallel region and of `get_num_threads`; or zeros."""
    try:
        library = ctypes.CDLL("libtorch_cpu.so")
        found = library["GOMP_parallel"], library["_ZN2at15get_num_threadsEv"]
    except (AttributeError, OSError):
        return 0, 0
    return tuple([ctypes.cast(function, ctypes.c_void_p).value or 0 for function in found])


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply` without the step in front that hands it to torch.func."""
    if isinstance(vars(torch.autograd.Function)["apply"], classmethod):
        return getattr(super(torch.autograd.Function, function), "apply", function.apply)
    # From torch 2.14 on that step is in C++, and only a class of the base type is spared it.
    names = ("forward", "backward", "jvp", "_compiled_autograd_key")
    try:
        methods = {name: staticmethod(getattr(function, name)) for name in names}
        twin = type(function.__name__, (torch.autograd.function._SingleLevelFunction,), methods)
    except AttributeError:
        return function.apply  # serves everywhere but under torch.func, which refuses it
    return cast(Callable[..., Any], twin.apply)  # type: ignore[attr-defined]


def constant_under_compile(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def cached(function: _Function) -> _Function:
    """As a plain function, since Dynamo looks inside `lru_cache`'s wrapper."""
    remembering = functools.lru_cache(maxsize=1024)(function)
    return cast(_Function, lambda *arguments: remembering(*arguments))


def ragged_dim(jagged: torch.Tensor) -> int:
    if hasattr(jagged, "_ragged_idx"):
        return cast(int, jagged._ragged_idx)
    return next(dim for dim, size in enumerate(jagged.shape) if str(size).startswith("j"))


def jagged_like(like: Any, values: torch.Tensor, ragged: int) -> torch.Tensor:
    """It keeps the extreme lengths that `like` knows, since finding them again would sync."""
    known = [getattr(like, f"_maybe_{end}_seqlen", None) for end in ("min", "max")]
    return torch.nested.nested_tensor_from_jagged(
        values, like.offsets(), like.lengths(), ragged, *known
    )


def dispatch_keys(name: str) -> Any:
    return torch.DispatchKeySet(getattr(torch.DispatchKey, name))


def library_of(op: torch.library.CustomOpDef, namespace: str) -> torch.library.Library:
    """The operator's own library, so that torch drops our kernels when the name is redefined."""
    return getattr(op, "_lib", None) or torch.library.Library(namespace, "FRAGMENT")


def unregister(library: torch.library.Library) -> bool:
    """Returns False if this torch has no way to unregister kernels."""
    destroy = getattr(library, "_destroy", None)
    if destroy is not None:
        destroy()
    return destroy is not None


def never_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, without importing Dynamo or adding a frame."""
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        return cast(_Function, torch.compiler.disable(function))
    return function


def break_graph(reason: str) -> None:
    try:
        torch._dynamo.graph_break(msg=reason)
    except AttributeError:
        torch.compiler.disable(lambda: None)()
