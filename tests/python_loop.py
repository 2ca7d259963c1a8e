"""The oracle for `Loop`: the step in a plain Python loop, with torch's vmap over the lines."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_map

import gpuscan


class Case(NamedTuple):
    step: Any
    initial: Any
    shapes: tuple = ((),)

    def loop(self):
        return gpuscan.Loop(self.step, self.initial, shapes=self.shapes)


def _where(flags, yes, no):
    return tree_map(lambda a, b: a.where(flags.view(-1, *[1] * (a.ndim - 1)), b), yes, no)


def run(case, inputs, dim, *, offsets=None, reverse=False, **options):
    """The outputs, and each segment's last state with `dim` kept.

    The options are `mask`, `resets`, `initial` and `carry`. A Python number in the state gets the
    first input's dtype.
    """
    leading = [x.shape[: x.ndim - len(own)] for x, own in zip(inputs, case.shapes)]
    shape = torch.broadcast_shapes(*leading)
    dim %= len(shape)
    length, lines = shape[dim], (*shape[:dim], *shape[dim + 1 :])
    bounds = list(itertools.pairwise([0, length] if offsets is None else offsets.tolist()))

    def by_position(x, own=(), along=length):
        whole = x.expand(*shape[:dim], along, *shape[dim + 1 :], *own)
        return whole.movedim(dim, 0).reshape(along, math.prod(lines), *own)

    def as_given(*slices):
        return (
            torch.stack(slices).reshape(len(slices), *lines, *slices[0].shape[1:]).movedim(0, dim)
        )

    dtype = inputs[0].dtype
    model = tree_map(
        lambda x: x if torch.is_tensor(x) else torch.tensor(x, dtype=dtype), case.initial
    )

    def keeps_dim(state):
        pairs = zip(tree_flatten(state)[0], tree_flatten(model)[0])
        return any(torch.as_tensor(x).ndim - like.ndim == len(shape) for x, like in pairs)

    def state_of(given, segment):
        def part(x, like):
            x = x.to(like.dtype) if torch.is_tensor(x) else torch.tensor(x, dtype=like.dtype)
            if x.ndim - like.ndim == len(shape):
                return by_position(x, like.shape, len(bounds))[segment]
            return x.expand((*lines, *like.shape)).reshape(math.prod(lines), *like.shape)

        return tree_map(part, given, model)

    columns = list(map(by_position, inputs, case.shapes))
    mask, resets, initial, carry = map(options.get, ("mask", "resets", "initial", "carry"))
    outputs, ends = [None] * length, []
    for segment, (begin, end) in enumerate(bounds):
        state = restart = state_of(model if initial is None else initial, segment)
        if carry is not None and (keeps_dim(carry) or segment == (len(bounds) - 1) * reverse):
            state = state_of(carry, segment)
        for t in range(begin, end)[:: -1 if reverse else 1]:
            if resets is not None:
                state = _where(by_position(resets)[t].bool(), restart, state)
            stepped, output = torch.vmap(case.step)(state, *[column[t] for column in columns])
            if mask is not None:
                kept = by_position(mask)[t].bool()
                stepped = _where(kept, stepped, state)
                output = _where(kept, output, tree_map(torch.zeros_like, output))
            state, outputs[t] = stepped, output
        ends.append(state)
    return tree_map(as_given, *outputs) if length else None, tree_map(as_given, *ends)


def _neuron(v, x, decay):
    v = decay * v + x
    spike = gpuscan.with_gradient_of(v >= 1, torch.sigmoid(4 * (v - 1)))
    return v - spike, spike


def _follower(state, x):
    level, count = state
    is_rising = x > level
    level = level + torch.where(is_rising, 0.5, 0.125).to(x) * (x - level)
    return (level, count + is_rising), {"level": level, "rises": count}


def _rotation(h, x, gates):
    h = gates * h.roll(1) + x / 3
    return h, h * 0.5 - 2 / (3 + x * x)


def _selective(h, u, dt, A, B, C):
    h = torch.exp(-(dt * A).abs()) * h + dt * u * B
    return h, (h * C).sum()


NEURON = Case(_neuron, 0.0, ((), ()))
FOLLOWER = Case(_follower, (0.25, torch.tensor(0)))
ROTATION = Case(_rotation, torch.zeros(3), ((), (3,)))
SELECTIVE = Case(_selective, torch.zeros(4, dtype=torch.float64), ((), (), (4,), (4,), (4,)))


def _mamba_1(h, u, dt, A, B, C):
    h = torch.exp(-dt * A) * h + dt * u * B
    return h, (h * C).sum()


def _mamba_2(h, x, dt, A, B, C):
    h = torch.exp(-dt * A) * h + B * (dt * x)
    return h, h @ C


def _gated_linear_attention(s, v, q, k, g):
    s = g * s + k * v
    return s, torch.dot(q, s)


def _gated_delta_rule(s, v, q, k, decay, beta):
    s, k = decay * s, torch.nn.functional.normalize(k, dim=-1)
    s = s + beta * (v - (s * k).sum()) * k
    return s, (s * q).sum()


def _rwkv_7(s, v, r, w, k, a, b):
    s = s * w - (s * a).mean() * b + v * k
    return s, (s * r).sum()


# Each input's form: "line" differs between lines, "shared" does not, and "constant" is the same at
# every step. A capital makes it wide.
RECURRENCES = {
    "Mamba-1": (_mamba_1, "line line Constant Shared Shared"),
    "Mamba-2": (_mamba_2, "line shared constant Shared Shared"),
    "gated linear attention": (_gated_linear_attention, "line Shared Shared Shared"),
    "gated delta rule": (_gated_delta_rule, "line Shared Shared shared shared"),
    "RWKV-7": (_rwkv_7, "line Shared Shared Shared Shared Shared"),
}


def recurrence(name, width, dtype=torch.float32):
    step, forms = RECURRENCES[name]
    shapes = tuple((width,) if form.istitle() else () for form in forms.split())
    return Case(step, torch.zeros(width, dtype=dtype), shapes)


def inputs_of(name, width, shape, dtype=torch.float32):
    """For (batch, time, channels)."""
    batch, time, channels = shape
    leading = {"line": shape, "shared": (batch, time, 1), "constant": (channels,)}
    return [
        torch.rand(leading[form.lower()] + (width,) * form.istitle(), dtype=dtype)
        for form in RECURRENCES[name][1].split()
    ]
