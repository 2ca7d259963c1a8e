"""A gated linear RNN learns to recall the last marked value, under torch.compile."""

import torch

import gpuscan


class GatedRNN(torch.nn.Module):
    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.inward, self.outward = torch.nn.Linear(2, 2 * width), torch.nn.Linear(width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, candidate = self.inward(x).chunk(2, dim=-1)
        keep = gate.sigmoid()
        return self.outward(gpuscan.linear_recurrence(keep, (1 - keep) * candidate, 1))[..., 0]


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.compile(GatedRNN().to(device), fullgraph=True)
optimiser = torch.optim.Adam(model.parameters(), lr=0.1)

for step in range(201):
    values = torch.randn(32, 64, device=device)
    marked = torch.rand(32, 64, device=device) < 0.2
    target = gpuscan.cumsum(values, mask=marked, resets=marked)
    loss = (model(torch.stack([values, 2.0 * marked - 1], -1)) - target).square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

assert loss < 0.05
