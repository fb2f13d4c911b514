"""Real etcds on loopback ports. Tests get them from the `etcd` fixture."""

import os
import signal
import subprocess
from pathlib import Path

INSTALL_DEPS = Path(__file__).parents[2] / "deploy/install-deps"


class Member:
    def __init__(self, folder, port, peer_port, host=None):
        """`host` is one of hosts.py, where it runs instead."""
        self.name, self.host = f"etcd-{port}", host
        self.url = f"http://{host.address if host else '127.0.0.1'}:{port}"
        self.peer_url = f"http://127.0.0.1:{peer_port}"
        self.data, self.log = folder / self.name, folder / f"{self.name}.log"
        self.process = None

    def start(self, program, cluster):
        command = [
            program,
            f"--name={self.name}",
            f"--data-dir={self.data}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={self.peer_url}",
            f"--initial-advertise-peer-urls={self.peer_url}",
            "--initial-cluster=" + ",".join(f"{m.name}={m.peer_url}" for m in cluster),
            "--heartbeat-interval=20",
            "--election-timeout=200",
            "--unsafe-no-fsync",  # what was written still outlives the process
        ]
        command = self.host.command(*command) if self.host else command
        env = {**os.environ, "ETCD_UNSUPPORTED_ARCH": "arm64"}  # or 3.4 refuses to run there
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def serves(self):
        assert self.process.poll() is None, self.log.read_text()
        return "ready to serve client requests" in self.log.read_text()

    def freeze(self):
        """Returns once it is stopped."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


class Cluster:
    def __init__(self, members, until):
        self.members, self.until = members, until
        self.urls = ",".join(member.url for member in members)
        self.program = subprocess.check_output([INSTALL_DEPS, "--etcd"], text=True).strip()

    def restart(self, *members):
        """Starts those, or all, anew with their ports and data, and waits until each serves."""
        members = members or self.members
        for member in members:
            member.kill()
            member.start(self.program, self.members)
        self.until(lambda: all(member.serves() for member in members))

    def close(self):
        for member in self.members:
            member.kill()
