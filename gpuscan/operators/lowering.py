"""From an operator and a call's dtypes to its `Formula`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import dtypes
from ..expressions.nodes import FALSE, INDEX, Node, Nodes, cast, leaf, make, number
from . import limits
from .definition import Array, Arrays, Definition, Traits
from .formula import Formula, TensorSpec, computed_in
from .promotion import COMPLEX, FLOAT, Typing, Value, common_dtype, kind_of, real
from .symbols import Symbol

Specs = tuple[TensorSpec, ...]


class Dtypes(NamedTuple):
    """The names of a call's dtypes."""

    inputs: tuple[str, ...]
    initials: tuple[str, ...] = ()
    accumulate: str | None = None
    cast: str | None = None  # `dtype=`, to which each input is converted first
    common: str | None = None  # a built-in computes in this one dtype throughout
    has_carry: bool = False  # a line's last state follows the results, in the form of `initial`


def _check_accumulate(accumulate: str | None, parts: Sequence[str]) -> None:
    def fits(part: str) -> bool:
        ours, theirs = kind_of(accumulate or part), kind_of(part)
        return (ours >= FLOAT) == (theirs >= FLOAT) and (accumulate != "bool" or part == "bool")

    if not any(map(fits, parts)):
        raise TypeError(
            f"accumulate=torch.{accumulate} cannot hold results of torch.{parts[0]}; choose one "
            "of the same kind, or change the result with dtype="
        )


def _check_initial(initial: str, part: str) -> None:
    if kind_of(initial) >= FLOAT and kind_of(initial) > kind_of(part):
        kind = "complex" if kind_of(initial) == COMPLEX else "floating"
        raise TypeError(f"initial is {kind} and the scan is in torch.{part}; pass a {kind} dtype")


def _identity_component(value: object, field: str, may_wrap: bool) -> Node:
    holder = dtypes.BY_NAME["int32" if field == INDEX else field]
    return number(dtypes.identity(value, holder, may_wrap), computed_in(field))  # type: ignore[arg-type]


