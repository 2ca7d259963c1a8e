"""Loops with a wide dim: `selective_scan` beside mamba-ssm's kernel, and the gated delta rule."""

import functools
import importlib.util
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from loops import run_in_parallel
from torch import Tensor
from torch.nn.functional import silu, softplus

import gpuscan
from gpuscan.timing import host_microseconds, microseconds

STATES, PASSES = 16, ("forward", "with backward")
# By (batch, channels, length): the least that Mamba's time over ours should be.
TARGETS = {
    (8, 1536, 2048): 1.8,
    (64, 1536, 256): 1.8,
    (16, 2560, 2048): 1.8,
    (4, 2048, 4096): 1.8,
    (1, 5120, 16384): 1.5,
    (1, 1536, 131072): 1.0,
}
SHARE_WITH_CHANNELS_LAST = 0.85  # of that target
MOST_MEMORY_RATIO, LEAST_CPU_SPEEDUP = 1.5, 5
CPU_SHAPES = ((8, 1536, 256), (1, 1536, 2048))
DELTA_RULE_SHAPE = (4, 2048, 16, 128)  # batch, length, heads, and the width of keys and of values

Scan = Callable[..., Tensor]
ours: Scan = functools.partial(gpuscan.selective_scan, delta_softplus=True)


def torch_loop(u, delta, A, B, C, D, z, delta_bias) -> Tensor:
    h, ys = 0, []
    steps = softplus(delta + delta_bias[:, None])
    for dt, x, b, c in zip(*[tensor.permute(2, 0, 1).contiguous() for tensor in (steps, u, B, C)]):
        h = torch.exp(dt[..., None] * A) * h + (dt * x)[..., None] * b[:, None]
        ys.append((h @ c[..., None]).squeeze(-1))
    return (torch.stack(ys, -1) + D[:, None] * u) * silu(z)


class Case(NamedTuple):
    shape: tuple[int, int, int]
    dtype: torch.dtype
    is_channels_last: bool = False

    @property
    def name(self) -> str:
        layout = ", channels last" * self.is_channels_last
        return f"{self.shape}, {str(self.dtype).removeprefix('torch.')}{layout}"

    def tensors(self, device: str) -> list[Tensor]:
        """The inputs, and then the result's gradient. They do not depend on the layout."""
        batch, channels, length = self.shape
        torch.manual_seed(0)
        u, delta, z, grad, B, C = (
            torch.randn(batch, rows, length, device=device, dtype=self.dtype)
            for rows in (*[channels] * 4, STATES, STATES)
        )
        if self.is_channels_last:
            u, delta, z, grad = (x.mT.contiguous().mT for x in (u, delta, z, grad))
        A, D = (
            -4 * torch.rand(channels, STATES, device=device),
            torch.randn(channels, device=device),
        )
        return [u, delta, A, B, C, D, z, D / 4 - 2, grad]


def passes(scan: Scan, tensors: list[Tensor]) -> tuple[Callable, Callable]:
    """The forward pass alone, and with the backward pass."""
    *inputs, grad = tensors
    leaves = [input.detach().requires_grad_() for input in inputs]

    def training_step() -> tuple[Tensor, ...]:
        y = scan(*leaves)
        return y.detach(), *torch.autograd.grad(y, leaves, grad)

    return lambda: scan(*inputs), training_step


def _check(name: str, found: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> None:
    tolerance = 2e-2 if found[0].itemsize == 2 else 1e-3
    for x, y in zip(found, expected, strict=True):
        if not (x.float() - y).abs().max() <= tolerance * y.abs().max():
            raise SystemExit(f"{name}: gpuscan is wrong")


def _peak_megabytes(work: Callable) -> float:
    """Beyond the inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def _figures(forward: Callable, training_step: Callable) -> dict[str, float]:
    times = dict(zip(PASSES, map(microseconds, (forward, training_step))))
    return times | {"megabytes": _peak_megabytes(training_step)}


def measure_gpu() -> list[dict]:
    """Mamba is timed in its own layout, also where ours has the channels last."""
    mamba = None
    if importlib.util.find_spec("mamba_ssm"):
        from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

        mamba = functools.partial(selective_scan_fn, delta_softplus=True)
    rows = []
    for shape, dtype in itertools.product(TARGETS, (torch.bfloat16, torch.float32)):
        cases = [Case(shape, dtype, is_last) for is_last in (False, True)]
        works = [passes(ours, case.tensors("cuda")) for case in cases]
        run_in_parallel(itertools.chain(*works))
        peer = mamba and passes(mamba, cases[0].tensors("cuda"))
        theirs = peer and _figures(*peer)
        for case, own in zip(cases, works):
            _check(case.name, own[1](), (peer or works[0])[1]())
            target = TARGETS[shape] * (SHARE_WITH_CHANNELS_LAST if case.is_channels_last else 1)
            rows.append(
                {"name": case.name, "gpuscan": _figures(*own), "peer": theirs, "target": target}
            )
    return rows


def delta_rule_step(s, v, q, k, decay, beta):
    s = decay * s
    s = s + beta * (v - (s * k).sum()) * k
    return s, (s * q).sum().to(v)


def measure_delta_rule() -> dict[str, float]:
    *lines, width = DELTA_RULE_SHAPE
    loop = gpuscan.Loop(
        delta_rule_step, torch.zeros(width), shapes=((), (width,), (width,), (), ())
    )
    v, grad, q, k = torch.randn(4, *lines, width, device="cuda", dtype=torch.bfloat16)
    decay, beta = torch.rand(2, *lines, 1, device="cuda")
    tensors = [v, q[..., None, :], k[..., None, :] / width**0.5, decay, beta, grad]
    works = passes(lambda *inputs: gpuscan.scan(inputs, loop, 1), tensors)
    run_in_parallel(works)
    return _figures(*works)


def measure_cpu() -> list[dict]:
    rows = []
    for shape in CPU_SHAPES:
        case = Case(shape, torch.float32)
        works = {scan: passes(scan, case.tensors("cpu")) for scan in (ours, torch_loop)}
        run_in_parallel(works[ours])
        _check(case.name, works[ours][1](), works[torch_loop][1]())
        row = {"name": case.name, "target": LEAST_CPU_SPEEDUP}
        for name, pair in zip(("gpuscan", "peer"), works.values()):
            row[name] = dict(zip(PASSES, [host_microseconds(work, 5) for work in pair]))
        rows.append(row)
    return rows
