"""Hosts made of network namespaces on one bridge, and jobs whose ranks are processes on them.

A namespace has no name and no route beyond the bridge, and goes with its last process. A rank is a
fork of the test, so it runs any closure.
"""

import contextlib
import ctypes
import functools
import gc
import itertools
import logging
import multiprocessing.connection
import os
import re
import subprocess
import sys
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cli_support import cli, environment, write_secret
from conftest import BIN, PATIENCE_S, job_numbers

import gradkv

# A layout lists the ranks of each host, from host 0 on.
TWO_BY_TWO = [[0, 1], [2, 3]]
INTERLEAVED = [[0, 2], [1, 3]]
UNEVEN = [[0, 3], [1, 2, 4], [5]]
HOST_COUNT = 6
SPARE = 4, 5  # hosts that no layout reaches
MODES = ["ps", "allreduce", "hybrid"]
LENGTH = 70_001  # more than a page, and a multiple of nothing
LARGE = 500_009  # many frames, beside which heartbeats do not count

forks = multiprocessing.get_context("fork")
libc = ctypes.CDLL(None, use_errno=True)
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
CLONE_NEWNS, MS_BIND, MS_REC, MS_PRIVATE = 1 << 17, 1 << 12, 1 << 14, 1 << 18


@functools.cache
def _digits():
    return np.random.default_rng(0).integers(1, 15, 1_500_000, np.uint8)


def data(rank, count, dtype=np.float32, step=0):
    """Small whole numbers, whose sums are exact in any order."""
    first = 1009 * rank + 31 * step
    return _digits()[first : first + count].astype(dtype)


def total(ranks, count, dtype=np.float32, step=0):
    return sum(data(rank, count, np.uint8, step) for rank in ranks).astype(dtype)


def zeros(count=LENGTH):
    return np.zeros(count, np.float32)


def assert_same(actual, expected, what=""):
    """As assert_array_equal, which is too slow to call where nothing differs."""
    if not np.array_equal(actual, expected):
        np.testing.assert_array_equal(actual, expected, what)


