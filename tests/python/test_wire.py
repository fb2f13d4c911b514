"""Version 2 of the protocol, as bytes that the library did not make. Clients that speak it must go
on working. tests/system/compatibility.c has version 1."""

import os
import signal
import socket
import struct

import mishaps
import numpy as np
import pytest
from conftest import Job, free_port, in_threads, until
from conversation import Conversation, script
from etcd_keys import put_in_etcd

import gradkv


def converse(lines, servers, actions=(), **values):
    with Conversation(servers, actions, **values) as conversation:
        conversation.hold(lines)


def test_the_daemon_still_holds_the_recorded_conversation(daemon, etcd, tmp_path):
    address, registry = f"127.0.0.1:{free_port()}", etcd()
    lines = script("wire-2.txt", address)
    ((job, *digits),) = (rest for _, (word, *rest) in lines if word == "map")
    put_in_etcd(registry, f"/gradkv/wire/{job}", bytes.fromhex("".join(digits)))
    servers = {
        "": daemon(threads=1, data_dir=tmp_path / "data"),
        "cluster": daemon(listen=address, threads=1, etcd=registry.urls, cluster="wire"),
    }
    until(lambda: gradkv.read_map(servers=address, job=job).settled)
    converse(lines, servers)
    types = {int(rest[1][:2], 16) for _, (word, *rest) in lines if word in ("<", ">")}
    assert types >= {*range(17, 21), 29, *range(44, 48), *range(70, 82)}


def test_the_daemon_still_shares_memory_as_recorded(daemon):
    converse(script("wire-2-memory.txt"), {"": daemon(threads=1)})


class FromAfar(mishaps.Direction):
    """Gives the server's id, incarnation and machine as 1."""

    def carry(self, source, sink):
        start = source.recv(45, socket.MSG_WAITALL)
        sink.sendall(start[:21] + struct.pack("<3Q", 1, 1, 1))
        super().carry(source, sink)


@pytest.mark.parametrize("ring_bytes", [0, 64 << 10])
def test_a_rank_still_relays_with_the_recorded_sibling(daemon, link, ring_bytes):
    server = daemon(threads=1)
    distant = link(server)
    distant.down = FromAfar()

    def first_rank():
        with Job([distant]).open(0, 2, job="r") as kv:
            assert (kv.allreduce("s", np.ones(512, np.float32), codec="fp16") == 3).all()
            assert (kv.allreduce("a", np.ones(512, np.float32)) == 5).all()
            kv.drain()

    def second_rank():
        ring = ring_bytes.to_bytes(4, "little").hex()
        converse(script("wire-2-relays.txt"), {"": server}, ring=ring)

    in_threads(2, lambda rank: (first_rank, second_rank)[rank]())


def test_a_backup_still_takes_over_the_recorded_sessions(daemon, etcd):
    registry = etcd()
    daemons = [daemon(threads=1, etcd=registry.urls, cluster="wire") for _ in range(2)]
    job = Job(daemons)
    job.open(job="f", replicas=2, slots=2).close()

    def read_map(*servers):
        return gradkv.read_map(servers=mishaps.addresses(servers), job="f")

    until(lambda: read_map(*daemons).settled)
    primary, backup = sorted(daemons, key=lambda d: d.address != read_map(d).slots[0].primary)

    def kill():
        os.kill(primary.pid, signal.SIGKILL)
        until(lambda: read_map(backup).slots[0].primary == backup.address)

    converse(script("wire-2-takeover.txt"), {"primary": primary, "backup": backup}, {"kill": kill})
