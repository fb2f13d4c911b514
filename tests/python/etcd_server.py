"""A real etcd of one member. Tests get it from the fixtures `etcd` and `shared_etcd`."""

import os
import subprocess

from conftest import ROOT, free_address, free_port, until


class Etcd:
    def __init__(self, folder, host):
        """`host` is one of hosts.py."""
        self.host, port = host, free_port()
        self.urls, self._peer_url = f"http://{host.address}:{port}", f"http://{free_address()}"
        self.data, self._log = folder / f"etcd-{port}", folder / f"etcd-{port}.log"
        self._process = None

    def restart(self):
        """Starts it anew with its ports and data, and waits until it serves."""
        self.kill()
        command = self.host.command(
            subprocess.check_output([ROOT / "deploy/install-deps", "--etcd"], text=True).strip(),
            f"--name={self.data.name}",
            f"--data-dir={self.data}",
            f"--listen-client-urls={self.urls}",
            f"--advertise-client-urls={self.urls}",
            f"--listen-peer-urls={self._peer_url}",
            f"--initial-advertise-peer-urls={self._peer_url}",
            f"--initial-cluster={self.data.name}={self._peer_url}",
            "--heartbeat-interval=20",
            "--election-timeout=200",
            "--unsafe-no-fsync",  # what was written still outlives the process
        )
        env = {**os.environ, "ETCD_UNSUPPORTED_ARCH": "arm64"}  # or 3.4 refuses to run there
        with self._log.open("w") as log:
            self._process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        until(self._serves)

    def _serves(self):
        assert self._process.poll() is None, self._log.read_text()
        return "ready to serve client requests" in self._log.read_text()

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()
