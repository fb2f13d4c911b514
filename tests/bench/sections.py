"""The measurements, a function each, and the targets that they are held to."""

import shutil
from collections.abc import Callable, Sequence

from . import network
from .backend import backend
from .checkpoint import checkpoint
from .clipping import clipping
from .collection import collection
from .crew import Absent, hire
from .ddp import ddp
from .diloco import diloco
from .hosts import hosts, hybrid
from .network import Network, line_time_us
from .publication import publication
from .ranks import ranks
from .release import release
from .replicas import replicas
from .results import Table, attempt
from .systems import (
    Bare,
    BareInMemory,
    Gloo,
    Gradkv,
    MXNet,
    OpenMpi,
    OpenMpiInMemory,
    Setup,
    Stage,
    System,
)
from .tables import bigtable, tables
from .trials import GIB, KIB, MIB, Trial, one_tensor, resnet50, size_label

PS, ALLREDUCE = Gradkv(1), Gradkv()
SERVER_COUNTS = (1, 2, 4)


def compare(
    setup: Setup,
    table: Table,
    net: Network,
    workers: int,
    systems: Sequence[System],
    trials: Sequence[Trial],
    rounds: int = 1,
) -> None:
    """The systems take turns, so that a change in the machine's mood falls on all of them."""
    for _ in range(1 if setup.quick else rounds):
        for system in systems:
            if system.family not in setup.families or system.label in table.skipped | table.failed:
                continue
            chosen = [trial for trial in trials if setup.wants(system.label, trial.label)]
            if not chosen:
                continue
            with attempt(table, system.label), hire() as crew:
                times_us = system.measure(Stage(setup, net, crew, workers), chosen)
                for trial, time_us in zip(chosen, times_us, strict=True):
                    table.add(system.label, trial.label, time_us)


def ratio(table: Table, above: System, below: System, column: str) -> float:
    return table.ratio((above.label, column), (below.label, column))


def sweep(share: float) -> list[Trial]:
    steps = {4: 1000, 4 * KIB: 1000, 256 * KIB: 200, 4 * MIB: 40, 64 * MIB: 8}
    return [one_tensor(size, int(count * share)) for size, count in steps.items()]


def loopback(setup: Setup, table: Table) -> None:
    """a step of 2 workers on loopback"""
    share = 0.5 if setup.quick else 1
    trials = [*sweep(share), resnet50(int(6 * share))]
    systems = [PS, Bare(1), MXNet(1), ALLREDUCE, Bare(), OpenMpi(), Gloo()]
    with network.loopback() as net:
        compare(setup, table, net, 2, systems, trials, rounds=3)

    for size in ("4 B", "4 KiB"):
        for mode, ours, bare in (("server", PS, Bare(1)), ("allreduce", ALLREDUCE, Bare())):
            table.aim(f"{size}, {mode}, speed over Gloo", ratio(table, Gloo(), ours, size), ">=", 4)
            table.aim(f"{size}, {mode}, time over bare", ratio(table, ours, bare, size), "<=", 2)
    table.aim("4 B, server, time over Open MPI", ratio(table, PS, OpenMpi(), "4 B"), "<=", 4)
    for size in ("4 MiB", "64 MiB"):
        table.aim(f"{size}, server, time over bare", ratio(table, PS, Bare(1), size), "<=", 1.15)
        table.aim(f"{size}, server, speed over MXNet", ratio(table, MXNet(1), PS, size), ">=", 2)
    behind_mpi = ratio(table, PS, OpenMpi(), "64 MiB")
    table.aim("64 MiB, server, time over Open MPI", behind_mpi, "<=", 1.5)
    for size in ("4 MiB", "64 MiB", "ResNet-50"):
        for name, peer in (("Gloo", Gloo()), ("Open MPI", OpenMpi())):
            lead = ratio(table, peer, ALLREDUCE, size)
            table.aim(f"{size}, allreduce, speed over {name}", lead, ">", 1)


