"""Mamba's selective scan. `_loop` uses only public names, so you can copy it and change it."""

from __future__ import annotations

import math
import operator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from . import _torch
from .custom_loop import Loop
from .groups import Groups
from .operators.primitives import quick_exp2, quick_log1p, quick_sigmoid
from .routing.arguments import grouped
from .scans import scan

_LOG2_E = math.log2(math.e)
_MAX_STATES = 256


def _loop(states: int, optional: tuple[str, ...], softplus: bool) -> Loop:
    """`optional` names the inputs that follow C."""

    def step(h: Any, u: Any, delta: Any, A: Any, B: Any, C: Any, *others: Any) -> Any:
        given = dict(zip(optional, others))
        if "delta_bias" in given:
            delta = delta + given["delta_bias"]
        if softplus:
            delta = torch.where(delta > 20, delta, quick_log1p(quick_exp2(delta * _LOG2_E)))
        h = quick_exp2(delta * (A * _LOG2_E)) * h + delta * u * B
        y = (h * C).sum()
        if "D" in given:
            y = y + given["D"] * u
        if "z" in given:
            y = y * (given["z"] * quick_sigmoid(given["z"]))
        return h, y.to(u)

    shapes = [(), (), (states,), (states,), (states,)] + [()] * len(optional)
    return Loop(step, torch.zeros(states, dtype=torch.float32), shapes=shapes)


class _Loops:
    """Those made so far. Dynamo can read a Loop that is an attribute, but cannot make one."""


@_torch.constant_under_compile
@_torch.cached
def _name_of_loop(states: int, optional: tuple[str, ...], softplus: bool) -> str:
    name = f"loop_{states}_{softplus}_{'_'.join(optional)}"
    # On another thread, since under export or torch.func this one's zeros would have no data.
    with ThreadPoolExecutor(1) as pool:
        setattr(_Loops, name, pool.submit(_loop, states, optional, softplus).result())
    return name


def _check_shape(name: str, tensor: Tensor, allowed: dict[str, tuple[int, ...]]) -> None:
    own = tuple(tensor.shape)
    for shape in allowed.values():
        if len(own) == len(shape) and own == shape:
            return
    forms = " or ".join([f"{form} = {shape}" for form, shape in allowed.items()])
    raise ValueError(f"{name} has shape {own}; it must be {forms}")


def _check(given: dict[str, Tensor], offsets: Tensor | None) -> int:
    """Returns the number of groups of channels."""
    for name, tensor in given.items():
        if not isinstance(tensor, Tensor) or tensor.is_nested:
            found = "a jagged one" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(
                f"{name} must be a dense tensor, not {found}; pack sequences by offsets="
            )
        if name != "resets" and not tensor.is_floating_point():
            remedy = "write a Loop for a complex state" if tensor.is_complex() else "use .float()"
            raise TypeError(f"{name} must be real and floating, not {tensor.dtype}; {remedy}")
    u, A = given["u"], given["A"]
    if u.ndim != 3 or A.ndim != 2 or not 0 < A.shape[1] <= _MAX_STATES:
        raise ValueError(
            f"u must be (batch, channels, length) and A (channels, N), with N from 1 to "
            f"{_MAX_STATES}; they are {tuple(u.shape)} and {tuple(A.shape)}"
        )
    (batch, channels, length), N = u.shape, A.shape[1]
    groups = max([given[name].shape[1] if given[name].ndim == 4 else 1 for name in "BC"])
    if groups == 0 or channels % groups != 0:
        raise ValueError(f"B and C have {groups} groups, which must divide the {channels} channels")

    like_u = {"(batch, channels, length)": (batch, channels, length)}
    like_A, by_channel = {"(channels, N)": (channels, N)}, {"(channels,)": (channels,)}
    like_B = {
        **like_A,
        "(batch, N, length)": (batch, N, length),
        "(batch, 1, N, length)": (batch, 1, N, length),
        "(batch, groups, N, length)": (batch, groups, N, length),
    }
    states: dict[str, tuple[int, ...]] = {"(batch, channels, N)": (batch, channels, N)}
    if isinstance(offsets, Tensor):
        states["(batch, channels, segments, N)"] = (batch, channels, offsets.numel() - 1, N)
    flags = {"(length,)": (length,), "(batch, length)": (batch, length), **like_u}
    flags["(batch, 1, length)"] = (batch, 1, length)
    flags["(1, 1, length)"] = (1, 1, length)
    allowed: Any = {
        "u": like_u,
        "delta": like_u,
        "z": like_u,
        "A": like_A,
        "B": like_B,
        "C": like_B,
    }
    allowed.update(D=by_channel, delta_bias=by_channel, carry=states, resets=flags)
    for name, tensor in given.items():
        _check_shape(name, tensor, allowed[name])
    return groups


