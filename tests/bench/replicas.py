"""What a backup of every slot costs a step, and how late a step is when a server is killed."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from . import network
from .crew import Absent, hire
from .network import free_ports
from .results import Table, attempt
from .systems import Deployment, Setup, Stage
from .trials import MIB

WORKERS = SERVERS = 4
MODEL_BYTES = 4 * MIB
CODECS = "none", "int8"
INSTALL_DEPS = Path(__file__).parents[2] / "deploy/install-deps"


def start_etcd(stage: Stage) -> str:
    """With its own timing, and flushing to disk, since a takeover waits for one write."""
    found = subprocess.run([INSTALL_DEPS, "--etcd"], capture_output=True, text=True, check=False)
    if found.returncode:
        raise Absent("etcd is not installed")
    hub, (port, peer_port) = stage.network.hub, free_ports(2)
    url = f"http://{hub.address}:{port}"
    flags = [
        f"--data-dir={stage.crew.folder / 'etcd'}",
        f"--listen-client-urls={url}",
        f"--advertise-client-urls={url}",
        f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
        "--logger=zap",
        "--log-outputs=stdout",
    ]
    argv = hub.run(found.stdout.strip(), *flags)
    etcd = stage.crew.start("etcd", argv, {"ETCD_UNSUPPORTED_ARCH": "arm64"})
    stage.crew.await_output(etcd, "serving client traffic")
    return url


def deploy(stage: Stage) -> Deployment:
    hosts = map(stage.network.server, range(SERVERS))
    places = {f"{h.address}:{port}": h for h, port in zip(hosts, free_ports(SERVERS), strict=True)}
    servers = ",".join(places)
    flags = ["--etcd", start_etcd(stage), "--peers", servers, "--insecure"]
    program = stage.setup.program("gradkvd")
    daemons = [
        stage.crew.start(
            "gradkvd", host.run(program, "--listen", address, *flags, *stage.setup.daemon_flags)
        )
        for address, host in places.items()
    ]
    for daemon in daemons:
        stage.crew.await_output(daemon, "listening on")
    options = {**stage.setup.options, "servers": servers, "shared_memory": "off"}
    return Deployment(stage, daemons, options)


def run_ranks(deployment: Deployment, *arguments: object) -> list[Any]:
    path = f"PYTHONPATH={deployment.stage.setup.python_path}"
    argv = ("env", path, sys.executable, "-m", "bench.replicas_rank", *arguments)
    return deployment.run_workers(*argv).json_lines()


def measure_steps(setup: Setup, table: Table) -> None:
    turns, steps = (1, 4) if setup.quick else (3, 8)
    with network.shaped(WORKERS + SERVERS, 200) as net, hire() as crew:
        deployment = deploy(Stage(setup, net, crew, WORKERS))
        lines = run_ranks(deployment, "steps", turns, steps, net.hub.namespace_path)
    for line in lines:
        row, column = f"codec={line['codec']}", f"replicas={line['replicas']}"
        table.add(row, column, line["p50_us"])
        table.loads[f"{row}, {column}"] = [each / MODEL_BYTES for each in line["link_bytes"]]
    for codec in CODECS:
        row = f"codec={codec}"
        cost = table[row, "replicas=2"] / table[row, "replicas=1"]
        table.aim(f"{row}, a step over one without", cost, "<=" if codec == "none" else None, 1.35)


def measure_kills(setup: Setup, table: Table) -> None:
    lateness_s = []
    for index in range(1 if setup.quick else SERVERS):
        with network.loopback() as net, hire() as crew:
            deployment = deploy(Stage(setup, net, crew, WORKERS))
            victim = deployment.daemons[index]
            victim.is_doomed = True
            (line,) = run_ranks(deployment, "kill", victim.process.pid)
        table.add("loopback, a usual step", "replicas=2", line["p50_us"])
        table.add("loopback, a server is killed", "replicas=2", line["slowest_us"])
        lateness_s.append((line["slowest_us"] - line["p50_us"]) / 1e6)
    table.aim("seconds that a step is late after a kill, at worst", max(lateness_s), "<", 0.5)


def replicas(setup: Setup, table: Table) -> None:
    """an update of 4 MiB by 4 workers and 4 servers at 200 Mbit/s, and a killed server"""
    with attempt(table, "200 Mbit/s"):
        measure_steps(setup, table)
    with attempt(table, "loopback"):
        measure_kills(setup, table)