def host(setup: Setup, table: Table) -> None:
    """a step of 2 workers on one host, in shared memory and over TCP"""
    steps = {4: 1000, 4 * KIB: 1000, MIB: 100, 4 * MIB: 40, 64 * MIB: 6}
    trials = [one_tensor(size, count) for size, count in steps.items()]
    served, alone = (Gradkv(count, note="shared memory", shares_memory=True) for count in (1, 0))
    systems = [served, PS, ALLREDUCE, OpenMpi(), OpenMpiInMemory(), alone, BareInMemory()]
    with network.loopback() as net:
        # A virtual machine's cores may share a cache for some seconds, and then not.
        for trial in trials * (1 if setup.quick else 7):
            compare(setup, table, net, 2, systems, [trial])

    for size in ("4 B", "4 KiB"):
        lead = ratio(table, OpenMpi(), alone, size)
        table.aim(f"{size}, allreduce, speed over Open MPI over TCP", lead, ">=", 3)
    for size in ("1 MiB", "4 MiB", "64 MiB"):
        lead = ratio(table, OpenMpiInMemory(), alone, size)
        table.aim(f"{size}, allreduce, speed over Open MPI in shared memory", lead, ">", 1)
    behind_bare = ratio(table, alone, BareInMemory(), "64 MiB")
    table.aim("64 MiB, allreduce, time over bare shared memory", behind_bare, "<=", 1.6)
    table.aim("64 MiB, server, speed over TCP", ratio(table, PS, served, "64 MiB"), ">=", 1.5)


def loopback4(setup: Setup, table: Table) -> None:
    """a step of 4 workers on loopback"""
    systems: list[System] = [
        system(servers) for servers in SERVER_COUNTS for system in (Gradkv, Bare)
    ]
    systems += [MXNet(1), ALLREDUCE, Bare(), OpenMpi(), Gloo()]
    with network.loopback() as net:
        compare(setup, table, net, 4, systems, sweep(0.2 if setup.quick else 0.4))


def tls(setup: Setup, table: Table) -> None:
    """a step of 2 workers on loopback, under TLS 1.3"""
    ours, bare = Gradkv(1, tls=True), Bare(1, tls=True)
    with network.loopback() as net:
        compare(setup, table, net, 2, [ours, bare], sweep(0.5), rounds=3)
    for size in ("4 KiB", "4 MiB"):
        table.aim(f"{size}, time over bare TLS", ratio(table, ours, bare, size))
    table.aim("64 MiB, time over bare TLS", ratio(table, ours, bare, "64 MiB"), "<=", 1.15)


def shaped(setup: Setup, table: Table, rate_mbit: int, len_bytes: int) -> None:
    workers = 4
    trial = one_tensor(len_bytes, 3 if setup.quick else 5)
    brief = one_tensor(len_bytes, 2)  # for the slow layouts, whose steps hardly vary
    with network.shaped(workers + max(SERVER_COUNTS), rate_mbit) as net:
        for servers in (4, 0) if setup.quick else (*SERVER_COUNTS, 0):
            # The busiest link is a server's, or with no servers any worker's.
            load = workers / servers if servers else 2 * (workers - 1) / workers
            line = Gradkv(servers).label.replace("gradkv", "line rate")
            table.add(line, trial.label, line_time_us(len_bytes * load, rate_mbit))
            systems: list[System] = [Gradkv(servers), Bare(servers)]
            systems += [MXNet(servers)] if servers else [OpenMpi(), Gloo()]
            compare(setup, table, net, workers, systems, [brief if servers in (1, 2) else trial])

    size = trial.label
    for role, ours, lead in (("4 servers", Gradkv(4), 1.4), ("allreduce", ALLREDUCE, 0.97)):
        excess = table[ours.label, size] / table[f"line rate, {role}", size]
        table.aim(f"{role}, time over line rate", excess, "<=", 1.05)
        table.aim(f"{role}, speed over Gloo", ratio(table, Gloo(), ours, size), ">=", lead)


def gigabit(setup: Setup, table: Table) -> None:
    """a step of 4 workers, every host on a link of 1 Gbit/s"""
    shaped(setup, table, 1000, 16 * MIB)


def slow(setup: Setup, table: Table) -> None:
    """a step of 4 workers, every host on a link of 200 Mbit/s"""
    shaped(setup, table, 200, 4 * MIB)


