"""An entry for GPU MODE's `prefixsum` problem."""

import torch

import gpuscan


def custom_kernel(data: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    input, output = data
    return gpuscan.cumsum(input, 0, out=output)
