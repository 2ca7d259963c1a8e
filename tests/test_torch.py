"""gpuscan outlives torch's private names."""

import re
import types

import torch

from gpuscan import _torch
from tests.processes import ROOT, run_python

# `_torch` is imported with a torch whose modules have no private names, then or later.
WITHOUT_PRIVATE_NAMES = """
import sys, types, pytest, torch
class Public(types.ModuleType):
    def __init__(self, module):
        vars(self)["module"] = module
    def __getattr__(self, name):
        if name.startswith("_") and not name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self.module, name)
        return Public(value) if isinstance(value, types.ModuleType) else value
sys.modules["torch"] = Public(torch)
from gpuscan import _torch
sys.modules["torch"] = torch
_torch.forward_ad = Public(_torch.forward_ad)
assert not hasattr(_torch.torch, "_C")
import gpuscan
"""


def test_private_names_stand_in_one_module():
    private = re.compile(r"(?<![\w.])(torch|forward_ad|dist)(\.\w+)*\._(?!_|gpuscan)|\._is_\w+\(")
    users = [p.name for p in (ROOT / "gpuscan").rglob("*.py") if private.search(p.read_text())]
    assert set(users) <= {"_torch.py"}


def test_calls_work_without_any_private_name():
    script = """
x = torch.ones(3, requires_grad=True)
gpuscan.cumsum(x).sum().backward()
assert x.grad.tolist() == [3, 2, 1]
plain = x.detach()
assert gpuscan.cumsum(plain, out=torch.empty(3)).tolist() == [1, 2, 3]
assert torch.vmap(gpuscan.cumsum)(plain[None]).tolist() == [[1, 2, 3]]
if hasattr(torch.library, "get_kernel"):
    with gpuscan.patch() as calls:
        assert plain.cumsum(0).tolist() == [1, 2, 3] and calls.gpuscan_calls == 1
same = gpuscan.jit.load('extern "C" void same(const float* x, float* y) { *y = *x; }').same
op = same.as_op("tests::same", torch.empty_like, lambda grad, x: grad)
assert torch.autograd.grad(op(x[:1]), x)[0].tolist() == [1, 0, 0]
with torch.profiler.profile() as profile:
    gpuscan.cumsum(plain)
assert any("gpuscan" in event.name for event in profile.events())
def raw(x):
    same(x, y := torch.empty(1))
    return y + 1
assert torch.compile(raw, backend="eager")(plain).tolist() == [2]
_torch.assume(True)
pytest.raises(RuntimeError, _torch.assume, False)

# What has no public way in says so.
missing = "gpuscan needs torch.*upgrade gpuscan"
with pytest.raises(RuntimeError, match=missing), torch.autograd.forward_ad.dual_level():
    gpuscan.cumsum(torch.autograd.forward_ad.make_dual(plain, plain))
with pytest.raises(RuntimeError, match=missing):
    torch.autograd.grad(gpuscan.cumsum(x), x, torch.eye(3), is_grads_batched=True)
print("all ran")
"""
    assert run_python(WITHOUT_PRIVATE_NAMES + script).stdout == "all ran\n"


def test_objects_without_their_private_attributes():
    jagged = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=torch.jagged)
    for tensor, ragged in ((jagged, 1), (jagged.transpose(1, 2), 2)):
        public = types.SimpleNamespace(
            shape=tensor.shape, offsets=tensor.offsets, lengths=tensor.lengths
        )
        assert _torch.ragged_dim(public) == ragged
        assert _torch.jagged_like(public, tensor.values(), ragged).shape == tensor.shape
    assert _torch.version_of(object()) > 0  # counts as changed, so a backward pass runs it again
    assert _torch.library_of(object(), "tests").ns == "tests"
    assert _torch.unregister(object()) is False
