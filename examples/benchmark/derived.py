"""What is timed of gradients, complex numbers and operators in Python."""

import dataclasses
import math
import runpy
from pathlib import Path

import torch
from cases import Case, like_torch, rand, segments

import gpuscan

SHAPE = (4096, 16384)
DTYPES = (torch.float32, torch.bfloat16)
# The least traffic in tensors of the input's size, the targets for each dtype, and the identity.
GRADIENTS = {
    "linear_recurrence": (8, (0.95, 0.90), None),
    "cumsum": (4, (0.95, 0.95), 0),
    "cumprod": (5, (0.75, 0.60), 1),
    "cummax": (5, (0.70, 0.55), -math.inf),
    "logcumsumexp": (5, (0.45, 0.30), -1e4),
    "amax": (3, (0.80, 0.70), -math.inf),
    "logsumexp": (3, (0.80, 0.70), -math.inf),
    "prod": (3, (0.55, 0.40), 1),
}
REDUCTIONS = ("amax", "logsumexp", "prod")
SEGMENTS = SHAPE[1] // 100
AFFINE = gpuscan.Operator(
    lambda p, q: (q[0] @ p[0], q[0] @ p[1] + q[1]),
    (torch.eye(2), torch.zeros(2)),
    finish=lambda state: state[1],
)


def _first(results):
    return results if torch.is_tensor(results) else results[0]


def _with_gradients(forward, inputs, grad):
    """The last input's gradient comes first, and is the one that is checked."""
    leaves = [input.detach().requires_grad_() for input in inputs]
    return torch.autograd.grad(_first(forward(*leaves)), leaves[::-1], grad)


def _in_torch(name: str, x, option: str | None, flags, offsets):
    function = getattr(torch, name)
    if option == "mask":
        x = torch.where(flags, x, GRADIENTS[name][2])
    if option in (None, "mask"):
        return function(x, 1)
    parts = [_first(function(segment, 1)) for segment in x.split(offsets.diff().tolist(), 1)]
    return torch.stack(parts, 1) if name in REDUCTIONS else torch.cat(parts, 1)


def _gradient(name: str, dtype: torch.dtype, option: str | None) -> Case:
    tensors, targets, _ = GRADIENTS[name]
    count = 1 + (name == "linear_recurrence")

    def make():
        inputs = [rand(*SHAPE, dtype=dtype) for _ in range(count)]
        if "prod" in name:
            inputs = [1 + (inputs[0] - 0.5) / 32]
        offsets = segments(SHAPE[1], SEGMENTS).unique()
        flags = rand(*SHAPE) < 0.9 if option == "mask" else offsets[:0].bool()
        if option == "resets":
            flags = torch.zeros(SHAPE, dtype=torch.bool, device="cuda")
            flags[:, offsets[:-1]] = True
        results = (len(offsets) - 1,) * (option == "offsets") if name in REDUCTIONS else SHAPE[1:]
        return *inputs, rand(SHAPE[0], *results, dtype=dtype), flags, offsets

    def ours(*given):
        *inputs, grad, flags, offsets = given
        options = {option: offsets if option == "offsets" else flags} if option else {}
        return _with_gradients(lambda *x: getattr(gpuscan, name)(*x, 1, **options), inputs, grad)

    def eager(x, grad, flags, offsets):
        return _with_gradients(lambda x: _in_torch(name, x, option, flags, offsets), [x], grad)[0]

    def one_step(adjoint, a, b, grad, flags, offsets):
        a = torch.where(flags, a, 1) if option == "mask" else a.clone()
        a[:, offsets[:-1] if option in ("resets", "offsets") else 0] = 0
        if option == "mask":  # a masked step hides its adjoint, so look only where none does
            return torch.where(
                flags.roll(-1, 1), flags * (grad + (a * adjoint).roll(-1, 1)), adjoint
            )
        return grad + (a * adjoint).roll(-1, 1)

    def moved(inputs):
        indices = 8 * inputs[0].numel() * (name == "cummax")
        return tensors * inputs[0].nbytes + 2 * inputs[-2].nbytes + indices

    target = targets[DTYPES.index(dtype)]
    if option:
        target = 0.85 if (name, option) == ("cumsum", "resets") else None
    return Case(
        f"{name}{' bfloat16' * (dtype == torch.bfloat16)}{f', {option}' * bool(option)}",
        make,
        ours,
        one_step if count > 1 else lambda _, *inputs: eager(*inputs),
        eager if count == 1 and not option else None,
        target=target,
        moved=moved,
        tolerance=1e-3,
    )


