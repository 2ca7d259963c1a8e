"""A differentiable sum under a hardcoded mask, from one template for the GPU and the CPU."""

from pathlib import Path

import torch

import gpuscan

TEMPLATE = Path(__file__).with_name("hardcoded_mask.j2")


class HardcodedSum(torch.nn.Module):
    def __init__(self, mask: list[int], device: str):
        super().__init__()
        module = gpuscan.jit.load(TEMPLATE, mask=mask, dtype=torch.float32, cuda=device == "cuda")
        keep = torch.tensor(mask, device=device).bool()
        self.op = module.masked_sum.as_op(
            f"examples::sum_{''.join(map(str, mask))}_{device}",  # a name for each kernel
            outputs=lambda x: x.new_empty(x.shape[0]),
            backward=lambda grad, x: torch.where(keep, grad[:, None], 0),
        )

    def forward(self, x):
        return self.op(x)


device = "cuda" if torch.cuda.is_available() else "cpu"
model = HardcodedSum([1, 0, 1, 1], device)
x = torch.tensor([[1, torch.nan, 2, 3], [4, torch.nan, 5, 6]], device=device, requires_grad=True)
sums = model(x)
sums.sum().backward()

assert sums.tolist() == [6, 15] and x.grad.tolist() == [[1, 0, 1, 1]] * 2
print("sums:", sums.tolist(), "gradient:", x.grad.tolist())
