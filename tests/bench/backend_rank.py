"""python -m bench.backend_rank TURNS STEPS BACKEND...: a rank of the `backend` section."""

import json
import os
import sys

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from .ddp_rank import join_group, median_step_us, new_model


def sharded(model: nn.Module) -> nn.Module:
    assert dist.group.WORLD
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    for layer in model.children():
        if isinstance(layer, nn.Linear):
            fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def main() -> None:
    turns, steps = map(int, sys.argv[1:3])
    for number, backend in enumerate(sys.argv[3:] * turns):
        join_group(backend, f"{os.environ['STORE']}-{number}")
        for style, wrap in ("DDP", nn.parallel.DistributedDataParallel), ("FSDP2", sharded):
            time_us = median_step_us(wrap(new_model()), steps, lossy=False)
            if dist.get_rank() == 0:
                line = {"backend": backend, "style": style, "p50_us": time_us}
                print(json.dumps(line), flush=True)
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
