"""What both soaks need before they start their processes."""

import multiprocessing
import os
import socket

forking = multiprocessing.get_context("fork")


def clear_environment() -> None:
    """The developer's own servers and options must not reach the soak."""
    for variable in [name for name in os.environ if name.startswith("GRADKV_")]:
        if variable != "GRADKV_BIN_DIR":
            del os.environ[variable]


def reserve_address() -> tuple[socket.socket, str]:
    """Bound but not listening, the socket keeps its port for one that binds it in the same way."""
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    return reserved, f"127.0.0.1:{reserved.getsockname()[1]}"
