"""A call as a line of a warm-up list.

The list holds calls and not kernels, so it stays valid when a release changes the kernels.
"""

from __future__ import annotations

from typing import Any

import torch

from .. import dtypes
from ..calls.request import PLURAL_ROLES, Operands, Request, Results, with_roles

_MAX_DIMS = 64
_DTYPE_FIELDS = ("dtype", "accumulate")
_STORED_ROLES = {"scalars": "if_empty"}  # where the format has another name


def _tensor_record(tensor: torch.Tensor) -> dict[str, Any]:
    return {"dtype": dtypes.name(tensor.dtype), "shape": tensor.shape, "stride": tensor.stride()}


def _meta_tensor(record: dict[str, Any]) -> torch.Tensor:
    if len(record["shape"]) > _MAX_DIMS:
        raise ValueError(f"a tensor in a list has at most {_MAX_DIMS} dims")
    dtype = dtypes.BY_NAME[record["dtype"]]
    return torch.empty_strided(record["shape"], record["stride"], dtype=dtype, device="meta")


def encode(request: Request, operands: Operands, outputs: Results) -> dict[str, Any]:
    """Options that have their defaults are left out."""
    call = {
        name: dtypes.name(value) if name in _DTYPE_FIELDS else value
        for name, value in request._asdict().items()
        if name not in Request._field_defaults or value != Request._field_defaults[name]
    }
    tensors: dict[str, list[dict[str, Any]]] = {}
    for role, tensor in with_roles(operands) + [("outputs", output) for output in outputs]:
        tensors.setdefault(_STORED_ROLES.get(role, role), []).append(_tensor_record(tensor))
    return {"call": call, "tensors": tensors}


def decode(record: dict[str, Any]) -> tuple[Request, Operands, Results]:
    """The tensors are on the meta device."""
    call = record["call"] | {"dims": tuple(record["call"]["dims"])}
    call |= {name: dtypes.BY_NAME[call[name]] for name in _DTYPE_FIELDS if name in call}
    roles = {stored: role for role, stored in _STORED_ROLES.items()}
    tensors = {
        roles.get(role, role): tuple(map(_meta_tensor, records))
        for role, records in record["tensors"].items()
    }
    if call.pop("empty", "nan") != "nan":  # lists of version 1 have this scalar among the options
        tensors["scalars"] = (torch.empty((), dtype=torch.float64, device="meta"),)
    outputs = tensors.pop("outputs", ())
    fields: Any = {
        role: found if role in PLURAL_ROLES else found[0] for role, found in tensors.items()
    }
    return Request(**call), Operands(**fields), outputs
