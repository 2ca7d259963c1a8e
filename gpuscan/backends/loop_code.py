"""A loop's formula as the functions of `templates/body.j2`.

A function is a series of *stages*, each a lambda. Even stages work out scalars, and odd ones wide
values; a reduction of the wide dim lies between two. The kernel's `lines` object calls each lambda
for every line, or entry, that it holds. So the same text serves a GPU thread and a CPU's vectors.
A loop with no wide dim has one stage.
"""

from __future__ import annotations

import collections
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..expressions import printer
from ..expressions.nodes import FLOATS, Node, Nodes, make, topological_order
from ..expressions.operations import OPERATIONS
from ..expressions.storage import nodes_in
from ..operators import Formula
from ..operators.loops import EVERY_STEP, FINAL, outputs_with, wide_nodes


class _Write(NamedTuple):
    text: str  # a statement, with {} for the values
    values: Nodes
    is_wide: bool
    is_last: bool = False  # it overwrites what any stage may read


def _entry_of(table: Node) -> str:
    values = [make("number", detail=text).value for text in table.detail]
    if table.dtype in FLOATS:
        values = [struct.unpack("Q", struct.pack("d", value))[0] for value in values]
    words = ", ".join([f"{value % 2**64}ull" for value in values])
    entry = f"bit_cast<{printer.cxx_type(table.dtype)}>(Word(kTable[accessor.entry()]))"
    return f"[&] {{ static const Word kTable[] = {{{words}}}; return {entry}; }}()"


def _type(dtype: str, is_wide: bool) -> str:
    return f"{'Wide' if is_wide else 'Scalar'}<Lines, {printer.cxx_type(dtype)}>"


class Function:
    """Say what it must write, and then take its `statements`, once.

    `given` has the C++ of nodes that it should read, and not work out.
    """

    def __init__(
        self, formula: Formula, given: Mapping[Node, str] | None = None, speculates: bool = False
    ) -> None:
        self.formula, self.wide, self.speculates = formula, wide_nodes(formula), speculates
        self.given = dict(given or {})
        self.writes: list[_Write] = []
        self.declarations: list[str] = []
        self.last_calls: list[str] = []

    def setting(
        self, name: str, fields: Iterable[tuple[int, Node]], wide: Sequence[bool]
    ) -> Function:
        """The numbered fields of a struct. `wide` has an entry for each that it declares."""
        for n, node in fields:
            text = f"accessor[{name}.field{n}] = {{}};"
            self.writes.append(_Write(text, (node,), is_wide=wide[n], is_last=wide[n]))
        return self

    def writing(self, outputs: Iterable[int]) -> Function:
        for n in outputs:
            name, result = f"Outputs{n}", self.formula.results[n]
            if self.formula.outputs[n].is_wide:
                for component, node in enumerate(result):
                    self.passing(f"write_wide<{name}, {component}>", node, is_wide=True)
            else:
                text = f"accessor.template write<{name}>(from_components<{name}::Type>({{}}));"
                self.writes.append(_Write(text, result, is_wide=False))
                self.watching(result if self.speculates else ())
        return self

    def watching(self, scalars: Iterable[Node]) -> Function:
        """Shows the kernel these results. A NaN in one means that it should not have speculated."""
        self.writes += [_Write("lines.watch({});", (node,), is_wide=False) for node in scalars]
        return self

    def passing(self, method: str, node: Node, is_wide: bool) -> None:
        """To a method of `lines`, after the last stage."""
        self.last_calls.append(f"lines.template {method}({self._variable(node, is_wide)});")

    def _declared(self, dtype: str, is_wide: bool) -> str:
        name = f"t{len(self.declarations)}"
        self.declarations.append(f"{_type(dtype, is_wide)} {name};")
        return name

    def _variable(self, node: Node, is_wide: bool) -> str:
        """A new one, which gets the node's value and outlives its stage."""
        name = self._declared(node.dtype, is_wide)
        self.writes.append(_Write(f"accessor[{name}] = {{}};", (node,), is_wide))
        return name

    def _read(self, node: Node) -> str | None:
        """The C++ of a leaf that the printer would read differently."""
        if node.op in ("a", "b"):
            return f"accessor[{'state' if node.op == 'a' else 'replayed'}.field{node.detail[0]:d}]"
        if node.op == "table":
            return _entry_of(node)
        if node.op in printer.OPERANDS and node in self.wide:
            operand = f"{printer.OPERANDS[node.op]}{node.detail[0]:d}"
            entry = f"accessor.template read_entry<{operand}, {node.detail[1]:d}>()"
            return f"component_of<{printer.cxx_type(node.dtype)}>({entry}, 0)"
        return None

    def statements(self) -> list[str]:
        nodes = topological_order(nodes_in(tuple(self.writes)), self.given)
        given = {node: text for node in nodes if (text := self.given.get(node) or self._read(node))}
        # Any stage can read these. It cannot read a scalar field, which may have been set by then.
        lasting = {n for n in nodes if n.op == "number" or (n in given and n in self.wide)}
        stages: dict[Node, int] = {}
        reductions: dict[int, list[str]] = collections.defaultdict(list)  # in front of each stage
        for node in nodes:
            args = () if node in given else node.args
            stages[node] = max([stages[arg] for arg in args], default=0) | (node in self.wide)
            if args and (reducer := OPERATIONS[node.op].reducer):
                stages[node] = (stages[node] | 1) + 1
                terms, total = self._variable(args[0], True), self._declared(node.dtype, False)
                reductions[stages[node]].append(
                    f"lines.template reduce<{reducer}>({total}, {terms});"
                )
                given[node] = f"accessor[{total}]"
                lasting.add(node)

        earliest = [max(map(stages.__getitem__, w.values)) | w.is_wide for w in self.writes]
        last_wide = max([stage for stage in earliest if stage % 2], default=0)
        writes: dict[int, list[_Write]] = collections.defaultdict(list)
        for write, stage in zip(self.writes, earliest):
            writes[last_wide if write.is_last else stage].append(write)

        # From the last stage back, since each adds to what the earlier ones must keep for it.
        found, kept = list[str](), dict[Node, str]()
        for stage in range(max(writes, default=-1), -1, -1):
            earlier = {node for node in nodes if stages[node] < stage} - lasting
            needed = topological_order(nodes_in(tuple(writes[stage])), earlier | given.keys())
            for node in needed:
                if node in earlier and node not in kept:
                    kept[node] = f"accessor[{self._variable(node, node in self.wide)}]"
                    writes[stages[node]].append(self.writes[-1])
            known = given | {node: kept[node] for node in needed if node in earlier}
            found = reductions[stage] + self._stage(writes[stage], known) + found
        return self.declarations + found + self.last_calls

    def _stage(self, writes: list[_Write], given: dict[Node, str]) -> list[str]:
        if not writes:
            return []
        roots = nodes_in(tuple(writes))
        code = printer.function(roots, "step", given=given, speculates=self.speculates)
        names = iter(code["roots"])
        stores = [w.text.format(", ".join([next(names) for _ in w.values])) for w in writes]
        visit = "for_each_entry" if writes[0].is_wide else "for_each_line"
        head = f"lines.{visit}([&](auto accessor) GPUSCAN_INLINE_LAMBDA {{"
        return [head, *[f"  {statement}" for statement in code["statements"] + stores], "});"]