class _Dims:
    """From Mamba's dims, (batch, channels or groups, length, ...), to those of the loop's call.

    There, each group's channels have a dim of their own. Results are dense in the order of the
    call's dims, so the length goes in front of the channels if it does in memory.
    """

    def __init__(self, groups: int, has_channels_last: bool) -> None:
        self.groups, self.has_channels_last = groups, has_channels_last
        self.length_dim = 2 if groups == 1 else 3  # once grouped

    def grouped(self, x: Tensor) -> Tensor:
        if self.groups == 1:
            return x
        own = 1 if x.shape[1] == 1 else self.groups
        return x.unflatten(1, (own, x.shape[1] // own))

    def ungrouped(self, x: Tensor) -> Tensor:
        return x if self.groups == 1 else x.flatten(1, 2)

    def arranged(self, x: Tensor) -> Tensor:
        x = self.grouped(x)
        return x.movedim(self.length_dim, 1) if self.has_channels_last else x

    def arranged_like_B(self, x: Tensor) -> Tensor:
        if x.ndim == 2:
            return self.arranged(x.view(1, x.shape[0], 1, x.shape[1]))
        return self.arranged((x if x.ndim == 4 else x.unsqueeze(1)).mT).contiguous()

    def restored(self, x: Tensor) -> Tensor:
        return self.ungrouped(x.movedim(1, self.length_dim) if self.has_channels_last else x)


def selective_scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor,
    D: Tensor | None = None, z: Tensor | None = None, delta_bias: Tensor | None = None,
    delta_softplus: bool = False, return_last_state: bool | str = False, *,
    carry: Tensor | None = None, resets: Tensor | None = None, offsets: Tensor | None = None,
    groups: Groups | None = None,
) -> Any:  # fmt: skip
    """Mamba's scan, with the arguments of mamba-ssm's `selective_scan_fn`. For each channel:

        dt = softplus(delta[t] + delta_bias)
        h = exp(dt * A) * h + dt * u[t] * B[t]
        y[t] = ((h * C[t]).sum() + D * u[t]) * silu(z[t])

    `u`, `delta` and `z` are (batch, channels, length), `A` is (channels, N), and `D` and
    `delta_bias` are (channels,). `B` and `C` are each (channels, N), (batch, N, length) or
    (batch, groups, N, length). All are real, and N is at most 256. The result is like `u`.

    The state is (batch, channels, N). It is float32 unless an input is float64.

    - `carry`: the first state; by default zeros.
    - `return_last_state`: also return the last state, which has a gradient.
    - `resets`: (length,), (batch, length) or like `u`. The state is zeroed before these steps.
    - `offsets`: the boundaries of packed sequences, as `cu_seqlens`. These run in parallel.
      `carry` may then be (batch, channels, segments, N), as `return_last_state="segments"` gives.
    - `groups`: a `Groups`, in place of `offsets` where the sequences' steps are interleaved.

    The bits do not depend on the batch, on the strides, or on how a sequence is cut or packed.

    >>> u, B = torch.ones(1, 2, 3), torch.ones(1, 4, 3)
    >>> y, h = gpuscan.selective_scan(u, u, torch.zeros(2, 4), B, B, return_last_state=True)
    >>> y[0].tolist(), tuple(h.shape)
    ([[4.0, 8.0, 12.0], [4.0, 8.0, 12.0]], (1, 2, 4))
    """
    extras = {"D": D, "delta_bias": delta_bias, "z": z, "carry": carry, "resets": resets}
    given = {name: tensor for name, tensor in extras.items() if tensor is not None}
    bounds = offsets if groups is None else grouped(groups, offsets)[0]
    channel_groups = _check({"u": u, "delta": delta, "A": A, "B": B, "C": C, **given}, bounds)
    if isinstance(return_last_state, str) and (return_last_state != "segments" or bounds is None):
        raise ValueError('return_last_state must be True, False or, with offsets=, "segments"')
    optional = tuple([name for name in ("D", "delta_bias", "z") if name in given])
    name = _name_of_loop(operator.index(A.shape[1]), optional, bool(delta_softplus))

    dims = _Dims(channel_groups, has_channels_last=u.stride(1) == 1 and u.stride(2) > 1)
    inputs = [dims.arranged(u), dims.arranged(delta), *map(dims.arranged_like_B, (A, B, C))]
    inputs += [dims.arranged(given[n] if n == "z" else given[n].view(1, -1, 1)) for n in optional]
    if carry is not None:
        carry = dims.arranged(carry) if carry.ndim == 4 else dims.grouped(carry)
    if resets is not None:
        resets = dims.arranged(resets if resets.ndim == 3 else torch.atleast_2d(resets)[:, None])
    found = scan(
        inputs, getattr(_Loops, name), 1 if dims.has_channels_last else -1,
        carry=carry, resets=resets, offsets=offsets, groups=groups, return_carry=return_last_state,
    )  # fmt: skip
    if not return_last_state:
        return dims.restored(found)
    y, last = found
    restored_state = dims.restored if return_last_state == "segments" else dims.ungrouped
    return dims.restored(y), restored_state(last)
