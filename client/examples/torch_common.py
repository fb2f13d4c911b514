"""The model, data and evaluation that the PyTorch examples share."""

import argparse
from collections.abc import Iterator

import fashion_mnist
import torch
from torch import nn

import gradkv

GLOBAL_BATCH = 128


def steps(default: int = 1400) -> int:
    parser = argparse.ArgumentParser(description="Trains a small network on Fashion-MNIST.")
    parser.add_argument("--steps", type=int, default=default)
    return int(parser.parse_args().steps)


def new_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def batches(kv: gradkv.Store, count: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    images, labels = fashion_mnist.load("train", kv.rank, kv.size)
    for batch in fashion_mnist.batches(len(labels), GLOBAL_BATCH // kv.size, count, kv.rank):
        yield torch.from_numpy(images[batch]), torch.from_numpy(labels[batch])


def report(kv: gradkv.Store, model: nn.Module) -> None:
    if kv.rank == 0:
        images, labels = map(torch.from_numpy, fashion_mnist.load("t10k"))
        with torch.no_grad():
            accuracy = (model(images).argmax(dim=1) == labels).float().mean()
        moved_mb = (kv.bytes_sent + kv.bytes_received) / 1e6
        print(f"test accuracy {accuracy:.2%}; rank 0 moved {moved_mb:.2f} MB")
