"""Indexing, by constants or by values.

A value picks among entries that are already in registers, by selects. So no index reads memory, and
one that is out of range gives NaN, or for integers the mark that bad offsets give.
"""

from __future__ import annotations

from typing import Any

import torch

from ..symbols import Symbol, Untraceable, elementwise, named, of_constant, rearranged
from .elementwise import of_one_dtype, where

Key = tuple[Any, ...]  # what stands in the brackets


def _dims_taken(item: Any) -> int:
    """How many of the tensor's dims one item of a key stands for."""
    if isinstance(item, (torch.Tensor, list)):
        given = torch.as_tensor(item)
        return given.ndim if given.dtype == torch.bool else 1
    return 0 if item is None or item is Ellipsis or isinstance(item, bool) else 1


def _dim_of(key: Key, place: int, rank: int) -> int:
    if any(item is Ellipsis for item in key[:place]):
        return rank - sum(map(_dims_taken, key[place:]))
    return sum(map(_dims_taken, key[:place]))


def _chosen(options: list[Any], index: Any) -> Any:
    """`options[index]`, by a tree of selects on the index's bits. Any index gives some option."""
    bit = 1
    while len(options) > 1:
        is_set, pairs = (index & bit) != 0, zip(options[::2], options[1::2])
        unpaired = options[-1:] if len(options) % 2 else []
        options, bit = [where(is_set, odd, even) for even, odd in pairs] + unpaired, 2 * bit
    return options[0]


def _constant_index(value: int, like: Symbol) -> torch.Tensor:
    return torch.full(like.shape, value, device="cpu")


def _replaced(key: Key, place: int, item: Any) -> Key:
    return (*key[:place], item, *key[place + 1 :])


def _looked_up(x: Any, key: Key, counts_from_end: bool) -> Any:
    """Takes the first index that is a value. For each constant that it could be, it looks again."""
    places = [n for n, item in enumerate(key) if isinstance(item, Symbol)]
    if not places:
        return rearranged(lambda t: t[key], x)
    x = of_one_dtype(x)
    place, dim = places[0], _dim_of(key, places[0], x.ndim)
    if not 0 <= dim < x.ndim:
        raise Untraceable(f"there are too many indices for shape {tuple(x.shape)}")
    index, size = elementwise("as_index", key[place]), x.shape[dim]
    if counts_from_end:
        index = where(index < 0, index + size, index)

    def spread(entries: torch.Tensor) -> torch.Tensor:
        """For each entry of the result, the entry of the index that picks it."""
        sizes = [-1 if n == dim else 1 for n in range(x.ndim)]
        along_dim = entries.view(sizes).expand(*x.shape[:dim], -1, *x.shape[dim + 1 :])
        zeros = [_constant_index(0, item) if isinstance(item, Symbol) else item for item in key]
        return along_dim[_replaced(tuple(zeros), place, entries)]

    keys = [_replaced(key, place, _constant_index(n, index)) for n in range(size)]
    options = [_looked_up(x, constant_key, counts_from_end) for constant_key in keys]
    is_inside = rearranged(spread, (index >= 0) & (index < size))
    found = _chosen(options, rearranged(spread, index))
    return where(is_inside, found, elementwise("invalid", found))


@named("getitem")
def _getitem(x: Any, key: Any) -> Any:
    items = key if isinstance(key, tuple) else (key,)
    listed = [entry for item in items if isinstance(item, list) for entry in item]
    if any(isinstance(entry, Symbol) for entry in listed):  # torch reads such a list in two ways
        raise Untraceable("a list of values is no index; write x[i, j], or x[torch.stack([i, j])]")
    return _looked_up(x, items, counts_from_end=True)


@named("gather")
def _gather(x: Any, dim: int, index: Any) -> Any:
    if index.ndim != x.ndim:
        raise Untraceable(
            f"gather's index must have {x.ndim} dims as its input has, not {index.ndim}"
        )
    key = list(torch.meshgrid([torch.arange(n, device="cpu") for n in index.shape], indexing="ij"))
    key[dim] = index
    return _looked_up(x, tuple(key), counts_from_end=False)


@named("take_along_dim")
def _take_along_dim(x: Any, indices: Any, dim: int | None = None) -> Any:
    x = of_one_dtype(x)
    if dim is None:
        return _gather(x.flatten(), 0, indices.flatten())
    sizes = [max(pair) for pair in zip(x.shape, indices.shape)]
    sizes[dim] = -1
    return _gather(x.expand(sizes), dim, indices.expand(sizes))


@named("index_select")
def _index_select(x: Any, dim: int, index: Any) -> Any:
    before = (slice(None),) * range(x.ndim)[dim]
    return _looked_up(x, (*before, index.reshape(-1)), counts_from_end=False)


@named("one_hot")
def _one_hot(index: Any, num_classes: int = -1) -> Any:
    if num_classes < 1:
        raise Untraceable("one_hot needs num_classes in a kernel, since shapes are fixed")
    classes = of_constant(torch.arange(num_classes, device="cpu"))
    return (elementwise("as_index", index)[..., None] == classes).long()
