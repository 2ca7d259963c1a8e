"""Mixture-of-experts routing: each token's slot in its expert's buffer."""

import torch

import gpuscan

device = "cuda" if torch.cuda.is_available() else "cpu"
tokens, experts, capacity = 4096, 16, 270
choice = torch.randint(experts, (tokens,), device=device)
groups = gpuscan.Groups(choice, experts)

# A token's slot is the number of earlier tokens that chose its expert. No one-hot matrix is needed.
ones = torch.ones_like(choice)
slot = gpuscan.cumsum(ones, exclusive=True, groups=groups)
load = gpuscan.sum(ones, groups=groups)

assert slot[choice == 0].tolist() == list(range(load[0]))
print("tokens over capacity:", int((slot >= capacity).sum()))
