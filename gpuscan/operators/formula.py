"""An operator for given dtypes, as graphs of real scalars. Kernels and derivatives are made of it.

Its leaves:

    a, b                     a field of the earlier and of the later state
    x, initial               a component of an input, and of an initial value
    index                    the element's position; with groups, its position in the input.
                             In the results of a reduction without offsets, the line's length
    is_lowest, is_highest    whether no lower, or no higher, position is in its line and offsets
    is_in_tail               whether it lies past the last of the offsets
    is_kept                  in a transform, whether it is outside the tail, and the mask keeps it
    segment                  the number of its segment; a scan knows that only at the segment's ends
    scalar                   one of the call's scalars, such as a variance's correction

Those of a formula that restarts itself, for which `is_lowest` and `is_highest` ignore offsets:

    is_segment_lowest, is_segment_highest    whether the element is at that end of its segment

Those of a loop, which runs once for each segment of each line:

    a, b                                     a field of its state, and of the state that it replays
    in_lowest_segment, in_highest_segment    whether no lower, or no higher, segment is in the line

A loop may keep one trailing dim as a dim, its *wide* dim. A wide field, component or node then
stands for all the entries along that dim. A node is wide if one of its arguments is, unless it
reduces that dim.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import torch

from .. import dtypes
from ..expressions import storage
from ..expressions.nodes import FALSE, INDEX, Node, Nodes, leaf, make, rewritten, topological_order

# Which element of a tensor belongs to a position.
Indexing = Literal[
    "own",
    "lower", "higher",  # that neighbour's
    "segment",  # it has one for each segment; an output keeps the segment's last result
    "last",  # an output that keeps a line's last result, with size 1 along `dim`
    # Only in loops:
    "line",  # it has one for each line, and lacks `dim`
    "checkpoint",  # it has one for every `Body.interval` positions
    "partial_sum",  # an output that is summed over every `Body.summed_lines` lines
]  # fmt: skip
SEGMENT = leaf("segment", "int32")
IN_TAIL, IS_KEPT = leaf("is_in_tail", "bool"), leaf("is_kept", "bool")


def segment_ends(reverse: bool) -> tuple[Node, Node]:
    """Whether an element is its segment's first, and its last, in the direction of the scan."""
    lowest, highest = leaf("is_segment_lowest", "bool"), leaf("is_segment_highest", "bool")
    return (highest, lowest) if reverse else (lowest, highest)


def computed_in(dtype: str) -> str:
    """The dtype of the nodes that are read from such memory."""
    return (
        dtype if dtype == INDEX else dtypes.name(dtypes.widened(dtypes.real(dtypes.BY_NAME[dtype])))
    )


class TensorSpec(NamedTuple):
    """A tensor as a formula sees it. Each real number in an element is a *component*."""

    dtype: str
    shape: tuple[int, ...] = ()  # trailing dims
    indexing: Indexing = "own"
    is_wide: bool = False  # its last dim is a loop's wide dim, which each component spans

    @property
    def torch_dtype(self) -> torch.dtype:
        return dtypes.BY_NAME[self.dtype]

    @property
    def components(self) -> int:
        shape = self.shape[:-1] if self.is_wide else self.shape
        return math.prod(shape) * (1 + self.torch_dtype.is_complex)

    def is_exact_for(self, field: str) -> bool:
        return dtypes.name(dtypes.real(self.torch_dtype)) == ("int64" if field == INDEX else field)

    def leaves(self, op: str, number: int, segment: Node | None = None) -> Nodes:
        args, dtype = [segment] if segment else [], computed_in(self.dtype)
        return tuple(
            [make(op, args, dtype, (number, component)) for component in range(self.components)]
        )


class Body(NamedTuple):
    """What a loop does at each position, in place of `lift` and `combine`.

    A gradient's loop needs the forward loop's states, in reverse. It *replays* them: from each
    checkpoint it takes the forward steps again, up to the next.
    """

    step: Nodes  # each field after the position, from a, b and the operands
    restore: Nodes = ()  # each field of b, from the checkpoints
    replay: Nodes = ()  # each field of b after the position, from b and the operands
    interval: int = 0  # the positions between checkpoints, if it writes or reads any
    summed_dim: int = 0  # for partial sums; it is negative, and leaves out the trailing dims
    summed_lines: int = 1
    width: int = 0  # the size of the wide dim, if it has one
    wide_fields: tuple[bool, ...] = ()  # for each field of a
    wide_replayed: tuple[bool, ...] = ()  # for each field of b


