"""What becomes of open stores and servers when the process forks or exits."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import sys
import time
from typing import TYPE_CHECKING

from gradkv.errors import Error

if TYPE_CHECKING:
    from gradkv._session import _Session
    from gradkv.server import Server

EXIT_PATIENCE_S = 1.0

stores: list[_Session] = []
servers: list[Server] = []


def _after_fork() -> None:
    for store in stores:
        store._connection.forked()
    stores.clear()
    servers.clear()


def uncaught() -> BaseException | None:
    """The exception that is ending the program. An interactive session outlives its own."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _at_exit() -> None:
    crash = uncaught()
    deadline = time.monotonic() + EXIT_PATIENCE_S
    # A rank with a shard holds a part of every round, so it stays for the others.
    stays = len(stores) == 1 and stores[0].mode != "ps" and stores[0]._connection.is_idle()
    for store in reversed(stores.copy()):
        if crash:
            store._abandon_for(crash)
        with contextlib.suppress(Error):
            store._close(math.inf if stays and not crash else deadline - time.monotonic())
    for server in servers.copy():
        server.stop()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_at_exit)
