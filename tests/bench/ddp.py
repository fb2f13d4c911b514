"""A PyTorch training step whose gradients go through Gloo or through gradkv's hook."""

import json
import sys
from pathlib import Path

from . import network
from .crew import hire
from .results import Table
from .systems import Gradkv, Setup, Stage, require_torch

RANK_SCRIPT = Path(__file__).with_name("ddp_rank.py")
WORKERS = SERVERS = 4
GLOO, GLOO_FP16 = "Gloo", "Gloo, PyTorch's fp16 hook"
ALLREDUCE, PS, INT8 = "gradkv, allreduce", "gradkv, 4 servers", "gradkv, 4 servers, int8"


def ddp(setup: Setup, table: Table) -> None:
    """a DistributedDataParallel step of 4 workers at 200 Mbit/s, with 4 MiB of gradients"""
    require_torch()
    with network.shaped(WORKERS + SERVERS, 200) as net, hire() as crew:
        stage = Stage(setup, net, crew, WORKERS)
        served = Gradkv(SERVERS).deploy(stage).options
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
        env = stage.gloo_variables | {"WORLD_SIZE": WORKERS, "PYTHONPATH": setup.build / "python"}
        for line in crew.join(stage.start_ranks(argv, env)).json_lines():
            table.add(line["row"], "step", line["p50_us"])

    for what, ours, lead in (("4 servers", PS, 1.3), ("4 servers, int8", INT8, 4)):
        table.aim(f"{what}, speed over Gloo", table[GLOO, "step"] / table[ours, "step"], ">=", lead)
    table.aim("allreduce, speed over Gloo", table[GLOO, "step"] / table[ALLREDUCE, "step"])
