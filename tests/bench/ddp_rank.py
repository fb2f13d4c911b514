"""ddp_rank.py TURNS STEPS HOOKS: a rank of the `ddp` section.

HOOKS is a JSON object with a member for each row: "none" for Gloo as it is, "fp16" for PyTorch's
compressing hook, or the options of a gradkv store.
"""

import contextlib
import json
import os
import statistics
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.tensor import DTensor

import gradkv
import gradkv.torch

WIDTH, LAYERS, BATCH = 512, 4, 32
WARMUP = 3  # DDP rearranges its buckets after the first step


def new_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(m for _ in range(LAYERS) for m in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))


def backward(model: nn.Module, batch: torch.Tensor) -> None:
    model.zero_grad()
    nn.functional.mse_loss(model(batch), batch).backward()


def gradient(model: nn.Module) -> torch.Tensor:
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    return torch.cat([(g.full_tensor() if isinstance(g, DTensor) else g).flatten() for g in grads])


def median_step_us(model: nn.Module, steps: int, lossy: bool) -> float:
    alone = new_model()
    batches = torch.randn(dist.get_world_size(), BATCH, WIDTH)
    mine = batches[dist.get_rank()]
    backward(alone, batches)
    backward(model, mine)
    error = (gradient(model) - gradient(alone)).norm() / gradient(alone).norm()
    if not error < (0.05 if lossy else 1e-5):
        sys.exit(f"the gradient is {error:.2g} of its norm away from that of the whole batch")

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    times = []
    for _ in range(WARMUP + steps):
        start = time.perf_counter()
        backward(model, mine)
        optimizer.step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[WARMUP:]) * 1e6


def measure(hook: Any, steps: int) -> float:
    model = nn.parallel.DistributedDataParallel(new_model())
    with contextlib.ExitStack() as stack:
        if hook == "fp16":
            model.register_comm_hook(None, fp16_compress_hook)
        elif hook != "none":
            kv = stack.enter_context(gradkv.open(**hook))
            model.register_comm_hook(kv, gradkv.torch.ddp_hook)
        return median_step_us(model, steps, lossy=hook == "fp16" or "codec" in hook)


def join_group(backend: str, store: str) -> None:
    """Gloo's threads inherit the policy that suits them, as in the other sections."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if backend == "gloo":
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group(backend, store, rank=rank, world_size=size)
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def main() -> None:
    turns, steps, hooks = map(json.loads, sys.argv[1:])
    join_group("gloo", os.environ["STORE"])
    for row, hook in [*hooks.items()] * turns:
        time_us = measure(hook, steps)
        if dist.get_rank() == 0:
            print(json.dumps({"row": row, "p50_us": time_us}), flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
