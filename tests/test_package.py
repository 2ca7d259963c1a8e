"""The package's own structure. import-linter holds the direction of its imports."""

import ast
import re

import pytest
import torch

import gpuscan
from gpuscan.backends import structs
from gpuscan.calls.request import Operands, Request
from gpuscan.expressions import derivatives, nodes
from gpuscan.jit import BuildError, build

from .planning import best_route
from .processes import ROOT


def test_editors_see_every_lazy_name():
    tree = ast.parse((ROOT / "gpuscan" / "__init__.py").read_text())
    (typed,) = (node for node in tree.body if isinstance(node, ast.If))
    assert {alias.name for node in typed.body for alias in node.names} == set(gpuscan.__all__)
    assert all(getattr(gpuscan, name).__doc__ for name in gpuscan.__all__)


def test_no_message_cites_a_file_that_a_wheel_lacks():
    assert not [p.name for p in (ROOT / "gpuscan").rglob("*.py") if "docs/" in p.read_text()]


def test_help_lists_the_functions_that_the_manual_does():
    table = (
        (ROOT / "docs" / "operators.md").read_text().partition("| Kind |")[2].partition("\n\n")[0]
    )
    helped = set(re.findall(r"\w+", gpuscan.Operator.__doc__))
    assert set(re.findall(r"`(\w+)`", table)) <= helped


def test_a_build_checks_the_names_that_it_overrides():
    with pytest.raises(BuildError, match="has no _renamed in"):
        build._private_cpp_extension(_renamed=None)


def test_an_operation_without_a_derivative_is_refused():
    x = nodes.leaf("x", "float32", 0, 0)
    with pytest.raises(NotImplementedError, match="no derivative for novel"):
        derivatives.pushed_forward([nodes.apply("novel", x)], {x: x})


def test_a_struct_that_differs_from_the_c_plus_plus_does_not_compile(monkeypatch):
    swapped = dict(reversed(structs.buffers(2).words.items()))
    monkeypatch.setattr(
        structs, "buffers", lambda operands: structs.Struct("Call::Buffers", **swapped)
    )
    request = Request(gpuscan.Operator("a + b + 0", 0).text, (0,))
    (stage,) = best_route(request, Operands((torch.ones(3),)), None).stages
    with pytest.raises(BuildError, match="static assert"):
        stage.kernel.load()
