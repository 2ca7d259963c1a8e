"""A graph attention layer on an unsorted list of edges."""

import torch
from torch import Tensor, nn

import gpuscan


class GraphAttention(nn.Module):
    def __init__(self, features: int, heads: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(features, heads * width, bias=False)
        self.of_source, self.of_target = (nn.Parameter(torch.randn(heads, width)) for _ in "st")

    def forward(self, x: Tensor, source: Tensor, target: Tensor, edges: gpuscan.Groups) -> Tensor:
        h = self.project(x).unflatten(1, self.of_source.shape)
        scores = (h * self.of_source).sum(-1)[source] + (h * self.of_target).sum(-1)[target]
        attention = gpuscan.softmax(nn.functional.leaky_relu(scores, 0.2), 0, groups=edges)
        return gpuscan.sum(h[source], 0, weights=attention[..., None], groups=edges).flatten(1)


device = "cuda" if torch.cuda.is_available() else "cpu"
nodes = 500
source, target = torch.randint(nodes, (2, 8000), device=device)
edges = gpuscan.Groups(target, nodes)  # sorted once, for every layer and every step

layer, x = GraphAttention(16, heads=4, width=8).to(device), torch.randn(nodes, 16, device=device)
y = layer(x, source, target, edges)
y.square().mean().backward()

# A node's weights add up to 1, so where all nodes are alike, one with any edges keeps its features.
alike = torch.ones_like(x)
torch.testing.assert_close(
    layer(alike, source, target, edges)[target], layer.project(alike)[target]
)
assert torch.equal(y, layer(x, source, target, edges))
print(
    "output:", tuple(y.shape), "gradient norm:", round(layer.project.weight.grad.norm().item(), 3)
)
