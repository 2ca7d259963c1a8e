"""Your own template, through the same loader and cache. It needs a GPU."""

from pathlib import Path

import torch

import gpuscan

template = Path(__file__).with_name("polynomial.cu.j2")
kernel = gpuscan.jit.load(template, coefficients=[2, 0, -1], block_size=256)

x = torch.arange(5.0, device="cuda")
y = torch.empty_like(x)
kernel.polynomial(x, y, x.numel())  # on the current stream

assert torch.equal(y, 2 * x**2 - 1)
print(kernel.polynomial, y.tolist())
