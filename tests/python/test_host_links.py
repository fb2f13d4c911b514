"""What a host's link carries, and how host_reduce shows and changes that."""

import contextlib
import json
import os
import socket
from pathlib import Path

import numpy as np
import pytest
from cli_support import cli
from hosts import (
    INTERLEAVED,
    LARGE,
    MODES,
    TWO_BY_TWO,
    UNEVEN,
    Job,
    assert_carried,
    data,
    uneven_job,
    zeros,
)

import gradkv

GROUPED = "shares its host with rank"


# ---- Links


def traffic_in_tensors(job, **options):
    """For each kind of step, a row for each host: what its link sent, and what it received."""

    def worker(kv):
        mine, out = data(kv.rank, LARGE), zeros(LARGE)
        kv.init("w", out, optimizer="sgd")
        kv.init("int8", out, optimizer="sgd", codec="int8", pull_codec="int8")
        kv.pushpull("int8", mine, out)  # the first result is whole, and later ones are changes
        steps = {
            "pushpull": lambda: kv.pushpull("w", mine, out, weight=kv.rank + 1),
            "int8": lambda: kv.pushpull("int8", mine, out),
            "push": lambda: kv.push("w", mine, wait=False).wait(),
            "allreduce": lambda: kv.allreduce("x", mine, out),
            "broadcast": lambda: kv.broadcast("b", out, root=0),
            "allgather": lambda: kv.allgather("g", mine[: LARGE // kv.size]),
        }
        return {name: job.traffic(step) / mine.nbytes for name, step in steps.items()}

    return job.run(worker, **options)[0]


@pytest.mark.parametrize(
    ("options", "copies"),
    [
        ({}, [1, 1, 1]),
        ({"shared_memory": "off", "tls": True}, [1, 1, 1]),
        ({"host_reduce": "off"}, [2, 3, 1]),
        ({"deterministic": True}, [2, 3, 1]),
        ({"on_loss": "continue"}, [2, 3, 1]),
    ],
    ids=["auto", "TLS, no shared memory", "off", "deterministic", "continue"],
)
def test_what_a_hosts_link_carries_to_servers(network, options, copies):
    steps = traffic_in_tensors(Job(network, "ps", UNEVEN, **options))
    copies = np.array(copies)[:, None]
    assert_carried(steps["pushpull"][:3], copies * [1, 1], "pushpull")
    assert_carried(steps["pushpull"][4:].sum(0), copies.sum(), "the servers")
    assert_carried(steps["int8"][:3], copies * [1, 1] / 3.9, "int8")
    assert_carried(steps["push"][:3], copies * [1, 0], "push")
    assert_carried(steps["allreduce"][:3], copies * [1, 1], "allreduce")
    assert_carried(steps["broadcast"][1:3], copies[1:] * [0, 1], "broadcast")
    assert_carried(steps["allgather"][:3, 0], np.array([2, 3, 1]) / 6, "allgather")
    assert (steps["allgather"][:3, 1:] < 1.1 * copies).all()


def test_a_server_beside_ranks_gets_its_share_off_the_link(network):
    """Host 0 sends half to the far server, and the near one's half of the result to host 1."""
    steps = traffic_in_tensors(Job(network, "ps", TWO_BY_TWO, servers=[0, 5]))
    for name in "pushpull", "allreduce":
        assert_carried(steps[name][[0, 1, 5]], 1, name)


@pytest.mark.parametrize(
    ("layout", "options", "copies"),
    [
        (INTERLEAVED, {}, 1),
        (INTERLEAVED, {"host_reduce": "off"}, 2),
        ([[0, 1], [2, 3], [4, 5]], {"shared_memory": "off"}, 1),
    ],
    ids=["2x2", "2x2, off", "3x2, no shared memory"],
)
def test_what_a_hosts_link_carries_in_allreduce_mode(network, layout, options, copies):
    steps, n = traffic_in_tensors(Job(network, "allreduce", layout), **options), len(layout)
    for name, scale in ("pushpull", 1), ("allreduce", 1), ("int8", 1 / 3.9):
        assert_carried(steps[name][:n], scale * copies * 2 * (n - 1) / n, name)
    for name in "broadcast", "allgather":
        assert (steps[name][:n, 1] < 1.1 * copies).all(), name


def test_uneven_hosts_in_allreduce_mode_send_as_much_as_one_rank_each(network):
    steps = traffic_in_tensors(Job(network, "allreduce", UNEVEN))
    for name in "pushpull", "allreduce":
        assert_carried(steps[name].sum(0), 2 * (3 - 1), name)


# ---- The option


@pytest.mark.parametrize(
    ("mode", "options", "grouped"),
    [
        ("ps", {}, [0, 1, 2, 3, 4]),
        ("allreduce", {}, [0, 1, 2, 3, 4]),
        ("ps", {"host_reduce": "off"}, []),
        ("ps", {"servers": [0]}, [1, 2, 4]),
    ],
    ids=["ps", "allreduce", "off", "beside the server"],
)
def test_the_log_tells_which_ranks_are_in_a_group(network, caplog, mode, options, grouped):
    caplog.set_level("INFO", "gradkv")
    job = Job(network, mode, UNEVEN, **options)

    def program(rank):
        with job.open(rank, log="info") as kv:
            kv.allreduce("x", zeros())
        return caplog.text

    assert [rank for rank, log in enumerate(job.each(program)) if GROUPED in log] == grouped


def test_status_and_the_trace_tell_of_groups_and_transports(network, tmp_path):
    job = Job(network, "ps", [[0, 1, 3], [2]], servers=[5])
    far = "1 by TCP (it is on another host)"

    def worker(kv):
        kv.barrier()
        shown = (
            kv.rank or cli("status", "--servers", job.servers[0].address, "--job", job.name).stdout
        )
        kv.barrier()
        return shown

    shown = job.run(worker, trace=tmp_path / "%r.json")[0]
    assert f"ranks 0-1, 3: sum on their host; links: {far}, 2 by shared memory\n" in shown
    assert f"rank 2: links: {far}\n" in shown

    events = json.loads((tmp_path / "1.json").read_text())
    links = [event["args"] for event in events if event["name"] == "link"]
    assert sorted(
        (link["to"].split(" (")[0], link["transport"], link["why"]) for link in links
    ) == [
        ("rank 0", "shared memory", ""),
        ("rank 3", "shared memory", ""),
        (f"server {job.servers[0].address}", "TCP", "it is on another host"),
    ]
    assert {"labels": "host of ranks 0 1 3"} in [event["args"] for event in events[:2]]


@pytest.mark.parametrize("mode", MODES)
def test_ranks_must_agree_on_the_option(network, mode):
    job = uneven_job(network, mode)

    def program(rank):
        with pytest.raises(gradkv.MismatchError, match="host_reduce"):
            job.open(rank, host_reduce="off" if rank else "auto")

    job.place([[0, 1]])
    job.each(program)
    with pytest.raises(gradkv.InvalidError, match=r"host_reduce.*auto"):
        gradkv.open(host_reduce="sometimes")


# ---- Congestion control


def congestion_controls(port):
    """Of this process's connections to that port."""
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError), socket.fromfd(int(fd), socket.AF_INET, 0) as one:
            if one.getpeername()[1:2] == (port,):
                found.add(one.getsockopt(socket.SOL_TCP, socket.TCP_CONGESTION, 16).strip(b"\0"))
    return found


@pytest.mark.parametrize(
    ("route", "used"), [("bbr", b"reno"), ("lock bbr", b"bbr"), ("cubic", b"cubic")]
)
def test_only_bbr_gives_way_on_a_near_link(network, route, used):
    available = Path("/proc/sys/net/ipv4/tcp_available_congestion_control").read_text().split()
    if route.split()[-1] not in available:
        pytest.skip(f"this kernel has only {available}")
    job = Job(network, "ps", [[0]], servers=[4])
    address, port = job.servers[0].address.split(":")
    network.hosts[0].ip(f"route add {address} dev eth0 congctl {route}")
    try:
        assert used in job.run(lambda _: congestion_controls(int(port)))[0]
    finally:
        network.hosts[0].ip(f"route del {address}")
