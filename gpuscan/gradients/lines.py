"""Shifts and sums along the lines of a forward scan, within its segments.

"Earlier", "later", "first" and "last" follow the direction of that scan.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..calls.context import is_plain, needs_gradient
from ..calls.problem import surely
from ..calls.request import Operands
from .forward import Forward


class Lines:
    """The direction and segments of the forward scan."""

    def __init__(self, call: Forward) -> None:
        self.call, self.dim, self.reverse = call, call.dims[0], call.request.reverse
        self.length = call.shape[self.dim]
        self.trailing = [1] * (len(call.shape) - 1 - self.dim)  # lays a 1-D tensor along dim
        resets, offsets, initial = (
            call.operands.resets,
            call.operands.offsets,
            call.operands.initial,
        )
        self.initial = initial[0] if initial else None
        self.starts: Tensor | None = None
        # A compiled program may learn the length only as it runs. Then no element may be picked
        # out by its position, and the forms for segments serve.
        self.may_be_empty = not surely(self.length > 0)
        if resets is not None or offsets is not None or self.may_be_empty:
            starts = self.positions() == (self.length - 1 if self.reverse else 0)
            if resets is not None:
                starts = starts | resets.bool()
            if offsets is not None:
                marks = starts.new_zeros(self.length + 1)
                marks = marks.scatter(0, offsets.long().clamp(0, self.length), True)
                starts = starts | marks.narrow(0, int(self.reverse), self.length).view(
                    self.length, *self.trailing
                )
            self.starts = starts[(None,) * (len(call.shape) - starts.ndim)]

    def positions(self) -> Tensor:
        return torch.arange(self.length, device=self.call.device).view(self.length, *self.trailing)

    def first(self, tensor: Tensor, backwards: bool = False) -> Tensor:
        at = tensor.shape[self.dim] - 1 if self.reverse != backwards else 0
        return tensor.narrow(self.dim, at, 1)

    def rest(self, tensor: Tensor, backwards: bool = False) -> Tensor:
        """All but the first."""
        return tensor.narrow(self.dim, int(self.reverse == backwards), tensor.shape[self.dim] - 1)

    def joined(self, first: Tensor, rest: Tensor, backwards: bool = False) -> Tensor:
        return torch.cat([rest, first] if self.reverse != backwards else [first, rest], self.dim)

    def _one_step(self, like: Tensor) -> list[int]:
        return [1 if dim == self.dim else size for dim, size in enumerate(like.shape)]

    def _shifted(self, entering: Tensor, tensor: Tensor, backwards: bool = False) -> Tensor:
        if self.may_be_empty:
            return self.rest(self.joined(entering, tensor, backwards), not backwards)
        return self.joined(entering, self.rest(tensor, not backwards), backwards)

    def later(self, tensor: Tensor) -> Tensor:
        """Each element's successor; zero for the last."""
        return self._shifted(tensor.new_zeros(self._one_step(tensor)), tensor, backwards=True)

    def front(self, like: Tensor, identity: float) -> Tensor:
        """What stands in front of a segment, with dim kept."""
        shape = self._one_step(like)
        if self.initial is None:
            return like.new_full(shape, identity)
        del shape[self.dim]
        return self.initial.to(like.dtype).expand(shape).unsqueeze(self.dim)

    def earlier(self, y: Tensor, identity: float) -> Tensor:
        """The state that each element is combined with."""
        front = self.front(y, identity)
        shifted = self._shifted(front, y)
        return shifted if self.starts is None else torch.where(self.starts, front, shifted)

    def scan(self, operator: str, *inputs: Tensor, **options: Any) -> Tensor:
        """The forward scan again, inclusive unless told otherwise."""
        operands = Operands(inputs, self.call.mask, self.starts, initial=self.call.operands.initial)
        return self.call.run(operator, operands, reverse=self.reverse, **options)

    def sum_back(self, grad: Tensor, starts: Tensor | None, exclusive: bool = False) -> Tensor:
        operands = Operands((grad,), resets=None if starts is None else self.later(starts))
        return self.call.run("sum", operands, reverse=not self.reverse, exclusive=exclusive)

    def adjoint(self, slope: Tensor, grad: Tensor) -> Tensor:
        if self.starts is not None:
            operands = Operands((self.later(slope), grad), resets=self.later(self.starts))
            return self.call.run("recurrence", operands, reverse=not self.reverse)
        # Views one step apart spare a shifted copy of the slopes.
        last = self.first(grad, backwards=True).squeeze(self.dim)
        operands = Operands((self.rest(slope), self.rest(grad, backwards=True)), initial=(last,))
        return self.call.run("recurrence", operands, reverse=not self.reverse, include_initial=True)

    def total(self, tensor: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.call.run("sum", Operands((tensor,), mask), reduce=True)

    def at_starts(self, *factors: Tensor) -> Tensor:
        """The product of the factors, summed over the first elements of the segments."""
        head, *tail = factors if self.starts is not None else map(self.first, factors)
        product = head * tail[0] if tail else head
        return (
            product.squeeze(self.dim) if self.starts is None else self.total(product, self.starts)
        )

    def times_earlier(self, adjoint: Tensor, h: Tensor) -> Tensor:
        if self.starts is not None or not is_plain([adjoint, h]) or needs_gradient([adjoint, h]):
            return adjoint * self.earlier(h, 0)
        # Nothing follows these operations, so the shifted copy of h can be spared too.
        product = torch.empty_like(adjoint)
        torch.mul(self.first(adjoint), self.front(h, 0), out=self.first(product))
        torch.mul(self.rest(adjoint), self.rest(h, backwards=True), out=self.rest(product))
        return product