class Lowering:
    """Finds the dtype of each part of the state, and turns traced graphs into real nodes."""

    def __init__(self, definition: Definition, traits: Traits, given: Dtypes) -> None:
        self.traits, self.given = traits, given
        self.inputs, self.initials = self.operand_specs(definition)
        self.typing = Typing(given.accumulate, self._leaf)
        # A part that is only a Python float, as in `lift=lambda x: (x, 1.0)`, gets these dtypes.
        inputs = [given.common] if given.common else given.inputs
        self._floats = [real(input) for input in inputs]
        self.sizes = [len(field.entries) for field in definition.identity]
        # Each part's dtype widens until `combine` keeps it.
        self.parts = self.narrowest_parts(definition)
        while self.parts != (
            wider := [self._dtype_of(*pair) for pair in zip(definition.combine, self.parts)]
        ):
            self.parts = wider

    def operand_specs(self, definition: Definition) -> tuple[Specs, Specs]:
        """Those of the inputs, and of the initial values."""
        return (
            tuple(map(TensorSpec, self.given.inputs, definition.inputs)),
            tuple(map(TensorSpec, self.given.initials, definition.initials)),
        )

    def narrowest_parts(self, definition: Definition) -> list[str]:
        return [self._dtype_of(field) for field in definition.lift]

    def _dtype_of(self, array: Array, least: str | None = None) -> str:
        values = self.typing.values(array.entries) + [Value(least, ())] * bool(least)  # type: ignore[arg-type]
        if all(value.is_number for value in values) and kind_of(common_dtype(values)) >= FLOAT:
            values += [Value(dtype, ()) for dtype in self._floats]
        return common_dtype(values)

    def _reals_in(self, part: int) -> int:
        """The fields that each of its entries takes: two if it is complex."""
        return 1 + (kind_of(self.parts[part]) == COMPLEX)

    def _leaf(self, node: Node) -> Value:
        """A traced leaf names a part and an entry. Its typed leaves name fields or components."""
        if node.op == "scalar":
            return Value("float64", (leaf("scalar", "float64", *node.detail),))
        if node.op == "index":
            dtype = INDEX if self.traits.has_narrow_positions else "int64"
            return Value(dtype, (cast(leaf("index", INDEX), dtype),))
        n, entry = node.detail
        if node.op in ("a", "b"):
            first = sum(self.sizes[m] * self._reals_in(m) for m in range(n))
            reals, dtype = self._reals_in(n), computed_in(self.typing.stored_as(self.parts[n]))
            places = range(first + entry * reals, first + (entry + 1) * reals)
            return Value(self.parts[n], tuple([leaf(node.op, dtype, place) for place in places]))
        spec = (self.inputs if node.op == "x" else self.initials)[n]
        reals = 1 + spec.torch_dtype.is_complex
        value = Value(spec.dtype, spec.leaves(node.op, n)[entry * reals :][:reals])
        if node.op == "initial":
            return self._initial(value)
        value = self.typing.rounded(value, self.given.cast) if self.given.cast else value
        return self.typing.converted(value, self.given.common or value.dtype)

    def _initial(self, value: Value) -> Value:
        """A built-in converts an integer `initial` to its own dtype."""
        common = self.given.common
        if common is None or kind_of(value.dtype) >= FLOAT:
            return value
        if kind_of(common) >= FLOAT:
            return self.typing.converted(value, common)
        if self.traits.always_loses:  # it must not wrap round, and then win a comparison
            return Value(common, (make("saturated", value.components, common, common),))
        return value

    def check_dtypes(self) -> None:
        parts = [self.given.common] if self.given.common else self.parts
        _check_accumulate(self.given.accumulate, parts)
        for initial, part in zip(self.given.initials, parts):
            _check_initial(initial, part)

    def components(self, array: Array, dtype: str) -> Nodes:
        values = [
            self.typing.converted(value, dtype) for value in self.typing.values(array.entries)
        ]
        return tuple([component for value in values for component in value.components])

    def state(self, arrays: Arrays) -> Nodes:
        return tuple(
            [component for pair in zip(arrays, self.parts) for component in self.components(*pair)]
        )

    def fields(self) -> tuple[str, ...]:
        return self.for_each_field(list(map(self.typing.stored_as, self.parts)))

    def for_each_field(self, by_part: Sequence[Any]) -> tuple[Any, ...]:
        counts = [size * self._reals_in(n) for n, size in enumerate(self.sizes)]
        return tuple([value for value, count in zip(by_part, counts) for _ in range(count)])

    def identity(self, arrays: Arrays, may_wrap: bool) -> Nodes:
        values = []
        for n, array in enumerate(arrays):
            for entry in array.entries:
                real, imag = [arg.value for arg in entry.args] or (entry.value, 0)
                if imag and self._reals_in(n) == 1:
                    raise TypeError("identity is complex and its part is not; pass complex inputs")
                values += [real, imag][: self._reals_in(n)]
        return tuple([_identity_component(*pair, may_wrap) for pair in zip(values, self.fields())])

    def output(self, array: Array) -> tuple[TensorSpec, Nodes]:
        dtype = self._dtype_of(array)
        spec = TensorSpec("int64" if dtype == INDEX else dtype, array.shape, "own", array.is_wide)
        return spec, self.components(array, dtype)

    def carried(self, array: Array) -> tuple[TensorSpec, Nodes]:
        """A carry's output. It has the state's precision, and stores only a line's last value."""
        dtype = self._dtype_of(array)
        stored = self.typing.stored_as(dtype)
        if kind_of(dtype) == COMPLEX:
            stored = "complex128" if stored == "float64" else "complex64"
        return TensorSpec(stored, array.shape, "last", array.is_wide), self.components(array, dtype)


