"""Generalised advantage estimation with episode ends, beside the loop it replaces."""

import torch

import gpuscan

device = "cuda" if torch.cuda.is_available() else "cpu"
steps, environments, gamma, smoothing = 512, 64, 0.99, 0.95
rewards = torch.randn(steps, environments, device=device)
values = torch.randn(steps + 1, environments, device=device)
done = torch.rand(steps, environments, device=device) < 0.02
errors = rewards + gamma * values[1:] * ~done - values[:-1]

advantages = gpuscan.linear_recurrence(gamma * smoothing, errors, 0, reverse=True, resets=done)

by_loop, running = torch.empty_like(errors), torch.zeros(environments, device=device)
for t in reversed(range(steps)):
    by_loop[t] = running = errors[t] + gamma * smoothing * running * ~done[t]

torch.testing.assert_close(advantages, by_loop, rtol=1e-4, atol=1e-4)
print("largest difference from the loop:", (advantages - by_loop).abs().max().item())
