"""How much of its time DiLoCo waits for the network, plain and streaming."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

from . import network
from .crew import Absent, hire
from .results import Table
from .systems import Gradkv, Setup, Stage

WORKERS = SERVERS = 4
PLAIN, STREAMING = "plain", "4 fragments, overlap of 3"
ROWS = {PLAIN: {}, STREAMING: {"fragments": 4, "overlap": 3}}
WAITING, EXCHANGE = "waiting", "an exchange over the inner steps"


def diloco(setup: Setup, table: Table) -> None:
    """DiLoCo's time outside the inner steps, with 4 workers and 4 MiB at 200 Mbit/s"""
    if not find_spec("torch"):
        raise Absent("PyTorch is not installed")
    with network.shaped(WORKERS + SERVERS, 200) as net, hire() as crew:
        options = Gradkv(SERVERS).deploy(Stage(setup, net, crew, WORKERS)).options
        turns, outer_steps = (1, 3) if setup.quick else (3, 8)
        arguments = map(json.dumps, (options, ROWS, turns, outer_steps))
        argv = (sys.executable, "-m", "bench.diloco_rank", *arguments)
        env = {
            "WORLD_SIZE": WORKERS,
            "OMP_NUM_THREADS": 1,  # as torchrun sets it
            "PYTHONPATH": f"{setup.build / 'python'}:{Path(__file__).parents[1]}",
        }
        ranks = [
            crew.start(f"rank {rank}", net.worker(rank).run(*argv), env | {"RANK": rank})
            for rank in range(WORKERS)
        ]
        for line in crew.join(ranks).json_lines():
            table.add(line["row"], WAITING, 100 * line["waiting"])
            table.add(line["row"], EXCHANGE, 100 * line["exchange"])

    table.aim(f"{PLAIN}, % of the time spent waiting", table[PLAIN, WAITING])
    table.aim(f"{STREAMING}, % of the time spent waiting", table[STREAMING, WAITING], "<", 10)
