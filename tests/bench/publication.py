"""A trainer's weights on their way to readers: as a publication, and by Gloo's broadcast."""

import json
import sys
from pathlib import Path

from . import network
from .crew import Absent, hire
from .results import Table
from .systems import Gradkv, Setup, Stage

READERS, RATE_MBIT = 4, 200
RATES = {f"lr {rate}": float(rate) for rate in ("1e-6", "3e-6", "1e-5")}
EVERYTHING, GLOO = "everything changes", "Gloo's broadcast"
CHANGED, UP, DOWN = "% changed", "bytes up per changed value", "down"
ARRIVAL, PAUSE = "s to the last reader", "pause in copies"
VALUE_BYTES = 2
WARM_UP_STEPS = 15  # Adam's first steps move every weight by the whole rate


def publication(setup: Setup, table: Table) -> None:
    """distilgpt2 in bf16, from a trainer through 1 server to 4 readers at 200 Mbit/s"""
    python = Path(sys.prefix).with_name("frameworks") / "bin" / "python"
    if not python.exists():
        raise Absent("transformers is not installed: run deploy/install-deps frameworks")
    with network.shaped(READERS + 2, RATE_MBIT) as net, hire() as crew:
        env: dict[str, object] = {
            "PYTHONPATH": setup.python_path,
            "HF_HUB_DISABLE_TELEMETRY": 1,
        }
        # The hosts have no route to where the model comes from.
        crew.join([crew.start("the download", [python, "-m", "bench.publication_model"], env)])
        stage = Stage(setup, net, crew, READERS + 1)
        options = Gradkv(1).deploy(stage).options
        arguments = json.dumps(options), 1 if setup.quick else 3, int("gloo" in setup.families)
        argv = (python, "-m", "bench.publication_rank", *arguments)
        ranks = stage.start_ranks(argv, env | stage.gloo_variables | {"HF_HUB_OFFLINE": 1})
        warm_up = (f"warming up {step}" for step in range(WARM_UP_STEPS))
        for phase in (*warm_up, *RATES, EVERYTHING):  # together they take longer than one wait may
            crew.await_output(ranks[0], phase)
        for line in crew.join(ranks).json_lines():
            row = line.pop("row")
            for column, figure in line.items():
                table.add(row, column, figure)
    aim(table)


def aim(table: Table) -> None:
    for row in RATES:
        enough = table[row, CHANGED] >= 0.5  # rarer changes take more bits to locate
        for way, column in ("up", UP), ("down", DOWN):
            what = f"{row}, bytes {way} for a changed value"
            table.aim(what, table[row, column], "<=" if enough else None, 1.7)
        lead = table[GLOO, ARRIVAL] / table[row, ARRIVAL]
        table.aim(f"{row}, times sooner than by Gloo", lead, ">=", 20)
        table.aim(f"{row}, pause of wait=False in copies of the model", table[row, PAUSE], "<=", 3)
    for way, column in ("up", UP), ("down", DOWN):
        excess = table[EVERYTHING, column] / VALUE_BYTES
        table.aim(f"{EVERYTHING}, bytes {way} over the size", excess, "<=", 1.02)