def functions_of(formula: Formula) -> dict[str, Function]:
    body = formula.body
    assert body is not None

    def setting(name: str, nodes: Nodes, wide: Sequence[bool]) -> Function:
        return Function(formula).setting(name, enumerate(nodes), wide)

    every_step = outputs_with(formula, EVERY_STEP)
    return {
        "start": setting("state", formula.start, body.wide_fields),
        "step": setting("state", body.step, body.wide_fields).writing(every_step),
        "save": Function(formula).writing(outputs_with(formula, ("checkpoint",))),
        "finish": Function(formula).writing(outputs_with(formula, FINAL)),
        "restore": setting("next", body.restore, body.wide_replayed),
        "replay": setting("next", body.replay, body.wide_replayed),
    }


def statements_of(functions: Mapping[str, Function]) -> dict[str, list[str]]:
    return {name: function.statements() for name, function in functions.items()}


def parameters(formula: Formula, roles: Sequence[str]) -> dict[str, Any]:
    """Those of `loop_spec.j2` and `body.j2`. `roles` are the operands'."""
    body = formula.body
    assert body is not None
    replayed = [node.dtype for node in body.restore]
    return {
        **statements_of(functions_of(formula)),
        "fields": list(map(_type, formula.fields, body.wide_fields)),
        "replayed_fields": list(map(_type, replayed, body.wide_replayed)),
        "walks_tail": formula.reads("is_in_tail"),
        "interval": body.interval,
        "summed_lines": body.summed_lines,
        "width": body.width,
        "reals_in_an_entry": [
            spec.is_wide * (1 + spec.torch_dtype.is_complex) for spec in formula.specs_of(roles)
        ],
        "has_cxx": formula.has_cxx(),
    }


def statements_in_a_step(formula: Formula) -> int:
    assert formula.body is not None
    own = [r for spec, r in zip(formula.outputs, formula.results) if spec.indexing not in FINAL]
    return len(topological_order(nodes_in((formula.body.step, formula.body.replay, *own))))
