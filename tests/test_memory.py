"""A tensor whose storage was freed gets an error, and is never read."""

import pytest
import torch

import gpuscan
from tests.oracle import assert_same


@pytest.mark.parametrize("start", [0, 8])
@pytest.mark.parametrize("role", ["input", "mask", "initial", "offsets", "out"])
def test_a_freed_storage(device, role, start):
    """FSDP leaves its parameters so, as views that start anywhere in one storage."""
    values = {"input": [1.0, 2], "mask": [1, 1], "initial": 1.0, "offsets": [0, 2], "out": [0.0, 0]}
    tensors = {name: torch.tensor(value, device=device) for name, value in values.items()}
    if role != "offsets":  # a CPU call with offsets is never repeated natively
        del tensors["offsets"]
    size = tensors[role].numel()
    view = tensors[role].new_empty(start + size)[start:].view(tensors[role].shape)
    tensors[role] = view.copy_(tensors[role])
    for _ in "ab":
        assert_same(gpuscan.cumsum(**tensors), [2, 4])
    view.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=f"{role} needs a storage of .* FSDP"):
        gpuscan.cumsum(**tensors)
    if role == "out":  # these results are made apart, and copied
        with pytest.raises(RuntimeError, match="out needs a storage"):
            gpuscan.cumsum(**tensors, resets=tensors["mask"], carry=0)


def test_a_storage_that_is_freed_between_forward_and_backward(device):
    a, b = (torch.ones(4, device=device, requires_grad=True) for _ in "ab")
    h = gpuscan.linear_recurrence(a, b)
    a.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="needs a storage of"):
        h.sum().backward()
