"""Training steps of DDP and FSDP2, on Gloo and on the gradkv backend of torch.distributed."""

import dataclasses
import sys
from importlib.util import find_spec
from pathlib import Path

from . import network
from .crew import Absent, hire
from .results import Table, attempt
from .systems import Gradkv, Setup, Stage

ROWS = {"gloo": "Gloo", "gradkv": "gradkv"}
STYLES = ("DDP", "FSDP2")
TWO_HOSTS, ONE_HOST = "2 hosts of 2 ranks at 200 Mbit/s", "2 ranks on one host"


def _measure(stage: Stage, table: Table, place: str, turns: int, steps: int) -> None:
    setup, net, crew = stage.setup, stage.network, stage.crew
    options = Gradkv(shares_memory=True).deploy(stage).options
    env = {f"GRADKV_{name.upper()}": value for name, value in options.items()} | {
        "STORE": (crew.folder / "store").as_uri(),
        "WORLD_SIZE": stage.workers,
        "GLOO_SOCKET_IFNAME": net.interface,
        "OMP_NUM_THREADS": 1,  # as torchrun sets it
        "PYTHONPATH": f"{setup.build / 'python'}:{Path(__file__).parents[1]}",
    }
    backends = [name for name in ROWS if name in setup.families]
    turns = 1 if setup.quick else turns
    argv = (sys.executable, "-m", "bench.backend_rank", turns, steps, *backends)
    ranks = [
        crew.start(f"rank {rank}", net.worker(rank).run(*argv), env | {"RANK": rank})
        for rank in range(stage.workers)
    ]
    for line in crew.join(ranks).json_lines():
        table.add(ROWS[line["backend"]], f"{line['style']}, {place}", line["p50_us"])


def backend(setup: Setup, table: Table) -> None:
    """a training step on torch.distributed, with 4 MiB of parameters"""
    if not find_spec("torch"):
        raise Absent("PyTorch is not installed")
    with attempt(table, TWO_HOSTS), network.shaped(2, 200) as links, hire() as crew:
        net = dataclasses.replace(links, ranks_per_host=2)
        _measure(Stage(setup, net, crew, 4), table, TWO_HOSTS, turns=2, steps=5)
    with attempt(table, ONE_HOST), network.loopback() as net, hire() as crew:
        _measure(Stage(setup, net, crew, 2), table, ONE_HOST, turns=5, steps=40)

    for place, least in ((TWO_HOSTS, 1.3), (ONE_HOST, 1)):
        for column in (f"{style}, {place}" for style in STYLES):
            lead = table["Gloo", column] / table["gradkv", column]
            table.aim(f"{column}, speed over Gloo", lead, ">=", least, place in table.failed)
