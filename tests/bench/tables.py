"""Embedding tables through one server on loopback, beside Redis."""

import mmap
import shutil
from dataclasses import dataclass
from typing import Any

from . import network
from .crew import Absent, hire
from .network import Network
from .results import Table, attempt
from .systems import Gradkv, Setup, Stage

DIM, BATCH, ROWS = 64, 4096, 2_000_000
SKEWS = {"Zipf": 1, "even": 0}
OURS = "gradkv"


@dataclass(frozen=True)
class Figures:
    phases: dict[str, Any]  # the rows of `gradkv bench`, by name
    peak_bytes: int  # of the daemon

    def rate(self, phase: str) -> float:
        return float(self.phases[phase]["rows_per_s"]) / 1e6


def count_steps(setup: Setup) -> int:
    return 100 if setup.quick else 400


def warm_memory(len_bytes: int) -> None:
    """A virtual machine's first use of a page can cost many times its second. Without this a small
    table would get used pages, and only a large one would pay for its host's faults."""
    mmap.mmap(-1, len_bytes, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


def run_gradkv(setup: Setup, net: Network, rows: int, dim: int, skew: float) -> Figures:
    flags = ("--rows", rows, "--dim", dim, "--batch", BATCH, "--skew", skew)
    command = ("bench", "--json", "--workload", "embedding", "-n", count_steps(setup), *flags)
    warm_memory(rows * (2 * 4 * dim + 32))
    with hire() as crew:
        deployment = Gradkv(1).deploy(Stage(setup, net, crew, 1))
        phases = deployment.run_workers(setup.program("gradkv"), *command).json()
        peak_bytes = deployment.daemons[0].peak_resident_bytes()
    return Figures({phase["name"]: phase for phase in phases}, peak_bytes)


def run_redis(setup: Setup, net: Network, table: Table) -> float:
    """Adds its rates to the table, and gives the bytes that it takes for a row."""
    if not shutil.which("redis-server") or not setup.helper("redis").exists():
        raise Absent("Redis or hiredis is not installed")
    (port,) = network.free_ports(1)
    with hire() as crew:
        flags = ("--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", crew.folder)
        server = crew.start("redis-server", net.server(0).run("redis-server", *flags))
        crew.await_output(server, "Ready to accept")
        idle_bytes = server.peak_resident_bytes()
        argv = (setup.helper("redis"), port, ROWS, DIM, BATCH, count_steps(setup), *SKEWS.values())
        lines = crew.join([crew.start("redis", net.worker(0).run(*argv))]).json_lines()
        row_bytes = (server.peak_resident_bytes() - idle_bytes) / ROWS
    for name, skew in SKEWS.items():
        for line in (line for line in lines if line["skew"] == skew):
            table.add(f"Redis, {line['command']}", f"pull, {name}", BATCH / line["p50_us"])
    return row_bytes


def tables(setup: Setup, table: Table) -> None:
    """a table of 2 million rows of 64 values, in batches of 4,096 ids on loopback"""
    with network.loopback() as net:
        for _ in range(1 if setup.quick else 3):
            for name, skew in SKEWS.items() if "gradkv" in setup.families else ():
                figures = run_gradkv(setup, net, ROWS, DIM, skew)
                table.add(OURS, f"pull, {name}", figures.rate("pull"))
                table.add(OURS, f"push, {name}", figures.rate("push"))
                table.add(OURS, "push, new rows", figures.rate("grow"))
        if "redis" in setup.families:
            with attempt(table, "Redis"):
                table.aim("Redis, bytes over a row's data", run_redis(setup, net, table) - 4 * DIM)

    for name in SKEWS:
        pull, push = f"pull, {name}", f"push, {name}"
        table.aim(f"{pull}, M rows/s", table[OURS, pull], ">=", 2)
        table.aim(f"{push}, M rows/s", table[OURS, push], ">=", 1)
        best = max(table[f"Redis, {command}", pull] for command in ("GET", "MGET"))
        table.aim(f"{pull}, speed over Redis's best", table[OURS, pull] / best)


def bigtable(setup: Setup, table: Table) -> None:
    """a table that grows tenfold, with 32 values to a row and ids drawn evenly"""
    dim, sizes = 32, (ROWS // 5, ROWS * 2) if setup.quick else (ROWS, ROWS * 10)
    with network.loopback() as net:
        # A table of one batch shows what the daemon and its buffers cost by themselves.
        least, *runs = (run_gradkv(setup, net, rows, dim, 0) for rows in (BATCH, *sizes))
    labels = [f"gradkv, {rows:,} rows" for rows in sizes]
    for rows, label, figures in zip(sizes, labels, runs, strict=True):
        for phase in figures.phases:
            table.add(label, phase, figures.rate(phase))
        row_bytes = (figures.peak_bytes - least.peak_bytes) / (rows - BATCH)
        what = f"{rows:,} rows, bytes over a row's weights and state"
        table.aim(what, row_bytes - 2 * 4 * dim, "<=", 32)
    for phase in table.columns:
        slowdown = table[labels[0], phase] / table[labels[1], phase]
        table.aim(f"{phase}, time per row over the smaller table's", slowdown, "<=", 2)
    for figure in ("p50", "p99", "max"):
        table.aim(
            f"a batch while growing, {figure} ms", runs[1].phases["grow"][f"{figure}_us"] / 1e3
        )
