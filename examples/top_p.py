"""Top-p sampling: draw from the fewest most likely tokens whose probabilities reach p."""

import torch

import gpuscan

device = "cuda" if torch.cuda.is_available() else "cpu"
p = 0.9
probabilities = (4 * torch.randn(8, 50257, device=device)).softmax(-1)

ranked, tokens = probabilities.sort(descending=True)
# Exclusive, so the token that crosses p stays in. float64 keeps the sums from stepping down.
before = gpuscan.cumsum(ranked, exclusive=True, accumulate=torch.float64)
nucleus = before < p
sample = tokens.gather(-1, torch.multinomial(ranked * nucleus, 1))

assert (gpuscan.sum(ranked, -1, mask=nucleus) >= p - 1e-6).all()
print("nucleus sizes:", gpuscan.sum(nucleus, -1).tolist())
print("tokens:", sample.flatten().tolist())
