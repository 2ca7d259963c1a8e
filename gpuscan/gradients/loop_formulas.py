"""Derives the loops that compute a loop's derivatives.

With the step (h[t], y[t]) = f(h[t-1], x[t]), the cotangent c of the state obeys

    (c[t-1], dx[t]) = the VJP of f at (h[t-1], x[t]), applied to (c[t], dy[t]).

That is another loop, which runs the other way with c as its state. It also adds up the gradient of
each operand that is the same at every step.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from .. import dtypes
from ..expressions.derivatives import add_gradients, jvp, vjp
from ..expressions.nodes import (
    FLOATS,
    INDEX,
    Node,
    Nodes,
    apply,
    cast,
    leaf,
    number,
    select,
    substituted,
)
from ..expressions.storage import nodes_in
from ..operators import Formula, TensorSpec, loops
from ..operators.formula import Body, Indexing, computed_in
from . import loop_sizes, wide_products
from .reverse import SHAPE, Derived, Key

_LEAF_OPS = {"inputs": "x", "initial": "initial"}


class Options(NamedTuple):
    """All about a backward pass, apart from the loop's formula, that its own depends on."""

    wanted: tuple[Key, ...]  # the operands that need a gradient
    given: tuple[int, ...]  # the outputs that have a cotangent
    reverse: bool  # of the forward loop
    constant: tuple[Key, ...] = ()  # wanted inputs that are the same at every step
    # Wanted inputs that many lines share, with the dim and the number of lines in a partial sum.
    shared: tuple[Key, ...] = ()
    summed_dim: int = 0
    summed_lines: int = 1


class StoredStates(NamedTuple):
    """How a loop hands states to its gradient: as a tensor for each dtype, wide or not."""

    fields: tuple[tuple[int, ...], ...]  # those in each tensor
    interval: int  # the positions between checkpoints; 0 if every state is stored

    def specs(self, formula: Formula) -> list[TensorSpec]:
        indexing: Indexing = "checkpoint" if self.interval else "own"
        body, specs = _body(formula), []
        for fields in self.fields:
            dtype, is_wide = formula.fields[fields[0]], body.wide_fields[fields[0]]
            shape = (len(fields), body.width) if is_wide else (len(fields),)
            specs.append(TensorSpec("int32" if dtype == INDEX else dtype, shape, indexing, is_wide))
        return specs


def differentiable_outputs(formula: Formula) -> tuple[int, ...]:
    return tuple(
        [
            n
            for n, spec in enumerate(formula.outputs)
            if dtypes.is_inexact(spec.torch_dtype) and spec.indexing != "checkpoint"
        ]
    )


def _body(formula: Formula) -> Body:
    assert formula.body is not None
    if formula.body.replay or formula.body.summed_dim:
        raise RuntimeError(
            "this gradient of a loop was taken without create_graph=True, and has no derivative"
        )
    return formula.body


def spec_of(formula: Formula, key: Key) -> TensorSpec:
    return (formula.inputs if key.kind == "inputs" else formula.initials)[key.number]


def _leaves_of(formula: Formula, key: Key) -> Nodes:
    return spec_of(formula, key).leaves(_LEAF_OPS[key.kind], key.number)


def _summed_in(spec: TensorSpec, indexing: Indexing, fields: Sequence[str]) -> TensorSpec:
    """For a sum of such gradients: in float64 if any field is, and else in float32 at least.

    Wide partial sums take as much memory as a whole input. Those of bfloat16 are added up in
    float32, and then rounded: that costs about as much accuracy as rounding their total does.
    """
    name = "float64" if "float64" in fields else computed_in(spec.dtype)
    if (name, spec.dtype, indexing, spec.is_wide) == ("float32", "bfloat16", "partial_sum", True):
        name = "bfloat16"
    if spec.torch_dtype.is_complex:
        name = "complex128" if name == "float64" else "complex64"
    return spec._replace(dtype=name, indexing=indexing)


