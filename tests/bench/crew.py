"""The processes of one measurement, which end with it however it ends."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PATIENCE_S = 120


class Absent(Exception):
    """Something that a measurement needs is not on this machine."""


class Failed(Exception):
    """A measurement was tried and gave no figure."""


@dataclass
class Member:
    name: str
    process: subprocess.Popen[bytes]
    out: Path
    err: Path
    is_doomed: bool = False  # its death is a part of the measurement

    def failure(self, what: str) -> Failed:
        tail = (self.err.read_text(errors="replace") or self.out.read_text()).strip()[-600:]
        return Failed(f"{self.name} {what}: {tail}")

    def json(self) -> Any:
        return json.loads(self.out.read_text())

    def json_lines(self) -> list[Any]:
        return [json.loads(line) for line in self.out.read_text().splitlines() if line[:1] == "{"]

    def peak_resident_bytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024


class Crew:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.members: list[Member] = []

    def start(
        self, name: str, argv: Sequence[object], env: Mapping[str, object] | None = None
    ) -> Member:
        out, err = (self.folder / f"{len(self.members)}.{stream}" for stream in ("out", "err"))
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("GRADKV_")}
        with out.open("wb") as stdout, err.open("wb") as stderr:
            process = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *map(str, argv)],
                env=inherited | {key: str(value) for key, value in (env or {}).items()},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                # Not a session of its own, which the scheduler would treat as a group.
                preexec_fn=os.setpgrp,  # noqa: PLW1509
            )
        self.members.append(Member(name, process, out, err))
        return self.members[-1]

    def await_output(self, member: Member, pattern: str) -> re.Match[str]:
        self._wait(member, lambda: bool(re.search(pattern, member.out.read_text())), 0.01)
        match = re.search(pattern, member.out.read_text())
        assert match
        return match

    def join(self, members: Sequence[Member]) -> Member:
        """Waits until these have all succeeded, and returns the first."""
        self._wait(members[0], lambda: all(m.process.poll() == 0 for m in members), 0.1)
        return members[0]

    def _wait(self, awaited: Member, done: Callable[[], bool], pause_s: float) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not done():
            for member in self.members:
                if member.process.poll() and not member.is_doomed:
                    raise member.failure(f"ended with status {member.process.returncode}")
            if time.monotonic() > deadline:
                raise awaited.failure(f"took more than {PATIENCE_S} s")
            time.sleep(pause_s)

    def dismiss(self) -> None:
        running = [member.process for member in self.members if member.process.poll() is None]
        for process in running:
            os.killpg(process.pid, signal.SIGTERM)  # mpirun needs the chance to end its ranks
        for process in running:
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


@contextlib.contextmanager
def hire() -> Iterator[Crew]:
    with tempfile.TemporaryDirectory(prefix="gradkv-bench-") as folder:
        crew = Crew(Path(folder))
        try:
            yield crew
        finally:
            crew.dismiss()
