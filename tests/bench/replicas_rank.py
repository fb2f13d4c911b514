"""A rank of the `replicas` section.

python -m bench.replicas_rank steps TURNS STEPS SWITCH-NAMESPACE
python -m bench.replicas_rank kill PID
"""

import itertools
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import threading
import time

import numpy as np
import numpy.typing as npt

import gradkv

from .replicas import CODECS, MODEL_BYTES

WARM_UP_STEPS = 3
STEPS_AROUND_KILL = 40


class Model:
    """Every step takes 1 from every weight."""

    def __init__(self, kv: gradkv.Store, codec: str) -> None:
        self.kv = kv
        self.gradient = np.ones(MODEL_BYTES // 4, np.float32)
        self.weights = np.zeros_like(self.gradient)
        kv.init("w", self.weights, optimizer="sgd", lr=1, codec=codec, pull_codec=codec)

    def train(self, steps: int) -> list[float]:
        """The time of each, in µs."""
        expected, times_us = self.weights[0] - steps, []
        for _ in range(steps):
            began = time.perf_counter()
            self.kv.pushpull("w", self.gradient, self.weights)
            times_us.append((time.perf_counter() - began) * 1e6)
        if not np.allclose(self.weights, expected, rtol=0, atol=0.1):
            sys.exit(f"the weights have not moved by {steps}")
        return times_us


def link_bytes(kv: gradkv.Store, switch: str) -> npt.NDArray[np.int64]:
    """A row for each host's link, with both directions, once no step is under way."""
    kv.barrier()
    argv = ["nsenter", f"--net={switch}", "cat", "/proc/net/dev"]
    counters = subprocess.check_output(argv, text=True) if kv.rank == 0 else ""
    kv.barrier()
    ports = sorted(re.findall(r"port(\d+):(.*)", counters))
    return np.array([counts.split()[::8] for _, counts in ports], np.int64).reshape(-1, 2)


def time_steps(turns: int, steps: int, switch: str) -> None:
    for turn, codec, replicas in itertools.product(range(turns), CODECS, (1, 2)):
        with gradkv.open(job=f"bench-{turn}-{codec}-{replicas}", replicas=replicas) as kv:
            model = Model(kv, codec)
            model.train(WARM_UP_STEPS)
            before = link_bytes(kv, switch)
            p50_us = statistics.median(model.train(steps))
            carried = (link_bytes(kv, switch) - before).max(axis=1) / steps
        figures = {"p50_us": p50_us, "link_bytes": carried.tolist()}
        print(json.dumps({"codec": codec, "replicas": replicas, **figures}), flush=True)


def time_kill(pid: int) -> None:
    with gradkv.open(job="bench", replicas=2) as kv:
        model = Model(kv, "none")
        p50_us = statistics.median(model.train(STEPS_AROUND_KILL))
        if kv.rank == 0:
            threading.Timer(p50_us / 2e6, os.kill, (pid, signal.SIGKILL)).start()
        slowest_us = max(model.train(STEPS_AROUND_KILL))
    print(json.dumps({"p50_us": p50_us, "slowest_us": slowest_us}))


if __name__ == "__main__":
    if sys.argv[1] == "kill":
        time_kill(int(sys.argv[2]))
    else:
        time_steps(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
