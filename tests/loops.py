"""Scans as plain loops of torch operations, whose gradients are autograd's own."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import gpuscan


def _tuple(value):
    return tuple(value) if isinstance(value, (tuple, list)) else (value,)


class Loop(NamedTuple):
    """The arguments of an Operator."""

    combine: Callable
    identity: Any
    lift: Callable | None = None
    finish: Callable | None = None

    def operator(self):
        return gpuscan.Operator(self.combine, self.identity, lift=self.lift, finish=self.finish)

    def shapes(self):
        """The trailing dims of each input."""
        if self.lift:
            return [()] * self.lift.__code__.co_argcount
        return [torch.as_tensor(part).shape for part in _tuple(self.identity)]

    def _form(self, parts):
        return tuple(parts) if isinstance(self.identity, tuple) else parts[0]

    def _combined(self, a, b):
        return _tuple(self.combine(self._form(a), self._form(b)))

    def _lifted(self, *inputs):
        parts = _tuple(self.lift(*inputs)) if self.lift else inputs
        return tuple(
            torch.as_tensor(part) + 0 * inputs[0].real.detach().sum().long() for part in parts
        )

    def finished(self, state, inputs=()):
        def finish(state, inputs):
            takes_inputs = self.finish.__code__.co_argcount > 1
            return _tuple(self.finish(self._form(state), *inputs * takes_inputs))

        return torch.vmap(finish)(state, inputs) if self.finish else state

    def states(self, inputs, mask, starts, initial):
        """For (lines, positions): the states before and after each element, and the identity."""
        elements = torch.vmap(torch.vmap(self._lifted))(*inputs)
        identity = tuple(
            torch.as_tensor(value).to(like.dtype).expand(len(like), *like.shape[2:])
            for value, like in zip(_tuple(self.identity), elements)
        )
        state, before, after = initial or identity, [], []
        for n in range(mask.shape[1]):
            element = _where(mask[:, n], [element[:, n] for element in elements], identity)
            before.append(_where(starts[:, n], initial or identity, state))
            state = torch.vmap(self._combined)(before[-1], element)
            state = state if initial else _where(starts[:, n], element, state)
            after.append(state)
        return before, after, identity


def _where(condition, yes, no):
    return tuple(
        torch.where(condition.view(-1, *[1] * (a.ndim - 1)), a, b) for a, b in zip(yes, no)
    )


class _Lines:
    """Between a call's shape and (lines, positions)."""

    def __init__(self, loop, inputs, dims):
        leading = [x.shape[: x.ndim - len(own)] for x, own in zip(inputs, loop.shapes())]
        self.shape, self.dims = torch.broadcast_shapes(*leading), dims
        self.others = [size for dim, size in enumerate(self.shape) if dim not in dims]
        self.last = tuple(range(len(self.others), len(self.shape)))
        self.inputs = tuple(self.of(x, own) for x, own in zip(inputs, loop.shapes()))

    def of(self, tensor, own=()):
        moved = tensor.cpu().expand(*self.shape, *own).movedim(self.dims, self.last)
        return moved.reshape(math.prod(self.others), -1, *own)

    def flags(self, tensor, otherwise):
        return self.of(torch.tensor(otherwise) if tensor is None else tensor.bool()).clone()

    def back(self, results):
        stacked = [torch.stack(steps, 1) for steps in zip(*results)]
        whole = [part.reshape(*self.others, *part.shape[1:]) for part in stacked]
        return tuple(part.movedim(len(self.others), self.dims[0]) for part in whole)