class _Derivation:
    """The backward loop, in which the leaves b stand for the forward state before the step."""

    def __init__(self, forward: Formula, options: Options) -> None:
        self.forward, self.options = forward, options
        self.operands = {
            "inputs": {Key("inputs", n): spec for n, spec in enumerate(forward.inputs)},
            "initial": {Key("initial", n): spec for n, spec in enumerate(forward.initials)},
        }
        self.before, self.cotangent = forward.state("b"), forward.state("a")
        as_before = dict(zip(self.cotangent, self.before))
        self.replay = substituted(_body(forward).step, as_before)

        seeds, final_seeds = list(zip(self.replay, self.cotangent)), list[tuple[Node, Node]]()
        for n in options.given:
            spec, result = forward.outputs[n], substituted(forward.results[n], as_before)
            if spec.indexing == "own":
                seeds += zip(result, self.read("inputs", Key("grad", n), spec))
                continue
            grads = self.read("initial", Key("grad", n), spec)
            if spec.indexing == "line":
                _, in_last_segment = loops.in_first_and_last_segment(options.reverse)
                grads = tuple([select(in_last_segment, grad, 0) for grad in grads])
            final_seeds += zip(result, grads)

        wanted = [node for key in options.wanted for node in _leaves_of(forward, key)]
        found = vjp(seeds, [*self.before, *wanted])
        if _body(forward).width:
            constant = {node for key in options.constant for node in _leaves_of(forward, key)}
            pairs = zip([*self.before, *wanted], found)
            found = wide_products.regrouped(found, {term for x, term in pairs if x in constant})
        self.step, self.start = list(found[: len(self.before)]), list(vjp(final_seeds, self.before))
        self.wide_fields = list(_body(forward).wide_fields)
        self.at_each_step = dict(zip(wanted, found[len(self.before) :]))
        self.at_the_start = dict(zip(wanted, vjp(zip(forward.start, self.cotangent), wanted)))
        self.outputs = [self._gradient(key) for key in options.wanted]

    def read(self, role: str, key: Key, spec: TensorSpec) -> Nodes:
        self.operands[role][key] = spec
        return spec.leaves(_LEAF_OPS[role], len(self.operands[role]) - 1)

    def _gradient(self, key: Key) -> tuple[TensorSpec, Nodes]:
        spec, leaves = spec_of(self.forward, key), _leaves_of(self.forward, key)
        fields, terms = self.forward.fields, [self.at_each_step[x] for x in leaves]
        if key in self.options.shared:
            return _summed_in(spec, "partial_sum", fields), tuple(terms)
        if key.kind == "inputs" and key not in self.options.constant:
            return spec, tuple(terms)
        summed = _summed_in(spec, "segment", fields)
        dtype, totals = computed_in(summed.dtype), []
        for node, term in zip(leaves, terms):
            total, (term, factor) = number(0, dtype), wide_products.split_factor(term)
            if term.value != 0:
                self.start.append(total)
                self.wide_fields.append(spec.is_wide)
                total = leaf("a", dtype, len(self.step))
                self.step.append(add_gradients(total, cast(term, dtype)))
            total = apply("mul_zero_wins", total, factor)
            totals.append(add_gradients(total, cast(self.at_the_start[node], dtype)))
        return summed, tuple(totals)

    def formula(self, restore: Nodes, interval: int) -> Formula:
        specs, results = zip(*self.outputs)
        return Formula(
            name=f"{self.forward.name}_backward"[-100:],
            inputs=tuple(self.operands["inputs"].values()),
            initials=tuple(self.operands["initial"].values()),
            outputs=specs,
            fields=tuple([node.dtype for node in self.step]),
            start=tuple(self.start),
            results=results,
            body=Body(
                step=tuple(self.step),
                restore=restore,
                replay=self.replay,
                interval=interval,
                summed_dim=self.options.summed_dim,
                summed_lines=self.options.summed_lines,
                width=_body(self.forward).width,
                wide_fields=tuple(self.wide_fields),
                wide_replayed=_body(self.forward).wide_fields,
            ),
        )

    def replayed_fields(self) -> list[int]:
        """Those of the forward state that the gradient depends on."""
        results = [node for _, result in self.outputs for node in result]
        steps = [self.step[n] for n in loops.fields_needed("a", tuple(self.step), results)]
        return loops.fields_needed("b", self.replay, results + steps)


def _without_unread(
    formula: Formula, keys: dict[str, list[Key]], targets: Sequence[Key]
) -> Derived:
    """`keys` names its operands, by role. Its last input has the call's shape and device."""
    kept: dict[str, list[int]] = {}
    for role, op in _LEAF_OPS.items():
        read = sorted(loops.numbers_read(op, nodes_in(formula)))
        kept[role] = sorted(read, key=lambda n: keys[role][n].kind != "result")
        formula = loops.renumbered(formula, op, loops.places_among(kept[role], len(keys[role])))
    inputs = [(keys["inputs"][n], formula.inputs[n]) for n in kept["inputs"]]
    if not inputs or inputs[-1][0].kind != "grad":  # the others may all be broadcast
        inputs.append((SHAPE, TensorSpec("bool")))
    formula = formula._replace(
        inputs=tuple([spec for _, spec in inputs]),
        initials=tuple([formula.initials[n] for n in kept["initial"]]),
    )
    read_keys = [key for key, _ in inputs] + [keys["initial"][n] for n in kept["initial"]]
    return Derived(formula, tuple(read_keys), tuple(targets))


