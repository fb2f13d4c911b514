"""Reads Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research; MIT licence).

Debian's dataset-fashion-mnist package has the files. FASHION_MNIST_DIR names another directory.
"""

import gzip
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

DIRECTORY = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]


def read(name: str, header_bytes: int) -> NDArray[np.uint8]:
    if not (DIRECTORY / name).exists():
        sys.exit(f"{DIRECTORY / name} is missing: apt install dataset-fashion-mnist")
    return np.frombuffer(gzip.decompress((DIRECTORY / name).read_bytes()), np.uint8)[header_bytes:]


def load(split: str, rank: int = 0, size: int = 1) -> tuple[Floats, Ints]:
    """One rank's share of "train" or "t10k": rows of 784 pixels from 0 to 1, and their labels."""
    images = read(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 784)[rank::size]
    labels = read(f"{split}-labels-idx1-ubyte.gz", 8)[rank::size]
    return images.astype(np.float32) / np.float32(255), labels.astype(np.int64)


def batches(count: int, batch_size: int, steps: int, seed: int) -> Iterator[Ints]:
    """The indices of `steps` full batches, shuffled anew on each pass over `count` samples."""
    random = np.random.default_rng(seed)
    per_pass = count // batch_size
    for step in range(steps):
        if step % per_pass == 0:
            order = random.permutation(count)
        yield order[step % per_pass * batch_size :][:batch_size]
