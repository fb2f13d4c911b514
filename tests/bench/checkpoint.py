"""Writing a checkpoint, against dd on the same disk."""

import dataclasses
import subprocess
import tempfile
import time
from pathlib import Path

from . import network
from .crew import Absent, Failed, hire
from .results import Table, attempt
from .systems import Gradkv, Setup, Stage
from .trials import GIB, MIB

DD, DIRECT = "dd, with a sync", "dd, with a sync and O_DIRECT"
WHOLE, PAUSE = "written", "pause of wait=False"


def dd_us(folder: Path, len_bytes: int, *flags: str) -> float:
    file = folder / "dd"
    argv = ["dd", "if=/dev/zero", f"of={file}", "bs=1M", f"count={len_bytes // MIB}", "conv=fsync"]
    start = time.perf_counter()
    done = subprocess.run([*argv, *flags], capture_output=True, text=True, check=False)
    elapsed_us = (time.perf_counter() - start) * 1e6
    file.unlink(missing_ok=True)
    if done.returncode:
        raise (Absent if flags else Failed)(done.stderr.strip())
    return elapsed_us


def checkpoint(setup: Setup, table: Table) -> None:
    """a checkpoint of 1 GiB, half weights and half momentum, on the disk of the build directory"""
    systems = {Gradkv(1).label: 1, Gradkv().label: 0}
    for _ in range(1 if setup.quick else 3):
        for row, servers in systems.items():
            with (
                tempfile.TemporaryDirectory(prefix="checkpoint-", dir=setup.build) as folder,
                network.loopback() as net,
                hire() as crew,
            ):
                table.add(DD, WHOLE, dd_us(Path(folder), GIB))
                with attempt(table, DIRECT):  # not every file system can
                    table.add(DIRECT, WHOLE, dd_us(Path(folder), GIB, "oflag=direct"))
                flags = [*setup.daemon_flags, "--data-dir", folder]
                stage = Stage(dataclasses.replace(setup, daemon_flags=flags), net, crew, 2)
                options = {"job": "bench"} | ({} if servers else {"data_dir": folder})
                deployment = Gradkv(servers, options=options).deploy(stage)
                times = deployment.run_workers(setup.helper("scenario"), "checkpoint", GIB).json()
            table.add(row, WHOLE, times["written_us"])
            table.add(row, PAUSE, times["pause_us"])
            table.add(row, "a step", times["step_us"])
            table.add(row, "the step after the pause", times["next_step_us"])
    for row in systems:
        table.aim(f"{row}, speed over dd", table[DD, WHOLE] / table[row, WHOLE], ">=", 0.7)
        table.aim(f"{row}, speed over dd with O_DIRECT", table[DIRECT, WHOLE] / table[row, WHOLE])
        table.aim(f"{row}, pause over writing", table[row, PAUSE] / table[row, WHOLE], "<", 0.1)
