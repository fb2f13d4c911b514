"""A daemon on this machine, for trying things out and for tests."""

import contextlib
import importlib.metadata
import os
import select
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from gradkv import _ops, _process, _system
from gradkv.errors import InvalidError, OperatingSystemError

START_TIMEOUT_S = 120.0  # it may have saved state to load, or to save
STOP_TIMEOUT_S = 120.0
_READY = "listening on "


def _daemon_candidates() -> Iterator[Path]:
    if directory := os.environ.get("GRADKV_BIN_DIR"):
        yield Path(directory, "gradkvd")
    yield Path(__file__).parent / "bin/gradkvd"  # in the wheel of `make wheel`
    yield Path(__file__).parents[2] / "bin/gradkvd"  # where `make python` has put the package
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("gradkv") or ():
            if file.name == "gradkvd":
                yield Path(str(file.locate()))
    if on_path := shutil.which("gradkvd"):
        yield Path(on_path)


def _daemon() -> Path:
    for path in _daemon_candidates():
        if os.access(path, os.X_OK):
            return path
    raise OperatingSystemError("cannot find gradkvd: put it on PATH, or set GRADKV_BIN_DIR")


class Server:
    """Runs gradkvd until `stop`, the end of its `with` block, or this program's exit.

    Keyword arguments are the daemon's flags: `Server(threads=2, data_dir="state")`. By default it
    listens on a free port of the loopback interface. Pass `address`, or the server itself, as
    `servers` to `gradkv.open`.
    """

    address: str
    pid: int

    def __init__(self, listen: str = "127.0.0.1:0", **flags: Any) -> None:
        command = [str(_daemon()), "--listen", listen]
        for name, value in flags.items():
            if value is not None and value is not False:
                command.append("--" + name.replace("_", "-"))
                command += [] if value is True else [_ops.spell_value(value)]
        self._final_log = ""
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (stop() closes it)
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=self._log, text=True
        )
        self.pid = self._process.pid
        _process.servers.append(self)
        try:
            self.address = self._await_address()
        except BaseException:
            self._process.kill()
            self.stop()
            raise

    def _await_address(self) -> str:
        assert self._process.stdout
        output = select.poll()
        output.register(self._process.stdout, select.POLLIN)
        if not output.poll(START_TIMEOUT_S * 1000):
            raise OperatingSystemError(f"gradkvd was not ready after {START_TIMEOUT_S:g} s")
        line: str = self._process.stdout.readline()
        if line.startswith(_READY):
            return line.removeprefix(_READY).strip()
        error = InvalidError if self._process.wait(STOP_TIMEOUT_S) == 2 else OperatingSystemError
        said = (line + self.log).strip()
        raise error(f"gradkvd did not start: {said}{_system.remedy(said)}")

    @property
    def log(self) -> str:
        """What the daemon has written to its standard error."""
        if self._log.closed:
            return self._final_log
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def stop(self) -> None:
        """Asks the daemon to stop, and waits until it has. With a `data_dir` it saves first."""
        if self not in _process.servers:  # stopped already, or this is a forked child
            return
        _process.servers.remove(self)
        with self._process, self._log:
            self._process.terminate()
            try:
                self._process.wait(STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                self._process.kill()
            self._final_log = self.log

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __str__(self) -> str:
        return self.address

    def __repr__(self) -> str:
        return f"<gradkv.Server {self.address}, pid {self.pid}>"
