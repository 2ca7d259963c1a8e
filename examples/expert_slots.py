"""Mixture-of-experts routing: each token's slot in its expert's buffer."""

import torch

import gpuscan

device = "cuda" if torch.cuda.is_available() else "cpu"
tokens, experts, capacity = 4096, 16, 270
choice = torch.randint(experts, (tokens, 1), device=device)
routed = choice == torch.arange(experts, device=device)

# The cast from bool happens in the kernel's load: there is no widened copy.
earlier = gpuscan.cumsum(routed, 0, dtype=torch.int32, exclusive=True)
slot = earlier.gather(1, choice)

assert slot[choice == 0].tolist() == list(range(int(routed[:, 0].sum())))
print("tokens over capacity:", int((slot >= capacity).sum()))
