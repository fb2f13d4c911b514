"""Trains the examples' network in several ways, and prints the table of docs/pytorch-diloco.md.

gradkv run -n 4 -s 1 -- python diloco_accuracy.py

It fails if the mean accuracy of a DiLoCo is more than one point below that of synchronous training.
"""

import statistics
import sys
import time
from typing import Any

import fashion_mnist
import numpy as np
import torch
import torch_common

import gradkv
import gradkv.torch

SEEDS, STEPS, EVERY, RATE = (0, 1, 2), 1400, 50, 2e-3
PACE_S = 0.025  # of an inner step where time counts, so that the machine's speed plays no part

STREAMING = {"fragments": 2, "overlap": 2, "codec": "int4", "pull_codec": "int4"}
WAYS: dict[str, dict[str, Any] | None] = {
    "synchronous, in f32": None,
    "DiLoCo, `every=50`, in f32": {"every": EVERY},
    "streaming, `every=50`, int4 both ways": {"every": EVERY, **STREAMING},
    "streaming, `every_seconds`, int4 both ways, one worker at half speed": {
        "every_seconds": EVERY * PACE_S,
        **STREAMING,
    },
}


def train(kv: gradkv.Store, model: torch.nn.Module, way: dict[str, Any] | None, seed: int) -> int:
    """Returns how many steps this rank has taken."""
    optimizer: Any
    if way is None:
        optimizer = gradkv.torch.Optimizer(kv, model, optimizer="adamw", prefix=prefix)
    else:
        inner = torch.optim.AdamW(model.parameters())
        optimizer = gradkv.torch.DiLoCo(kv, model, inner, prefix=prefix, **way)
    timed = way is not None and "every_seconds" in way
    pace_s = PACE_S * (2 if kv.rank == kv.size - 1 else 1)
    batch_size = torch_common.GLOBAL_BATCH // kv.size
    order = fashion_mnist.batches(len(labels), batch_size, sys.maxsize, seed * kv.size + kv.rank)
    steps = 0
    while (progress := optimizer.outer_step * EVERY / STEPS if timed else steps / STEPS) < 1:
        began = time.monotonic()
        batch = next(order)
        torch_common.follow_cosine(optimizer, RATE, progress)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        if timed:
            time.sleep(max(0, began + pace_s - time.monotonic()))
        optimizer.step()
        steps += 1
    if way is not None:
        optimizer.sync()
    return steps


torch.set_num_threads(1)
with gradkv.open() as kv:
    images, labels = map(torch.from_numpy, fashion_mnist.load("train", kv.rank, kv.size))
    test_images, test_labels = map(torch.from_numpy, fashion_mnist.load("t10k"))
    rows = ["| training | test accuracy, by seed | mean | steps of each worker | moved by rank 0 |"]
    rows.append("| --- | ---: | ---: | ---: | ---: |")
    means: list[float] = []
    for name, way in WAYS.items():
        accuracies, steps, before = [], np.zeros(kv.size), kv.bytes_sent + kv.bytes_received
        for seed in SEEDS:
            prefix, model = f"{len(means)}.{seed}.", torch_common.new_model(seed)
            steps[kv.rank] += train(kv, model, way, seed) / len(SEEDS)
            with torch.no_grad():
                right = model(test_images).argmax(dim=1) == test_labels
            accuracies.append(100 * right.float().mean().item())
        means.append(statistics.mean(accuracies))
        moved_mb = (kv.bytes_sent + kv.bytes_received - before) / len(SEEDS) / 1e6
        by_seed = ", ".join(f"{accuracy:.2f}%" for accuracy in accuracies)
        by_rank = ", ".join(f"{count:,.0f}" for count in kv.allreduce("steps", steps))
        rows.append(f"| {name} | {by_seed} | {means[-1]:.2f}% | {by_rank} | {moved_mb:,.1f} MB |")
    if kv.rank == 0:
        print("\n".join(rows), flush=True)
sys.exit(min(means) < means[0] - 1)
