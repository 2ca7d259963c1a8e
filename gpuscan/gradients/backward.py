"""Runs a derived operator: lines the saved tensors up with it, and its results with the inputs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import masks
from ..calls.problem import leading_shape, surely
from ..calls.request import Operands, Request, changed, gathered, resolved_dims
from ..operators import Port, rewrites
from . import reverse
from .call import ReverseCall
from .reverse import Derived, Source

Tensors = dict[Source, Tensor]
Shape = tuple[int, ...]

_OFFSETS, _MASK = Source("offsets"), Source("mask")


def gradients(
    call: ReverseCall, tensors: Tensors, shapes: Sequence[Shape], given: Shape
) -> Tensors:
    """`tensors` has what was saved, and the `given` outputs' gradients. `shapes` are operands'."""
    derived, request = call.derivative(given)
    if call.is_simple and derived.sources and _has_dims(tensors, call, given[0]):
        inputs = tuple([tensors[each] for each in derived.sources])
        results = call.run(request, Operands(inputs, offsets=tensors.get(_OFFSETS)))
        found = dict(zip(derived.targets, results))
    else:
        found = _Backward(call, tensors, shapes).gradients(derived, request, given)
    return {s: _summed_to(each, shapes[call.places[s]], call) for s, each in found.items()}


def _has_dims(tensors: Tensors, call: ReverseCall, output: int) -> bool:
    return tensors[Source("grad", output)].ndim > len(call.formula.outputs[output].shape)


def states_again(call: ReverseCall, tensors: Tensors, request: Request) -> Tensors:
    """The results that the backward pass reads, made anew."""
    roles = [each.kind for each in tensors if each.kind in Operands._fields]
    operands = gathered(roles, [t for each, t in tensors.items() if each.kind in roles])
    results = call.run(changed(request, operator=call.only_states), operands)
    return {Source("result", n): each for n, each in zip(call.states, results)}


def _summed_to(gradient: Tensor, shape: Shape, call: ReverseCall) -> Tensor:
    """In tree order, so that it repeats."""
    extra = gradient.ndim - len(shape)
    sizes = enumerate(zip(gradient.shape, (1,) * extra + shape))
    dims = tuple([dim for dim, (full, own) in sizes if own is not full and _repeats(own, full)])
    if dims:
        request = Request("sum", dims, reduce=True, accumulate=call.float_accumulate)
        (gradient,) = call.run(request, Operands((gradient,)))
    return gradient.reshape(shape) if dims or extra else gradient


def _repeats(own: int, full: int) -> bool:
    return surely(own == 1) and not surely(full == 1)


class _Backward:
    """For every call that is more than a scan of tensors that have dims."""

    def __init__(self, call: ReverseCall, tensors: Tensors, shapes: Sequence[Shape]) -> None:
        self.call, self.tensors = call, tensors
        self.shape = leading_shape(shapes, call.formula.inputs) or (1,)
        self.dims = resolved_dims(call.request.dims, len(self.shape))
        self.dim, self.offsets = self.dims[-1], tensors.get(_OFFSETS)
        self.device = next(t.device for each, t in tensors.items() if each.kind == "grad")
        if call.request.static_mask is not None:
            tensors[_MASK] = self._as_tensor(call.request.static_mask)

    def _as_tensor(self, static_mask: str) -> Tensor:
        """Made by a kernel, since a copy from the host would sync."""
        ones = torch.ones((1, *masks.parse(static_mask)[0]), dtype=torch.bool, device=self.device)
        return self.call.run(
            Request("amax", (0,), True, static_mask=static_mask), Operands((ones,))
        )[0]

    def _trailing(self, source: Source) -> Shape:
        formula = self.call.formula
        ports = {"inputs": formula.inputs, "initial": formula.initials}
        ports |= dict.fromkeys(("result", "grad"), formula.outputs)
        return ports[source.kind][source.number].shape if source.kind in ports else ()

    def _each(self, *kinds: str) -> list[tuple[Source, Tensor]]:
        return [(source, t) for source, t in self.tensors.items() if source.kind in kinds]

    def _segment_numbers(self) -> Tensor:
        assert self.offsets is not None
        positions = torch.arange(self.shape[self.dim], device=self.device)
        starts = self.offsets[1:-1].contiguous()
        numbers = torch.searchsorted(starts, positions, right=True, out_int32=True)
        return numbers[(..., *[None] * (len(self.shape) - 1 - self.dim))]

    def _run(
        self, derived: Derived, request: Request, tensors: Tensors, shape: Shape | None
    ) -> Tensors:
        """The last input is spread to `shape`, since those that are read may not give it."""
        if not derived.sources:
            zero = torch.zeros((), device=self.device)
            ports = zip(derived.targets, derived.formula.outputs)
            return {
                s: zero.expand(self._blank_shape(port, shape or self.shape)) for s, port in ports
            }
        *others, lead = [tensors[each] for each in derived.sources]
        if derived.is_copy():
            return {derived.targets[0]: lead}
        if shape is not None:
            lead = lead.expand(shape + derived.formula.inputs[-1].shape)
        operands = Operands((*others, lead), offsets=self.offsets)
        return dict(
            zip(derived.targets, self.call.run(changed(request, dims=(self.dim,)), operands))
        )

    def _blank_shape(self, port: Port, shape: Shape) -> Shape:
        length = 1 if port.reach == "last" else shape[self.dim]
        return (*shape[: self.dim], length, *shape[self.dim + 1 :], *port.shape)

    def gradients(self, derived: Derived, request: Request, given: Shape) -> Tensors:
        if self.call.request.reduce:
            return self._of_reduction(derived, request)
        return self._of_scan(derived, request, given)

    def _of_reduction(self, derived: Derived, request: Request) -> Tensors:
        if self.offsets is None:
            kept = [1 if dim in self.dims else size for dim, size in enumerate(self.shape)]
            for source, each in self._each("result", "grad"):
                self.tensors[source] = each.reshape((*kept, *self._trailing(source)))
        else:
            self.tensors[Source("segment")] = self._segment_numbers()
        if self.call.scans_again:
            return self._of_reduction_by_scans(derived, request)
        found = self._run(
            derived, request, self.tensors, None if self.offsets is None else self.shape
        )
        return {s: each.expand(self.shape + self._trailing(s)) for s, each in found.items()}

    def _of_reduction_by_scans(self, derived: Derived, request: Request) -> Tensors:
        """The reduced dims become one, in the place of the last of them."""
        together = tuple(range(self.dim + 1 - len(self.dims), self.dim + 1))
        apart = self.shape
        for source, each in self._each("inputs", "mask", "grad"):
            if source.kind != "grad" and (len(self.dims) > 1 or each.device == self.device):
                each = each.expand(apart + self._trailing(source))
            self.tensors[source] = (
                each.movedim(self.dims, together).flatten(together[0], self.dim)
                if len(self.dims) > 1
                else each
            )
        sizes = [apart[dim] for dim in self.dims]
        lead = Source("inputs", len(self.call.formula.inputs) - 1)
        self.shape, self.dim = self.tensors[lead].shape[: len(apart) + 1 - len(sizes)], together[0]
        if self.call.states:
            scan = changed(request, dims=(self.dim,), reverse=not request.reverse, exclusive=True)
            self.tensors |= states_again(self.call, self.tensors, scan)
        found = self._run(derived, request, self.tensors, tuple(self.shape))
        return {
            s: t.unflatten(self.dim, sizes).movedim(together, self.dims) for s, t in found.items()
        }

    def _of_scan(self, derived: Derived, request: Request, given: Shape) -> Tensors:
        rank = len(self.shape)
        for source, each in self._each("result", "grad", "initial"):
            missing = rank + len(self._trailing(source)) - each.ndim
            if source.kind != "initial":
                self.tensors[source] = each[(None,) * missing] if missing else each
            elif each.ndim:
                self.tensors[source] = each[(None,) * (missing - 1)].unsqueeze(self.dim)
        at_front = (
            self._split_off_front(request, given) if self.call.request.include_initial else {}
        )
        found = self._run(derived, request, self.tensors, self.shape)
        for source, each in found.items():
            if source.kind == "inputs":
                found[source] = self._at_own_positions(
                    each, self.call.formula.inputs[source.number]
                )
            else:
                each = each + at_front[source] if source in at_front else each
                lines = (*self.shape[: self.dim], 1, *each.shape[self.dim + 1 :])
                found[source] = _summed_to(each, lines, self.call).squeeze(self.dim)
        return found

    def _split_off_front(self, request: Request, given: Shape) -> Tensors:
        """Of n + 1 results, the first n are states before an element, and the last n results after
        one. Returns what the very first sends to the initial values."""
        length, is_reversed = self.shape[self.dim], self.call.request.reverse
        front = {Source("inputs", each.number): t for each, t in self._each("initial")}
        for source, each in self._each("result", "grad"):
            if source.kind == "grad":
                front[source] = each.narrow(self.dim, length if is_reversed else 0, 1)
            skips = (source.kind == "grad") != is_reversed
            self.tensors[source] = each.narrow(self.dim, int(skips), length)
        wanted = [
            Source("inputs", s.number) for s in self.call.setting.wanted if s.kind == "initial"
        ]
        if not wanted:
            return {}
        derived = reverse.derived(
            rewrites.of_front(self.call.formula), reverse.Setting(tuple(wanted), given)
        )
        shape = self._blank_shape(Port("bool", reach="last"), self.shape)
        found = self._run(
            derived, changed(request, operator=derived.formula.to_text()), front, shape
        )
        return {Source("initial", source.number): each for source, each in found.items()}

    def _at_own_positions(self, gradient: Tensor, port: Port) -> Tensor:
        """From the positions that read an input, as a derived operator's do."""
        if port.reach == "segment":
            operands = Operands((gradient,), offsets=self.offsets)
            return self.call.run(Request("sum", (self.dim,), reduce=True), operands)[0]
        if port.reach == "own":
            return gradient
        return gradient.roll(-1 if port.reach == "lower" else 1, self.dim)  # a zero goes round
