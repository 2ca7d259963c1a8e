"""What wide states cost, beside the Python loops that they replace."""

import runpy
from pathlib import Path

import torch
from cases import Case, rand

import gpuscan

KALMAN = runpy.run_path(str(Path(__file__).parent.with_name("kalman.py")))
STEPS = 1024


def _both_ways(name: str, make, ours, loop, *, trailing: tuple[int, ...], state: int) -> list[Case]:
    """Forward, and with the last input's gradient. `trailing` is a result's, of `state` numbers."""

    def make_with_grad():
        inputs = make()
        return *inputs, rand(*inputs[-1].shape[:2], *trailing)

    def with_gradient(forward):
        def run(*given):
            *others, last, grad = given
            leaf = last.detach().requires_grad_()
            return torch.autograd.grad(forward(*others, leaf), leaf, grad)[0]

        return run

    name = f"{name}, {state} numbers"
    forward = Case(name, make, ours, lambda _, *inputs: loop(*inputs), loop, tolerance=1e-4)
    both = Case(
        f"{name}, forward and backward",
        make_with_grad,
        with_gradient(ours),
        lambda _, *inputs: with_gradient(loop)(*inputs),
        with_gradient(loop),
        # The input twice with its gradient, and the result twice with its own.
        moved=lambda inputs: 3 * inputs[-2].nbytes + 3 * inputs[-1].nbytes,
        tolerance=1e-4,
    )
    return [forward, both]


def _products(size: int, lines: int) -> list[Case]:
    op = gpuscan.Operator(torch.matmul, torch.eye(size))

    def loop(matrices):
        products = []
        for matrix in matrices.unbind(1):
            products.append(products[-1] @ matrix if products else matrix)
        return torch.stack(products, 1)

    return _both_ways(
        f"{size} x {size} products ({lines}, {STEPS})",
        lambda: (rand(lines, STEPS, size, size).softmax(-1),),
        lambda matrices: gpuscan.scan(matrices, op, 1),
        loop,
        trailing=(size, size),
        state=size**2,
    )


def _kalman(lines: int) -> list[Case]:
    def make():
        eye = torch.eye(3, device="cuda")
        return (
            0.9 * eye + rand(3, 3) / 30,
            eye / 10,
            rand(2, 3),
            eye[1:, 1:].clone(),
            rand(lines, STEPS, 2),
        )

    def ours(*model):
        return gpuscan.scan(model, KALMAN["FILTER"], 1)[0]

    def loop(F, Q, H, R, y):
        """From a known start. Each line has a covariance of its own, as it has in the scan."""
        means, covariance = [y.new_zeros(lines, 3, 1)], y.new_zeros(lines, 3, 3)
        for observed in y[..., None].unbind(1):
            mean, covariance = F @ means[-1], F @ covariance @ F.T + Q
            gain = torch.linalg.solve_ex(H @ covariance @ H.T + R, H @ covariance).result.mT
            means.append(mean + gain @ (observed - H @ mean))
            covariance = covariance - gain @ H @ covariance
        return torch.stack(means[1:], 1)[..., 0]

    name = f"Kalman filter ({lines}, {STEPS})"
    return _both_ways(name, make, ours, loop, trailing=(3,), state=33)


def _state_machines(states: int, lines: int) -> Case:
    op = gpuscan.Operator(lambda a, b: b[a], torch.arange(states))

    def loop(steps):
        reached = [steps[:, 0]]
        for step in steps[:, 1:].unbind(1):
            reached.append(step.gather(1, reached[-1].long()))
        return torch.stack(reached, 1)

    return Case(
        f"state machines, int32 ({lines}, {STEPS}), {states} numbers",
        lambda: (rand(lines, STEPS, states).argsort(-1).int(),),
        lambda steps: gpuscan.scan(steps, op, 1),
        lambda _, steps: loop(steps),
        loop,
    )


def listed() -> list[Case]:
    return [
        _state_machines(8, 4096),
        *_products(3, 4096),
        *_products(4, 2048),
        *_kalman(1024),
        *_products(8, 512),
    ]
