"""Functions that only move entries. torch itself works out where each one goes."""

from __future__ import annotations

from typing import Any

import torch

from ..symbols import FUNCTIONS, Function, named, rearranged, symbol
from .elementwise import to

_MOVES = (
    "transpose swapaxes swapdims t permute movedim reshape view flatten unflatten squeeze "
    "unsqueeze expand broadcast_to repeat tile flip roll narrow select diagonal unbind chunk split"
)


def _move(name: str) -> Function:
    return lambda x, *args, **options: rearranged(lambda t: getattr(t, name)(*args, **options), x)


def _joining(join: Function) -> Function:
    return lambda tensors, *args, **options: rearranged(
        lambda *places: join(places, *args, **options), *tensors
    )


def _filled(move: Function, fill: Any, *values: Any) -> Any:
    """For a move that leaves zeros in the gaps. The fill comes first, so that index 0 picks it."""
    fill = to(fill, symbol(values[0]))
    return rearranged(lambda fill, *places: move(*places), fill, *values)


def _with_zeros(move: Function) -> Function:
    return lambda x, *args, **options: _filled(lambda t: move(t, *args, **options), 0, x)


@named("pad")
def _pad(x: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    return _filled(lambda t: torch.nn.functional.pad(t, pad, mode), value or 0, x)


FUNCTIONS |= {name: _move(name) for name in _MOVES.split()}
FUNCTIONS |= {name: _joining(getattr(torch, name)) for name in ("stack", "cat", "hstack", "vstack")}
FUNCTIONS |= {n: _with_zeros(getattr(torch, n)) for n in ("diag", "diag_embed", "tril", "triu")}
FUNCTIONS.update(
    block_diag=lambda *blocks: _filled(torch.block_diag, 0, *blocks),
    expand_as=lambda x, other: symbol(x).expand(other.shape),
    T=lambda x: x.permute(tuple(range(x.ndim))[::-1]),
    mT=lambda x: x.transpose(-2, -1),
    H=lambda x: x.T.conj(),
    mH=lambda x: x.mT.conj(),
    dim=lambda x: x.ndim,
    size=lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    numel=lambda x: len(x.entries),
)
