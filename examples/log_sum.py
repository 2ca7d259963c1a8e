"""`logcumsumexp` as an operator of your own, with the built-in's speed, bits and gradient."""

import math

import torch

import gpuscan


def lift(x):
    """(peak, rest) stands for exp(peak) * (1 + rest). The peak is only a scale, so it is detached.

    The rest is expm1(x - peak): exactly 0, even for an infinite x, but with x's derivatives.
    """
    return x.detach(), torch.where(x == -math.inf, 0, gpuscan.with_gradient_of(0.0, x).expm1())


def combine(a, b):
    a_peak, b_peak = a[0].detach(), b[0].detach()
    a_leads = a_peak >= b_peak
    weight = gpuscan.quick_exp(-torch.where(a_peak == b_peak, 0, abs(a_peak - b_peak)))
    rest = torch.where(a_leads, a[1], b[1]) + (1 + torch.where(a_leads, b[1], a[1])) * weight
    return torch.where(a_leads, a_peak, b_peak), rest


def finish(state):
    return state[0].detach() + gpuscan.quick_log1p(state[1])


LOG_SUM = gpuscan.Operator(combine, (-math.inf, -1), lift=lift, finish=finish)

if __name__ == "__main__":
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = (1000 + 10 * torch.randn(10_000, device=device)).requires_grad_()
    results = gpuscan.scan(x, LOG_SUM), gpuscan.logcumsumexp(x)
    ours, built_in = ((y, *torch.autograd.grad(y.sum(), x)) for y in results)
    torch.testing.assert_close(ours, built_in, rtol=0, atol=0)
    error = (results[0] - x.double().logcumsumexp(0)).abs().max()
    print(f"the built-in's bits, forward and backward; at most {error:.1e} from float64")
