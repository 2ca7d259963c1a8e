from pathlib import Path

import pytest
import torch

import gpuscan
from tests.marks import slow
from tests.processes import finish, start

WORKER = Path(__file__).with_name("distributed_worker.py")
SLOW_ON_A_GPU = [pytest.mark.slow, pytest.mark.gpu]


@pytest.mark.parametrize(
    ("backend", "device", "world", "extent"),
    [
        ("gloo", "cpu", 2, "regressions"),
        # Four ranks have an empty shard and a 2 x 2 mesh.
        *(slow("gloo", "cpu", world, "everything") for world in (4, 2, 3)),
        pytest.param("gloo", "cuda", 2, "everything", marks=SLOW_ON_A_GPU),
        pytest.param("nccl", "cuda", 1, "everything", marks=SLOW_ON_A_GPU),
    ],
)
def test_ranks_agree_with_the_unsharded_call(tmp_path, backend, device, world, extent):
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    ranks = [
        start(WORKER, backend, device, extent, tmp_path / "store", rank, world, **loopback)
        for rank in range(world)
    ]
    try:
        assert all("agreed" in finish(rank).stdout for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()


def test_no_process_group():
    with pytest.raises(RuntimeError, match="torchrun"):
        gpuscan.distributed.cumsum(torch.ones(3))
