"""`torch.profiler` shows each call by name, and the kernels that it launched."""

import torch

import gpuscan

PRODUCT = gpuscan.Operator(torch.mul, 1)
TEMPLATE = """
{{ "__global__" if cuda }} void work(float* y) { *y = 1; }
extern "C" void fill(const float* x, float* y) { work{{ "<<<1, 1>>>" if cuda }}(y); }
"""


def test_events_name_the_function_and_own_its_kernels(device):
    x = torch.ones(7, device=device)
    leaf, flags = x.clone().requires_grad_(), x > 0
    fill = gpuscan.jit.load(TEMPLATE, cuda=device == "cuda").fill
    op = fill.as_op("tests::fill", torch.empty_like)
    calls = {
        "gpuscan::cumsum": lambda: gpuscan.cumsum(x),
        "gpuscan::cumsum_backward": lambda: torch.autograd.grad(gpuscan.cumsum(leaf), leaf, x),
        "gpuscan::linear_recurrence": lambda: gpuscan.linear_recurrence(x, x, resets=x, carry=1),
        "gpuscan::scan": lambda: gpuscan.scan(x, PRODUCT),
        "gpuscan::mean": lambda: gpuscan.mean(x, weights=x),
        "gpuscan::masked_sum": lambda: gpuscan.masked_sum(x, flags),
        "gpuscan::softmax": lambda: gpuscan.softmax(x),
        "gpuscan::cdf": lambda: gpuscan.cdf(x),
        "gpuscan::jit.fill": lambda: fill(x, x),
        "tests::fill": lambda: op(x),
    }
    for name, call in calls.items():
        call(), call()  # from now on it is the native path's
        with torch.profiler.profile() as profile:
            call()
            if device == "cuda":
                torch.cuda.synchronize()
        (event,) = [event for event in profile.events() if event.name == name]
        assert device == "cpu" or event.device_time_total > 0, name
