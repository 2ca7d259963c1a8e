"""How a state's parts, or the results, are nested. Kernels see only a flat list of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._torch import pytree

_MAX_NODES = 256  # containers and leaves, which also bounds the depth


def leaves_of(tree: Any) -> list[Any]:
    visited = 0

    def count(node: Any) -> bool:
        nonlocal visited
        if (visited := visited + 1) > _MAX_NODES:
            raise ValueError(
                f"a state or a result may hold {_MAX_NODES} containers and values in all; "
                "nest it less, and stack values of one dtype into a tensor"
            )
        return False

    return pytree.tree_leaves(tree, is_leaf=count)


class Structure:
    """That of a pytree: one value, or any nesting of tuples, namedtuples, lists and dicts.

    Calls with one value or a plain tuple skip torch's pytree code, which takes microseconds.
    """

    def __init__(self, example: Any) -> None:
        example = tuple(example) if type(example) is list else example
        self.skeleton = pytree.tree_map(lambda leaf: ..., example)
        self.is_one_value = self.skeleton is ...
        # Any sequence of the parts will do for a flat one.
        self.is_flat = self.is_one_value or (
            isinstance(self.skeleton, tuple) and all(part is ... for part in self.skeleton)
        )
        is_plain = self.is_one_value or (self.is_flat and type(self.skeleton) is tuple)
        self.spec = None if is_plain else pytree.tree_structure(self.skeleton)

    def flatten(self, tree: Any, name: str) -> Any:
        """The parts in order. A flat structure gives `tree` back unchecked, as does None."""
        if self.is_flat or tree is None:
            return tree
        tree = tuple(tree) if type(tree) is list else tree
        try:
            return tuple(self.spec.flatten_up_to(tree))  # type: ignore[union-attr]
        except (ValueError, TypeError) as error:
            raise TypeError(f"{name} must be nested as the state is, {self}: {error}") from None

    def unflatten(self, parts: Sequence[Any]) -> Any:
        if self.spec is None:
            return parts[0] if self.is_one_value else tuple(parts)
        return pytree.tree_unflatten(parts, self.spec)

    def __reduce__(self) -> tuple[Any, ...]:
        """torch's own description of a tree differs between its releases."""
        return Structure, (self.skeleton,)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Structure):
            return NotImplemented
        return (self.is_one_value, self.spec) == (other.is_one_value, other.spec)

    def __repr__(self) -> str:
        return repr(self.skeleton).replace("Ellipsis", "...")


ONE_VALUE, TUPLE = Structure(...), Structure(())  # a plain tuple may have any length


def plain(is_tuple: bool) -> Structure:
    return TUPLE if is_tuple else ONE_VALUE
