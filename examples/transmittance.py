"""Volume rendering along packed rays of different lengths, with gradients."""

import torch

import gpuscan

device = "cuda" if torch.cuda.is_available() else "cpu"
samples_per_ray = torch.randint(64, (1000,), device=device)
rays = gpuscan.cumsum(samples_per_ray, include_initial=True)
alpha = (torch.rand(int(rays[-1]), device=device) / 10).requires_grad_()
colour = torch.rand(len(alpha), 3, device=device)

transmittance = gpuscan.cumprod(1 - alpha, exclusive=True, offsets=rays)
weights = transmittance * alpha
pixels = gpuscan.sum(weights[:, None] * colour, 0, offsets=rays)
(gradient,) = torch.autograd.grad(pixels.square().mean(), alpha)

# Light is either absorbed or gets through.
through = gpuscan.prod(1 - alpha, offsets=rays)
torch.testing.assert_close(gpuscan.sum(weights, offsets=rays), 1 - through)
print("pixels:", tuple(pixels.shape), "gradient norm:", gradient.norm().item())
