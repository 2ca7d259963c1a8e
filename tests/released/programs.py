"""Programs that use only the public interface. A release runs them once, and the tests for ever."""

import hashlib
import importlib
import inspect
import math

import torch

import gpuscan

PUBLIC_MODULES = ["distributed", "jit", "library", "nn", "reductions", "scans", "timing"]
AFFINE = gpuscan.Operator(("a0 * b0", "a1 * b0 + b1"), (1, 0))
RAGGED = gpuscan.StaticMask.from_lengths([8, 12, 10, 18], width=20)


def noise(*shape, salt=0):
    """Numbers in (-1, 1) from integer arithmetic, so that no version of torch changes them."""
    n = torch.arange(math.prod(shape)) + 7919 * salt
    for _ in range(3):
        n = (n * n + 48271 * n + 11) % (2**31 - 1)
    return (n.double() / 2**30 - 1).view(shape)


def forward_calls(device):
    """By name, calls whose results have the same bits on every device."""
    line, box = noise(70_001).float().to(device), noise(5, 300, 24, salt=1).float().to(device)
    gates, flags = 1 - box.abs() / 64, box > 0.9
    offsets = torch.tensor([0, 1, 130, 130, 300], device=device)
    zeros = torch.where(box > 0, 0.0, -0.0)
    return {
        "cumsum": lambda: gpuscan.cumsum(line),
        "cumsum, bfloat16": lambda: gpuscan.cumsum(line.bfloat16()),
        "cumsum, float16 in float64": lambda: gpuscan.cumsum(line.half(), accumulate=torch.float64),
        "cumsum, int8": lambda: gpuscan.cumsum((line * 100).to(torch.int8), dtype=torch.int8),
        "cumsum, options": lambda: gpuscan.cumsum(
            box, 1, reverse=True, exclusive=True, initial=0.1, mask=~flags
        ),
        "cumsum, segments": lambda: gpuscan.cumsum(box, 1, offsets=offsets, resets=flags),
        "cumsum, signed zeros": lambda: gpuscan.cumsum(zeros, 1, resets=box > 0),
        "cumprod": lambda: gpuscan.cumprod(gates, 1, include_initial=True, initial=box[:, 0]),
        "cummax": lambda: gpuscan.cummax((box * 9).round(), 1),
        "recurrence": lambda: gpuscan.linear_recurrence(gates, box, 1),
        "recurrence, number": lambda: gpuscan.linear_recurrence(0.999, line.bfloat16(), initial=2),
        "recurrence, resets": lambda: gpuscan.linear_recurrence(box, zeros, 2, resets=box > 0),
        "scan": lambda: gpuscan.scan((gates.double(), box.double()), AFFINE, 1),
        "sum": lambda: gpuscan.sum(line),
        "sum, transposed": lambda: gpuscan.sum(box.permute(2, 0, 1), (0, 2)),
        "prod": lambda: gpuscan.prod(gates, 1, offsets=offsets),
        "mean": lambda: gpuscan.mean(box, 1, mask=flags, offsets=offsets, empty=0.1),
        "amin, signed zeros": lambda: gpuscan.amin(zeros, 2),
        "argmax": lambda: gpuscan.argmax((box * 9).round(), 1),
        "masked_sum": lambda: gpuscan.masked_sum(box[0, :4, :20], RAGGED),
    }


def digest(results):
    found = hashlib.sha256()
    for each in (results,) if torch.is_tensor(results) else results:
        found.update(f"{each.dtype} {tuple(each.shape)}".encode())
        found.update(bytes(each.cpu().flatten().view(torch.uint8).tolist()))
    return found.hexdigest()[:32]


def job():
    """Its kernels are in the warm-up list."""
    x = noise(4, 20).float().requires_grad_()
    gates = gpuscan.linear_recurrence(0.5, x, initial=1)
    gpuscan.masked_sum(gates, RAGGED).sum().backward()
    means = gpuscan.mean(x.detach(), 1, mask=x > 0, empty=0)
    parity = gpuscan.scan((x * 9).int(), gpuscan.Operator("a ^ b", 0), 0)
    columns = gpuscan.cumsum(parity, out=torch.empty(20, 4).T)
    own = gpuscan.jit.load('extern "C" int answer() { return 42; }')
    return digest((means, columns, torch.tensor(own.answer())))


def stored_objects():
    return {
        "static module": gpuscan.nn.MaskedSum(RAGGED, dim=1),
        "buffer module": gpuscan.nn.MaskedSum(RAGGED.to_tensor()),
        "mask": RAGGED,
        "operator": AFFINE,
        "config": gpuscan.Config("persistent", 1024, 4),
    }


def use(objects):
    x = noise(4, 20).float()
    scanned = gpuscan.scan(
        (x, x), objects["operator"], mask=objects["mask"], config=objects["config"]
    )
    return digest((objects["static module"](x), objects["buffer module"](x), *scanned))


class Model(torch.nn.Module):
    def forward(self, x):
        return (
            gpuscan.cumsum(x, 1),
            gpuscan.linear_recurrence(0.5, x, initial=1, mask=RAGGED),
            gpuscan.mean(x, 0, mask=x > 0.5, empty=7),
            *gpuscan.scan((x, x), AFFINE, config=gpuscan.Config(warps=2)),
        )


def _parameters(function):
    return [
        [
            each.name,
            each.kind.name,
            "required" if each.default is each.empty else repr(each.default),
        ]
        for each in inspect.signature(function).parameters.values()
    ]


def interface():
    """Every public name, with its parameters if it has any."""
    found = {}

    def add(path, value):
        is_class = inspect.isclass(value)
        has_own_parameters = inspect.isfunction(value.__init__ if is_class else value)
        found[path] = _parameters(value) if has_own_parameters or inspect.ismethod(value) else None
        for name in vars(value) if is_class else ():
            if not name.startswith("_") and callable(getattr(value, name)):
                add(f"{path}.{name}", getattr(value, name))

    for name in gpuscan.__all__:
        add(name, getattr(gpuscan, name))
    for path in PUBLIC_MODULES:
        module = importlib.import_module(f"gpuscan.{path}")
        for name, value in vars(module).items():
            is_own = getattr(value, "__module__", None) == module.__name__ and name[0] != "_"
            if is_own or name in getattr(module, "__all__", ()):
                add(f"{path}.{name}", value)
    return found
