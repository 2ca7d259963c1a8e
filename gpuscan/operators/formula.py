"""An operator for given dtypes, as graphs of real scalars. Kernels and derivatives are made of it.

Its leaves:

    a, b                     a field of the earlier and of the later state
    x, initial               a word of an input, and of an initial value
    index                    the element's position
    is_lowest, is_highest    whether no lower, or no higher, position is in its line and offsets
    if_empty                 the call's number: the result of nothing, or a variance's correction
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import torch

from .. import dtypes
from ..expressions import storage
from ..expressions.nodes import FALSE, INDEX, Node, Nodes, in_order, leaf, make, rewritten

# Which element of a tensor belongs to a position. An input may give its "lower" or "higher"
# neighbour's, or be a table that is looked up by "segment" or by "position"; an output may keep
# only the "last" of a line.
Reach = Literal["own", "lower", "higher", "segment", "position", "last"]
TABLES = ("segment", "position")


def computed_in(dtype: str) -> str:
    """The dtype of the nodes that are read from such memory."""
    return (
        dtype if dtype == INDEX else dtypes.name(dtypes.widened(dtypes.real(dtypes.BY_NAME[dtype])))
    )


class Port(NamedTuple):
    """A tensor as a formula sees it. An element has a word for each real number in it."""

    dtype: str
    shape: tuple[int, ...] = ()  # trailing dims
    reach: Reach = "own"

    @property
    def torch_dtype(self) -> torch.dtype:
        return dtypes.BY_NAME[self.dtype]

    @property
    def words(self) -> int:
        return math.prod(self.shape) * (1 + self.torch_dtype.is_complex)

    def is_exact_for(self, field: str) -> bool:
        return dtypes.name(dtypes.real(self.torch_dtype)) == ("int64" if field == INDEX else field)

    def leaves(self, op: str, number: int, segment: Node | None = None) -> Nodes:
        args, dtype = [segment] if segment else [], computed_in(self.dtype)
        return tuple([make(op, args, dtype, (number, word)) for word in range(self.words)])


class Formula(NamedTuple):
    name: str
    inputs: tuple[Port, ...]
    initials: tuple[Port, ...]
    outputs: tuple[Port, ...]
    fields: tuple[str, ...]  # the state's dtypes; with none, each element stands alone

    # A node for each field.
    identity: Nodes
    lift: Nodes  # from the inputs
    start: Nodes  # from the initial values; empty without them
    combine: Nodes  # from a and b
    results: tuple[Nodes, ...]  # each output's words, from a and in a scan the inputs

    # From a total a and one of its elements b, a state that serves for all the other elements in
    # a derivative. With it, a reduction's gradient needs no scan.
    others: Nodes = ()
    defeats_identity: Node = FALSE  # whether combining the identity with the state a spoils it
    may_round: bool = False  # a result in 16 bits serves for its field in a derivative

    def state(self, letter: str) -> Nodes:
        return tuple([leaf(letter, computed_in(each), n) for n, each in enumerate(self.fields)])

    def input_words(self, number: int, place: int | None = None) -> Nodes:
        """The leaves of an input, or of one like it in another place."""
        port, segment = self.inputs[number], None
        if port.reach == "segment":
            read = in_order(storage.nodes_in(self))
            segment = next(node.args[0] for node in read if node.op == "x" and node.args)
        return port.leaves("x", number if place is None else place, segment)

    def has_cxx(self) -> bool:
        return any(node.op == "text" for node in in_order(self.combine))

    def substituted(self, replacements: Mapping[Node, Node]) -> Formula:
        return self.rewritten(lambda node, args: replacements.get(node))

    def rewritten(self, change: Callable[[Node, list[Node]], Node | None]) -> Formula:
        graphs = [self.identity, self.lift, self.start, self.combine, self.others, *self.results]
        changed = iter(rewritten(storage.nodes_in((*graphs, self.defeats_identity)), change))
        identity, lift, start, combine, others, *results = [
            tuple([next(changed) for _ in each]) for each in graphs
        ]
        return self._replace(
            identity=identity,
            lift=lift,
            start=start,
            combine=combine,
            others=others,
            results=tuple(results),
            defeats_identity=next(changed),
        )

    def state_ports(self, fields: Sequence[int]) -> tuple[Port, ...]:
        return tuple([Port("int64" if self.fields[n] == INDEX else self.fields[n]) for n in fields])

    def results_read(self, op: str) -> bool:
        """Whether they have a leaf of this kind."""
        return any(node.op == op for node in in_order(storage.nodes_in(self.results)))

    def to_text(self) -> str:
        return storage.dumps("formula", self)


def from_text(text: str) -> Formula:
    name, *rest = storage.loads("formula", text)
    if not re.fullmatch(r"\w{1,100}", name, re.ASCII):  # it becomes part of a file's name
        raise ValueError(name)
    ports = [tuple([Port(*each) for each in group]) for group in rest[:3]]
    return Formula(name, *ports, *rest[3:])  # type: ignore[arg-type]
