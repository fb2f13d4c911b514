"""Holds the conversations of tests/data/wire-2*.txt, whose first lines explain their notation."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import re
import socket
import struct

from conftest import PATIENCE_S, ROOT, until

GREETINGS = ("hello", "welcome", "refusal")
PING, ACK = 1, 80
LAST = 2
SERVER, CLIENT = 0, 1
WRITTEN, READ, WISHES = 0, 1, 2

# Linux's numbers, which a Python that was built for an old glibc lacks.
ALLOW_SEALING, ADD_SEALS, GET_SEALS = 2, 1033, 1034
SEALS = 7  # against shrinking, growing and further seals


def script(name, address=""):
    text = (ROOT / "tests/data" / name).read_text().replace("ADDRESS", address.encode().hex())
    return [(n, line.split()) for n, line in enumerate(text.splitlines(), 1) if line]


class Socket:
    def __init__(self, link):
        self.link = link

    def read(self, count):
        data = b""
        while len(data) < count:
            more = self.link.recv(count - len(data))
            assert more, "the other end hangs up"
            data += more
        return data

    def write(self, data):
        self.link.sendall(data)


class Rings(Socket):
    """One side of shared memory. It polls, and rings the bell whether or not that is wished."""

    def __init__(self, link, memory_fd, ring_bytes, side):
        super().__init__(link)
        memory = memoryview(mmap.mmap(memory_fd, 0))
        os.close(memory_fd)
        assert len(memory) == mmap.PAGESIZE + 2 * ring_bytes
        words = memory.cast("Q")[:96:16]
        self._own, self.other = words[3 * side :], words[3 * (1 - side) :]
        self._out = memory[mmap.PAGESIZE + side * ring_bytes :][:ring_bytes]
        self._in = memory[mmap.PAGESIZE + (1 - side) * ring_bytes :][:ring_bytes]
        self._read_bytes = 0

    def _ring(self):
        with contextlib.suppress(ConnectionError):
            self.link.send(b"\0")

    def read(self, count):
        data = b""
        while len(data) < count:
            held = until(lambda: self.other[WRITTEN] - self._read_bytes)
            more = self._in[self._read_bytes % len(self._in) :][: min(held, count - len(data))]
            data += more
            self.other[READ] = self._read_bytes = self._read_bytes + len(more)
            self._ring()
        return data

    def write(self, data):
        while data:
            room = until(lambda: len(self._out) - self._own[WRITTEN] + self._own[READ])
            space = self._out[self._own[WRITTEN] % len(self._out) :][: min(room, len(data))]
            space[:], data = data[: len(space)], data[len(space) :]
            self._own[WRITTEN] += len(space)
            self._ring()


def socket_name(socket_id):
    return f"\0gradkv-{int.from_bytes(socket_id, 'little'):016x}"


class Conversation(contextlib.ExitStack):
    """`servers` and `actions` are those that a script may name, and `values` its first $words."""

    def __init__(self, servers, actions=(), **values):
        super().__init__()
        self._servers, self._actions, self._values = servers, dict(actions), values
        self._ends, self._name = {}, ""

    def hold(self, lines):
        steps = {
            "on": self._switch,
            "connect": self._connect,
            ">": lambda _, *words: self._end.write(self._bytes(*words)),
            "<": self._expect,
            "<<": lambda *words: until(lambda: self._expect(*words)[8] & LAST),
            "listen": self._listen,
            "accept": self._accept,
            "call": self._call,
            "bell": lambda: Socket.read(self._end, 1),
            "wishes": lambda wishes: until(lambda: self._end.other[WISHES] == int(wishes)),
            **self._actions,
        }
        for number, (word, *rest) in lines:
            try:
                if word not in ("#", "map"):
                    steps[word](*rest)
            except (AssertionError, OSError) as error:
                error.add_note(f"at line {number}")
                raise

    # ---- Bytes

    def _bytes(self, *words):
        digits = "".join(self._values[w[1:]] if w[0] == "$" else w for w in words)
        return bytes.fromhex(re.sub(r"\((\w+)\)\{(\d+)\}", lambda m: m[1] * int(m[2]), digits))

    def _pattern(self, word):
        name, binds, digits = word.rpartition("=")
        digits = digits.replace("?", ".").replace("*", ".*")
        if binds:
            return f"(?P<{name[1:]}>{digits})"
        return self._values[word[1:]] if word[0] == "$" else digits

    def _matches(self, said, words):
        if match := re.fullmatch("".join(map(self._pattern, words)), said.hex()):
            self._values.update(match.groupdict())
        return match

    def _expect(self, name, *words):
        """A ping may come at any time, and a slot acknowledges as often as it likes."""
        head_bytes, length_at = (13, 9) if name in GREETINGS else (72, 4)

        def comes():
            said = self._end.read(head_bytes)
            said += self._end.read(struct.unpack_from("<I", said, length_at)[0])
            found = self._matches(said, words)
            assert found or said[0] in (PING, ACK), f"the other end says {said.hex()}"
            return found and said

        return until(comes)

    # ---- Connections

    @property
    def _end(self):
        return self._ends[self._name]

    def _switch(self, name):
        self._name = name

    def _keep(self, link):
        link.settimeout(PATIENCE_S)
        return self.enter_context(link)

    def _connect(self, server=""):
        if self._name in self._ends:
            self._end.link.close()
        link = self._keep(socket.create_connection(self._servers[server].address.split(":")))
        self._ends[self._name] = Socket(link)
        self._values["from"] = "{}:{}".format(*link.getsockname()).encode().hex()

    def _listen(self):
        self._values["socket"] = os.urandom(8).hex()
        self._listener = self._keep(socket.socket(socket.AF_UNIX))
        self._listener.bind(socket_name(self._bytes("$socket")))
        self._listener.listen()

    def _accept(self, *words):
        link = self._keep(self._listener.accept()[0])
        note, (memory_fd,), *_ = socket.recv_fds(link, 100, 1)
        assert self._matches(note, words), f"the other end says {note.hex()}"
        assert fcntl.fcntl(memory_fd, GET_SEALS) & SEALS == SEALS
        ring_bytes = int.from_bytes(note[-4:], "little")
        assert ring_bytes in (64 << 10, 128 << 10, 256 << 10, 512 << 10)
        self._ends[self._name] = Rings(link, memory_fd, ring_bytes, CLIENT)

    def _call(self, socket_id, *words):
        link, note = self._keep(socket.socket(socket.AF_UNIX)), self._bytes(*words)
        link.connect(socket_name(self._bytes(socket_id)))
        if ring_bytes := int.from_bytes(note[-4:], "little"):
            memory_fd = ctypes.CDLL(None).memfd_create(b"rings", ALLOW_SEALING)
            os.ftruncate(memory_fd, mmap.PAGESIZE + 2 * ring_bytes)
            fcntl.fcntl(memory_fd, ADD_SEALS, SEALS)
            socket.send_fds(link, [note], [memory_fd])
            self._ends[self._name] = Rings(link, memory_fd, ring_bytes, SERVER)
        else:
            link.sendall(note)
            self._ends[self._name] = Socket(link)
