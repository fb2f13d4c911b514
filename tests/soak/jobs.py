"""What the soak's processes do. Each generator yields once for each step whose values were right.

Gradients are small whole numbers that their codec carries exactly, and their sign turns every
SWING rounds. So a key's value is a known function of its version, however long the soak lasts.
"""

import contextlib
import functools
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

import gradkv

Array = npt.NDArray[np.float32]
Steps = Iterator[None]

SWING = 40
ROWS, DIM, BLOCKS = 32, 16, 16
ADDING: dict[str, Any] = {"optimizer": "add", "reduce": "sum"}


class WrongValueError(Exception):
    pass


def expect(got: Any, wanted: Any, what: str) -> None:
    if not np.all(got == wanted):
        raise WrongValueError(f"{what} is {got}, and should be {wanted}")


def direction(version: int) -> int:
    return -1 if version // SWING % 2 else 1


def height(version: int) -> int:
    """The sum of the directions of all earlier versions."""
    return SWING - abs(version % (2 * SWING) - SWING)


@dataclass
class Key:
    length: int
    options: dict[str, Any]
    shares: tuple[int, ...] = (1, 2, 3)  # by rank
    spacing: int = 1  # of the elements that are not zero

    @functools.cached_property
    def pattern(self) -> Array:
        signs = np.zeros(self.length, np.float32)
        chosen = signs[:: self.spacing]
        chosen[:] = np.random.default_rng(self.length).choice([-1, 1], len(chosen))
        return signs

    def gradient(self, rank: int, version: int) -> Array:
        return self.pattern * np.float32(self.shares[rank] * direction(version))

    def value(self, version: int) -> Array:
        return self.pattern * np.float32(sum(self.shares) * height(version))


def both_ways(codec: str, **options: Any) -> dict[str, Any]:
    return {"codec": codec, "pull_codec": codec, **options}


KEYS = {
    "plain": Key(150_001, {}),
    "zstd": Key(20_002, {"zstd": True}, spacing=5),
    "fp16": Key(20_003, both_ways("fp16")),
    "bf16": Key(20_004, both_ways("bf16")),
    "int8": Key(20_005, both_ways("int8"), shares=(127, 254, 508)),
    "2bit": Key(20_006, both_ways("2bit", threshold=1, pull_threshold=3), shares=(1, 1, 1)),
    "1bit": Key(20_007, both_ways("1bit")),
    "topk": Key(20_008, both_ways("topk", ratio=0.25), spacing=8),
}


def check_keys(values: list[Array], version: int) -> None:
    for (name, key), value in zip(KEYS.items(), values, strict=True):
        expect(value, key.value(version), f"'{name}' at version {version}")


def train(kv: gradkv.Store) -> Steps:
    values = [
        kv.init(name, np.zeros(key.length, np.float32), **ADDING, **key.options)
        for name, key in KEYS.items()
    ]
    table = kv.table("rows", DIM, init="zeros", **ADDING)
    for version in itertools.count(int(kv.restore() or 0)):
        if version % 100 == 0:
            kv.checkpoint(str(version).encode())
        gradients = [key.gradient(kv.rank, version) for key in KEYS.values()]
        request = kv.pushpull(list(KEYS), gradients, out=values, wait=False)
        ids = np.arange(ROWS) * BLOCKS + version % BLOCKS
        visit = version // BLOCKS
        table.push(ids, np.full((ROWS, DIM), (kv.rank + 1) * direction(visit), np.float32))
        expect(table.pull(ids), 6 * height(visit + 1), f"a row at version {version + 1}")
        request.wait()
        expect(request.version, version + 1, "the version")
        check_keys(values, version + 1)
        yield


def trainer(rank: int, **options: Any) -> Steps:
    """One of three ranks with every codec and a table. A loss rolls them back to a checkpoint."""
    while True:
        with (
            contextlib.suppress(gradkv.LostError, gradkv.AbortedError),
            gradkv.open(job="codecs", rank=rank, size=3, **options) as kv,
        ):
            yield from train(kv)


def observer(**options: Any) -> Steps:
    """Reads the trainers' keys, also while their run fails and rolls back."""
    values = [np.zeros(key.length, np.float32) for key in KEYS.values()]
    with gradkv.open(job="codecs", role="observer", **options) as kv:
        while True:
            kv.jobs()
            try:
                request = kv.pull(list(KEYS), out=values, wait=False)
                request.wait()
                kv.stat("plain", summarize=True)
            except (gradkv.NotFoundError, gradkv.DataError):
                continue
            check_keys(values, request.version)
            yield


def elastic(**options: Any) -> Steps:
    """A worker among others that come and go. All push the same, so the mean stays known."""
    key = Key(100_000, {}, shares=(1,))
    with gradkv.open(job="elastic", rank="auto", on_loss="continue", **options) as kv:
        value = kv.init("w", np.zeros(key.length, np.float32), optimizer="add", reduce="mean")
        table = kv.table("recent", DIM, init="zeros", optimizer="add", reduce="mean", max_rows=4000)
        for version in itertools.count(kv.stat("w").version):
            kv.pushpull("w", key.gradient(0, version), out=value)
            expect(value, key.value(version + 1), f"'w' at version {version + 1}")
            fresh = np.arange(ROWS) + version * ROWS
            table.push(fresh, np.ones((ROWS, DIM), np.float32))
            expect(table.pull(fresh), 1, f"a new row at version {version + 1}")
            if version % 10 == 0:
                kv.regroup()
            yield


def serverless(rank: int, **options: Any) -> Steps:
    """One of two ranks in allreduce mode, whose collectives never use a name twice."""
    key = Key(50_000, {}, shares=(1, 2))
    while True:
        with (
            contextlib.suppress(gradkv.LostError, gradkv.AbortedError),
            gradkv.open(rank=rank, size=2, **options) as kv,
        ):
            for step in itertools.count():
                expect(kv.allreduce(f"sum {step}", key.gradient(rank, 0)), key.value(1), "a sum")
                yield


def visitor(job: str | None, **options: Any) -> Steps:
    """Runs one short job after another, with keys of ever new names and sizes."""
    for visit in itertools.count():
        with gradkv.open(job=job, if_exists="replace", rank=0, size=1, **options) as kv:
            for name in (f"deleted {visit}", f"left {visit}"):
                value = np.arange(random.randrange(1, 100_000), dtype=np.float32)
                kv.init(name, value, optimizer="sgd", lr=1, momentum=0.5)
                expect(kv.pushpull(name, value.copy()), 0, f"'{name}'")
                yield
            kv.delete(f"deleted {visit}")
