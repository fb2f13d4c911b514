"""Training steps of DDP and FSDP2, on Gloo and on the gradkv backend of torch.distributed."""

import dataclasses
import sys

from . import network
from .crew import hire
from .results import Table, attempt
from .systems import Gradkv, Setup, Stage, require_torch

ROWS = {"gloo": "Gloo", "gradkv": "gradkv"}
STYLES = ("DDP", "FSDP2")
TWO_HOSTS, ONE_HOST = "2 hosts of 2 ranks at 200 Mbit/s", "2 ranks on one host"


def _measure(stage: Stage, table: Table, place: str, turns: int, steps: int) -> None:
    setup = stage.setup
    options = Gradkv(shares_memory=True).deploy(stage).options
    env = {f"GRADKV_{name.upper()}": value for name, value in options.items()}
    env |= stage.gloo_variables | {"WORLD_SIZE": stage.workers, "PYTHONPATH": setup.python_path}
    backends = [name for name in ROWS if name in setup.families]
    turns = 1 if setup.quick else turns
    argv = (sys.executable, "-m", "bench.backend_rank", turns, steps, *backends)
    for line in stage.crew.join(stage.start_ranks(argv, env)).json_lines():
        table.add(ROWS[line["backend"]], f"{line['style']}, {place}", line["p50_us"])


def backend(setup: Setup, table: Table) -> None:
    """a training step on torch.distributed, with 4 MiB of parameters"""
    require_torch()
    with attempt(table, TWO_HOSTS), network.shaped(2, 200) as links, hire() as crew:
        net = dataclasses.replace(links, ranks_per_host=2)
        _measure(Stage(setup, net, crew, 4), table, TWO_HOSTS, turns=2, steps=5)
    with attempt(table, ONE_HOST), network.loopback() as net, hire() as crew:
        _measure(Stage(setup, net, crew, 2), table, ONE_HOST, turns=5, steps=40)

    for place, least in ((TWO_HOSTS, 1.3), (ONE_HOST, 1)):
        for column in (f"{style}, {place}" for style in STYLES):
            lead = table["Gloo", column] / table["gradkv", column]
            table.aim(f"{column}, speed over Gloo", lead, ">=", least, place in table.failed)
