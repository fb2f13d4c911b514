"""Files that earlier versions wrote, which this one must open.

Never write those of tests/data again. For a new format, add a folder by running this file with the
folder's name, in the environment that `make test-python` sets.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from cli_support import cli, cli_json
from conftest import ROOT
from durable import DurableJob

import gradkv

FORMATS = sorted((ROOT / "tests/data").glob("format-*"))
WIDE = (np.arange(300_000) // 10_000).astype(np.float32)  # on every lane, and it compresses
IDS = [0, 1, 2, 3, 2**64 - 1]
MOMENTUM = {"optimizer": "sgd", "lr": 1, "momentum": 0.5}


def declare(kv):
    kv.init("w", np.zeros((2, 3), np.float32), **MOMENTUM)
    kv.init("half", np.full(2, 2048, np.float16), optimizer="sgd", lr=1)
    kv.init("adam", np.zeros(2), optimizer="adam", lr=1, beta1=0.5, beta2=0.75, eps=0)
    kv.init("coded", np.zeros(2, np.float32), codec="2bit", threshold=1)
    return kv.table("t", dim=2, init="zeros", **MOMENTUM)


def step(kv, table):
    kv.push("w", np.ones((2, 3), np.float32))
    kv.push("half", np.full(2, 0.375, np.float16))
    kv.push("adam", np.array([2.0, -4.0]))
    kv.push("coded", np.array([0.75, -0.25], np.float32))
    table.push(IDS, np.ones((len(IDS), 2), np.float32))
    return kv.allreduce("g", np.full(2, 0.75, np.float32), pull_codec="2bit", threshold=1)


def check_next_step(kv):
    """Each value is right only with what was kept beside it."""
    table = declare(kv)
    reduced = step(kv, table)
    assert (kv.pull("w") == -1 - 0.25 * 1.5).all()  # the momentum, and the configured rate
    assert (kv.pull("half") == 2047).all()  # the master weights
    assert kv.pull("adam").tolist() == pytest.approx([-2, 2])  # both moments, and the steps
    assert (table.pull(IDS) == -1 - 1.5).all()
    assert [kv.stat(name).version for name in ("w", "t")] == [2, 2]
    return kv.pull("coded").tolist(), reduced.tolist()  # the worker's and a server's residual


def job_in(daemon, folder):
    job = DurableJob(daemon, folder, 2)
    job.options["job"] = "fixture"
    return job


@pytest.fixture(params=FORMATS or [None], ids=lambda path: path.name)
def files(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "files")


def test_an_old_checkpoint_is_restored(files, daemon):
    job = job_in(daemon, files / "checkpoint")
    assert [c["problem"] for c in cli_json("checkpoints", "--verify", job=job)] == [None]
    with job.open() as kv:
        assert kv.restore() == b"step 1"
        assert (kv.pull("wide") == WIDE).all()
        assert check_next_step(kv) == ([1, 0], [1, 1])


def test_an_old_save_is_loaded(files, daemon):
    with job_in(daemon, files / "save").open() as kv:
        assert (kv.pull("wide") == WIDE).all()
        check_next_step(kv)


def test_an_old_dump_is_loaded(files, daemon, tmp_path):
    job = job_in(daemon, tmp_path / "data")
    assert cli("load", files / "dump", job=job).stderr == ""
    with job.open() as kv:
        assert kv.restore() == b"step 1"
        assert check_next_step(kv)[0] == [1, 0]


def write_files(scratch, folder):
    job = job_in(gradkv.Server, scratch)

    def keep(name, *left_out):
        shutil.copytree(scratch, folder / name, ignore=shutil.ignore_patterns("lock", *left_out))

    with job.open(keep_checkpoints=1) as kv:
        step(kv, declare(kv))
        kv.configure("w", lr=0.25)
        kv.checkpoint(b"step 1")
        folder.mkdir()
        cli("dump", "--checkpoint", "latest", folder / "dump", job=job)
        kv.set("wide", WIDE)
        kv.checkpoint(b"step 1")
    job.stop()
    keep("checkpoint", "saved")
    keep("save", *job.generations())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_files(Path(scratch), Path(sys.argv[1]))
