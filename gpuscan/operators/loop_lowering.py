"""From a `Loop` and a call's dtypes to a formula. `loops.py` then adds the call's options."""

from __future__ import annotations

from .. import dtypes
from ..expressions.nodes import Node, leaf, make
from . import limits
from .definition import Arrays, Definition, Traits
from .formula import Body, Formula, TensorSpec
from .lowering import Dtypes, Lowering, Specs
from .promotion import COMPLEX, FLOAT, Value, common_dtype, kind_of, promoted, real


class LoopLowering(Lowering):
    """Each part of the state gets the dtype that it would reach in a Python loop."""

    _are_numbers: list[bool]  # the parts that no tensor has given a dtype yet

    def operand_specs(self, definition: Definition) -> tuple[Specs, Specs]:
        def specs(names: tuple[str, ...], arrays: Arrays) -> Specs:
            pairs = zip(names, arrays)
            return tuple([TensorSpec(name, a.shape, is_wide=a.is_wide) for name, a in pairs])

        given = self.given
        return specs(given.inputs, definition.lift), specs(given.initials, definition.start)

    def narrowest_parts(self, definition: Definition) -> list[str]:
        starts = [self.typing.values(array.entries)[0] for array in definition.identity]
        self.parts = [start.dtype for start in starts]
        self._are_numbers = [start.is_number for start in starts]
        for n, start in enumerate(starts):
            if start.is_number:
                self._meet(n, [])
        settled = None
        while settled != (settled := (self.parts[:], self._are_numbers[:])):
            for n, array in enumerate(definition.combine):
                if self._are_numbers[n]:
                    self._meet(n, self.typing.values(array.entries))
        self._are_numbers = [False] * len(starts)
        return self.parts

    def _meet(self, part: int, values: list[Value]) -> None:
        """Promotes a part that is still a Python number with these values."""
        dtype = common_dtype([Value(self.parts[part], (), is_number=True), *values])
        if kind_of(dtype) < FLOAT:
            self.parts[part] = dtype
            self._are_numbers[part] = all(value.is_number for value in values)
            return
        # Not float64, which would drag every result there. The step widens it as far as it must.
        floats = [real(input) for input in self.given.inputs if kind_of(input) >= FLOAT]
        narrowest = min(floats, key=lambda name: dtypes.BY_NAME[name].itemsize, default="float32")
        if kind_of(dtype) == COMPLEX:
            narrowest = promoted(narrowest, "complex64")
        self.parts[part], self._are_numbers[part] = narrowest, False

    def _leaf(self, node: Node) -> Value:
        if node.op == "table":
            dtype = common_dtype(
                self.typing.values([make("number", detail=n) for n in node.detail])
            )
            return Value(dtype, (make("table", (), dtype, node.detail),), is_number=True)
        value = super()._leaf(node)
        return value._replace(is_number=node.op == "a" and self._are_numbers[node.detail[0]])


def _state_of(definition: Definition) -> Arrays:
    return tuple(
        [
            part._replace(entries=tuple([leaf("a", "", *x.detail) for x in part.entries]))
            for part in definition.start
        ]
    )


def lowered(definition: Definition, traits: Traits, given: Dtypes) -> Formula:
    """As in an operator's formula, `identity` stands in for an empty `start`."""
    lowering = LoopLowering(definition, traits, given)
    limits.check_loop_state(len(lowering.fields()))
    lowering.check_dtypes()
    outputs = list(map(lowering.output, definition.results))
    if not outputs:
        last_state = map(lowering.output, _state_of(definition))
        outputs = [(spec._replace(indexing="last"), nodes) for spec, nodes in last_state]
    elif given.has_carry:
        outputs += map(lowering.carried, _state_of(definition))
    specs, results = zip(*outputs)
    return Formula(
        name="loop",
        inputs=lowering.inputs,
        initials=lowering.initials,
        outputs=specs,
        fields=lowering.fields(),
        identity=lowering.state(definition.identity),
        start=lowering.state(definition.start) if given.initials else (),
        results=results,
        body=Body(
            step=lowering.state(definition.combine),
            width=next((part.shape[-1] for part in definition.start if part.is_wide), 0),
            wide_fields=lowering.for_each_field([part.is_wide for part in definition.start]),
        ),
    )