def assert_close(actual, expected, rtol=1e-6, atol=0, what=""):
    """Likewise for assert_allclose."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    if not (abs(actual - expected) <= atol + rtol * abs(expected)).all():
        np.testing.assert_allclose(actual, expected, rtol, atol, err_msg=what)


def named_ranks(error):
    return {int(rank) for rank in re.findall(r"rank (\d+)", str(error))}


def use_names(file):
    """Gives this process an /etc/hosts of its own. It must have only one thread."""
    if (
        libc.unshare(CLONE_NEWNS)
        or libc.mount(None, b"/", None, MS_REC | MS_PRIVATE, None)
        or libc.mount(bytes(file), b"/etc/hosts", None, MS_BIND, None)
    ):
        raise OSError(ctypes.get_errno(), "cannot mount a private /etc/hosts")


class Bfloat16(np.ndarray):
    """Sixteen bits an element, which call themselves bfloat16 as an array of ml_dtypes does."""

    dtype = type("Dtype", (), {"name": "bfloat16", "isnative": True})()

    @classmethod
    def nearest(cls, values):
        bits = np.asarray(values, np.float32).view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(cls)

    def widened(self):
        return (np.frombuffer(self, np.uint16).astype(np.uint32) << 16).view(np.float32)


class Host:
    """The namespaces of a process that holds them until its input ends."""

    def __init__(self, pid, address):
        self.address = address
        self._pid = pid
        self._own_user = not os.path.samefile(f"/proc/{pid}/ns/user", "/proc/self/ns/user")

    def command(self, *words):
        user = ["--user", "--preserve-credentials"] if self._own_user else []
        return [str(word) for word in ("nsenter", "--target", self._pid, "--net", *user, *words)]

    def ip(self, *commands):
        subprocess.run(
            self.command("ip", "-batch", "-"), input="\n".join(commands), text=True, check=True
        )

    def enter(self):
        """Moves this process there. It must have only one thread."""
        for kind in ["user"] * self._own_user + ["net"]:
            with open(f"/proc/{self._pid}/ns/{kind}") as namespace:
                if libc.setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter a {kind} namespace")

    def link_bytes(self):
        """What its link has sent and received, with all headers."""
        counters = Path(f"/proc/{self._pid}/net/dev").read_text().split("eth0:")[1].split()
        return int(counters[8]), int(counters[0])


class Loopback:
    """Stands where a Host would, for what runs on this machine as it is."""

    address = "127.0.0.1"

    def command(self, *words):
        return list(map(str, words))

    def enter(self):
        pass


LOOPBACK = Loopback()


class Network(contextlib.ExitStack):
    """HOST_COUNT hosts, each with one link to a switch. Where none can be made, it skips."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.ports = itertools.count(20_000)
        self.key_file = folder / "team.key"
        self._servers = {}
        with contextlib.ExitStack() as stack:
            stack.push(super().__exit__)
            self.switch = self._make_switch()
            self.hosts = [self._make_host(index) for index in range(HOST_COUNT)]
            write_secret(self.key_file, cli("keygen", "team").stdout)
            stack.pop_all()

    def _start(self, command, **popen):
        """Returns the process and its first line."""
        process = self.enter_context(
            subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **popen
            )
        )
        self.callback(process.kill)
        return process, process.stdout.readline().strip()

    def _hold(self, unshare, setup):
        script = f"ip link set lo up && {setup} && echo ready && exec cat"
        holder, said = self._start([*unshare, "sh", "-c", script], stderr=subprocess.STDOUT)
        if said != "ready":
            raise OSError(said)
        return holder.pid

    def _make_switch(self):
        bridge = "ip link add name switch up type bridge"
        for user in [], ["--user", "--map-root-user"]:
            try:
                switch = Host(self._hold(["unshare", *user, "--net"], bridge), "10.78.0.254")
            except OSError as error:
                refusal = error
            else:
                switch.ip(f"address add {switch.address}/24 dev switch")
                return switch
        pytest.skip(f"hosts need iproute2, and root or user namespaces: {refusal}")

    def _make_host(self, index):
        pid = self._hold(self.switch.command("unshare", "--net"), "true")
        host = Host(pid, f"10.78.0.{index + 1}")
        self.switch.ip(
            f"link add name port{index} type veth peer name eth0 netns {pid}",
            f"link set port{index} master switch up",
        )
        host.ip(f"address add {host.address}/24 dev eth0", "link set eth0 up")
        return host

    def start_server(self, host, tls=False, data_dir=None, listen=None):
        """A daemon with a data directory, and two lanes on a host of even number."""
        host, lanes, port = self.hosts[host], 2 - host % 2, next(self.ports)
        flags = ["--listen", f"{listen or host.address}:{port}", "--threads", lanes]
        flags += ["--data-dir", data_dir or self.folder / f"server-{port}"]
        flags += ["--keys", self.key_file] if tls else ["--insecure"]
        log = self.folder / f"server-{port}.log"
        with log.open("w") as stream:
            command = host.command(BIN / "gradkvd", *flags)
            process, said = self._start(command, stderr=stream, env=environment())
        assert said.startswith("listening on"), log.read_text()
        return SimpleNamespace(address=f"{host.address}:{port}", process=process)

    def server(self, host, tls=False):
        """The daemon there that all tests share. Do not harm it."""
        if (host, tls) not in self._servers:
            self._servers[host, tls] = self.start_server(host, tls)
        return self._servers[host, tls]

    def link_bytes(self):
        """A row for each host: sent, and received."""
        return np.array([host.link_bytes() for host in self.hosts])


class Processes:
    """Runs program(0) on the first of `hosts`, and so on. None outlives the `with` block."""

    def __init__(self, hosts, program, keep=None):
        self._processes, self._pipes = [], []
        self._kept = keep  # what they share with this process, which would reuse its memory
        _digits()
        for index, host in enumerate(hosts):
            ours, theirs = forks.Pipe(duplex=False)
            with theirs:
                process = forks.Process(target=self._main, args=(host, program, index, theirs))
                process.start()
            self._processes.append(process)
            self._pipes.append(ours)

    @staticmethod
    def _main(host, program, index, pipe):
        # Page faults would take most of a rank's time.
        gc.freeze()
        libc.mallopt(M_TRIM_THRESHOLD, 256 << 20)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        logging.getLogger("gradkv").addHandler(logging.StreamHandler(sys.stderr))
        try:
            host.enter()
            pipe.send((program(index), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))

    def results(self, but=None):
        """What each returned, in order. One that raises fails the test."""
        waiting = {pipe: index for index, pipe in enumerate(self._pipes) if index != but}
        results, failures = {}, []
        deadline = time.monotonic() + PATIENCE_S
        while waiting and (left_s := deadline - time.monotonic()) > 0:
            for pipe in multiprocessing.connection.wait(waiting, left_s):
                index = waiting.pop(pipe)
                try:
                    results[index], failure = pipe.recv()
                except EOFError:
                    self._processes[index].join()
                    failure = f"it ended with status {self._processes[index].exitcode}"
                if failure:  # the others may have more to tell, or may wait for this one
                    failures.append(f"rank {index}: {failure}")
                    deadline = min(deadline, time.monotonic() + 1)
        failures += [f"rank {index} has not finished" for index in waiting.values()]
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)
        return [results[index] for index in sorted(results)]

    def statuses(self):
        """Waits until they have all exited."""
        for process in self._processes:
            process.join(PATIENCE_S)
        return [process.exitcode for process in self._processes]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            process.close()
            pipe.close()


