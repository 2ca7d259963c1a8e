"""The three main jobs. The first run builds their kernels; later runs load them from the cache."""

import torch

import gpuscan

device = "cuda" if torch.cuda.is_available() else "cpu"
print("device:", device)

x = torch.arange(1.0, 9.0, device=device)
print("cumsum:", gpuscan.cumsum(x).tolist())
print("sum:", gpuscan.sum(x).item())

# This mask is compiled into the kernel, and what it drops is never read.
mask = gpuscan.StaticMask.from_lengths([8, 12, 10, 18], width=20)
print("masked sum:", gpuscan.masked_sum(torch.ones(4, 20, device=device), mask).int().tolist())

rows = torch.rand(8, 100_000, device=device)
alone, batched = gpuscan.cumsum(rows[3]), gpuscan.cumsum(rows)[3]
print("same bits alone and in a batch:", torch.equal(alone, batched))
