"""A differentiable sum from a CUDA template, with its block size tuned for this GPU."""

from pathlib import Path

import torch

import gpuscan

TEMPLATE, BLOCKS = Path(__file__).with_name("warp_sum.cu.j2"), 1024


def outputs(x, n):
    return x.new_empty(BLOCKS), x.new_empty(())


def backward(parts_grad, grad, x, n):
    return grad.expand(x.shape), None  # only the total is used


class WarpSum(torch.nn.Module):
    def __init__(self, typical: torch.Tensor):
        super().__init__()
        n, room = typical.numel(), outputs(typical, None)
        self.tuned = gpuscan.jit.tune(
            TEMPLATE,
            {"block_size": [64, 128, 256, 512, 1024]},
            lambda module: module.sum(typical, n, *room),
            key=f"{n} elements",
        )
        name = f"examples::warp_sum_{self.tuned.parameters['block_size']}"
        self.op = self.tuned.module.sum.as_op(name, outputs, backward)

    def forward(self, x):
        return self.op(x, x.numel())[1]


if torch.cuda.is_available():
    x = torch.rand(2**24 + 3, device="cuda", requires_grad=True)
    model = WarpSum(x.detach())
    total = torch.compile(model, fullgraph=True)(x)
    total.backward()
    torch.testing.assert_close(total, x.double().sum().float())
    assert (x.grad == 1).all()
    print(f"{model.tuned.parameters} won, in {model.tuned.microseconds:.1f} µs")
else:
    module = gpuscan.jit.load(TEMPLATE, gpuscan.jit.Options(arch="sm_90"), block_size=256)
    print("There is no GPU, so this is only compiled:", module.sum, module.resources)
