"""Runs several jobs on two daemons for a long time, and kills a worker every few seconds.

It fails on a wrong value, an unexpected error, a process that makes no progress, and memory or
descriptors that grow. Time in which it is stopped, by Ctrl-Z for one, does not count.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any
from unittest import mock

import gradkv

from . import jobs
from .gauges import Gauge
from .setting import clear_environment, forking, reserve_address

KILL_PERIOD_S = 4
STUCK_S = 120
STEP_PAUSE_S = 0.1

# A killed process is noticed at once. These only have to outlast a pause of the whole soak.
PATIENT = {"timeout": "30m", "connect_timeout": "30m", "log": "error"}


class Worker:
    """A process that takes steps for ever, and is started again when it is killed."""

    def __init__(self, name: str, steps: Callable[[], jobs.Steps]) -> None:
        self.name = name
        self.steps = steps
        self.taken = forking.RawValue("q", 0)
        self.kills = 0
        self.start(0)

    def start(self, now_s: int) -> None:
        self.at_start = self.seen = self.taken.value
        self.progress_s = now_s
        self.process = forking.Process(target=self.work, name=self.name, daemon=True)
        self.process.start()

    def work(self) -> None:
        for _ in self.steps():
            self.taken.value += 1
            time.sleep(STEP_PAUSE_S)

    def kill(self) -> None:
        self.process.kill()
        self.process.join()

    def replace(self, now_s: int) -> None:
        """Spares one that has yet to take a step, whose job may have no checkpoint."""
        if self.taken.value > self.at_start:
            self.kill()
            self.kills += 1
            self.start(now_s)

    def check(self, now_s: int) -> None:
        if not self.process.is_alive():
            sys.exit(f"soak: {self.name} ended with {self.process.exitcode} after {now_s} s")
        if self.taken.value > self.seen:
            self.seen, self.progress_s = self.taken.value, now_s
        if now_s - self.progress_s > STUCK_S:
            sys.exit(f"soak: {self.name} has been stuck for {STUCK_S} s")


def start_daemon(home: Path) -> gradkv.Server:
    """Its resident memory swings with the pace of the soak, so heap.c logs what it really holds."""
    home.mkdir()
    probe, source = home / "heap.so", Path(__file__).with_name("heap.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", probe, source], check=True)
    with mock.patch.dict(os.environ, LD_PRELOAD=str(probe), HEAP_LOG=str(home / "heap")):
        return gradkv.Server(threads=2, data_dir=home / "data", log="error")


def start_workers(servers: list[gradkv.Server], root: str) -> tuple[list[Worker], list[Worker]]:
    """Returns those that last, and those that are to be killed."""
    ps: dict[str, Any] = {"servers": [server.address for server in servers], **PATIENT}
    lasting = {
        "trainer 1": partial(jobs.trainer, 1, **ps),
        "observer": partial(jobs.observer, **ps),
        "elastic": partial(jobs.elastic, **ps),
        "serverless 0": partial(jobs.serverless, 0, root=root, **PATIENT),
        "visitor": partial(jobs.visitor, None, **ps),
    }
    mortal = {
        "trainer 0": partial(jobs.trainer, 0, **ps),
        "second elastic": partial(jobs.elastic, **ps),
        "second observer": partial(jobs.observer, **ps),
        "serverless 1": partial(jobs.serverless, 1, root=root, **PATIENT),
        "trainer 2": partial(jobs.trainer, 2, **ps),
        "third elastic": partial(jobs.elastic, **ps),
        "second visitor": partial(jobs.visitor, "visits", **ps),
    }
    return [Worker(*row) for row in lasting.items()], [Worker(*row) for row in mortal.items()]


def soak(seconds: int, workers: list[Worker], mortal: list[Worker], gauges: list[Gauge]) -> None:
    victims = cycle(mortal)
    for now_s in range(1, seconds + 1):
        time.sleep(1)
        for worker in workers:
            worker.check(now_s)
        for gauge in gauges:
            gauge.sample()
        if now_s % KILL_PERIOD_S == 0:
            next(victims).replace(now_s)
        if now_s % 60 == 0:
            steps = sum(worker.taken.value for worker in workers)
            kills = sum(worker.kills for worker in mortal)
            memory = " ".join(f"{gauge.memory_mib[-1]:.0f}" for gauge in gauges)
            print(f"{now_s // 60} min: {steps} steps, {kills} kills, MiB {memory}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minutes", type=int, choices=range(1, 10_000), metavar="MINUTES")
    minutes = parser.parse_args().minutes
    clear_environment()

    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="gradkv-soak-"))
        homes = [Path(directory, str(i)) for i in range(2)]
        servers = [stack.enter_context(start_daemon(home)) for home in homes]
        reserved, root = reserve_address()
        stack.enter_context(reserved)
        lasting, mortal = start_workers(servers, root)
        for worker in lasting + mortal:
            stack.callback(worker.kill)
        gauges = [
            Gauge(f"daemon {home.name}", server.pid, home / "heap")
            for home, server in zip(homes, servers, strict=True)
        ]
        gauges += [Gauge(worker.name, worker.process.pid) for worker in lasting]

        soak(60 * minutes, lasting + mortal, mortal, gauges)
        flat = [gauge.report() for gauge in gauges]
        logged = "".join(server.log for server in servers)
    if logged or not all(flat):
        sys.exit(f"{logged}soak: failed")
    print("soak: passed")


if __name__ == "__main__":
    main()
