"""A linear recurrent unit with complex poles learns to be a delay line."""

import torch

import gpuscan

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
decay = torch.full((16,), -2.0, device=device, requires_grad=True)
angle = torch.linspace(0.1, 3.0, 16, device=device, requires_grad=True)
readout = torch.zeros(16, dtype=torch.complex64, device=device, requires_grad=True)


def poles() -> torch.Tensor:
    return torch.polar((-decay.exp()).exp(), angle)


def scanned(x: torch.Tensor) -> torch.Tensor:
    return gpuscan.linear_recurrence(poles(), x[..., None], dim=1)


def looped(x: torch.Tensor) -> torch.Tensor:
    h, states = 0, []
    for step in x.unbind(1):
        h = poles() * h + step[:, None]
        states.append(h)
    return torch.stack(states, 1)


optimiser = torch.optim.Adam([decay, angle, readout], lr=0.02)
for step in range(201):
    x = torch.randn(16, 64, device=device)
    delayed = torch.nn.functional.pad(x, (5, -5))
    loss = ((scanned(x) @ readout).real - delayed).square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

assert loss < 0.02
torch.testing.assert_close(scanned(x), looped(x), rtol=1e-4, atol=1e-4)
