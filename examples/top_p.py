"""Top-p sampling: draw from the fewest most likely tokens whose probabilities reach p."""

import torch

import gpuscan

device = "cuda" if torch.cuda.is_available() else "cpu"
p = 0.9
probabilities = (4 * torch.randn(8, 50257, device=device)).softmax(-1)

ranked, tokens = probabilities.sort(descending=True)
# A cdf never steps down, so it can be searched, and the search never finds a token of weight zero.
so_far = gpuscan.cdf(ranked)
last = torch.searchsorted(so_far, so_far.new_full((8, 1), p))  # the token that crosses p stays in
mass = so_far.gather(-1, last)
drawn = torch.searchsorted(so_far, torch.rand_like(mass) * mass, right=True)
sample = tokens.gather(-1, drawn)

nucleus = torch.arange(50257, device=device) <= last
assert (drawn <= last).all() and (gpuscan.sum(ranked, -1, mask=nucleus) >= p - 1e-5).all()
print("nucleus sizes:", (last.flatten() + 1).tolist())
print("tokens:", sample.flatten().tolist())
