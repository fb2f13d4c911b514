"""This tree against the last release, each with its own daemon and its own client."""

import contextlib
import dataclasses
import statistics
import tempfile
from collections.abc import Callable
from functools import partial

from . import network, tables
from .crew import Absent, hire
from .network import Network
from .results import Table, attempt
from .systems import Gradkv, Setup, Stage
from .trials import KIB, MIB, Trial, one_tensor, resnet50

OURS, RELEASE = "this tree", "the release"
ROUNDS = 5
SHAPED = "200 Mbit/s"


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    run: Callable[[Setup], dict[str, float]]  # with that setup's programs; gives µs by row
    turns: int = 1  # in a round


def steps(net: Network, place: str, system: Gradkv, workers: int, trial: Trial) -> Workload:
    row = f"{system.label.replace('gradkv', place)}, {trial.label}"

    def run(setup: Setup) -> dict[str, float]:
        with hire() as crew:
            return {row: system.measure(Stage(setup, net, crew, workers), [trial])[0]}

    cheap = not net.rate_mbit and not trial.workload and trial.tensor_bytes[0] <= 4 * MIB
    return Workload(row, run, 2 if cheap else 1)


def rows(net: Network, setup: Setup) -> dict[str, float]:
    phases = tables.run_gradkv(setup, net, tables.ROWS // 10, tables.DIM, skew=1).phases
    return {f"table, {phase}": phases[phase]["p50_us"] for phase in ("pull", "push")}


def reload(net: Network, setup: Setup) -> dict[str, float]:
    with tempfile.TemporaryDirectory(prefix="reload-", dir=setup.build) as folder, hire() as crew:
        system = Gradkv(1, options={"job": "bench"}, daemon_flags=("--data-dir", folder))
        deployment = system.deploy(Stage(setup, net, crew, 2))
        times = deployment.run_workers(setup.helper("scenario"), "reload", 64 * MIB).json()
    return {
        "checkpoint of 64 MiB": times["written_us"],
        "restore of 64 MiB": times["restored_us"],
        "observer's read of 32 MiB": times["read_us"],
    }


def on_loopback(net: Network) -> list[Workload]:
    counts = {4: 2000, 4 * KIB: 2000, 4 * MIB: 40, 64 * MIB: 4}
    trials = [one_tensor(size, count) for size, count in counts.items()]
    trials += [resnet50(3), Trial("10,000 keys", (256,) * 10_000, 1, 5, "keys")]
    return [
        *(steps(net, "loopback", mode, 2, t) for mode in (Gradkv(1), Gradkv()) for t in trials),
        Workload("table", partial(rows, net)),
        Workload("checkpoint", partial(reload, net)),
    ]


def find_release(setup: Setup) -> Setup:
    old = dataclasses.replace(setup, build=setup.build / "release-optimized")
    if (old.build / "no-history").exists():
        raise Absent((old.build / "no-history").read_text().strip())
    if not old.helper("scenario").exists():
        raise Absent(f"there is no release in {old.build}: run make bench-release")
    return old


def take_turn(table: Table, workload: Workload, sides: list[tuple[str, Setup]]) -> None:
    """Adds a pair of samples to each of the workload's rows, or none."""
    if workload.name in table.skipped | table.failed:
        return
    with attempt(table, workload.name):
        pair = {column: workload.run(setup) for column, setup in sides}
        for column, times_us in pair.items():
            for row, time_us in times_us.items():
                table.add(row, column, time_us)


def judge(table: Table, row: str) -> None:
    """Sides that are level differ either way from turn to turn. So a row is slower only if it is so
    in 5 turns of 5, or 9 of 10, which chance does to 3% and 1% of rows before any allowance."""
    times = table.samples[row]
    ratios = sorted(ours / old for ours, old in zip(times[OURS], times[RELEASE], strict=True))
    table.aim(f"{row}, time over the release", statistics.median(ratios))
    if len(ratios) >= ROUNDS:
        allowance = 1.03 if row.startswith(SHAPED) else 1.05
        table.aim(f"{row}, at least", ratios[len(ratios) // 10], "<=", allowance)


def release(setup: Setup, table: Table) -> None:
    """this tree against the last release, in turns"""
    brief = dataclasses.replace(setup, quick=True)  # more turns tell more than longer ones
    sides = [(OURS, brief), (RELEASE, find_release(brief))]
    with contextlib.ExitStack() as stack:
        workloads = on_loopback(stack.enter_context(network.loopback()))
        with attempt(table, SHAPED):
            net = stack.enter_context(network.shaped(8, 200))
            workloads.append(steps(net, SHAPED, Gradkv(4), 4, one_tensor(2 * MIB, 5)))

        for number in range(1 if setup.quick else ROUNDS):
            for workload in workloads:
                for turn in range(number, number + workload.turns):
                    take_turn(table, workload, sides[::-1] if turn % 2 else sides)
    for row in table.samples:
        judge(table, row)
