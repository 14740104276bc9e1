"""Replays a captured NCCL all-reduce. Run it under torchrun."""

import os

import graphpool_torch
import torch
import torch.distributed as dist

graphpool_torch.install()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
ranks, x = dist.get_world_size(), torch.zeros(1 << 20, device=device)


def step():
    summed, halved = x * 2, x + 0
    dist.all_reduce(summed, async_op=True).wait()
    # With one rank a plain sum launches nothing, but this does.
    dist.all_reduce(halved, op=dist._make_nccl_premul_sum(0.5))
    return summed + halved


step()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph, capture_error_mode="thread_local"):
    y = step()
for value in [1, 2, 3]:
    x.fill_(value)
    graph.replay()
    assert torch.equal(y, torch.full_like(y, 2.5 * value * ranks)), y
assert graphpool_torch.stats(device.index)["captures"] == 1
del graph
dist.destroy_process_group()
