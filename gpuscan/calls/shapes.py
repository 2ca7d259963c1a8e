"""Broadcasting, for sizes that may be symbolic under torch.compile."""

from __future__ import annotations

from collections.abc import Sequence

from .. import _torch


def leading(what: str, shape: Sequence[int], trailing: tuple[int, ...]) -> tuple[int, ...]:
    """The dims in front of `trailing`, with which the shape must end."""
    cut = len(shape) - len(trailing)
    if cut < 0 or [*shape[cut:]] != [*trailing]:  # torch 2.11 cannot compile it with tuples
        raise ValueError(
            f"{what} has shape {tuple(shape)}, which must end in {trailing} as the state's "
            "form or shapes= says; expand it, or move those dims to the end"
        )
    return tuple(shape[:cut])


def with_length(shape: Sequence[int], dim: int, length: int) -> tuple[int, ...]:
    return (*shape[:dim], length, *shape[dim + 1 :])


def guard_or_false(condition: bool) -> bool:
    """False where it depends on sizes that a compiled program learns only as it runs."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental import symbolic_shapes  # slow to import

    return symbolic_shapes.guard_or_false(condition)


def _broadcasts_to(size: int, full: int) -> bool:
    if guard_or_false(size == 1) or guard_or_false(size == full):
        return True
    if guard_or_false(size != full):
        return False
    _torch.assume(size == full)  # as torch does of two sizes that it cannot know
    return True


def check_index_length(entries: int, length: int) -> None:
    if guard_or_false(entries != length):
        raise ValueError(
            f"the index of groups has {entries} entries, and dim has {length} elements; "
            "name the dim that the index runs along with dim="
        )
    if not guard_or_false(entries == length):
        _torch.assume(entries == length)


def broadcast(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    # torch.broadcast_shapes would import sympy, which takes longer than loading a kernel.
    rank = max(len(shape) for shape in shapes)
    result = [1] * rank
    for shape in shapes:
        for dim, size in enumerate(shape, start=rank - len(shape)):
            if guard_or_false(result[dim] == 1):
                result[dim] = size
            elif not _broadcasts_to(size, result[dim]):
                listed = " and ".join(str(tuple(shape)) for shape in shapes)
                raise RuntimeError(f"the inputs' shapes {listed} do not broadcast together")
    return tuple(result)


def check_broadcasts(what: str, shape: Sequence[int], to: Sequence[int]) -> None:
    pairs = zip(reversed(shape), reversed(to))
    if len(shape) > len(to) or not all(_broadcasts_to(size, full) for size, full in pairs):
        raise RuntimeError(
            f"{what} has shape {tuple(shape)}, which does not broadcast to {tuple(to)}; "
            "dims are matched from the right, so unsqueeze it where it should repeat"
        )
