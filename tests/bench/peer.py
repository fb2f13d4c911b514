"""peer.py gloo|mxnet TRIAL...: a worker of one of the Python peers. See trial.h for the trials.

It runs in the peer's own environment, so it imports nothing from its neighbours.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

# A function that takes a step, and one that gives its results as NumPy arrays.
Prepared = tuple[Callable[[], None], Callable[[], list[Any]]]


class Gloo:
    def __init__(self) -> None:
        import torch
        import torch.distributed as dist

        self.torch, self.dist = torch, dist
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.children: list[int] = []
        for offset in range(1, int(os.environ["RANKS_PER_HOST"])):  # which share the slow import
            if not (child := os.fork()):
                self.rank, self.children = self.rank + offset, []
                break
            self.children.append(child)
        dist.init_process_group("gloo", os.environ["STORE"], rank=self.rank, world_size=self.size)

    def prepare(self, arrays: list[Any]) -> Prepared:
        tensors = [self.torch.from_numpy(array) for array in arrays]

        def step() -> None:
            if len(tensors) == 1:
                self.dist.all_reduce(tensors[0])
                return
            for work in [self.dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()

        return step, lambda: arrays

    def close(self) -> None:
        self.dist.barrier()
        self.dist.destroy_process_group()
        if any(os.waitpid(child, 0)[1] for child in self.children):
            sys.exit("a rank of this host has failed")


class MXNet:
    def __init__(self) -> None:
        # In a scheduler or server, the import serves and never returns.
        import mxnet  # type: ignore[import-not-found]

        self.nd = mxnet.nd
        self.store = mxnet.kv.create("dist_sync")
        self.rank, self.size = self.store.rank, self.store.num_workers
        self.keys_used = 0

    def prepare(self, arrays: list[Any]) -> Prepared:
        keys = list(range(self.keys_used, self.keys_used + len(arrays)))
        self.keys_used += len(arrays)
        tensors = [self.nd.array(array) for array in arrays]
        self.store.init(keys, tensors)

        def step() -> None:
            self.store.pushpull(keys, tensors, out=tensors)
            self.nd.waitall()

        return step, lambda: [tensor.asnumpy() for tensor in tensors]

    def close(self) -> None:
        del self.store


def pattern(len_bytes: int, factor: int) -> Any:
    return np.resize(np.arange(1, 252, dtype=np.float32) * factor, len_bytes // 4)


def run_trial(peer: Gloo | MXNet, spelling: str) -> None:
    warmup, steps, tensors = spelling.split(":")
    sizes = [int(size) for size in tensors.split(",")]
    step, results = peer.prepare([pattern(size, peer.rank + 1) for size in sizes])

    step()  # the first is the one to check, as the sums grow in place
    for size, result in zip(sizes, results(), strict=True):
        if not np.array_equal(result, pattern(size, peer.size * (peer.size + 1) // 2)):
            sys.exit(f"rank {peer.rank} has a wrong sum")

    for _ in range(int(warmup) - 1):
        step()
    times = []
    for _ in range(int(steps)):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    if peer.rank == 0:
        print(json.dumps({"p50_us": statistics.median(times) * 1e6}), flush=True)


def main() -> None:
    peer = Gloo() if sys.argv[1] == "gloo" else MXNet()
    for spelling in sys.argv[2:]:
        run_trial(peer, spelling)
    peer.close()


if __name__ == "__main__":
    main()
