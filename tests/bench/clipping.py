"""What clipping in the store costs a step, in time and in bytes."""

import sys

from . import network
from .crew import hire
from .results import Table
from .systems import Gradkv, Setup, Stage

WORKERS = SERVERS = 4
PLAIN, CLIPPED = "plain", "max_grad_norm"


def clipping(setup: Setup, table: Table) -> None:
    """an update of 4 MiB by 4 workers at 200 Mbit/s, with and without max_grad_norm"""
    turns, steps = (1, 3) if setup.quick else (3, 5)
    path = f"PYTHONPATH={setup.python_path}"
    argv = ("env", path, sys.executable, "-m", "bench.clipping_rank", turns, steps)
    with network.shaped(WORKERS + SERVERS, 200) as net:
        for system in Gradkv(SERVERS), Gradkv():
            with hire() as crew:
                deployment = system.deploy(Stage(setup, net, crew, WORKERS))
                lines = deployment.run_workers(*argv, net.interface).json_lines()

            row, carried = system.label, {PLAIN: 0, CLIPPED: 0}
            for line in lines:
                table.add(row, line["column"], line["p50_us"])
                carried[line["column"]] += line["bytes"]
            table.aim(f"{row}, time over plain", table[row, CLIPPED] / table[row, PLAIN])
            table.aim(f"{row}, bytes over plain", carried[CLIPPED] / carried[PLAIN], "<=", 1.01)
