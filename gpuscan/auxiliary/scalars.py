"""CPU scalars, for code that needs them on the device of the other tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from ..calls.request import Operands, is_cpu_scalar, map_operands


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Any other tensor is returned as it is."""
    if device.type == "cpu" or not is_cpu_scalar(tensor):
        return tensor
    # Multiply rather than copy, so that the CPU scalar is read at launch, with no sync.
    return torch.ones((), dtype=tensor.dtype, device=device) * tensor


def on_one_device(operands: Operands) -> Operands:
    device = operands.inputs[-1].device
    return map_operands(operands, lambda role, tensor: to_device(tensor, device))
