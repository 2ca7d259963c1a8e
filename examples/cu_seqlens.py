"""From sequence lengths to the boundaries that packed attention kernels take."""

import torch

import gpuscan

device = "cuda" if torch.cuda.is_available() else "cpu"
lengths = torch.tensor([3, 0, 2, 4], device=device)

cu_seqlens = gpuscan.cumsum(lengths, dtype=torch.int32, include_initial=True)
ones = torch.ones(9, dtype=torch.int64, device=device)
positions = gpuscan.cumsum(ones, offsets=cu_seqlens, exclusive=True)

assert positions.tolist() == [0, 1, 2, 0, 1, 0, 1, 2, 3]
print("cu_seqlens:", cu_seqlens.tolist())
print("position ids:", positions.tolist())
