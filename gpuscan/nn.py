"""`torch.nn` modules."""

from __future__ import annotations

from typing import Any

import torch

from .masks import StaticMask
from .reductions import masked_sum
from .routing.arguments import Dims


class MaskedSum(torch.nn.Module):
    """`masked_sum` with a fixed mask.

    A `StaticMask`, or nested lists, is compiled into the kernel. A tensor becomes a buffer.

    >>> gpuscan.nn.MaskedSum([1, 0, 0, 1])(torch.tensor([1.0, 2.0, 3.0, 4.0])).item()
    5.0
    """

    mask: torch.Tensor | StaticMask

    def __init__(self, mask: torch.Tensor | StaticMask | list[Any], dim: Dims = 0) -> None:
        super().__init__()
        if isinstance(mask, torch.Tensor):
            self.register_buffer("mask", mask.detach())
        else:
            self.mask = mask if isinstance(mask, StaticMask) else StaticMask(mask)
        self.dim = dim

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return masked_sum(input, self.mask, self.dim)

    def extra_repr(self) -> str:
        return f"mask_shape={tuple(self.mask.shape)}, dim={self.dim}"
