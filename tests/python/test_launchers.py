"""One unchanged script under every launcher, and the examples."""

import json
import os
import re
import sys

import numpy as np
import pytest
from conftest import ROOT, free_port, in_threads
from launch import launch
from mishaps import addresses

import gradkv

EXAMPLES = ROOT / "client/examples"
SCRIPT = """
import json, sys, numpy as np, gradkv
with gradkv.open() as kv:
    w = kv.init("w", np.full(100_000, kv.rank + 1.0), optimizer="sgd", lr=1, reduce="sum")
    kv.pushpull("w", np.full(100_000, 10.0**kv.rank), out=w)
    ranks = kv.gather("ranks", np.array(kv.rank))
    if ranks:
        print("result", json.dumps([kv.mode, [int(rank) for rank in ranks], list(set(w))]))
"""


def result(output):
    [text] = re.findall(r"result (.*)", output)
    return json.loads(text)


@pytest.mark.parametrize("mode", ["ps", "allreduce"])
@pytest.mark.parametrize("launcher", ["gradkv run", "Open MPI", "MPICH", "torchrun"])
def test_a_real_launcher(launcher, mode, servers, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    variables = {}
    if mode == "ps" and launcher == "gradkv run":
        launcher += " -s 2"
    elif mode == "ps":
        variables["GRADKV_SERVERS"] = addresses(servers)
    output = launch(launcher, 3, tmp_path / "train.py", **variables)
    assert result(output) == [mode, [0, 1, 2], [1 - 111]]


@pytest.mark.parametrize("mode", ["ps", "allreduce"])
@pytest.mark.parametrize("launcher", ["srun", "Kubernetes", "MindSpore"])
def test_a_launcher_by_its_variables(launcher, mode, servers, python):
    run = str(free_port())
    rank, variables = {
        "srun": (
            "SLURM_PROCID",
            {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": run, "SLURM_JOB_NODELIST": "localhost"},
        ),
        "Kubernetes": (
            "JOB_COMPLETION_INDEX",
            {"GRADKV_SIZE": "2", "HOSTNAME": "", "MASTER_ADDR": "127.0.0.1", "GRADKV_RUN_ID": run},
        ),
        "MindSpore": ("RANK_ID", {"RANK_SIZE": "2", "DEVICE_NUM": "2", "MS_SCHED_PORT": run}),
    }[launcher]
    if mode == "ps":
        variables["GRADKV_SERVERS"] = addresses(servers)
    ranks = [python(SCRIPT, {**os.environ, **variables, rank: str(i)}) for i in range(2)]
    outputs = [process.communicate(timeout=60)[0] for process in ranks]
    assert [process.returncode for process in ranks] == [0, 0], outputs
    assert result(outputs[0]) == [mode, [0, 1], [1 - 11]]


def test_the_option_run_id_beats_the_variable(servers, monkeypatch):
    def job_of_two(**options):
        def one_rank(rank):
            with gradkv.open(servers=str(servers[0]), rank=rank, size=2, **options) as kv:
                return kv.job

        return in_threads(2, one_rank)[0]

    monkeypatch.setenv("GRADKV_RUN_ID", "variable")
    assert job_of_two() == "unnamed-variable"
    assert job_of_two(run_id="option") == "unnamed-option"


def test_the_evaluation_example_scores_uneven_shards_as_one_set(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(EXAMPLES), *sys.path])
    import fashion_mnist

    (images, labels), (tests, truth) = fashion_mnist.load("train"), fashion_mnist.load("t10k")
    means = [images[labels == c].mean(axis=0, dtype=np.float64) for c in range(10)]
    guess = np.argmin([((tests - mean) ** 2).sum(axis=1) for mean in means], axis=0)
    output = launch("gradkv run", 3, EXAMPLES / "evaluate.py")
    assert "shards of [1111, 3333, 5556] images" in output
    assert f"accuracy {np.mean(guess == truth):.2%}" in output
