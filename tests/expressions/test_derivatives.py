"""The table of operations. `test_operations.py` compares its derivatives with torch's."""

import re

import pytest
import torch

import gpuscan
from gpuscan.expressions import derivatives, nodes
from gpuscan.expressions.operations import OPERATIONS, Operation
from gpuscan.operators.symbols import elementwise
from tests.processes import ROOT


def test_an_operation_without_a_derivative_is_refused():
    x = nodes.leaf("x", "float32", 0, 0)
    with pytest.raises(NotImplementedError, match="no derivative for novel"):
        derivatives.jvp([nodes.apply("novel", x)], {x: x})


def test_every_row_is_complete():
    headers = "".join(path.read_text() for path in (ROOT / "templates" / "include").glob("*.h"))
    for name, operation in OPERATIONS.items():
        for function in re.findall(r"math::(\w+)", operation.cxx or ""):
            assert re.search(rf"\b{function}[(,]", headers), name
        gives_floats = operation.promotion in ("common", "floating", "signed", "power")
        takes_arguments = "{" in (operation.cxx or "") and name != "isfinite"
        if gives_floats and takes_arguments:
            assert operation.derivative or operation.is_piecewise_constant, name


def test_a_new_row_is_all_that_an_operation_needs(monkeypatch):
    cube = Operation("{0} * {0} * {0}", lambda y, x: (x * x * 3,), promotion="floating")
    monkeypatch.setitem(OPERATIONS, "cube", cube)
    op = gpuscan.Operator(torch.add, 0, lift=lambda x: elementwise("cube", x))
    assert gpuscan.scan(torch.tensor([1, 2]), op).tolist() == [1.0, 9.0]
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    assert torch.autograd.grad(gpuscan.scan(x, op).sum(), x)[0].tolist() == [6, 12]
