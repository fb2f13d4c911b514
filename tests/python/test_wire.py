"""Version 2 of the protocol, as bytes that the library did not make. Clients that speak it must go
on working. tests/system/compatibility.c has version 1."""

import contextlib
import re
import socket
import struct

from conftest import PATIENCE_S, ROOT, free_port, until
from etcd_keys import put_in_etcd

import gradkv

GREETINGS = ("hello", "welcome", "refusal")
PING, ACK = 1, 80


def receive(stream, head_bytes, length_at):
    head = stream.read(head_bytes)
    assert len(head) == head_bytes, "the daemon hangs up"
    return head + stream.read(struct.unpack_from("<I", head, length_at)[0])


def expect(stream, name, digits):
    """A ping may come at any time, and a slot acknowledges as often as it likes."""
    pattern = re.compile(digits.replace("?", ".").replace("*", ".*"))
    while True:
        said = receive(stream, 13, 9) if name in GREETINGS else receive(stream, 72, 4)
        if pattern.fullmatch(said.hex()):
            return
        assert said[0] in (PING, ACK), f"the daemon says {said.hex()}"


def converse(lines, servers):
    with contextlib.ExitStack() as connection:
        for number, (word, *rest) in lines:
            try:
                if word == "connect":
                    connection.close()
                    host, port = servers["".join(rest)].address.split(":")
                    link = connection.enter_context(
                        socket.create_connection((host, port), PATIENCE_S)
                    )
                    stream = connection.enter_context(link.makefile("rb"))
                elif word == ">":
                    link.sendall(bytes.fromhex("".join(rest[1:])))
                elif word == "<":
                    expect(stream, rest[0], "".join(rest[1:]))
            except (AssertionError, OSError) as error:
                error.add_note(f"at line {number}")
                raise


def test_the_daemon_still_holds_the_recorded_conversation(daemon, etcd, tmp_path):
    address, registry = f"127.0.0.1:{free_port()}", etcd()
    script = (ROOT / "tests/data/wire-2.txt").read_text().replace("ADDRESS", address.encode().hex())
    lines = [(n, line.split()) for n, line in enumerate(script.splitlines(), 1) if line]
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
