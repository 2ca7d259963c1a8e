"""An entry for GPU MODE's `vectorsum` problem, whose reference adds in float64."""

import torch

import gpuscan


def custom_kernel(data: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    input, output = data
    return gpuscan.sum(input, out=output.view(()), accumulate=torch.float64)
