"""Where the processes run: on loopback, or on hosts made of network namespaces."""

import contextlib
import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .crew import Absent, Failed, hire

# A full Ethernet frame, as the shaper counts it, and the TCP payload in it.
FRAME_BYTES, PAYLOAD_BYTES = 1514, 1448


@dataclass(frozen=True)
class Host:
    address: str = "127.0.0.1"
    namespace: str | None = None

    @property
    def namespace_path(self) -> str:
        return f"/run/netns/{self.namespace}"

    def run(self, *argv: object) -> list[object]:
        enter = ["nsenter", f"--net={self.namespace_path}"] if self.namespace else []
        return [*enter, *argv]


@dataclass(frozen=True)
class Network:
    """Workers take the first hosts and servers the last. `hub` reaches all, for launchers."""

    hosts: tuple[Host, ...]
    hub: Host
    subnet: str = "127.0.0.0/8"
    interface: str = "lo"
    rate_mbit: int | None = None
    ranks_per_host: int = 1

    def worker(self, rank: int) -> Host:
        return self.hosts[rank // self.ranks_per_host % len(self.hosts)]

    def server(self, index: int) -> Host:
        return self.hosts[(-1 - index) % len(self.hosts)]


def line_time_us(len_bytes: float, rate_mbit: int) -> float:
    return len_bytes * 8 * FRAME_BYTES / PAYLOAD_BYTES / rate_mbit


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def _configure(command: str) -> None:
    done = subprocess.run(command.split(), capture_output=True, text=True, check=False)
    if done.returncode:
        raise Failed(f"{command}: {done.stderr.strip()}")


@contextlib.contextmanager
def _namespace(label: str) -> Iterator[str]:
    name = f"gradkv-bench-{os.getpid()}-{label}"
    if os.geteuid() != 0 or not shutil.which("ip"):
        raise Absent("network namespaces need root and iproute2")
    try:
        _configure(f"ip netns add {name}")
    except Failed as refusal:
        raise Absent(str(refusal)) from None
    try:
        _configure(f"ip -n {name} link set lo up")
        yield name
    finally:
        _configure(f"ip netns delete {name}")


@contextlib.contextmanager
def loopback() -> Iterator[Network]:
    """A private one where that is allowed, since some peers listen on every interface."""
    with contextlib.ExitStack() as stack:
        try:
            host = Host(namespace=stack.enter_context(_namespace("loopback")))
        except Absent:
            host = Host()
        yield Network((host,), host)


@contextlib.contextmanager
def shaped(host_count: int, rate_mbit: int) -> Iterator[Network]:
    """Each host has a full-duplex link of that rate to one switch, and no route beyond it."""
    shaper = f"root tbf rate {rate_mbit}mbit burst 128k limit 16m"
    with contextlib.ExitStack() as stack:
        hub = stack.enter_context(_namespace("hub"))
        _configure(f"ip -n {hub} link add switch up type bridge")
        _configure(f"ip -n {hub} address add 10.77.0.254/24 dev switch")
        hosts = []
        for i in range(host_count):
            name = stack.enter_context(_namespace(str(i)))
            hosts.append(Host(f"10.77.0.{i + 1}", name))
            _configure(f"ip -n {hub} link add port{i} type veth peer name eth0 netns {name}")
            _configure(f"ip -n {hub} link set port{i} master switch up")
            _configure(f"ip -n {name} address add {hosts[-1].address}/24 dev eth0")
            _configure(f"ip -n {name} link set eth0 up")
            _configure(f"tc -n {name} qdisc add dev eth0 {shaper}")
            _configure(f"tc -n {hub} qdisc add dev port{i} {shaper}")
        yield Network(tuple(hosts), Host("10.77.0.254", hub), "10.77.0.0/24", "eth0", rate_mbit)


@contextlib.contextmanager
def distant(rate_mbit: int, delay_ms: int, delay_program: Path) -> Iterator[Network]:
    """Two hosts, with that delay in each direction between them."""
    if not Path("/dev/net/tun").exists():
        raise Absent("a delay needs /dev/net/tun")
    with shaped(2, rate_mbit) as network, hire() as crew:
        cable = crew.start("delay", network.hub.run(delay_program, delay_ms, "near", "far"))
        crew.await_output(cable, "ready")
        ip = f"ip -n {network.hub.namespace} link"
        _configure(f"{ip} add annex up type bridge")
        _configure(f"{ip} set port0 master annex")
        _configure(f"{ip} set far master annex txqueuelen 10000 up")
        _configure(f"{ip} set near master switch txqueuelen 10000 up")
        yield network
