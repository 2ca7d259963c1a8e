"""The package's own structure. import-linter holds the direction of its imports."""

import ast
import re

import gpuscan
from tests.processes import ROOT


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
