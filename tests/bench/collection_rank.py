"""python -m bench.collection_rank TURNS STEPS: the worker of the `collection` section."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterable

import torch

import gradkv
import gradkv.torch

from .collection import LARGE_FORWARD, PREFETCHED, SEPARATE, SMALL_STEP, TOGETHER

NAMES, VOCABULARY, WARMUP = [f"c{i}" for i in range(26)], 1_000_000, 2
SMALL_DIM, LARGE_DIM = 8, 64
DENSE_WORK_S = 0.4  # as a GPU would take for the rest of the model, leaving the CPU idle

Batch = dict[str, torch.Tensor]


def new_batch(samples: int) -> Batch:
    """An id for each sample and feature, by Zipf's law."""
    return {name: (VOCABULARY ** torch.rand(samples, 1)).long() for name in NAMES}


def backward(pooled: Iterable[torch.Tensor]) -> None:
    torch.cat(list(pooled), dim=1).square().sum().backward()


def waited_s() -> float:
    """A clock that stands still while this thread computes."""
    return time.perf_counter() - time.thread_time()


def report(row: str, column: str, times_s: list[float], **counts: int) -> None:
    line = {"row": row, "column": column, "p50_us": statistics.median(times_s) * 1e6, **counts}
    print(json.dumps(line), flush=True)


def time_small_steps(row: str, step: Callable[[Batch], object], steps: int) -> None:
    times_s = []
    for _ in range(WARMUP + steps):
        batch, start = new_batch(8), waited_s()
        step(batch)
        times_s.append(waited_s() - start)
    report(row, SMALL_STEP, times_s[WARMUP:])


def time_large_forwards(
    row: str, kv: gradkv.Store, bags: gradkv.torch.EmbeddingBagCollection, steps: int
) -> None:
    batches = [new_batch(512) for _ in range(WARMUP + steps)]
    times_s, received, changed, last = [], 0, 0, len(batches) - 1
    for step, batch in enumerate(batches):
        start, received_before = time.perf_counter(), kv.bytes_received
        pooled = bags(batch)
        if step >= WARMUP:
            times_s.append(time.perf_counter() - start)
            received += kv.bytes_received - received_before
            again = (torch.isin(batch[n].unique(), batches[step - 1][n]) for n in NAMES)
            changed += sum(int(each.sum()) for each in again) * 4 * LARGE_DIM
        if step == last:
            rows = kv.pull_rows(list(bags.tables.values()), [batch[n][:, 0] for n in NAMES])
            if not all(map(torch.equal, pooled.values(), rows)):
                sys.exit(f"{row}: its rows are not those of the tables")
        elif row == PREFETCHED:
            bags.prefetch(batches[step + 1])
        time.sleep(DENSE_WORK_S)
        backward(pooled.values())
    report(row, LARGE_FORWARD, times_s, received=received, changed=changed)


def main() -> None:
    turns, steps = map(int, sys.argv[1:])
    torch.manual_seed(0)
    with gradkv.open(optimizer="adagrad") as kv:
        separate = torch.nn.ModuleDict(
            {name: gradkv.torch.EmbeddingBag(kv, name, SMALL_DIM) for name in NAMES}
        )
        small, large = (
            gradkv.torch.EmbeddingBagCollection(kv, {n: {"dim": dim} for n in NAMES}, prefix=prefix)
            for prefix, dim in (("small.", SMALL_DIM), ("large.", LARGE_DIM))
        )

        def train_only(chosen: torch.nn.Module) -> None:
            """Or a step would have the other models' tables in its push."""
            for module in *separate.values(), small, large:
                module.requires_grad_(module in chosen.modules())

        for _ in range(turns):
            time_small_steps("one row's pull", lambda _: small.tables["c0"].pull([1]), steps)
            train_only(separate)
            time_small_steps(SEPARATE, lambda b: backward(separate[n](b[n]) for n in b), steps)
            train_only(small)
            time_small_steps(TOGETHER, lambda b: backward(small(b).values()), steps)
            train_only(large)
            for row in TOGETHER, PREFETCHED:
                time_large_forwards(row, kv, large, steps)


if __name__ == "__main__":
    main()
