"""publication_rank OPTIONS STEPS WITH_GLOO: rank 0 of the `publication` section, or a reader.

OPTIONS are the store's, in JSON. The ranks compare notes over Gloo, between the measurements. Their
hosts share one monotonic clock.
"""

import json
import os
import statistics
import sys
import time
import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

import gradkv

from .publication import (
    ARRIVAL,
    CHANGED,
    DOWN,
    EVERYTHING,
    GLOO,
    PAUSE,
    RATES,
    READERS,
    UP,
    WARM_UP_STEPS,
)


def distinct(tensors: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """The bits of each, and of tied ones once."""
    return list({t.data_ptr(): t.view(-1).view(torch.int16) for t in tensors.values()}.values())


def everyones(value: Any) -> list[Any]:
    values: list[Any] = [None] * (READERS + 1)
    dist.all_gather_object(values, value)
    return values


def compare(tensors: list[torch.Tensor], ended_s: float, moved_bytes: int) -> tuple[float, int]:
    """When the last reader had the tensors, and the most bytes that one received."""
    dist.barrier()  # so that no checksum takes a core from a reader that is still at work
    sums = [zlib.crc32(tensor.numpy().data) for tensor in tensors]
    _, *readers = everyones((sums, ended_s, moved_bytes))
    if any(reader[0] != sums for reader in readers):
        sys.exit("a reader has other bits than were sent")
    return max(reader[1] for reader in readers), max(reader[2] for reader in readers)


def copy_s(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> float:
    """On one core, into memory that is in use already."""
    began = time.monotonic()
    for target, source in zip(targets, sources, strict=True):
        target.numpy()[:] = source.numpy()
    return time.monotonic() - began


def publish(
    kv: gradkv.Store, weights: Mapping[str, torch.Tensor], last: list[torch.Tensor]
) -> dict[str, float]:
    """Measures one version, and leaves it in `last`."""
    bits = distinct(weights)
    changed = sum(int((new != old).sum()) for new, old in zip(bits, last, strict=True))
    one_copy_s = statistics.median(copy_s(last, bits) for _ in range(3))
    dist.barrier()
    sent, began = kv.bytes_sent, time.monotonic()
    request = kv.publish("policy", weights, wait=False)
    pause_s = time.monotonic() - began
    request.wait()
    ended, received = compare(bits, 0, 0)
    return {
        CHANGED: 100 * changed / sum(map(len, bits)),
        UP: (kv.bytes_sent - sent) / changed,
        DOWN: received / changed,
        ARRIVAL: ended - began,
        PAUSE: pause_s / one_copy_s,
    }


def train(kv: gradkv.Store, steps: int) -> list[torch.Tensor]:
    from .publication_model import Trainer  # the readers need no transformers

    trainer = Trainer()
    first = kv.publish("policy", trainer.weights, wait=False)  # it travels during the warm-up
    for step in range(WARM_UP_STEPS):
        print(f"warming up {step}", flush=True)
        trainer.step(min(RATES.values()))
    first.wait()
    last = [torch.zeros_like(tensor) for tensor in distinct(trainer.weights)]
    publish(kv, trainer.weights, last)
    for row, rate in [*RATES.items()] * steps:
        trainer.step(rate)
        print(json.dumps({"row": row} | publish(kv, trainer.weights, last)), flush=True)

    for bits in distinct(trainer.weights):  # noise, in which no value stays and nothing compresses
        bits.bitwise_xor_(torch.randint(1, 1 << 16, bits.shape, dtype=torch.int32).short())
    print(json.dumps({"row": EVERYTHING} | publish(kv, trainer.weights, last)), flush=True)
    return last


def read(kv: gradkv.Store, steps: int) -> list[torch.Tensor]:
    with kv.follow("policy", as_torch=True) as follower:
        follower.update()
        for _ in range(len(RATES) * steps + 2):
            dist.barrier()
            received = kv.bytes_received
            follower.update()
            ended = time.monotonic()
            compare(distinct(follower.tensors), ended, kv.bytes_received - received)
        return [torch.zeros_like(tensor) for tensor in distinct(follower.tensors)]


def broadcast_s(tensors: list[torch.Tensor]) -> float:
    """As one buffer, made beforehand, over connections that are warm."""
    whole = torch.cat(tensors)
    dist.broadcast(whole[: 1 << 20].view(torch.uint8), 0)
    dist.barrier()
    began = time.monotonic()
    dist.broadcast(whole.view(torch.uint8), 0)
    return compare([whole], time.monotonic(), 0)[0] - began


def main() -> None:
    options, steps, with_gloo = map(json.loads, sys.argv[1:])
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", os.environ["STORE"], rank=rank, world_size=READERS + 1)
    with gradkv.open(**{"job": "bench", **options}, role="observer") as kv:
        tensors = read(kv, steps) if rank else train(kv, steps)
    if with_gloo:
        took_s = broadcast_s(tensors)
        if rank == 0:
            print(json.dumps({"row": GLOO, ARRIVAL: took_s}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