class Job:
    """A job of its own, with ranks as in `layout` and a daemon on each host of `servers`."""

    def __init__(self, network, mode, layout=UNEVEN, servers=SPARE, tls=False, **options):
        self.network, self.mode = network, mode
        self.name = f"test-{next(job_numbers)}"
        self._shared = {"job": self.name, "connect_timeout": PATIENCE_S / 2}
        self._shared["key_file"] = str(network.key_file) if tls else None
        self._own = {"mode": mode}
        if mode == "allreduce":
            self._own["data_dir"] = str(network.folder / self.name)
        else:
            self.servers = [
                network.server(one, tls) if isinstance(one, int) else one for one in servers
            ]
            self._shared["servers"] = ",".join(server.address for server in self.servers)
        if mode != "ps" and not tls:
            self._own["insecure"] = True
        self._own |= options
        self.place(layout)

    def place(self, layout):
        """Says where the ranks of the next runs are."""
        self.layout = layout
        self.size = sum(map(len, layout))
        where = {rank: host for host, ranks in enumerate(layout) for rank in ranks}
        self._hosts = [self.network.hosts[where[rank]] for rank in range(self.size)]

    def start(self, program):
        """Starts program(rank) for each rank, which calls `open` itself."""
        self._root = f"{self._hosts[0].address}:{next(self.network.ports)}"
        self._barrier = forks.Barrier(self.size)
        return Processes(self._hosts, program, keep=self._barrier)

    def open(self, rank, **options):
        place = {"rank": rank, "size": self.size, "root": None if self.mode == "ps" else self._root}
        return gradkv.open(**self._shared | place | self._own | options)

    def each(self, program):
        with self.start(program) as ranks:
            return ranks.results()

    def run(self, worker, **options):
        """Calls worker(kv) on each rank, and returns their results in rank order."""

        def one_rank(rank):
            with self.open(rank, **options) as kv:
                return worker(kv)

        return self.each(one_rank)

    def error_of(self, rank, worker, **options):
        """For a rank's program: the error that ends its run."""
        with pytest.raises(gradkv.Error) as caught, self.open(rank, **options) as kv:
            worker(kv)
        return caught.value

    def errors(self, worker):
        return self.each(lambda rank: self.error_of(rank, worker))

    def meet(self):
        """A barrier for the ranks that gradkv knows nothing of."""
        self._barrier.wait(PATIENCE_S)

    def traffic(self, step):
        """All ranks call it. Returns what each host's link carried while they called step()."""
        self.meet()
        before = self.network.link_bytes()
        self.meet()
        step()
        self.meet()
        carried = self.network.link_bytes() - before
        self.meet()
        return carried

    def observe(self, **options):
        """For a process that is on the network."""
        return gradkv.open(**self._shared | {"role": "observer"} | options)

    def visit(self, visitor, **options):
        """Returns visitor(kv) of an observer at the switch."""

        def program(_):
            with self.observe(**options) as kv:
                return visitor(kv)

        with Processes([self.network.switch], program) as process:
            return process.results()[0]

    def cli(self, *words):
        """What the `gradkv` program prints at the switch."""
        words = *words, "--servers", self._shared["servers"], "--job", self.name
        program, *words = self.network.switch.command(BIN / "gradkv", *words)
        return cli(*words, program=program).stdout


def uneven_job(network, mode):
    """Hosts of two, three and one ranks. Hybrid mode has too few servers."""
    return Job(network, mode, servers=[4] if mode == "hybrid" else [4, 5])


def assert_carried(carried, expected, what="a step"):
    """Both are in tensors. Headers, receipts and what TCP sends again come on top."""
    expected = np.asarray(expected)
    within = (carried > 0.97 * expected - 0.01) & (carried < 1.08 * expected + 0.04)
    assert within.all(), f"{what}: the links carried {carried.round(2)}, not {expected.round(2)}"
