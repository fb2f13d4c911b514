"""python -m bench.clipping_rank TURNS STEPS INTERFACE: a rank of the `clipping` section."""

import json
import math
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import gradkv

from .clipping import CLIPPED, PLAIN

SIZES = [512 * 512, 512] * 4  # the model of the `ddp` section
KEYS = list(range(len(SIZES)))
LIMITS = {PLAIN: None, CLIPPED: 1.0}


def carried_bytes(kv: gradkv.Store, interface: str) -> int:
    """By the links of all workers' hosts, in both directions, once no step is under way."""
    kv.barrier()
    counters = Path("/proc/net/dev").read_text().split(f"{interface}:")[1].split()
    own = np.array(int(counters[0]) + int(counters[8]))
    return int(kv.allreduce("bytes", own, reduce="sum"))


def measure(kv: gradkv.Store, column: str, steps: int, interface: str) -> dict[str, object]:
    limit = LIMITS[column]
    weights = kv.init(KEYS, [np.zeros(size, np.float32) for size in SIZES], optimizer="sgd", lr=1)
    gradients = [np.ones(size, np.float32) for size in SIZES]
    start, times_s = weights[0][0], []
    before = carried_bytes(kv, interface)
    for _ in range(steps):
        began = time.perf_counter()
        kv.pushpull(KEYS, gradients, weights, max_grad_norm=limit)
        times_s.append(time.perf_counter() - began)
    carried = carried_bytes(kv, interface) - before

    expected = steps * (limit / math.sqrt(sum(SIZES)) if limit else 1)
    if not all(np.allclose(start - each, expected, rtol=0.01) for each in weights):
        sys.exit(f"{column}: the weights have not moved by {expected}")
    return {"column": column, "p50_us": statistics.median(times_s) * 1e6, "bytes": carried}


def main() -> None:
    turns, steps, interface = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    with gradkv.open() as kv:
        for column in LIMITS:  # to warm up
            measure(kv, column, 1, interface)
        for column in [*LIMITS] * turns:
            print(json.dumps(measure(kv, column, steps, interface)), flush=True)


if __name__ == "__main__":
    main()
