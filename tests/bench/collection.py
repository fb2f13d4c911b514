"""A step of 26 tables on a distant server: in a collection, with prefetch, and as separate bags."""

import sys

from . import network
from .crew import hire
from .results import Table
from .systems import Gradkv, Setup, Stage, require_torch

RATE_MBIT, DELAY_MS = 200, 20
SEPARATE, TOGETHER, PREFETCHED = "26 EmbeddingBags", "a collection", "a collection with prefetch"
SMALL_STEP, LARGE_FORWARD = "wait in a step of 8 samples", "forward pass of 512"


def collection(setup: Setup, table: Table) -> None:
    """26 tables at 200 Mbit/s, with 20 ms of delay in each direction"""
    require_torch()
    turns, steps = (1, 3) if setup.quick else (3, 6)
    with network.distant(RATE_MBIT, DELAY_MS, setup.helper("delay")) as net, hire() as crew:
        path = f"PYTHONPATH={setup.python_path}"
        argv = ("env", path, "OMP_NUM_THREADS=1", sys.executable, "-m", "bench.collection_rank")
        rank = Gradkv(1).deploy(Stage(setup, net, crew, 1)).run_workers(*argv, turns, steps)
        lines = rank.json_lines()

    for line in lines:
        table.add(line["row"], line["column"], line["p50_us"])
    round_trip_us = table["one row's pull", SMALL_STEP]
    for row, relation in (SEPARATE, None), (TOGETHER, "<"):
        # The server's work adds a little to two of them.
        table.aim(
            f"{row}, a step in round trips", table[row, SMALL_STEP] / round_trip_us, relation, 2.5
        )
    for row, relation in (TOGETHER, None), (PREFETCHED, "<="):
        large = [line for line in lines if (line["row"], line["column"]) == (row, LARGE_FORWARD)]
        received, changed = (sum(line[what] for line in large) for what in ("received", "changed"))
        what = f"{row}, bytes awaited over those of the last round's rows"
        table.aim(what, received / changed, relation, 1.1)
    lead = table[TOGETHER, LARGE_FORWARD] / table[PREFETCHED, LARGE_FORWARD]
    table.aim("a forward pass, speed with prefetch over without", lead, ">", 1)
