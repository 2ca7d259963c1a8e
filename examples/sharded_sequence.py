"""A moving average of one sequence that is spread over several processes.

torchrun --standalone --nproc-per-node 2 examples/sharded_sequence.py
"""

import os

import torch
import torch.distributed as dist

import gpuscan

has_gpu_each = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu_each else "cpu")
if has_gpu_each:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if has_gpu_each else "gloo")

whole = torch.randn(4, 100_001, generator=torch.Generator().manual_seed(0)).to(device)
own = torch.arange(100_001, device=device).tensor_split(dist.get_world_size())[dist.get_rank()]

average = gpuscan.distributed.linear_recurrence(0.99, 0.01 * whole[:, own], dim=1)

torch.testing.assert_close(average, gpuscan.linear_recurrence(0.99, 0.01 * whole, 1)[:, own])
print(f"rank {dist.get_rank()}: {len(own)} steps agree with the unsharded scan")
dist.destroy_process_group()
