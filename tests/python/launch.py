"""Running programs, and a script's ranks under real launchers on the loopback interface."""

import multiprocessing
import os
import subprocess
import sys
import tempfile

from conftest import BIN, free_port

PATIENCE_S = 240
ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}


def run_program(*words, status=0, timeout_s=PATIENCE_S, **popen):
    """Checks its exit status, and returns all that it prints."""
    with subprocess.Popen(
        [str(word) for word in words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **popen,
    ) as process:
        try:
            output = process.communicate(timeout=timeout_s)[0]
        finally:
            process.terminate()  # which launchers pass on to their ranks
    assert process.returncode == status, output
    return output


def command(launcher, size):
    """What goes before the script's name."""
    run = BIN / "gradkv", "run", "-n", size
    return {
        "gradkv run": [*run, "--mode", "allreduce", "--", sys.executable],
        "gradkv run -s 2": [*run, "-s", 2, "--", sys.executable],
        "Open MPI": ["mpirun.openmpi", "--oversubscribe", "-n", size, sys.executable],
        "MPICH": ["mpirun.mpich", "-localhost", "127.0.0.1", "-n", size, sys.executable],
    }[launcher]


def launch(launcher, size, *script, **variables):
    """Returns all that the launcher and the ranks print. They have to succeed."""
    if launcher == "torchrun":
        return torchrun(size, *script, fork=False, **variables)
    return run_program(
        *command(launcher, size), *script, env={**os.environ, **ENVIRONMENT, **variables}
    )


def torchrun(size, script, *arguments, fork=True, status=0, **variables):
    """As `launch`. Importing PyTorch takes seconds, so torchrun runs in a fork of this process.

    With `fork`, its ranks are forks in turn.
    """
    from torch.distributed.run import main

    words = ["--nproc-per-node", size, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    words += ["--start-method", "fork", "--run-path"] if fork else []

    def agent():
        os.environ.update(ENVIRONMENT, **{name: str(value) for name, value in variables.items()})
        sys.path.insert(0, str(script.parent))
        for descriptor in 1, 2:
            os.dup2(log.fileno(), descriptor)
        sys.stdout = sys.stderr = os.fdopen(1, "w", buffering=1)
        main([str(word) for word in (*words, script, *arguments)])

    with tempfile.TemporaryFile("a+") as log:
        process = multiprocessing.get_context("fork").Process(target=agent)
        process.start()
        try:
            process.join(PATIENCE_S)
        finally:
            process.terminate()
            process.join()
        log.seek(0)
        output = log.read()
    assert process.exitcode == status, output
    return output