def codecs(setup: Setup, table: Table) -> None:
    """a step of 4 workers and 4 servers at 200 Mbit/s, with a codec in both directions"""
    gains = {
        "fp16": None,
        "bf16": 1.9,
        "int8": 3.5,
        "int4": None,
        "2bit": 8,
        "1bit": None,
        "topk": 8,
    }
    systems = {"none": Gradkv(4, note="no codec")}
    for codec in gains:
        options = {"codec": codec, "pull_codec": codec}
        options |= {"ratio": "0.01"} if codec == "topk" else {}
        systems[codec] = Gradkv(4, options=options, note=codec)
    trial = one_tensor(4 * MIB, 4 if setup.quick else 8)
    with network.shaped(8, 200) as net:
        compare(setup, table, net, 4, list(systems.values()), [trial])
    for codec, gain in gains.items():
        figure = ratio(table, systems["none"], systems[codec], trial.label)
        table.aim(f"{codec}, speed over none", figure, *((">=", gain) if gain else ()))


def kernels(setup: Setup, table: Table) -> None:
    """sums and codecs on one core, in bytes of f32, in the cache and out of it"""
    with hire() as crew:
        argv = [setup.program("gradkv"), "bench", "--json", "--workload", "kernels"]
        rows = crew.join([crew.start("gradkv bench", argv)]).json()
    for row in rows:
        if row["kernel"] == "sum":
            table.add(f"sum, {row['backend']}", size_label(row["bytes"]), row["algbw_gbs"])
        elif row["backend"] == row["best"]:
            table.add(row["kernel"], size_label(row["bytes"]), row["algbw_gbs"])
    for codec, rate in {
        "fp16": 3,
        "bf16": 3,
        "int8": 3,
        "int4": 3,
        "2bit": 2,
        "1bit": 2,
        "topk": 1,
    }.items():
        for kernel in (f"{codec} encode", f"{codec} decode"):
            slower = min(table[kernel, column] for column in table.columns)
            table.aim(f"{kernel}, GB/s at the slower size", slower, ">=", rate)


def iperf3(net: Network, streams: int) -> float:
    """The steady rate from the worker's host to the server's, in Mbit/s."""
    if not shutil.which("iperf3"):
        raise Absent("iperf3 is not installed")
    there = net.server(0)
    receiver = there.run("iperf3", "--server", "--one-off", "--forceflush", "--bind", there.address)
    flags = ("--json", "--omit", 1, "--time", 3, "--parallel", streams)
    with hire() as crew:
        crew.await_output(crew.start("iperf3", receiver), "listening")
        sender = crew.start("iperf3", net.worker(0).run("iperf3", "-c", there.address, *flags))
        return float(crew.join([sender]).json()["end"]["sum_received"]["bits_per_second"]) / 1e6


def delay(setup: Setup, table: Table) -> None:
    """one worker and one server at 1 Gbit/s, with 20 ms of delay in each direction"""
    trial = one_tensor(128 * MIB, 2 if setup.quick else 4)
    with network.distant(1000, 20, setup.helper("delay")) as net:
        # The kernel's send buffer limits each connection here, and a lane is one connection.
        for count, column in ((1, "1 connection"), (2, "2 connections")):
            with attempt(table, "iperf3"):
                table.add("iperf3", column, iperf3(net, count))
            with hire() as crew:
                ours = Gradkv(1, daemon_flags=("--threads", count))
                (time_us,) = ours.measure(Stage(setup, net, crew, 1), [trial])
            table.add(PS.label, column, trial.tensor_bytes[0] * 8 / time_us)
            share = table[PS.label, column] / table["iperf3", column]
            table.aim(f"{column}, rate each way at once over iperf3's one way", share, ">=", 0.8)


def priority(setup: Setup, table: Table) -> None:
    """a 1 KiB key of high priority, traded during a push of 64 MiB at 200 Mbit/s"""
    with network.shaped(2, 200) as net, hire() as crew:
        deployment = PS.deploy(Stage(setup, net, crew, 1))
        times = deployment.run_workers(setup.helper("scenario"), "overtake", 64 * MIB).json()
    table.add(PS.label, "the push", times["push_us"])
    table.add(PS.label, "slowest trade", times["urgent_us"])
    table.aim("slowest trade over the push", times["urgent_us"] / times["push_us"], "<", 0.1)


