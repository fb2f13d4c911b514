"""Fixtures: real daemons, and the ranks of a run as threads with a connection each."""

import concurrent.futures
import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import mishaps
import pytest

import gradkv

ROOT = Path(__file__).parents[2]
BIN = Path(os.environ.get("GRADKV_BIN_DIR") or Path(shutil.which("gradkv") or ".").parent)
PATIENCE_S = int(os.environ.get("TEST_PATIENCE_S", "60"))
SPANS = 300_001  # elements: enough for a key to lie on every lane of the shared daemons

for variable in [name for name in os.environ if name.startswith("GRADKV_")]:
    del os.environ[variable]
os.environ.update(GRADKV_BIN_DIR=str(BIN), OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

job_numbers = itertools.count()
reserved_ports = contextlib.ExitStack()


def free_port():
    """It stays free until the test ends, for a server that binds it with SO_REUSEADDR."""
    holder = reserved_ports.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def free_address():
    return f"127.0.0.1:{free_port()}"


def pytest_runtest_teardown():
    reserved_ports.close()


def until(condition):
    """Waits for `condition()` to give something true, and returns that."""
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


def in_threads(count, work):
    """Runs work(0) to work(count - 1) at once. Returns their results, or raises the first error."""
    results, errors = [None] * count, []

    def run(index):
        try:
            results[index] = work(index)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=(i,), daemon=True) for i in range(count)]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + PATIENCE_S
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    if errors:  # a rank's own mistake says more than the abort that it causes elsewhere
        raise min(errors, key=lambda error: isinstance(error, gradkv.AbortedError))
    assert not any(thread.is_alive() for thread in threads), "a thread hangs"
    return results


def together(*calls):
    """As in_threads, with a function of its own for each."""
    return in_threads(len(calls), lambda index: calls[index]())


def while_repeating(step, work):
    """Calls work() while another thread calls step() again and again."""
    enough = threading.Event()

    def repeat():
        while not enough.is_set():
            step()

    def work_and_stop():
        try:
            work()
        finally:
            enough.set()

    try:
        together(repeat, work_and_stop)
    finally:
        enough.set()


def describe(kv):
    """What the servers tell of that store's job."""
    [found] = [job for job in kv.jobs() if job.name == kv.job]
    return found


class Job:
    """A job of its own: on `servers`, or in allreduce mode if there are none."""

    def __init__(self, servers=()):
        self.mode = "ps" if servers else "allreduce"
        self.name = f"test-{next(job_numbers)}"
        self.options = {"job": self.name, "connect_timeout": PATIENCE_S / 2}
        if servers:
            self.options["servers"] = mishaps.addresses(servers)
        else:
            self.options["root"] = free_address()

    def open(self, rank=0, size=1, **options):
        return gradkv.open(**{**self.options, "rank": rank, "size": size, **options})

    def observe(self, **options):
        return gradkv.open(**{**self.options, "role": "observer", **options})

    def run(self, size, worker, **options):
        """Calls worker(kv) on each of `size` ranks, and returns their results in rank order."""

        def one_rank(rank):
            with self.open(rank, size, **options) as kv:
                return worker(kv)

        return in_threads(size, one_rank)

    def environment(self, **options):
        """What makes a plain gradkv.open() in another process join this job."""
        given = {**self.options, **options}
        return {**os.environ, **{f"GRADKV_{k.upper()}": str(v) for k, v in given.items()}}


@pytest.fixture(scope="session")
def servers():
    """Three daemons of two lanes each, one over TCP, which all tests share. Do not harm them."""
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(gradkv.Server(threads=2, shared_memory=choice))
            for choice in ("auto", "auto", "off")
        ]


@pytest.fixture
def daemon():
    """daemon(**flags) starts a gradkv.Server for this test alone."""
    with contextlib.ExitStack() as stack:
        yield lambda **flags: stack.enter_context(gradkv.Server(**flags))


@pytest.fixture
def durable(daemon, tmp_path):
    """A job on a daemon of its own, which has a data directory."""
    return Job([daemon(threads=1, data_dir=tmp_path / "data")])


@pytest.fixture
def background():
    """background(call) gives its future."""
    pool = concurrent.futures.ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


@pytest.fixture
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compile_library(name, folder):
    """One of this folder's C files, for LD_PRELOAD."""
    library, source = folder / f"{name}.so", Path(__file__).with_name(f"{name}.c")
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


@pytest.fixture(scope="session")
def bad_disk(tmp_path_factory):
    return compile_library("bad_disk", tmp_path_factory.mktemp("bad_disk"))


@pytest.fixture
def disk(bad_disk, tmp_path, daemon):
    """A mishaps.Disk, which is mended before the test's daemons stop."""
    disk = mishaps.Disk(bad_disk, tmp_path / "order")
    yield disk
    disk.mend()


@pytest.fixture
def link():
    """link(server) starts a mishaps.Link to it."""
    with contextlib.ExitStack() as stack:
        yield lambda server: stack.enter_context(contextlib.closing(mishaps.Link(server)))


@pytest.fixture
def ps(servers):
    """A job on the shared daemons."""
    return Job(servers)


@pytest.fixture(params=["ps", "allreduce"])
def job(request):
    """A job, once in each mode."""
    return Job(request.getfixturevalue("servers") if request.param == "ps" else ())


@pytest.fixture
def python():
    """python(source, env) starts a program, with pipes for its input and its output."""
    started = []

    def start(source, env=None):
        prelude = "import os, signal, sys, threading, time, numpy as np, gradkv\n"
        started.append(
            subprocess.Popen(
                [sys.executable, "-u", "-c", prelude + textwrap.dedent(source)],
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


# ---- Hosts and replicas, whose modules import this one


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """A hosts.Network, which a file's tests share."""
    from hosts import Network

    with Network(tmp_path_factory.mktemp("network")) as network:
        yield network


@pytest.fixture
def etcd(tmp_path):
    """etcd() starts an etcd_server.Etcd for this test alone."""
    from replicated import running_etcd

    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(running_etcd(tmp_path))


@pytest.fixture(scope="module")
def shared_etcd(tmp_path_factory):
    """Do not harm it."""
    from replicated import running_etcd

    with running_etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture
def cluster(tmp_path, shared_etcd):
    """cluster(count, **flags) gives a replicated.Cluster of that many daemons."""
    from hosts import LOOPBACK
    from replicated import Cluster

    with contextlib.ExitStack() as stack:

        def make(count=3, etcd=shared_etcd, **flags):
            job = Cluster(tmp_path, etcd, (LOOPBACK,) * count, **flags)
            return stack.enter_context(contextlib.closing(job))

        yield make
