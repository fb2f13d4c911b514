"""Processes that die or freeze, disks that fail, and links that are slow, stuck or cut."""

import contextlib
import math
import os
import resource
import signal
import socket
import threading
import time
from unittest import mock


def kill(server):
    os.kill(server.pid, signal.SIGKILL)
    server.stop()


@contextlib.contextmanager
def frozen(*processes):
    try:
        for process in processes:
            os.kill(process.pid, signal.SIGSTOP)
        yield
    finally:
        for process in processes:
            os.kill(process.pid, signal.SIGCONT)


def files_limited_to(size_bytes):
    """A preexec_fn, for a program whose disk is to seem full."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, size_bytes))


def preloading(library, **variables):
    """Programs that are started in this `with` block load the library."""
    preload = f"{os.environ.get('LD_PRELOAD', '')} {library}"
    return mock.patch.dict(os.environ, LD_PRELOAD=preload, **variables)


class Disk:
    """Gives orders to bad_disk.c, in the programs that were started in a `with disk.mounted()`."""

    def __init__(self, library, order):
        self.library, self._order = library, order

    def mounted(self):
        return preloading(self.library, BAD_DISK=str(self._order))

    def order(self, fault):
        """One of the faults that bad_disk.c knows by name, which strike every path."""
        self._order.write_text(fault)

    def fail(self, call, error, path):
        """Makes that kind of call fail on every path that contains `path`."""
        self.order(f"{call} {error} {path}")

    def stall(self, call, path):
        self.fail(call, 0, path)

    def has_struck(self):
        return self._order.with_suffix(".struck").exists()

    def mend(self):
        self._order.unlink(missing_ok=True)


class Direction:
    """One way of a link, over all of its connections."""

    def __init__(self):
        self.moved_bytes = 0
        self.bytes_per_s = math.inf
        self.delay_s = 0
        self._limit_bytes = math.inf
        self._changed = threading.Condition()

    def hold_after(self, more_bytes):
        with self._changed:
            self._limit_bytes = self.moved_bytes + more_bytes
            self._changed.notify_all()

    def release(self):
        self.hold_after(math.inf)

    def is_held(self):
        return self.moved_bytes >= self._limit_bytes

    def carry(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                time.sleep(self.delay_s + len(data) / self.bytes_per_s)
                with self._changed:
                    self._changed.wait_for(lambda: not self.is_held())
                sink.sendall(data)
                with self._changed:
                    self.moved_bytes += len(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


class Link:
    """Stands in for a daemon's address. `up` is towards the daemon."""

    def __init__(self, server):
        host, port = server.address.rsplit(":", 1)
        self.up, self.down = Direction(), Direction()
        self.connections_left = math.inf  # after which it hangs up on new ones
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._carriers = [], []
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._sockets.append(near := self._listener.accept()[0])
                self.connections_left -= 1
                if self.connections_left < 0:
                    near.close()
                    continue
                self._sockets.append(far := socket.create_connection(self._target))
                for way, ends in (self.up, (near, far)), (self.down, (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    carrier = threading.Thread(target=way.carry, args=ends, daemon=True)
                    self._carriers.append(carrier)
                    carrier.start()

    def cut(self):
        """Ends the present connections. What it holds back is lost."""
        for end in self._sockets.copy():
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self.up.release()
        self.down.release()

    def close(self):
        """Cuts the link for good."""
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self.cut()
        for carrier in self._carriers:
            carrier.join()
        for end in self._listener, *self._sockets:
            end.close()

    def __str__(self):
        return self.address


def addresses(servers):
    return ",".join(map(str, servers))
