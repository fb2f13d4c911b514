"""Publishes and follows on three daemons, and kills publishers, followers and daemons at random.

It fails on wrong bits, a version that was acknowledged and then lost, an unexpected error, a lack
of progress, and memory or descriptors that grow.
"""

import argparse
import contextlib
import ctypes
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gradkv

from . import versions
from .gauges import Gauge
from .setting import clear_environment, forking, reserve_address
from .versions import Stage

NAMES = ["policy", "critic", "folder"]
MEAN_PAUSE_S = 0.5
STUCK_S = 60
GAUGED_FROM_S = 60
PR_SET_CHILD_SUBREAPER = 36


class Actor:
    """A process that never ends, in a group with the programs that it starts."""

    def __init__(self, kind: str, act: Callable[[], None]) -> None:
        self.kind, self.act = kind, act
        self.start()

    def start(self) -> None:
        self.process = forking.Process(target=self.work, daemon=True)
        self.process.start()
        assert self.process.pid
        self.pid = self.process.pid
        os.setpgid(self.pid, self.pid)

    def work(self) -> None:
        os.setpgid(0, 0)
        self.act()

    def kill(self) -> None:
        """Returns when the whole group is gone, and so its lock on a folder."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.join()
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitpid(-self.pid, 0)


class Daemon:
    kind = "daemon"

    def __init__(self, data_dir: Path) -> None:
        self.reserved, self.address = reserve_address()
        self.data_dir = data_dir
        self.start()

    def start(self) -> None:
        self.server = gradkv.Server(self.address, threads=2, data_dir=self.data_dir, log="error")

    def kill(self) -> None:
        os.kill(self.server.pid, signal.SIGKILL)
        self.server.stop()
        assert not self.server.log, self.server.log

    def close(self) -> None:
        self.server.stop()
        self.reserved.close()


def start_mortals(stage: Stage) -> list[Actor]:
    return [
        Actor("publisher", partial(versions.publisher, stage, "policy")),
        Actor("publisher", partial(versions.publisher, stage, "critic")),
        Actor("publisher", partial(versions.folder_publisher, stage, "critic")),
        Actor("publisher", partial(versions.folder_publisher, stage, "folder")),
        Actor("follower", partial(versions.follower, stage, "policy", 1.5)),
        Actor("follower", partial(versions.follower, stage, "critic", 0, slice(10, 35))),
        Actor("follower", partial(versions.folder_follower, stage, "folder")),
    ]


def check_alive(actors: list[Actor]) -> None:
    for actor in actors:
        if not actor.process.is_alive():
            sys.exit(f"soak: a {actor.kind} ended with {actor.process.exitcode}")


def await_progress(stage: Stage, actors: list[Actor]) -> None:
    """Until each publication has had a new version acknowledged, and one applied."""

    def newest() -> list[int]:
        found = stage.audit()
        events = ("acknowledged", "applied")
        return [max(found[event][name], default=0) for event in events for name in NAMES]

    before, deadline = newest(), time.monotonic() + STUCK_S
    while any(now <= then for now, then in zip(newest(), before, strict=True)):
        check_alive(actors)
        if time.monotonic() > deadline:
            sys.exit(f"soak: the versions have been stuck at {newest()} for {STUCK_S} s")
        time.sleep(0.1)


def check_nothing_is_lost(stage: Stage) -> None:
    found = stage.audit()
    with stage.connect() as kv:
        for name in NAMES:
            reader = kv.follow(name)
            version = reader.update(timeout=STUCK_S)
            known = max(found["acknowledged"][name] + found["applied"][name])
            assert version >= known, f"'{name}' went back from version {known} to {version}"
            tensors = {k: v for k, v in reader.tensors.items() if "/" not in k}
            versions.check(tensors, int(reader.note))
            stage.record("applied", name, version, int(reader.note))


def soak(stack: contextlib.ExitStack, root: Path, seconds: int, seed: int) -> bool:
    chance = random.Random(seed)
    daemons = [stack.enter_context(contextlib.closing(Daemon(root / f"{i}"))) for i in range(3)]
    stage = Stage(root, ",".join(d.address for d in daemons), forking.RawValue("q", 0))
    (root / "ledger").touch()
    mortals = start_mortals(stage)
    lasting = Actor("follower", partial(versions.follower, stage, "policy", 0))
    actors = [*mortals, lasting]
    for actor in actors:
        stack.callback(actor.kill)
    spared, *others = chance.sample(daemons, len(daemons))
    gauges = [Gauge("spared daemon", spared.server.pid), Gauge("spared follower", lasting.pid)]
    victims: list[Actor | Daemon] = [*mortals, *others]

    kills: Counter[str] = Counter()
    began = checked = time.monotonic()
    while time.monotonic() < began + seconds:
        time.sleep(chance.uniform(0, 2 * MEAN_PAUSE_S))
        check_alive(actors)
        for gauge in gauges:
            gauge.sample()
        victim = chance.choice(victims)
        victim.kill()
        victim.start()
        kills[victim.kind] += 1
        if time.monotonic() > checked + STUCK_S:
            await_progress(stage, actors)
            checked = time.monotonic()
    await_progress(stage, actors)

    for victim in (spared, *victims, lasting):
        victim.kill()
    for daemon in daemons:
        daemon.start()
    check_nothing_is_lost(stage)
    for event, found in stage.audit().items():
        print(f"{event}:", ", ".join(f"{len(found[name])} of '{name}'" for name in NAMES))
    print("killed:", ", ".join(f"{count} {kind}s" for kind, count in sorted(kills.items())))
    flat = [gauge.report() for gauge in gauges] if seconds >= GAUGED_FROM_S else []
    return all(flat)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=int)
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    clear_environment()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # to wait for an actor's programs

    with contextlib.ExitStack() as stack:
        root = stack.enter_context(tempfile.TemporaryDirectory(prefix="gradkv-soak-"))
        if not soak(stack, Path(root), given.seconds, given.seed):
            sys.exit("soak: failed")
    print("soak: passed")


if __name__ == "__main__":
    main()
