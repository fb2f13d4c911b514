"""A Debian machine of its own for each test: systemd, booted in private namespaces."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self, TypeVar

ROOT = Path(os.environ["DEPS_DIR"], "debian-root")
PATIENCE_S = 120

T = TypeVar("T")


def run(*words: object, status: int | None = 0) -> str:
    """Returns what a command prints, after checking its exit status unless that is None."""
    done = subprocess.run(
        [str(word) for word in words],
        env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE_S,
        check=False,
    )
    assert status in (None, done.returncode), f"{words[-1]}: {done.returncode}\n{done.stdout}"
    return done.stdout.strip()


def until(condition: Callable[[], T]) -> T:
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def own_cgroup() -> Path:
    mount = run("findmnt", "--types=cgroup2", "--first-only", "--noheadings", "--output=TARGET")
    [line] = [line for line in Path("/proc/self/cgroup").read_text().split() if line[:3] == "0::"]
    return Path(mount + line[3:])


class Container:
    """It has only loopback, sees `shared` as /shared, and forgets whatever it writes."""

    def __init__(self, shared: Path, log: Path) -> None:
        name = f"gradkv-test-{os.getpid()}"
        self.cgroup = own_cgroup() / name  # systemd takes over the one that it starts in
        self.cgroup.mkdir()
        command = f"""
            echo $$ >{self.cgroup}/cgroup.procs
            mount -t tmpfs tmpfs /run
            SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1 exec systemd-nspawn --boot --private-network \\
                --directory={ROOT} --volatile=overlay --bind-ro={shared}:/shared \\
                --machine={name} --register=no --keep-unit --link-journal=no --console=read-only
        """
        self.log = log
        with log.open("w") as out:
            self.nspawn = subprocess.Popen(
                ["unshare", "--mount", "sh", "-ec", command],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
            )

    def _find_init(self) -> int | None:
        assert self.nspawn.poll() is None, self.log.read_text()
        members = self.cgroup.glob("**/init.scope/cgroup.procs")
        return min((int(pid) for file in members for pid in file.read_text().split()), default=None)

    def await_boot(self) -> Self:
        self.init = until(self._find_init)
        ask = "systemctl is-system-running --wait"
        until(lambda: self.sh(ask, status=None) in ("running", "degraded"))
        return self

    def sh(self, script: str, status: int | None = 0) -> str:
        """Runs a script as the machine's root."""
        enter = ["nsenter", f"--target={self.init}", "--all"]
        return run(*enter, "bash", "-euo", "pipefail", "-c", script, status=status)

    def close(self) -> None:
        self.nspawn.send_signal(signal.SIGTERM)  # shuts it down in order
        try:
            self.nspawn.wait(PATIENCE_S)
        finally:
            (self.cgroup / "cgroup.kill").write_text("1")
            until(lambda: "populated 0" in (self.cgroup / "cgroup.events").read_text())
            for folder, _, _ in os.walk(self.cgroup, topdown=False):
                os.rmdir(folder)