def memory(setup: Setup, table: Table) -> None:
    """the daemon's peak resident memory, while it trains a model of 64 keys"""
    model_bytes = (128 if setup.quick else 256) * MIB
    cases = (("no optimizer", 2, 0), ("no optimizer", 4, 0), ("adam", 2, 2))
    with network.loopback() as net:
        for optimizer, workers, state_copies in cases:
            row = f"{optimizer}, {workers} workers"
            system = Gradkv(1, options={"optimizer": optimizer} if state_copies else {})
            # A model of 1 MiB shows what the daemon and its connections cost by themselves.
            for size in (MIB, model_bytes):
                with hire() as crew:
                    deployment = system.deploy(Stage(setup, net, crew, workers))
                    deployment.run_workers(setup.helper("scenario"), "keys", 64, size // 64, 3)
                    peak_bytes = deployment.daemons[0].peak_resident_bytes()
                table.add(row, f"{size_label(size)} model", peak_bytes / MIB)
            small, large = (table[row, column] * MIB for column in table.columns)
            copies = (large - small) / (model_bytes - MIB) - state_copies
            table.aim(f"{row}, copies of the model beyond optimizer state", copies, "<=", 2.2)


def growth(setup: Setup, table: Table) -> None:
    """the time per unit of work through one server, as the work grows"""
    flat = 1.25  # the noise of loopback
    turns = 1 if setup.quick else 3
    with network.loopback() as net:
        for count in (10_000, 100_000) * turns:
            with hire() as crew:
                deployment = PS.deploy(Stage(setup, net, crew, 2))
                argv = (setup.helper("scenario"), "keys", count, 256, 500_000 // count)
                times = deployment.run_workers(*argv).json()
            column = "small" if count == 10_000 else "large"
            table.add("init per key, 10,000 and 100,000 keys", column, times["init_us"] / count)
            table.add("step per key, 10,000 and 100,000 keys", column, times["p50_us"] / count)

        largest = 256 * MIB if setup.quick else GIB
        for column, size, steps in (("small", 64 * MIB, 8), ("large", largest, 3)) * turns:
            with hire() as crew:
                (time_us,) = PS.measure(Stage(setup, net, crew, 2), [one_tensor(size, steps)])
            table.add(
                f"step per MiB, 64 MiB and {size_label(largest)}", column, time_us * MIB / size
            )
        for row in table.samples:
            table.aim(row, table[row, "large"] / table[row, "small"], "<=", flat)

        row = "step of 4 KiB per worker, 16 and 256 workers"
        for column, workers in (("small", 16), ("large", 256)):
            with hire() as crew:
                (time_us,) = PS.measure(Stage(setup, net, crew, workers), [one_tensor(4 * KIB, 50)])
            table.add(row, column, time_us / workers)
        table.aim(row, table[row, "large"] / table[row, "small"])
        table.aim("workers on one daemon, all with the right sum", workers, ">=", 256)


Section = Callable[[Setup, Table], None]

# Each with the unit of its figures.
SECTIONS: dict[str, tuple[Section, str]] = {
    "loopback": (loopback, "us"),
    "host": (host, "us"),
    "loopback4": (loopback4, "us"),
    "tls": (tls, "us"),
    "1gbit": (gigabit, "us"),
    "200mbit": (slow, "us"),
    "hosts": (hosts, "us"),
    "hybrid": (hybrid, "us"),
    "codecs": (codecs, "us"),
    "ddp": (ddp, "us"),
    "backend": (backend, "us"),
    "clipping": (clipping, "us"),
    "replicas": (replicas, "us"),
    "diloco": (diloco, "%"),
    "tables": (tables, "M rows/s"),
    "bigtable": (bigtable, "M rows/s"),
    "collection": (collection, "us"),
    "publication": (publication, ""),
    "kernels": (kernels, "GB/s"),
    "delay": (delay, "Mbit/s"),
    "priority": (priority, "us"),
    "memory": (memory, "MiB"),
    "growth": (growth, "us"),
    "checkpoint": (checkpoint, "us"),
    "ranks": (ranks, "us"),
    "release": (release, "us"),
}
