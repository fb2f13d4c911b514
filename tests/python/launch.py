"""Starting a script's ranks under real launchers, on the loopback interface."""

import os
import subprocess
import sys

from conftest import BIN, free_port

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}


def command(launcher, size):
    """What goes before the script's name."""
    run = BIN / "gradkv", "run", "-n", size
    return {
        "gradkv run": [*run, "--mode", "allreduce", "--", sys.executable],
        "gradkv run -s 2": [*run, "-s", 2, "--", sys.executable],
        "Open MPI": ["mpirun.openmpi", "--oversubscribe", "-n", size, sys.executable],
        "MPICH": ["mpirun.mpich", "-localhost", "127.0.0.1", "-n", size, sys.executable],
        "torchrun": [
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", size),
            *("--master-addr", "127.0.0.1", "--master-port", free_port()),
        ],
    }[launcher]


def launch(launcher, size, *script, **variables):
    """Returns all that the launcher and the ranks print. They have to succeed."""
    with subprocess.Popen(
        [str(word) for word in (*command(launcher, size), *script)],
        env={**os.environ, **ENVIRONMENT, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output = process.communicate(timeout=240)[0]
        finally:
            process.terminate()  # which launchers pass on to their ranks
    assert process.returncode == 0, output
    return output