def gradients() -> list[Case]:
    return [
        _gradient(name, dtype, option)
        for name in GRADIENTS
        for dtype in DTYPES
        for option in (None, "mask", "offsets", "resets")
        if not (option == "resets" and name in REDUCTIONS)
    ]


def _complex_recurrence() -> Case:
    def one_step(h, a, b):
        return a * torch.nn.functional.pad(h.to(a.dtype)[..., :-1], (1, 0)) + b

    return Case(
        "complex recurrence (8, 1536, 4096) dim 2",
        lambda: tuple(0.7 * rand(8, 1536, 4096, dtype=torch.complex64) for _ in "ab"),
        gpuscan.linear_recurrence,
        one_step,
        target=0.88,
    )


def _complex_log_sum() -> Case:
    return Case(
        "complex logcumsumexp (4096, 8192)",
        lambda: (rand(4096, 8192, dtype=torch.complex64),),
        gpuscan.logcumsumexp,
        lambda _, z: z.exp().cumsum(1).log(),
    )


def _matrix_recurrence(shape: tuple[int, ...], target: float) -> list[Case]:
    def make():
        return rand(*shape, 2, 2) / 2, rand(*shape, 2)

    def ours(a, b):
        return gpuscan.scan((a, b), AFFINE, 1)

    def one_step(h, a, b):
        before = h.double().roll(1, 1)
        before[:, 0] = 0
        return (a * before[..., None, :]).sum(-1) + b

    def one_step_back(adjoint, a, b, grad):
        after = (a * adjoint[..., None]).sum(-2).roll(-1, 1)
        after[:, -1] = 0
        return grad + after

    name = f"2x2 recurrence {shape} dim 1"
    both = Case(
        f"{name}, forward and backward",
        lambda: (*make(), rand(*shape, 2)),
        lambda a, b, grad: _with_gradients(ours, (a, b), grad),
        one_step_back,
        # a three times with its gradient; b, h twice, and the two gradients
        moved=lambda inputs: 3 * inputs[0].nbytes + 5 * inputs[1].nbytes,
    )
    return [Case(name, make, ours, one_step, target=target), both]


def _spelled(
    name: str, operator: gpuscan.Operator, count: int = 1, how: str = "in Python"
) -> list[Case]:
    """A built-in, and beside it an operator in Python that does the same."""

    def make():
        return tuple(rand(*SHAPE) for _ in range(count))

    def built_in(*inputs):
        return getattr(gpuscan, name)(*inputs, 1)

    call = gpuscan.reduce if name in REDUCTIONS else gpuscan.scan
    case = like_torch(f"{name} {SHAPE}", make, built_in, built_in, compile=False)
    case = dataclasses.replace(case, eager=None)
    spelled = {"name": f"{case.name}, {how}", "ours": lambda *x: call(x, operator, 1)}
    return [case, dataclasses.replace(case, **spelled)]


def _add_exponentials(a, b):
    """The online softmax. `torch.logaddexp` would be swapped for the built-in, and time that."""
    peak = torch.maximum(a[0], b[0])
    return peak, a[1] * torch.exp(a[0] - peak) + b[1] * torch.exp(b[0] - peak)


def operators() -> list[Case]:
    log_sum = gpuscan.Operator(
        _add_exponentials,
        (-math.inf, 0),
        lift=lambda x: (x, 1.0),
        finish=lambda state: state[0] + state[1].log(),
    )
    with_primitives = runpy.run_path(str(Path(__file__).parent.with_name("log_sum.py")))["LOG_SUM"]
    recurrence = gpuscan.Operator(
        lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (1, 0), finish=lambda state: state[1]
    )
    return [
        _complex_recurrence(),
        *_matrix_recurrence((4096, 4096), 0.80),
        *_matrix_recurrence((16, 4096, 256), 0.60),
        *_spelled("cumsum", gpuscan.Operator(torch.add, 0)),
        *_spelled("linear_recurrence", recurrence, 2),
        *_spelled("logcumsumexp", with_primitives),
        _spelled("logcumsumexp", log_sum, how="as the online softmax")[1],
        _complex_log_sum(),
        *_spelled("amax", gpuscan.Operator(torch.maximum, -math.inf)),
    ]
