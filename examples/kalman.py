"""A Kalman filter and smoother in 3 dims as two scans, beside the loops that they replace.

The model is x[t] = F x[t-1] + noise of covariance Q, seen as y[t] = H x[t] + noise of covariance R.
The operators are those of Särkkä and García-Fernández, "Temporal Parallelization of Bayesian
Smoothers" (2021).
"""

from collections import namedtuple

import torch
from torch.linalg import solve

import gpuscan

# Given the x before a range of steps, the x after it has mean A x + b and covariance C. What the
# range's observations say of the x before it has information vector eta and information matrix J.
Steps = namedtuple("Steps", "A b C eta J")
# Given the x after a range of steps, the x at its start has mean E x + g and covariance L.
StepsBack = namedtuple("StepsBack", "E g L")
EYE, ZEROS = torch.eye(3), torch.zeros(3, 3)


def one_step(F, Q, H, R, y):
    weighted = solve(H @ Q @ H.T + R, H).T
    rest = torch.eye(3) - Q @ weighted @ H
    return Steps(rest @ F, Q @ weighted @ y, rest @ Q, F.T @ weighted @ y, F.T @ weighted @ H @ F)


def join(p, q):
    inverse = torch.linalg.inv(torch.eye(3) + p.C @ q.J)
    forward, backward = q.A @ inverse, (inverse @ p.A).T
    return Steps(
        A=forward @ p.A,
        b=forward @ (p.b + p.C @ q.eta) + q.b,
        C=forward @ p.C @ q.A.T + q.C,
        eta=backward @ (q.eta - q.J @ p.b) + p.eta,
        J=backward @ q.J @ p.A + p.J,
    )


def one_step_back(F, Q, mean, covariance):
    gain = solve(F @ covariance @ F.T + Q, F @ covariance).T
    return StepsBack(gain, mean - gain @ F @ mean, covariance - gain @ F @ covariance)


FILTER = gpuscan.Operator(
    join,
    Steps(EYE, ZEROS[0], ZEROS, ZEROS[0], ZEROS),
    lift=one_step,
    finish=lambda steps: (steps.b, steps.C),
    shapes=((3, 3), (3, 3), (2, 3), (2, 2), (2,)),
)
SMOOTHER = gpuscan.Operator(
    lambda p, q: StepsBack(q.E @ p.E, q.E @ p.g + q.g, q.E @ p.L @ q.E.T + q.L),
    StepsBack(EYE, ZEROS[0], ZEROS),
    lift=one_step_back,
    finish=lambda steps: (steps.g, steps.L),
    shapes=((3, 3), (3, 3), (3,), (3, 3)),
)


def scanned(F, Q, H, R, y, mean, covariance):
    """Time is dim 0 of y. The model's matrices broadcast along it."""
    prior = Steps(0, mean, covariance, 0, 0)
    means, covariances = gpuscan.scan((F, Q, H, R, y), FILTER, 0, initial=prior)
    last = StepsBack(0, means[-1], covariances[-1])
    inputs = F, Q, means[:-1], covariances[:-1]
    return gpuscan.scan(inputs, SMOOTHER, 0, reverse=True, initial=last, include_initial=True)


def looped(F, Q, H, R, y, mean, covariance):
    filtered = []
    for observed in y:
        mean, covariance = F @ mean, F @ covariance @ F.T + Q
        gain = solve(H @ covariance @ H.T + R, H @ covariance).T
        mean, covariance = mean + gain @ (observed - H @ mean), covariance - gain @ H @ covariance
        filtered.append((mean, covariance))
    smoothed = [filtered.pop()]
    for mean, covariance in reversed(filtered):
        predicted = F @ covariance @ F.T + Q
        gain, (later, spread) = solve(predicted, F @ covariance).T, smoothed[-1]
        mean = mean + gain @ (later - F @ mean)
        smoothed.append((mean, covariance + gain @ (spread - predicted) @ gain.T))
    return tuple(torch.stack(steps[::-1]) for steps in zip(*smoothed))


if __name__ == "__main__":
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # Position, velocity and acceleration, of which the first and the last are measured.
    F = torch.tensor([[1, 0.1, 0.005], [0, 1, 0.1], [0, 0, 0.9]], device=device, requires_grad=True)
    H, eye = torch.tensor([[1.0, 0, 0], [0, 0, 1]], device=device), EYE.to(device)
    noise = torch.tensor([0.01, 0.02, 0.1, 0.25, 0.5], device=device, requires_grad=True)
    time = 0.1 * torch.arange(200, device=device)
    y = torch.stack([time.sin(), -time.sin()], 1) + 0.5 * torch.randn(200, 2, device=device)

    def run(smooth):
        means, covariances = smooth(F, noise[:3].diag(), H, noise[3:].diag(), y, 0 * eye[0], eye)
        error = (means[:, 0] - time.sin()).square().mean()
        return error, means, covariances, *torch.autograd.grad(error, (F, noise))

    found = run(scanned)
    torch.testing.assert_close(found, run(looped), rtol=1e-3, atol=1e-4)
    print(
        f"error {found[0]:.4f}, from 0.25; its gradient in the noise levels: {found[-1].tolist()}"
    )
