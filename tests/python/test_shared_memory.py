"""Processes of one host talk through shared memory where they can, and over TCP where not."""

import functools
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
from conftest import Job, until

import gradkv

SHARED = "is reached through shared memory"
LENGTH = 3_000_001  # many times round a ring


def mappings(server):
    lines = Path(f"/proc/{server.pid}/maps").read_text().splitlines()
    return len({line.split()[4] for line in lines if "memfd:gradkv" in line})


def log_of_a_step(job, caplog, size=1, **options):
    caplog.clear()
    caplog.set_level("INFO", "gradkv")
    sums = job.run(
        size, lambda kv: kv.allreduce("sum", np.ones(LENGTH, "f")), log="info", **options
    )
    assert all((one == size).all() for one in sums)
    return caplog.text


def test_it_is_chosen_by_itself(daemon, caplog):
    for job in Job([daemon()]), Job():
        log = log_of_a_step(job, caplog, size=2)
        assert SHARED in log
        assert "over TCP" not in log


def test_either_end_can_turn_it_off(daemon, caplog):
    log = log_of_a_step(Job([daemon()]), caplog, shared_memory="off")
    assert "over TCP: shared_memory=off" in log
    log = log_of_a_step(Job([daemon(shared_memory="off")]), caplog)
    assert "over TCP: it has shared memory turned off" in log


def test_a_proxy_is_not_bypassed(daemon, link, caplog):
    assert "over TCP: there is a proxy" in log_of_a_step(Job([link(daemon())]), caplog)


def test_a_daemon_that_cannot_make_it_goes_on_over_tcp(daemon, caplog):
    server = daemon()
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))
    assert "over TCP: its limit on the size of files" in log_of_a_step(Job([server]), caplog)


def test_a_client_that_cannot_take_it_goes_on_over_tcp(daemon, python):
    """It has descriptors for TCP, but at some limit too few for the memory."""
    job = Job([daemon(threads=1)])
    client = python(
        """
        import logging, resource
        logging.basicConfig(level="INFO")
        for spare in range(1, 14):
            resource.setrlimit(resource.RLIMIT_NOFILE, (3 + spare, 64))
            try:
                with gradkv.open(log="info") as kv:
                    assert kv.allreduce("sum", np.ones(4, "f")).sum() == 4
            except gradkv.Error as error:
                print("failed:", error)
        """,
        job.environment(),
    )
    log = client.stdout.read()
    assert client.wait() == 0
    assert "over TCP: this process could not receive" in log
    assert SHARED in log
    assert "failed" not in log[log.index("is reached") :]


@pytest.mark.parametrize("shared_memory", ["auto", "off"])
def test_a_deterministic_sum_has_the_same_bits_either_way(job, shared_memory):
    inputs = np.random.default_rng(1).standard_normal((3, LENGTH), "f")
    sums = job.run(
        3,
        lambda kv: kv.allreduce("sum", inputs[kv.rank].copy()).tobytes(),
        deterministic=True,
        shared_memory=shared_memory,
    )
    assert set(sums) == {functools.reduce(np.add, inputs).tobytes()}


BUSY_RANK = """
    with gradkv.open() as kv:
        values = np.zeros(3_000_001, "f")
        kv.allreduce("sum", values)
        print("stepping")
        for _ in range(10_000):
            kv.allreduce("sum", values)
"""


@pytest.mark.parametrize("mishap", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_that_dies_or_freezes_in_mid_step_is_named(job, python, mishap):
    other = python(BUSY_RANK, job.environment(rank=1, size=2, timeout=2))
    values = np.zeros(LENGTH, "f")
    with pytest.raises(gradkv.Error, match="rank 1"), job.open(0, 2, timeout=2) as kv:
        kv.allreduce("sum", values)
        other.stdout.readline()
        request = kv.allreduce("sum", values, wait=False)
        other.send_signal(mishap)
        request.wait()
        kv.allreduce("sum", values)
        kv.allreduce("sum", values)


def test_nothing_is_left_of_a_client_that_was_killed(daemon, python):
    server = daemon(threads=2)
    client = python(BUSY_RANK, Job([server]).environment())
    client.stdout.readline()
    assert mappings(server) == 2
    client.kill()
    until(lambda: mappings(server) == 0)


def test_a_client_that_overwrites_its_rings_loses_only_its_connection(daemon, python):
    server = daemon(threads=1)
    with Job([server]).open() as neighbour:
        neighbour.init("w", np.ones(4, "f"))
        client = python(
            """
            import ctypes
            with gradkv.open() as kv:
                kv.init("w", np.ones(4, "f"))
                line = next(line for line in open("/proc/self/maps") if "memfd:gradkv" in line)
                ctypes.memset(int(line.split("-")[0], 16), 0xA5, 1024)
                kv.pull("w")
            """,
            Job([server]).environment(),
        )
        assert "garbled the shared memory" in client.stdout.read()
        until(lambda: mappings(server) == 1)
        assert neighbour.pull("w").sum() == 4
