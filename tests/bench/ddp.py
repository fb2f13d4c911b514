"""A PyTorch training step whose gradients go through Gloo or through gradkv's hook."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

from . import network
from .crew import Absent, hire
from .results import Table
from .systems import Gradkv, Setup, Stage

RANK_SCRIPT = Path(__file__).with_name("ddp_rank.py")
WORKERS = SERVERS = 4
GLOO, GLOO_FP16 = "Gloo", "Gloo, PyTorch's fp16 hook"
ALLREDUCE, PS, INT8 = "gradkv, allreduce", "gradkv, 4 servers", "gradkv, 4 servers, int8"


def ddp(setup: Setup, table: Table) -> None:
    """a DistributedDataParallel step of 4 workers at 200 Mbit/s, with 4 MiB of gradients"""
    if not find_spec("torch"):
        raise Absent("PyTorch is not installed")
    with network.shaped(WORKERS + SERVERS, 200) as net, hire() as crew:
        served = Gradkv(SERVERS).deploy(Stage(setup, net, crew, WORKERS)).options
        root = f"{net.worker(0).address}:{network.free_ports(1)[0]}"
        hooks: dict[str, object] = {}
        if "gloo" in setup.families:
            hooks |= {GLOO: "none", GLOO_FP16: "fp16"}
        if "gradkv" in setup.families:
            hooks[ALLREDUCE] = {**served, "servers": None, "root": root}
            hooks[PS] = served
            hooks[INT8] = {**served, "codec": "int8", "pull_codec": "int8"}
        turns, steps = (1, 6) if setup.quick else (2, 10)
        argv = (sys.executable, RANK_SCRIPT, turns, steps, json.dumps(hooks))
        env = {
            "STORE": (crew.folder / "store").as_uri(),
            "WORLD_SIZE": WORKERS,
            "GLOO_SOCKET_IFNAME": net.interface,
            "OMP_NUM_THREADS": 1,  # as torchrun sets it
            "PYTHONPATH": setup.build / "python",
        }
        ranks = [
            crew.start(f"rank {rank}", net.worker(rank).run(*argv), env | {"RANK": rank})
            for rank in range(WORKERS)
        ]
        for line in crew.join(ranks).json_lines():
            table.add(line["row"], "step", line["p50_us"])

    for what, ours, lead in (("4 servers", PS, 1.3), ("4 servers, int8", INT8, 4)):
        table.aim(f"{what}, speed over Gloo", table[GLOO, "step"] / table[ours, "step"], ">=", lead)
    table.aim("allreduce, speed over Gloo", table[GLOO, "step"] / table[ALLREDUCE, "step"])
