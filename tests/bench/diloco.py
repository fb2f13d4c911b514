"""How much of its time DiLoCo waits for the network, plain and streaming."""

import json
import sys

from . import network
from .crew import hire
from .results import Table
from .systems import Gradkv, Setup, Stage, require_torch

WORKERS = SERVERS = 4
PLAIN, STREAMING = "plain", "4 fragments, overlap of 3"
ROWS = {PLAIN: {}, STREAMING: {"fragments": 4, "overlap": 3}}
WAITING, EXCHANGE = "waiting", "an exchange over the inner steps"


def diloco(setup: Setup, table: Table) -> None:
    """DiLoCo's time outside the inner steps, with 4 workers and 4 MiB at 200 Mbit/s"""
    require_torch()
    with network.shaped(WORKERS + SERVERS, 200) as net, hire() as crew:
        stage = Stage(setup, net, crew, WORKERS)
        options = Gradkv(SERVERS).deploy(stage).options
        turns, outer_steps = (1, 3) if setup.quick else (3, 8)
        arguments = map(json.dumps, (options, ROWS, turns, outer_steps))
        argv = (sys.executable, "-m", "bench.diloco_rank", *arguments)
        env = {
            "WORLD_SIZE": WORKERS,
            "OMP_NUM_THREADS": 1,  # as torchrun sets it
            "PYTHONPATH": setup.python_path,
        }
        for line in crew.join(stage.start_ranks(argv, env)).json_lines():
            table.add(line["row"], WAITING, 100 * line["waiting"])
            table.add(line["row"], EXCHANGE, 100 * line["exchange"])

    table.aim(f"{PLAIN}, % of the time spent waiting", table[PLAIN, WAITING])
    table.aim(f"{STREAMING}, % of the time spent waiting", table[STREAMING, WAITING], "<", 10)
