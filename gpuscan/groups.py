"""`Groups`: an unsorted index, as an order of the positions and offsets into that order."""

from __future__ import annotations

import copy
import operator

import torch
from torch import Tensor

from .calls.shapes import guard_or_false
from .context import is_plain

_INDEX_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_LIMIT = 2**31 - 1  # of the elements, and of the groups


class Groups:
    """Says which of `count` groups each position belongs to, for `groups=`.

    `index` is a 1-D integer tensor with an entry for each position along `dim`. It is sorted once,
    here, stably and with no sync, so make one `Groups` for all the calls that share an index.

    A call with `groups=` has the bits of the same call on the sorted elements with `offsets=`, so
    unlike `index_add_` it repeats. A reduction has an entry for each group. Scans, `transform`,
    indices and `position()` are in the input's order.

    An index outside `range(count)` raises a ValueError on the CPU. On a GPU that would take a
    sync, so every result is NaN or the dtype's lowest integer, as with bad offsets.

    >>> experts = gpuscan.Groups(torch.tensor([2, 0, 2, 2]), 3)
    >>> gpuscan.sum(torch.tensor([1.0, 2.0, 3.0, 4.0]), groups=experts).tolist()
    [2.0, 0.0, 8.0]
    >>> gpuscan.cumsum(torch.ones(4, dtype=torch.int64), exclusive=True, groups=experts).tolist()
    [0, 0, 1, 2]
    >>> experts.order.tolist(), experts.offsets.tolist()
    ([1, 0, 2, 3], [0, 1, 1, 4])
    """

    order: Tensor  # the positions, sorted by group; int32
    offsets: Tensor  # where in `order` each group begins, and then its length; int32

    def __init__(self, index: Tensor, count: int) -> None:
        _check_index(index)
        count, index = _checked_count(count), index.long()
        is_inside = (index >= 0) & (index < count)
        if index.is_cpu and is_plain([index]) and not is_inside.all():
            raise ValueError(
                f"index has {index[~is_inside][0]}, which is not in range({count}); raise count, "
                "or give the elements to leave out a group of their own"
            )
        # A radix sort takes a pass for each byte of its keys. Strays sort after the last group.
        dtype = torch.uint8 if count < 2**8 else torch.int16 if count < 2**15 else torch.int32
        keys, order = torch.where(is_inside, index, count).to(dtype).sort(stable=True)
        groups = torch.arange(count + 1, dtype=torch.int32, device=index.device).to(dtype)
        starts = torch.searchsorted(keys, groups, out_int32=True)
        strays = index.shape[0] - starts[-1:]
        # Offsets that do not begin at 0 are bad, which every kernel then reports.
        self.order, self.offsets = order.int(), torch.cat([strays, starts[1:]])

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1

    def __repr__(self) -> str:
        return f"Groups({len(self.order)} elements, {len(self)} groups, on {self.order.device})"

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Groups:
        """The same groups on another device, so that a data loader can sort them ahead of time."""
        moved, target = copy.copy(self), torch.device(device)
        moved.order = self.order.to(target, non_blocking=non_blocking)
        moved.offsets = self.offsets.to(target, non_blocking=non_blocking)
        return moved


def _check_index(index: Tensor) -> None:
    if not isinstance(index, Tensor):
        raise TypeError(f"index must be a tensor, not {type(index).__name__}; see torch.as_tensor")
    if index.dtype not in _INDEX_DTYPES:
        raise TypeError(f"index must hold integers, not {index.dtype}; convert it with .long()")
    if index.ndim != 1:
        raise ValueError(
            f"index must be 1-D, not of shape {tuple(index.shape)}; flatten it and the input's "
            "dims that it spans"
        )
    if guard_or_false(index.shape[0] > _LIMIT):
        raise ValueError(f"an index may have {_LIMIT:,} entries; split it")


def _checked_count(count: int) -> int:
    if isinstance(count, (bool, Tensor)) or not hasattr(count, "__index__"):
        raise TypeError(f"count must be an int, not {type(count).__name__}; see int()")
    count = count if isinstance(count, (int, torch.SymInt)) else operator.index(count)
    if not 0 <= count < _LIMIT:
        raise ValueError(f"count must be from 0 to {_LIMIT - 1:,}, not {count}")
    return count