class Formula(NamedTuple):
    """The state is flattened to *fields*, each of which is one real number."""

    name: str
    inputs: tuple[TensorSpec, ...]
    initials: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    fields: tuple[str, ...] = ()  # the state's dtypes; with none, each element stands alone

    # A node for each field.
    identity: Nodes = ()
    lift: Nodes = ()  # from the inputs
    start: Nodes = ()  # from the initial values; empty without them
    combine: Nodes = ()  # from a and b
    results: tuple[Nodes, ...] = ()  # each output's components, from a and in a scan the inputs

    # Optional. From a line's total a and one of its elements b, the total of the other elements,
    # as far as a derivative depends on it. With it, a reduction's gradient needs no scan.
    others: Nodes = ()
    defeats_identity: Node = FALSE  # whether combine(identity, a) differs from a, as 0 * inf does
    may_round: bool = False  # a derivative may read a field from a result rounded to 16 bits
    restarts_itself: bool = False  # at offsets, so kernels only tell it where those are

    # Only a loop has one. It always has a `start`. Its results are from the state before the step,
    # but those by "line" or "segment" are linear in the last state.
    body: Body | None = None

    def state(self, letter: str) -> Nodes:
        return tuple([leaf(letter, computed_in(field), n) for n, field in enumerate(self.fields)])

    def input_components(self, number: int, place: int | None = None) -> Nodes:
        """The leaves of an input, or of one like it in another place."""
        spec, segment = self.inputs[number], None
        if spec.indexing == "segment":
            read = topological_order(storage.nodes_in(self))
            segment = next((node.args[0] for node in read if node.op == "x" and node.args), SEGMENT)
        return spec.leaves("x", number if place is None else place, segment)

    def has_cxx(self) -> bool:
        return self.reads("text")

    def reads(self, op: str) -> bool:
        """Whether it has a node of this kind."""
        return any(node.op == op for node in topological_order(storage.nodes_in(self)))

    def substituted(self, replacements: Mapping[Node, Node]) -> Formula:
        return self.rewritten(lambda node, args: replacements.get(node))

    def rewritten(self, change: Callable[[Node, list[Node]], Node | None]) -> Formula:
        body = self.body or Body(())
        graphs = [self.identity, self.lift, self.start, self.combine, self.others]
        graphs += [body.step, body.restore, body.replay, *self.results]
        changed = iter(rewritten(storage.nodes_in((*graphs, self.defeats_identity)), change))
        identity, lift, start, combine, others, step, restore, replay, *results = [
            tuple([next(changed) for _ in graph]) for graph in graphs
        ]
        return self._replace(
            identity=identity,
            lift=lift,
            start=start,
            combine=combine,
            others=others,
            results=tuple(results),
            defeats_identity=next(changed),
            body=self.body and self.body._replace(step=step, restore=restore, replay=replay),
        )

    def state_specs(self, fields: Sequence[int]) -> tuple[TensorSpec, ...]:
        return tuple(
            [TensorSpec("int64" if self.fields[n] == INDEX else self.fields[n]) for n in fields]
        )

    def specs_of(self, roles: Sequence[str]) -> list[TensorSpec]:
        """For a call's tensors, in order. Masks and the like get one with no trailing dims."""
        known = {"inputs": self.inputs, "initial": self.initials, "outputs": self.outputs}
        return [
            known[role][roles[:n].count(role)] if role in known else TensorSpec("bool")
            for n, role in enumerate(roles)
        ]

    def results_read(self, op: str) -> bool:
        """Whether the results have a leaf of this kind."""
        return any(node.op == op for node in topological_order(storage.nodes_in(self.results)))

    def to_text(self) -> str:
        return storage.dumps("formula", self)


def from_text(text: str) -> Formula:
    name, *rest = storage.loads("formula", text)
    if not re.fullmatch(r"\w{1,100}", name, re.ASCII):  # it becomes part of a file's name
        raise ValueError(name)
    specs = [tuple([TensorSpec(*fields) for fields in group]) for group in rest[:3]]
    formula = Formula(name, *specs, *rest[3:])  # type: ignore[arg-type]
    return formula._replace(body=formula.body and Body(*formula.body))
