from pathlib import Path

import pytest
import torch

import gpuscan

from .processes import finish, start

WORKER = Path(__file__).with_name("distributed_worker.py")


@pytest.mark.parametrize(
    ("backend", "device", "world"),
    [
        *(("gloo", "cpu", world) for world in (4, 2, 3)),  # 4: an empty shard and a 2 x 2 mesh
        pytest.param("gloo", "cuda", 2, marks=pytest.mark.gpu),
        pytest.param("nccl", "cuda", 1, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.slow
def test_ranks_agree_with_the_unsharded_call(tmp_path, backend, device, world):
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    ranks = [
        start(WORKER, backend, device, tmp_path / "store", rank, world, **loopback)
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
