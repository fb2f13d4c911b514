"""The example trainers on Fashion-MNIST, while real launchers' processes are killed."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from conftest import BIN, PATIENCE_S, ROOT, Job, until
from launch import launch, torchrun

import gradkv

EPOCHS = int(os.environ.get("RESTART_EPOCHS", "2"))
STEPS = 469  # in an epoch
TRAINER = BIN / "fashion-mnist", EPOCHS
NUMPY_TRAINER = ROOT / "client/examples/train_numpy.py"

# Before it trains, rank 0 says where the servers are, and which process started them.
ANNOUNCE = "sh", "-c", '[ $RANK = 0 ] && echo $GRADKV_SERVERS $PPID; exec "$@"', "sh"


@contextlib.contextmanager
def gradkv_run(*words):
    command = [str(word) for word in (BIN / "gradkv", "run", "--prefix", "never", *words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def outcome(process):
    """What it printed, and the figures of its last line."""
    output = process.communicate(timeout=EPOCHS * PATIENCE_S)[0]
    print(output)
    assert process.returncode == 0
    return output, dict(re.findall(r"(\w+)=([\w.]+)", output))


def await_job(servers, step, condition=lambda job: True):
    """Waits for a live run to be past that step, and describes it."""

    def look():
        with (
            contextlib.suppress(gradkv.Error),
            gradkv.open(servers, role="observer", job="fashion") as kv,
        ):
            if kv.stat("fc2.bias").version > step:
                return [job for job in kv.jobs() if job.state == "running" and condition(job)]

    return until(look)[0]


@pytest.fixture(scope="module")
def undisturbed():
    with gradkv_run("-n4", "-s2", "-odeterministic=true", "--", *TRAINER) as run:
        return outcome(run)[1]


def test_max_restarts_outlives_a_worker_and_a_server(undisturbed, tmp_path):
    flags = "-n4", "-s2", "--job=fashion", "-odeterministic=true", "--data-dir", tmp_path
    with gradkv_run(*flags, "--max-restarts=2", "--", *ANNOUNCE, *TRAINER) as run:
        servers, supervisor = run.stdout.readline().split()
        os.kill(await_job(servers, 20).ranks[0].pid, signal.SIGKILL)
        await_job(servers, STEPS + 20)
        children = Path(f"/proc/{supervisor}/task/{supervisor}/children").read_text().split()
        daemons = [pid for pid in children if Path(f"/proc/{pid}/comm").read_text() == "gradkvd\n"]
        os.kill(int(daemons[-1]), signal.SIGKILL)
        output, figures = outcome(run)
    assert "resuming after epoch 1" in output
    assert figures["weights"] == undisturbed["weights"]


def test_a_worker_is_lost_and_another_joins_at_no_cost_in_accuracy(undisturbed, daemon, tmp_path):
    servers = ",".join(str(daemon(data_dir=tmp_path / name)) for name in "ab")
    flags = "--servers", servers, "--job=fashion", "-oon_loss=continue", "-odeterministic=true"
    with gradkv_run("-n4", *flags, "-otimeout=10m", "--", *TRAINER) as run:
        victim = await_job(servers, STEPS // 4).ranks[2].pid
        os.kill(victim, signal.SIGSTOP)  # which holds the epoch until the newcomer is there
        with gradkv_run("-n1", *flags, "--", *TRAINER) as newcomer:
            await_job(servers, 0, lambda job: any(wait.key == "regroup" for wait in job.waits))
            os.kill(victim, signal.SIGKILL)
            output, figures = outcome(run)
            assert outcome(newcomer)[0] == ""  # it was never rank 0 of a run of its own
    images = [int(count) for count in re.findall(r"(\d+) images", output)]
    assert images == [45000] + [60000] * (EPOCHS - 1)
    assert "resuming" not in output
    assert float(figures["accuracy"]) > float(undisturbed["accuracy"]) - 1


DIES_ONCE = """
import itertools, os, runpy, signal, sys, gradkv

def pushpull(*args, pushpull=gradkv.Store.pushpull, calls=itertools.count(), **options):
    first_life = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    if next(calls) == 500 and first_life and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    return pushpull(*args, **options)

gradkv.Store.pushpull = pushpull
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_the_numpy_example_learns_and_resumes_under_torchrun(daemon, tmp_path):
    words = NUMPY_TRAINER, "--epochs", 2
    expected = launch("gradkv run -s 2", 2, *words, GRADKV_DETERMINISTIC="true")
    last = re.search(r"epoch 2: test accuracy ([\d.]+)%", expected)
    assert float(last[1]) > 80

    (tmp_path / "dies_once.py").write_text(DIES_ONCE)
    job = Job([daemon(data_dir=tmp_path / "data")])
    variables = job.environment(deterministic=True) | {"PET_MAX_RESTARTS": 1}
    output = torchrun(2, tmp_path / "dies_once.py", *words, "--checkpoint", **variables)
    assert "resuming after epoch 1" in output
    assert last[0] in output