def scan(
    loop, inputs, dim, *, exclusive=False, reverse=False, initial=None, include_initial=False,
    mask=None, resets=None, offsets=None,
):  # fmt: skip
    lines = _Lines(loop, inputs, (dim,))
    inputs, mask, starts = lines.inputs, lines.flags(mask, True), lines.flags(resets, False)
    if offsets is not None:
        starts[:, [at - reverse for at in offsets.tolist() if 0 < at < mask.shape[1]]] = True
    if reverse:
        mask, starts, *inputs = (tensor.flip(1) for tensor in (mask, starts, *inputs))
    starts[:, 0] = True
    if initial is not None:
        owns = [torch.as_tensor(part).shape for part in _tuple(loop.identity)]
        initial = tuple(
            start.cpu().expand((*lines.others, *own)).reshape(-1, *own)
            for start, own in zip(initial, owns)
        )
    before, after, _ = loop.states(inputs, mask, starts, initial)
    results = [
        loop.finished(state, tuple(x[:, n] for x in inputs))
        for n, state in enumerate(before if exclusive else after)
    ]
    results = [loop.finished(before[0]), *results] if include_initial else results
    return lines.back(results[::-1] if reverse else results)


def reduce(loop, inputs, dims, *, mask=None, offsets=None):
    lines = _Lines(loop, inputs, dims)
    mask, starts = lines.flags(mask, True), lines.flags(None, False)
    bounds = [0, mask.shape[1]] if offsets is None else offsets.tolist()
    starts[:, [at for at in bounds if at < mask.shape[1]]] = True
    _, after, identity = loop.states(lines.inputs, mask, starts, None)
    totals = [
        after[end - 1] if end > begin else identity for begin, end in itertools.pairwise(bounds)
    ]
    results = [loop.finished(total) for total in totals]
    if offsets is None:
        return tuple(part.reshape((*lines.others, *part.shape[1:])) for part in results[0])
    return lines.back(results)


def _welford(a, b):
    count, step = a[0] + b[0], b[1] - a[1]
    share = b[0] / count.clamp(min=1)
    return count, a[1] + step * share, a[2] + b[2] + step**2 * a[0] * share


def _affine(p, q):
    return p[0] * q[0], p[1] * q[0] + q[1]


OPERATORS = {
    "matrices": Loop(
        lambda p, q: (q[0] @ p[0], q[0] @ p[1] + q[1]), (torch.eye(2), torch.zeros(2))
    ),
    "three by three": Loop(lambda a, b: b @ a, torch.eye(3), finish=lambda state: state[:, 0]),
    "max-plus": Loop(lambda a, b: (a[:, :, None] + b).amax(1), torch.eye(2).log()),
    "log-sums": Loop(torch.logaddexp, -math.inf),
    "maximum": Loop(torch.maximum, -math.inf),
    "variance": Loop(
        _welford,
        (0.0, 0.0, 0.0),
        lift=lambda x: (torch.ones_like(x), x, torch.zeros_like(x)),
        finish=lambda state: (state[1], state[2] / state[0].clamp(min=1)),
    ),
    "rendering": Loop(
        lambda a, b: a * b,
        1,
        lift=lambda density, step: torch.exp(-density * step),
        finish=lambda light, density, step: light * (1 - torch.exp(-density * step)),
    ),
    "gated": Loop(
        _affine,
        (1, 0),
        lift=lambda gate, x: (gate.sigmoid(), x.tanh()),
        finish=lambda state: state[1],
    ),
}
BUILT_IN_SCANS = {
    "cumsum": Loop(torch.add, 0),
    "cumprod": Loop(torch.mul, 1),
    "logcumsumexp": Loop(torch.logaddexp, -300.0),
    "cummax": Loop(lambda a, b: torch.where(b >= a, b, a), -300.0),
    "linear_recurrence": Loop(_affine, (1, 0), finish=lambda state: state[1]),
}
BUILT_IN_REDUCTIONS = {
    "sum": BUILT_IN_SCANS["cumsum"],
    "prod": BUILT_IN_SCANS["cumprod"],
    "logsumexp": BUILT_IN_SCANS["logcumsumexp"],
    "amin": Loop(torch.minimum, 300.0),
    "mean": Loop(
        lambda a, b: (a[0] + b[0], a[1] + b[1]),
        (0, 0),
        lift=lambda x: (x, 1),
        finish=lambda state: state[0] / state[1].clamp(min=1),
    ),
}
