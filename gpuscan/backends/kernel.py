"""What to build: a hashable value that gives a kernel's source, and its loaded code."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .. import dtypes, masks
from ..calls.problem import Problem
from ..calls.request import Operands
from ..expressions import nodes, printer
from ..expressions.storage import nodes_in
from ..jit import BuildError, cache, loader
from ..jit.rendering import BundledSource
from ..jit.source import Source, Target, digest_of
from ..operators import Formula
from . import structs
from .access import Access, any_access, homes
from .cpu import instructions
from .cuda import tiling
from .cuda.arrangements import Arrangement, arranged
from .cuda.cards import Card
from .cuda.tiles import Shape, Tiling
from .view import Operand, View

_LONGEST_INLINED = 400  # statements of combine; beyond it, a build would take minutes
_RANK_OF_ONE_KERNEL = 4  # tensors of up to so many dims share a general kernel


class Work(NamedTuple):
    """What a kernel computes. Sizes and strides have no part in it."""

    name: str
    formula: Formula
    reduce: bool
    reverse: bool
    exclusive: bool
    static_mask: str | None
    operands: tuple[Operand, ...]


class Variant(NamedTuple):
    """What a kernel assumes of sizes and strides, to be quick. It never changes a result."""

    accesses: tuple[Access, ...]
    column_rank: int
    batch_rank: int
    length_rank: int
    long_lines: bool  # of 2^31 elements or more
    tiling: Tiling | None  # on a GPU
    instructions: str | None = None  # on the CPU


class Kernel(NamedTuple):
    work: Work
    variant: Variant
    target: Target

    def source(self) -> Source:
        return _source(self.work, self.variant)

    def try_load(self) -> ctypes.CDLL | None:
        """Its code, if that needs no build."""
        return loader.try_load(self.source(), self.target)

    def load(self) -> ctypes.CDLL:
        """Its code, built if need be."""
        try:
            return loader.load_library(self.source(), self.target)
        except BuildError as error:
            formula = self.work.formula
            if not (formula.has_cxx() and error.log):
                raise
            texts = [node for node in nodes.in_order(formula.combine) if node.op == "text"]
            combine = list(dict.fromkeys(node.detail for node in texts if node.args))
            identity = [node.detail for node in formula.identity]
            types = ", ".join(map(printer.cxx_type, formula.fields))
            raise BuildError(
                f"the Operator with combine={combine} and identity={identity} "
                f"does not compile for {types}; {error}",
                error.log,
            ) from None


def _work(problem: Problem, view: View) -> Work:
    request = problem.request
    return Work(
        problem.name,
        problem.formula,
        request.reduce,
        request.reverse,
        # n + 1 exclusive results are the initial value and the n inclusive ones.
        request.exclusive or request.include_initial,
        request.static_mask,
        view.operands,
    )


def _fields(work: Work, long_lines: bool) -> list[torch.dtype]:
    """Indices and counts travel as int32 where they fit, which halves such a state."""
    count = torch.int64 if long_lines else torch.int32
    return [dtypes.BY_NAME.get(each, count) for each in work.formula.fields]


def best_kernel(problem: Problem, view: View, card: Card | None) -> tuple[View, Kernel]:
    """The quickest on a GPU, or with None on the CPU, after the view as that kernel takes it."""
    work, long_lines = _work(problem, view), view.length >= 2**31
    if card is None:  # it looks at the strides as it runs
        general = general_kernel(problem, view, None).variant
        variant = general._replace(long_lines=long_lines, instructions=instructions.best())
        view = view.padded(variant.batch_rank, variant.length_rank)
        return view, Kernel(work, variant, Target())
    (view, accesses), tiles = tiling.choose(
        problem, arranged(problem, view), _fields(work, long_lines), card
    )
    ranks = len(view.column_axes), len(view.batch), len(view.positions)
    return view, Kernel(work, Variant(accesses, *ranks, long_lines, tiles), card.target)


def general_kernel(problem: Problem, view: View, card: Card | None) -> Kernel:
    """One for the same work and dims that takes any sizes and strides, and any processor."""
    work, length_rank, tiles = _work(problem, view), len(problem.dims), None
    if card is None and work.reduce:  # there, spare axes cost nothing
        length_rank = max(length_rank, _RANK_OF_ONE_KERNEL)

    def accesses(across: bool) -> tuple[Access, ...]:
        places = range(len(view.operands))
        return tuple([any_access(problem, view, n, across, length_rank > 1) for n in places])

    if card:
        tiles = tiling.general(problem, Arrangement(view, accesses(False)), card)
    batch_rank = max(len(problem.shape) - len(problem.dims) - 1, _RANK_OF_ONE_KERNEL - 2)
    has_columns = tiles is not None and tiles.shape.columns > 1
    ranks, portable = (1, batch_rank, length_rank), None if card else instructions.PORTABLE
    variant = Variant(accesses(has_columns), *ranks, True, tiles, portable)
    return Kernel(work, variant, card.target if card else Target())


def _label(work: Work) -> str:
    """A library holds this, and then its variant, so that another process can tell what it is."""
    name, formula, *options = work
    return f"gpuscan variant {digest_of(name, formula.to_text(), repr(options))[:16]} "


def cached_kernels(work: Work, target: Target) -> Iterator[Kernel]:
    """Those in the cache that claim to do this work. Loading one checks the claim."""
    pattern = re.compile(re.escape(_label(work).encode()) + rb"([ -~]*)")
    for library in cache.libraries_named(work.name, target):
        if found := pattern.search(library):
            with contextlib.suppress(TypeError, ValueError):  # another release wrote it
                accesses, *ranks, tiles, named = json.loads(found[1])
                accesses, tiles = (
                    tuple([Access(*each) for each in accesses]),
                    tiles and Tiling(*tiles),
                )
                tiles = tiles and tiles._replace(shape=Shape(*tiles.shape))
                if tiles or instructions.runs_here(named):
                    yield Kernel(work, Variant(accesses, *ranks, tiles, named), target)  # type: ignore[call-arg]


@functools.cache
def _source(work: Work, variant: Variant) -> Source:
    parameters = _parameters(work, variant)
    if variant.instructions is None:
        return BundledSource(work.name, "scan.cu.j2", parameters)
    parameters["vector_bytes"] = instructions.SETS[variant.instructions].vector_bytes
    flags = instructions.flags(variant.instructions)
    return BundledSource(work.name, "scan.cpp.j2", parameters, flags)


def _static_mask(text: str) -> dict[str, Any]:
    """A GPU's table has row lengths if every row keeps a prefix, and otherwise bits."""
    shape, bits = masks.parse(text)
    width = shape[-1] if shape and bits else 1
    rows = [bits[start : start + width] for start in range(0, len(bits), width)] or ["0"]
    if width > 1 and not any("01" in row for row in rows):
        return {"bits": bits, "width": width, "table": [row.count("1") for row in rows]}
    words = [bits[start : start + 32] for start in range(0, len(bits), 32)] or ["0"]
    return {"bits": bits, "width": 0, "table": [hex(int(word[::-1], 2)) for word in words]}


