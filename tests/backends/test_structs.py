"""Python and C++ agree on the structs that they exchange."""

import pytest
import torch

import gpuscan
from gpuscan.backends import structs
from gpuscan.calls.request import Operands, Request
from gpuscan.jit import BuildError
from tests.planning import CPU


def test_a_struct_that_differs_from_the_c_plus_plus_does_not_compile(monkeypatch):
    swapped = dict(reversed(structs.buffers(2).words.items()))
    monkeypatch.setattr(
        structs, "buffers", lambda operands: structs.Struct("Spec::Buffers", **swapped)
    )
    request = Request(gpuscan.Operator("a + b + 0", 0).text, (0,))
    plan = CPU.plan(request, Operands((torch.ones(3),)))
    with pytest.raises(BuildError, match="static assert"):
        plan.kernel.load()
