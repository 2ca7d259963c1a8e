"""The planner without data or a GPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpuscan import library
from gpuscan.backends.stages import routes
from gpuscan.calls.problem import describe


def ways(request, operands, card):
    return routes(describe(request, operands), operands, (), card)


def best_route(request, operands, card):
    return ways(request, operands, card)[0]


def calls_made(work):
    """Each call that `work` makes on meta tensors, those of derivatives too."""
    calls = []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.gpuscan.run.default:
                calls.append(library._call(*args))
            return func(*args, **kwargs or {})

    with Listing():
        work()
    return calls