def _element_type(operand: Operand) -> str:
    # Any byte but 0 is true, and C++ may assume that a bool in memory is 0 or 1.
    is_byte = operand.dtype == torch.bool and operand.role != "outputs"
    word = dtypes.CXX_NAMES[torch.uint8 if is_byte else dtypes.real(operand.dtype)]
    words = operand.entries * (1 + operand.dtype.is_complex)
    return f"Pack<{word}, {words}>" if words > 1 else word


def _operator(work: Work, long_lines: bool, outputs: list[dict[str, Any]]) -> dict[str, Any]:
    """The parameters of `operator.j2`."""
    formula = work.formula
    graphs = {name: getattr(formula, name) for name in ("identity", "lift", "start", "combine")}
    graphs |= {"finish": nodes_in(formula.results), "defeats_identity": [formula.defeats_identity]}
    functions = {name: printer.function(roots, name) for name, roots in graphs.items()}
    words = iter(functions["finish"]["roots"])
    for output, result in zip(outputs, formula.results):
        output["roots"] = [next(words) for _ in result]
    return functions | {
        "fields": [dtypes.CXX_NAMES[dtype] for dtype in _fields(work, long_lines)],
        "count_type": "int64_t" if long_lines else "int32_t",
        "has_cxx": formula.has_cxx(),
        "is_large": len(nodes.in_order(formula.combine)) > _LONGEST_INLINED,
    }


def _parameters(work: Work, variant: Variant) -> dict[str, Any]:
    """Those of `call.j2`."""
    operands: list[dict[str, Any]] = []
    by_role: dict[str, list[dict[str, Any]]] = collections.defaultdict(list)
    for each, access, home in zip(
        work.operands, variant.accesses, homes(work.operands, variant.accesses)
    ):
        name = f"{each.role.title().replace('_', '')}{len(by_role[each.role])}"
        described = {"name": name, "role": each.role, "home": home, "reach": each.reach}
        operands.append(described | {"stored": _element_type(each)} | access._asdict())
        by_role[each.role].append(operands[-1])
    axes = 1 + variant.column_rank + variant.batch_rank + variant.length_rank
    shared = structs.geometry(len(operands), axes), structs.buffers(len(operands))
    return {
        "operands": operands,
        **{role: by_role[role] for role in (*Operands._fields, "outputs")},
        "mask": by_role["mask"] + by_role["static_mask"],
        **_operator(work, variant.long_lines, by_role["outputs"]),
        "static_mask": work.static_mask and _static_mask(work.static_mask),
        "column_rank": variant.column_rank,
        "batch_rank": variant.batch_rank,
        "length_rank": variant.length_rank,
        "reduce": work.reduce,
        "reverse": work.reverse,
        "exclusive": work.exclusive,
        "label": json.dumps(_label(work) + json.dumps(variant)),
        "structs": [each.layout() for each in shared],
        **(variant.tiling._asdict() if variant.tiling else {}),
    }
