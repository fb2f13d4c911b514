"""The model, data, saved state and evaluation that the PyTorch examples share.

A job needs a name and a directory to have checkpoints. Started again, this resumes from the newest:

gradkv run -n 4 --job demo --data-dir /tmp/demo -- python torch_optimizer.py --checkpoint-every 200
"""

import argparse
import io
import math
from collections.abc import Iterator
from typing import Any

import fashion_mnist
import torch
from torch import nn

import gradkv

GLOBAL_BATCH = 128


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a small network on Fashion-MNIST.")
    parser.add_argument("--steps", type=int, default=1400)
    parser.add_argument("--checkpoint-every", type=int, default=0, metavar="STEPS")
    return parser.parse_args()


def new_model(seed: int = 0) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def batches(
    kv: gradkv.Store, done: int, steps: int
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """This rank's images and labels for each step after those that are done, numbered from 1."""
    images, labels = fashion_mnist.load("train", kv.rank, kv.size)
    order = fashion_mnist.batches(len(labels), GLOBAL_BATCH // kv.size, steps, kv.rank)
    for step, batch in enumerate(order, 1):
        if step > done:
            yield step, torch.from_numpy(images[batch]), torch.from_numpy(labels[batch])


def follow_cosine(optimizer: torch.optim.Optimizer, peak: float, progress: float) -> None:
    """Sets the rate for that share of the training. Unlike a scheduler it can start anywhere."""
    for group in optimizer.param_groups:
        group["lr"] = peak * (1 + math.cos(math.pi * progress)) / 2


def save(step: int, *state_dicts: dict[str, Any]) -> bytes:
    """The workers' state for `Store.checkpoint`."""
    file = io.BytesIO()
    torch.save((step, state_dicts), file)
    return file.getvalue()


def load(saved: bytes | None, *parts: Any) -> int:
    """Gives the parts what `Store.restore` returned, and tells how many steps are done."""
    if saved is None:
        return 0
    step, states = torch.load(io.BytesIO(saved))
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    print(f"resuming after step {step}")
    return int(step)


def report(kv: gradkv.Store, model: nn.Module) -> None:
    if kv.rank == 0:
        images, labels = map(torch.from_numpy, fashion_mnist.load("t10k"))
        with torch.no_grad():
            scores = model(images)
        accuracy = (scores.argmax(dim=1) == labels).float().mean()
        loss = nn.functional.cross_entropy(scores, labels)
        moved_mb = (kv.bytes_sent + kv.bytes_received) / 1e6
        print(f"test accuracy {accuracy:.2%}, loss {loss:.6f}; rank 0 moved {moved_mb:.2f} MB")
