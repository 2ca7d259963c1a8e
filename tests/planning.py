"""Planning without data or a GPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpuscan import library
from gpuscan.backends.cpu.backend import CpuBackend
from gpuscan.backends.cuda import cards
from gpuscan.backends.cuda.backend import CudaBackend
from gpuscan.caches import CACHES
from gpuscan.calls.request import replace
from gpuscan.warmup import catalog


def cuda(arch, name=None):
    return CudaBackend(cards.from_data_sheet(arch, name))


CPU, H100 = CpuBackend(), cuda(90, "NVIDIA H100 80GB HBM3")


def best_plans(backend, request, operands):
    """One for each kernel that the call runs, at best."""
    plan = backend.plan(request, operands)
    return backend.chained_plans(plan, operands) or [plan]


def planned(name, dtype=torch.float32, shape=(2**26,), gpu=H100, dim=0, extras=(), **fields):
    """The first plan of `gpuscan.<name>`. `extras` may name "resets" and "offsets"."""
    request, operands = catalog.call(name, dtype, shape, dim)
    tensors = {
        "resets": operands.inputs[0].bool(),
        "offsets": torch.empty(9, dtype=torch.int64, device="meta"),
    }
    operands = operands._replace(**{name: tensors[name] for name in extras})
    return best_plans(gpu, replace(request, **fields), operands)[0]


def kernel(*arguments, **options):
    return planned(*arguments, **options).kernel


def variants_that_ran():
    """Since the plans were last forgotten."""
    launches = [runner for runner in CACHES.runners.values() if hasattr(runner, "plan")]
    return [launch.plan.kernel.variant for launch in launches]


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
