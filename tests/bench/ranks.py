"""What a rank costs the daemon as the ranks grow in number, and what it costs while it waits."""

import resource
import tempfile

from . import network
from .crew import Absent, hire
from .network import Network
from .results import Table, attempt
from .systems import Gradkv, Setup, Stage

DESCRIPTORS_PER_RANK = 16  # a socket for each lane, and those of its event loop
LATE_S = 5


def run_crowd(setup: Setup, net: Network, size: int) -> dict[str, float]:
    """By phase, the daemon's CPU time for one call of one rank, in µs."""
    needed, allowed = size * DESCRIPTORS_PER_RANK, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if allowed < needed:
        raise Absent(f"it needs {needed} open files, but the hard limit is {allowed}")
    with tempfile.TemporaryDirectory(prefix="ranks-", dir=setup.build) as folder, hire() as crew:
        options = {"job": "bench", "timeout": "10m"}
        system = Gradkv(1, options=options, daemon_flags=("--data-dir", folder))
        deployment = system.deploy(Stage(setup, net, crew, 1))
        daemon_pid = deployment.daemons[0].process.pid
        lines = deployment.run_workers(setup.helper("crowd"), size, daemon_pid).json_lines()
    return {line["phase"]: line["cpu_us"] for line in lines}


def wakeups_per_s(setup: Setup, net: Network) -> float:
    with hire() as crew:
        deployment = Gradkv(1).deploy(Stage(setup, net, crew, 2))
        figures = deployment.run_workers(setup.helper("scenario"), "blocked", LATE_S).json()
    return float(figures["wakeups_per_s"])


def ranks(setup: Setup, table: Table) -> None:
    """the daemon's CPU time per rank and call, as the ranks grow eightfold"""
    columns = {f"{size:,} ranks": size for size in ((16, 128) if setup.quick else (128, 1024))}
    with network.loopback() as net:
        for _ in range(1 if setup.quick else 3):
            for column, size in columns.items():
                if column in table.skipped | table.failed:
                    continue
                with attempt(table, column):
                    for phase, cpu_us in run_crowd(setup, net, size).items():
                        table.add(phase, column, cpu_us)

        few, many = columns
        for phase in table.samples:
            growth = table[phase, many] / table[phase, few]
            relation = None if phase == "open" else "<="
            table.aim(f"{phase}, per rank, {many} over {few}", growth, relation, 1.5)
        table.aim("wake-ups per second of a blocked rank", wakeups_per_s(setup, net))
