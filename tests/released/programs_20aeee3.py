"""The programs that pin what 20aeee3 added. `programs.py` has those of the first release."""

import math

import torch

import gpuscan

from .programs import digest, noise

MATRICES = gpuscan.Operator(
    lambda p, q: (q[0] @ p[0], q[0] @ p[1] + q[1]),
    (torch.eye(2), torch.zeros(2)),
    finish=lambda state: state[1],
)
ABSORBED = gpuscan.Operator(
    lambda a, b: a * b, 1, lift=lambda x: 1 - x / 64, finish=lambda light, x: light * x
)
MAX_PLUS = gpuscan.Operator(lambda a, b: (a[:, :, None] + b).amax(1), torch.eye(2).log())
# Each of the functions that round alike on every device.
EXACT_FUNCTIONS = gpuscan.Operator(
    torch.maximum,
    -math.inf,
    lift=lambda x, y: x,
    finish=lambda peak, x, y: (
        torch.lerp(x, y, 0.25) + torch.lerp(x, peak, 0.9),
        x.clamp(-0.5, 0.5) / y.abs().sqrt() + x.relu() * y.sign() + x**2 - y**3,
        (9 * x).floor() + (9 * y).round() + x % y + x.fmod(y) + x // y + x.copysign(y),
        x.masked_fill(y > 0, 0.5) + torch.stack([x, y, peak]).mean() + y.reciprocal(),
    ),
)
DOUBLING = """
extern "C" void scale(gpuscan::Tensor<const {{ dtype }}, 2> x, gpuscan::Tensor<{{ dtype }}, 2> y) {
  for (long i = 0; i < x.shape[0]; ++i)
    for (long j = 0; j < x.shape[1]; ++j) y(i, j) = FACTOR * x(i, j);
}"""


def forward_calls(device):
    """By name, calls whose results have the same bits on every device."""
    line, box = noise(70_001).float().to(device), noise(5, 300, 24, salt=1).float().to(device)
    gates, flags = 1 - box.abs() / 64, box > 0.9
    offsets = torch.tensor([0, 1, 130, 130, 300], device=device)
    matrices, vectors = box.view(30, 300, 2, 2) / 2, box.view(60, 300, 2)[:30]
    jagged = torch.nested.nested_tensor_from_jagged(box[0], offsets)
    return {
        "var": lambda: gpuscan.var(line + 100),
        "var_mean": lambda: gpuscan.var_mean(box, 1, correction=0, mask=~flags),
        "cdf": lambda: gpuscan.cdf(line.abs()),
        "cdf, bfloat16": lambda: gpuscan.cdf(gates.bfloat16(), 1, mask=~flags),
        "sum, weights": lambda: gpuscan.sum(box, 1, weights=gates),
        "mean, weights": lambda: gpuscan.mean(box, 1, weights=gates, offsets=offsets, empty=2),
        "amax, empty": lambda: gpuscan.amax(box, 1, offsets=offsets, empty=0),
        "carry": lambda: gpuscan.cumsum(box, 1, carry=box[:, 0], return_carry=True),
        "carry, segments": lambda: gpuscan.linear_recurrence(
            gates, box, 1, offsets=offsets, resets=flags, carry=box[:, 0], return_carry=True
        ),
        "complex": lambda: gpuscan.linear_recurrence(torch.complex(box, box) / 2, box, 1),
        "jagged": lambda: (gpuscan.cumsum(jagged, 1).values(), gpuscan.sum(jagged, 1)),
        "matrices": lambda: gpuscan.scan((matrices, vectors), MATRICES, 1),
        "max-plus": lambda: gpuscan.reduce(matrices, MAX_PLUS, 1),
        "lift and finish": lambda: gpuscan.scan(box, ABSORBED, 1, exclusive=True),
        "functions": lambda: gpuscan.scan((box, box.flip(0) / 2), EXACT_FUNCTIONS, 1),
    }


def _doubling():
    return gpuscan.jit.load(DOUBLING, gpuscan.jit.Options(["-DFACTOR=2"]), dtype=torch.float32)


def job():
    """Its kernels, those of its gradients too, are in the warm-up list."""
    x = noise(4, 20).float().requires_grad_()
    y, carry = gpuscan.linear_recurrence(0.5, x, resets=x > 0.8, carry=1.0, return_carry=True)
    variance, mean = gpuscan.var_mean(y, 1)
    light = gpuscan.scan(x, ABSORBED)
    shares = gpuscan.softmax(gpuscan.logcumsumexp(light), mask=x > -0.9)
    (shares.square().sum() + (variance * mean * carry).sum()).backward()
    doubled = torch.empty(4, 20)
    _doubling().scale(x.detach(), doubled)
    return digest((y, carry, variance, mean, light, gpuscan.cdf(doubled.abs())))


def stored_objects():
    return {
        "operator": MATRICES,
        "operator with lift": ABSORBED,
        "module": _doubling(),
        "torch operator": _doubling().scale.as_op("released::double", torch.empty_like),
        "options": gpuscan.jit.Options(["-O3"], ["-lm"], "sm_90a"),
    }


def use(objects):
    x, doubled = noise(4, 20).float(), torch.empty(4, 20)
    objects["module"].scale(x, doubled)
    states = gpuscan.scan((x.view(20, 2, 2), x.view(40, 2)[:20]), objects["operator"], 0)
    light = gpuscan.scan(x, objects["operator with lift"])
    return digest((doubled, objects["torch operator"](x), states, light))


class Model(torch.nn.Module):
    def forward(self, x):
        offsets = torch.arange(5) * 5
        return (
            *gpuscan.cumsum(x, 1, carry=x[:, 0], return_carry=True),
            *gpuscan.scan(x, ABSORBED, offsets=offsets, carry=x[:, 1], return_carry=True),
            gpuscan.scan((x.view(20, 2, 2), x.view(40, 2)[:20]), MATRICES, 0),
            *gpuscan.var_mean(x, 1),
            gpuscan.cdf(x.abs()),
        )


def packed_job():
    """The release ran it under GPUSCAN_RECORD, to write kernels-carry.txt."""
    x, offsets = torch.ones(3, requires_grad=True), torch.tensor([0, 2, 3])
    y, carry = gpuscan.cumsum(x, offsets=offsets, carry=5.0, return_carry=True)
    torch.autograd.backward((y, carry), (torch.ones(3), torch.ones(())))
    return f"{y.tolist()} {x.grad.tolist()}"


def attention_job():
    """The release ran it under GPUSCAN_RECORD, to write kernels-segments.txt."""
    x, offsets = torch.zeros(3, requires_grad=True), torch.tensor([0, 2, 3])
    weights = gpuscan.softmax(x, offsets=offsets)
    without_gradient = gpuscan.softmax(x.detach(), offsets=offsets)
    totals = gpuscan.logsumexp(x, offsets=offsets)
    torch.autograd.backward((weights, totals), (torch.arange(3.0), torch.ones(2)))
    return f"{without_gradient.tolist()} {x.grad.round(decimals=4).tolist()}"
