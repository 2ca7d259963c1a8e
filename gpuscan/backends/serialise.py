"""A call as a line of a warm-up list.

The list holds calls and not kernels, so it stays valid when a release changes the kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .. import dtypes
from ..calls.request import PLURAL_ROLES, Operands, Request, Results, labelled
from ..jit.source import Target

_MOST_DIMS = 64
_DTYPE_FIELDS = ("dtype", "accumulate")


def _tensor_record(tensor: torch.Tensor) -> dict[str, Any]:
    return {"dtype": dtypes.name(tensor.dtype), "shape": tensor.shape, "stride": tensor.stride()}


def _blank_tensor(record: dict[str, Any]) -> torch.Tensor:
    if len(record["shape"]) > _MOST_DIMS:
        raise ValueError(f"a tensor in a list has at most {_MOST_DIMS} dims")
    dtype = dtypes.BY_NAME[record["dtype"]]
    return torch.empty_strided(record["shape"], record["stride"], dtype=dtype, device="meta")


def encode(
    request: Request, operands: Operands, outputs: Sequence[torch.Tensor], target: Target
) -> dict[str, Any]:
    call = {
        name: dtypes.name(value) if name in _DTYPE_FIELDS else value
        for name, value in request._asdict().items()
        if name not in Request._field_defaults or value != Request._field_defaults[name]
    }
    tensors: dict[str, list[dict[str, Any]]] = {}
    for role, each in labelled(operands) + [("outputs", each) for each in outputs]:
        tensors.setdefault(role, []).append(_tensor_record(each))
    return {"call": call, "tensors": tensors, "target": vars(target)}


def decode(record: dict[str, Any]) -> tuple[Request, Operands, Results]:
    call = record["call"] | {"dims": tuple(record["call"]["dims"])}
    call |= {name: dtypes.BY_NAME[call[name]] for name in _DTYPE_FIELDS if name in call}
    tensors = {role: tuple(map(_blank_tensor, each)) for role, each in record["tensors"].items()}
    if call.pop("empty", "nan") != "nan":  # the first release compiled it in
        tensors["if_empty"] = (torch.empty((), dtype=torch.float64, device="meta"),)
    outputs = tensors.pop("outputs", ())
    fields = {role: each if role in PLURAL_ROLES else each[0] for role, each in tensors.items()}
    return Request(**call), Operands(**fields), outputs  # type: ignore[arg-type]