def carry_of(definition: Definition) -> Arrays:
    """The state itself. Where a built-in's state has auxiliary parts, it is the first result."""
    if len(definition.identity) != len(definition.initials):
        return definition.results[:1]
    return tuple([Symbol.of_leaves("a", *pair).array() for pair in enumerate(definition.initials)])


def lowered(definition: Definition, traits: Traits, given: Dtypes, *, may_wrap: bool) -> Formula:
    lowering = Lowering(definition, traits, given)
    limits.check_state(len(lowering.fields()))
    lowering.check_dtypes()
    carry = map(lowering.carried, carry_of(definition) if given.has_carry else ())
    outputs, results = zip(*map(lowering.output, definition.results), *carry)
    defeats = definition.defeats_identity
    return Formula(
        name=traits.name,
        inputs=lowering.inputs,
        initials=lowering.initials,
        outputs=outputs,
        fields=lowering.fields(),
        identity=lowering.identity(definition.identity, may_wrap),
        lift=lowering.state(definition.lift),
        start=lowering.state(definition.start) if given.initials else (),
        combine=lowering.state(definition.combine),
        results=results,
        others=lowering.state(definition.others),
        defeats_identity=lowering.typing.values([defeats])[0].components[0] if defeats else FALSE,
        # Rounded, an `initial` could tie with an element that it beats, and take a share of the
        # gradient.
        may_round=traits.may_round
        and not (given.accumulate or (given.initials and traits.always_loses)),
    )


def common_of(traits: Traits, dtype: str, is_asked_for: bool) -> str:
    """The dtype that a built-in computes in. `is_asked_for` says that `dtype=` chose it."""
    if kind_of(dtype) == COMPLEX and not traits.takes_complex:
        raise TypeError(f"{traits.name} is not defined for torch.{dtype}; take .real or .abs()")
    if kind_of(dtype) < FLOAT and traits.integers == "refuse":
        raise RuntimeError(f"{traits.name} needs a floating dtype, not torch.{dtype}; use .float()")
    widens = kind_of(dtype) < FLOAT and traits.integers == "widen" and not is_asked_for
    return "int64" if widens else dtype


def of_cxx(
    combine: Sequence[str], identity: Sequence[str], given: Dtypes, *, may_wrap: Sequence[bool]
) -> Formula:
    """Each part keeps its input's dtype, and each expression is an opaque node."""
    for input in given.inputs:
        if COMPLEX in (kind_of(input), kind_of(given.accumulate or input)):
            raise TypeError("an Operator in C++ takes no complex numbers; write it in Python")
        _check_accumulate(given.accumulate, [input])
    fields = tuple([given.accumulate or computed_in(input) for input in given.inputs])
    for initial, field in zip(given.initials, fields):
        _check_initial(initial, field)
    inputs, initials = tuple(map(TensorSpec, given.inputs)), tuple(map(TensorSpec, given.initials))
    outline = Formula("custom", inputs=inputs, initials=initials, fields=fields)
    a, b = outline.state("a"), outline.state("b")

    def read(op: str, specs: Sequence[TensorSpec]) -> Nodes:
        return tuple([cast(spec.leaves(op, n)[0], a[n].dtype) for n, spec in enumerate(specs)])

    def identity_of(n: int) -> Node:
        try:
            value = dtypes.number_in(identity[n])
        except ValueError:
            return make("text", (), a[n].dtype, identity[n])
        return _identity_component(value, fields[n], may_wrap[n])

    carry = tuple([TensorSpec(field, indexing="last") for field in fields if given.has_carry])
    return outline._replace(
        outputs=inputs + carry,
        identity=tuple(map(identity_of, range(len(fields)))),
        lift=read("x", inputs),
        start=read("initial", initials),
        combine=tuple([make("text", a + b, a[n].dtype, field) for n, field in enumerate(combine)]),
        results=tuple([(field,) for field in a + a[: len(carry)]]),
    )
