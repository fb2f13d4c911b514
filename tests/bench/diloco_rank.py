"""diloco_rank OPTIONS ROWS TURNS OUTER_STEPS: a rank of the `diloco` section, all in JSON.

OPTIONS are the store's, and ROWS has DiLoCo's arguments for each row.
"""

import json
import statistics
import sys
import time
from typing import Any

import numpy as np
import torch

import gradkv
import gradkv.torch

from .ddp_rank import BATCH, WIDTH, backward, new_model

EVERY = 16


class PacedSGD(torch.optim.SGD):
    """Its step is a whole inner step, and sleeps as the host of a GPU would."""

    def __init__(self, model: torch.nn.Module, pace_s: float) -> None:
        super().__init__(model.parameters(), lr=0.1)
        self.model, self.pace_s, self.busy_s = model, pace_s, 0.0

    def step(self, closure: Any = None) -> Any:
        began = time.perf_counter()
        backward(self.model, torch.randn(BATCH, WIDTH))
        super().step()
        time.sleep(max(0, began + self.pace_s - time.perf_counter()))
        self.busy_s += time.perf_counter() - began


def exchange_s(kv: gradkv.Store) -> float:
    """Of the whole model, with nothing else going on."""
    tensors = [parameter.detach() for parameter in new_model().parameters()]
    keys = [f"bare.{index}" for index in range(len(tensors))]
    kv.init(keys, tensors, optimizer="sgd", lr=1e-3, momentum=0.9)
    times = []
    for _ in range(5):
        kv.barrier()
        began = time.perf_counter()
        kv.pushpull(keys, tensors)
        times.append(time.perf_counter() - began)
    return float(kv.allreduce("exchange", np.array(statistics.median(times)), reduce="max"))


def measure(kv: gradkv.Store, pace_s: float, outer_steps: int, **how: Any) -> tuple[float, float]:
    """The share of the time outside the inner steps, and how long those of an outer step take."""
    model = new_model()
    inner = PacedSGD(model, pace_s)
    optimizer = gradkv.torch.DiLoCo(kv, model, inner, every=EVERY, **how)
    torch.manual_seed(kv.rank)
    for _ in range(EVERY):  # to warm up
        optimizer.step()
    inner.busy_s, began = 0, time.perf_counter()
    for _ in range(outer_steps * EVERY):
        optimizer.step()
    figures = [1 - inner.busy_s / (time.perf_counter() - began), inner.busy_s / outer_steps]

    optimizer.sync()
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    if not torch.equal(weights, kv.broadcast("weights", weights.clone())):
        sys.exit("the ranks end with different models")
    waiting, inner_s = kv.allreduce("figures", np.array(figures), reduce="max")
    return waiting, inner_s


def main() -> None:
    options, rows, turns, outer_steps = map(json.loads, sys.argv[1:])
    with gradkv.open(**options) as kv:
        whole_s = exchange_s(kv)
        for turn, (row, how) in enumerate([*rows.items()] * turns):
            pace_s = 2 * whole_s / EVERY
            waiting, inner_s = measure(kv, pace_s, outer_steps, prefix=f"{turn}.", **how)
            if kv.rank == 0:
                line = {"row": row, "waiting": waiting, "exchange": whole_s / inner_s}
                print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
