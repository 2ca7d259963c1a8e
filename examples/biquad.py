"""A differentiable low-pass biquad filter, as a recurrence of 2 x 2 matrices."""

import math

import torch

import gpuscan

RATE = 48_000
affine = gpuscan.Operator(
    lambda p, q: (q[0] @ p[0], q[0] @ p[1] + q[1]),
    identity=(torch.eye(2), torch.zeros(2)),
    finish=lambda state: state[1][0],
)


def low_pass(x: torch.Tensor, hertz: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The terms of y[t] = drive[t] - a1 y[t-1] - a2 y[t-2], for a Butterworth response."""
    angle = 2 * math.pi * hertz / RATE
    width = angle.sin() / math.sqrt(2)
    padded = torch.nn.functional.pad(x, (2, 0))
    taps = padded[2:] + 2 * padded[1:-1] + padded[:-2]
    terms = (taps * (1 - angle.cos()) / 2, -2 * angle.cos(), 1 - width)
    return tuple((term / (1 + width)).float() for term in terms)


def scanned(drive, a1, a2, accumulate=None) -> torch.Tensor:
    step = torch.stack([-a1, -a2, torch.ones_like(a1), torch.zeros_like(a1)]).view(2, 2)
    pushes = torch.stack([drive, torch.zeros_like(drive)], -1)
    return gpuscan.scan((step, pushes), affine, dim=0, accumulate=accumulate)


def looped(drive, a1, a2) -> torch.Tensor:
    y, a1, a2 = [0.0, 0.0], a1.item(), a2.item()
    for sample in drive.tolist():
        y.append(sample - a1 * y[-1] - a2 * y[-2])
    return torch.tensor(y[2:], device=drive.device)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
noise = torch.randn(RATE, device=device)
cutoff = torch.tensor(20.0, dtype=torch.float64, device=device, requires_grad=True)
terms = low_pass(noise, cutoff)
exact = looped(*terms)

# The poles of so low a filter lie very near 1, where products of float32 matrices lose them.
for accumulate in (torch.float32, torch.float64):
    y = scanned(*terms, accumulate)
    error = ((y - exact).norm() / exact.norm()).item()
    print(f"accumulate={accumulate}: relative error {error:.1e}")
assert error < 1e-6

y.square().mean().backward()
print(f"each hertz of cutoff lets through {cutoff.grad:.1e} more power")
assert cutoff.grad > 0