def checkpoints_for(forward: Formula, options: Options) -> StoredStates:
    """Enough for any backward pass that is given, or wants, no more than `options` says."""
    replayed = _Derivation(forward, options).replayed_fields()
    body, alike = _body(forward), dict[tuple[str, bool], list[int]]()
    for n in replayed:
        alike.setdefault((forward.fields[n], body.wide_fields[n]), []).append(n)
    # An outer level of torch.func may already have chosen it.
    interval = body.interval or loop_sizes.checkpoint_interval(forward, replayed)
    return StoredStates(tuple(map(tuple, alike.values())), interval)


def storing(forward: Formula, stored: StoredStates) -> Formula:
    """With outputs that hold the state before a step, after its own."""
    state = forward.state("a")
    return forward._replace(
        outputs=(*forward.outputs, *stored.specs(forward)),
        results=(*forward.results, *[tuple([state[n] for n in own]) for own in stored.fields]),
        body=_body(forward)._replace(interval=stored.interval),
    )


def _keys_of(formula: Formula) -> dict[str, list[Key]]:
    counts = {"inputs": len(formula.inputs), "initial": len(formula.initials)}
    return {role: [Key(role, n) for n in range(count)] for role, count in counts.items()}


@functools.lru_cache(maxsize=1024)
def every_state(forward: Formula, stored: StoredStates) -> Derived:
    """A loop that outputs only those fields, at every position."""
    formula = storing(forward._replace(outputs=(), results=()), stored._replace(interval=0))
    targets = [Key("result", n) for n in range(len(stored.fields))]
    return _without_unread(loops.pruned(formula), _keys_of(formula), targets)


@functools.lru_cache(maxsize=1024)
def backward(forward: Formula, options: Options, stored: StoredStates) -> Derived:
    """It reads the stored states as the keys "result"."""
    derivation = _Derivation(forward, options)
    restore = list(derivation.before)  # the fields that are not stored are pruned
    for n, (spec, fields) in enumerate(zip(stored.specs(forward), stored.fields)):
        for field, component in zip(fields, derivation.read("inputs", Key("result", n), spec)):
            restore[field] = cast(component, restore[field].dtype)
    formula = derivation.formula(tuple(restore), stored.interval)
    if not stored.interval:
        formula = formula.substituted(dict(zip(derivation.before, restore)))
    keys = {role: list(specs) for role, specs in derivation.operands.items()}
    return _without_unread(loops.pruned(formula), keys, options.wanted)


@functools.lru_cache(maxsize=1024)
def tangent(forward: Formula, changed: tuple[Key, ...]) -> Derived:
    """The same loop on values and their tangents side by side. It gives the outputs' tangents."""
    body, keys, state = _body(forward), _keys_of(forward), forward.state("a")
    specs = {"inputs": list(forward.inputs), "initial": list(forward.initials)}
    tangents: dict[Node, Node] = {
        node: leaf("a", node.dtype, len(state) + n)
        for n, node in enumerate(state)
        if node.dtype in FLOATS
    }
    for key in changed:
        role, spec = key.kind, spec_of(forward, key)
        tangents |= zip(_leaves_of(forward, key), spec.leaves(_LEAF_OPS[role], len(specs[role])))
        specs[role].append(spec)
        keys[role].append(Key(f"tangent of {role}", key.number))
    outputs = differentiable_outputs(forward)
    dual = Formula(
        name=f"{forward.name}_tangent"[-100:],
        inputs=tuple(specs["inputs"]),
        initials=tuple(specs["initial"]),
        outputs=tuple([forward.outputs[n] for n in outputs]),
        fields=forward.fields * 2,
        start=forward.start + jvp(forward.start, tangents),
        results=tuple([jvp(forward.results[n], tangents) for n in outputs]),
        body=Body(
            step=body.step + jvp(body.step, tangents),
            width=body.width,
            wide_fields=body.wide_fields * 2,
        ),
    )
    return _without_unread(loops.pruned(dual), keys, [Key("output", n) for n in outputs])
