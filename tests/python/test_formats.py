"""Files that earlier versions wrote, which this one must open.

Never write those of tests/data again. For a new format, add a folder by running this file with the
folder's path, in the environment that `make test-python` sets. Its name says what it holds:

    format-N        a checkpoint, a save and a dump; 1.1 is version 1 with what was appended to it
    publication-N   a publication's files
    slots-N         a job's map as etcd has it, and the files of its slots
    follow-N        a folder that `gradkv follow` keeps
    torch-N         a checkpoint of Optimizer, DiLoCo and the embedding modules, with their states
"""

import contextlib
import fcntl
import io
import os
import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from cli_support import cli, cli_json, refusal
from conftest import PATIENCE_S, ROOT, Job, free_port, until
from durable import DurableJob
from etcd_keys import get_from_etcd, put_in_etcd
from numpy.testing import assert_equal
from replicated import running_etcd

import gradkv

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


def recorded(pattern):
    """Runs a test on a copy of each folder that matches, as `files`."""
    folders = sorted((ROOT / "tests/data").glob(pattern))
    assert folders or __name__ == "__main__"
    return pytest.mark.parametrize("files", folders, ids=lambda path: path.name, indirect=True)


@pytest.fixture
def files(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / request.param.name, symlinks=True)


# ---- Checkpoints, saves and dumps


def add_later_keys(kv):
    """Those that the first version could not have. Returns a cursor."""
    import torch

    from gradkv.torch import Optimizer

    aging = kv.table("aging", dim=1, init="zeros", optimizer="add", expire_after=2, max_rows=100)
    for row in 1, 2:
        aging.push([row], np.full((1, 1), 10 * row, np.float32))
    aging.configure(max_rows=200)
    kv.init("nibbles", np.zeros(2, np.float32), codec="int4")
    kv.push("nibbles", np.array([7, 0.375], np.float32))
    tied = torch.nn.ParameterDict({"first": torch.nn.Parameter(torch.tensor([5.0, 6.0]))})
    tied["second"] = tied["first"]
    Optimizer(kv, tied, prefix="tied.")
    return aging.changes().cursor


def check_later_keys(kv, files, *, has_residuals):
    if files.name == "format-1":
        return
    aging = kv.table("aging")
    assert kv.stat("aging").options["max_rows"] == 200
    assert aging.changes((files / "cursor").read_text().strip()).rows.tolist() == [[10], [20]]
    kv.table("aging", dim=1, init="zeros", optimizer="add", expire_after=2, max_rows=100)
    aging.push([3], np.full((1, 1), 30, np.float32))
    assert aging.pull([1, 2, 3]).tolist() == [[0], [20], [30]]  # when each row was last pushed
    kv.init("nibbles", np.zeros(2, np.float32), codec="int4")
    assert kv.pushpull("nibbles", np.array([7, 0.375], np.float32)).tolist() == [7, has_residuals]


@recorded("format-*")
def test_an_old_checkpoint_is_restored(files, daemon):
    job = job_in(daemon, files / "checkpoint")
    assert [c["problem"] for c in cli_json("checkpoints", "--verify", job=job)] == [None]
    with job.open() as kv:
        assert kv.restore() == b"step 1"
        assert (kv.pull("wide") == WIDE).all()
        assert check_next_step(kv) == ([1, 0], [1, 1])
        check_later_keys(kv, files, has_residuals=True)


@recorded("format-*")
def test_an_old_save_is_loaded(files, daemon):
    with job_in(daemon, files / "save").open() as kv:
        assert (kv.pull("wide") == WIDE).all()
        check_next_step(kv)
        check_later_keys(kv, files, has_residuals=False)


@recorded("format-*")
def test_an_old_dump_is_loaded(files, daemon, tmp_path):
    job = job_in(daemon, tmp_path / "data")
    assert cli("load", files / "dump", job=job).stderr == ""
    with job.open() as kv:
        assert kv.restore() == b"step 1"
        assert check_next_step(kv)[0] == [1, 0]
        check_later_keys(kv, files, has_residuals=True)


@recorded("format-1.*")
def test_an_old_list_of_tied_names_is_exported(files, daemon, tmp_path):
    cli("export", tmp_path / "m.safetensors", "tied.*", job=job_in(daemon, files / "save"))
    exported = safetensors.numpy.load_file(tmp_path / "m.safetensors")
    assert_equal(exported, {"tied.first": [5, 6], "tied.second": [5, 6]})


@recorded("format-1.*")
def test_an_old_mark_tells_that_a_crash_has_lost_a_job(files, daemon, caplog):
    with job_in(daemon, files / "held").open() as kv:
        assert kv.keys() == []
    assert "job 'fixture' was lost when its servers crashed" in caplog.text


def write_format(scratch, folder):
    job = job_in(gradkv.Server, scratch)

    def keep(name, *left_out):
        shutil.copytree(scratch, folder / name, ignore=shutil.ignore_patterns("lock", *left_out))

    with job.open(keep_checkpoints=1) as kv:
        step(kv, declare(kv))
        kv.configure("w", lr=0.25)
        folder.mkdir()
        (folder / "cursor").write_text(add_later_keys(kv) + "\n")
        kv.checkpoint(b"step 1")
        cli("dump", "--checkpoint", "latest", folder / "dump", job=job)
        kv.set("wide", WIDE)
        kv.checkpoint(b"step 1")
    keep("held", *job.generations())
    job.stop()
    keep("checkpoint", "saved")
    keep("save", *job.generations())


# ---- Publications


def weights(version):
    """Each version changes every hundredth element of "w", so that it is stored as a delta."""
    w = np.arange(2000, dtype=np.uint16).reshape(40, 50)
    w.flat[::100] += version
    return {"w": w, "tied": w, **{f"b{n}": np.full(3, n / 4) for n in range(4)}}


def publish(kv, version):
    assert kv.publish("policy", weights(version), b"step %d" % version) == version


@recorded("publication-*")
def test_an_old_publication_is_followed_and_goes_on(files, daemon):
    with job_in(daemon, files).observe() as kv, kv.follow("policy") as follower:
        for version in 2, 3:
            assert (follower.update(PATIENCE_S), follower.note) == (version, b"step %d" % version)
            assert_equal(follower.tensors, weights(version))
            assert follower.tensors["tied"] is follower.tensors["w"]
            publish(kv, version + 1)


def write_publication(scratch, folder):
    job = job_in(gradkv.Server, scratch)
    with job.observe() as kv:
        for version in 1, 2:
            publish(kv, version)
    job.stop()
    shutil.copytree(scratch, folder, ignore=shutil.ignore_patterns("lock"))


# ---- Maps and slots

MAP_KEY = "/gradkv/cluster/fixture"


def start_cluster(daemon, etcd, folder, addresses):
    flags = {"threads": 1, "etcd": etcd.urls, "cluster": "cluster"}
    daemons = [
        daemon(listen=address, data_dir=folder / f"server-{n}", **flags)
        for n, address in enumerate(addresses)
    ]
    job = Job(daemons)
    job.options["job"] = "fixture"
    return job, daemons


def two_addresses():
    return [f"127.0.0.1:{free_port()}" for _ in range(2)]


@recorded("slots-*")
def test_an_old_map_leads_to_its_slots_checkpoint(files, etcd, daemon):
    registry, addresses = etcd(), two_addresses()
    moved = (address.encode() for address in addresses)  # as long as those that they replace
    old_map = (files / "map").read_bytes()
    put_in_etcd(registry, MAP_KEY, re.sub(rb"127\.0\.0\.1:\d{5}", lambda _: next(moved), old_map))
    job, _ = start_cluster(daemon, registry, files, addresses)
    with job.open() as kv:
        assert kv.restore() == b"step 1"
        assert (kv.pull("wide") == WIDE).all()
        assert check_next_step(kv) == ([1, 0], [1, 1])
    found = gradkv.read_map(**job.options)
    assert found.replicas == 2
    assert [[s.wanted_primary, s.wanted_backup] for s in found.slots] == [
        addresses,
        addresses[::-1],
    ]


def write_slots(scratch, folder):
    with running_etcd(scratch) as etcd, contextlib.ExitStack() as stack:
        job, daemons = start_cluster(gradkv.Server, etcd, scratch / "data", two_addresses())
        with job.open(replicas=2, slots=2) as kv:
            until(lambda: gradkv.read_map(**job.options).settled)
            step(kv, declare(kv))
            kv.configure("w", lr=0.25)
            kv.set("wide", WIDE)
            kv.checkpoint(b"step 1")
        for server in daemons:  # so the files are those that a crash of both leaves
            stack.callback(os.kill, server.pid, signal.SIGKILL)
            os.kill(server.pid, signal.SIGSTOP)
        shutil.copytree(scratch / "data", folder, ignore=shutil.ignore_patterns("lock"))
        (folder / "map").write_bytes(get_from_etcd(etcd, MAP_KEY))


# ---- The folder of `gradkv follow`


@recorded("follow-*")
def test_an_old_folder_is_followed_on(files, ps):
    hidden = files / ".gradkv-follow"
    old = (hidden / "current").resolve()
    with (hidden / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # as a follower does that still runs
        assert "another 'gradkv follow'" in refusal("follow", "policy", files, "-w", "1s", job=ps)
    for version in 2, 3:
        assert old.exists()
        with ps.observe() as kv:
            kv.publish("policy", {"w": np.full(2, version, np.float32)}, b"step %d" % version)
        cli("follow", "policy", files, "--once", job=ps)
        assert_equal(safetensors.numpy.load_file(files / "model.safetensors"), {"w": [version] * 2})
        assert (hidden / "current/.note").read_text() == f"step {version}"
        assert (files / "config.json").read_text() == "{}\n"  # published only with the old version
        assert (files / "mine.txt").read_text() == "the user's own\n"
    assert not old.exists()


def write_follow(scratch, folder):
    safetensors.numpy.save_file({"w": np.ones(2, np.float32)}, scratch / "model.safetensors")
    (scratch / "config.json").write_text("{}\n")
    with gradkv.Server() as server:
        job = Job([server])
        cli("publish", "policy", scratch, "--note", "step 1", job=job)
        cli("follow", "policy", folder, "--once", job=job)
    (folder / "mine.txt").write_text("the user's own\n")


# ---- PyTorch


class Training:
    """Every gradient is 1. A model's untrained values are `start`, unless the job has others."""

    def __init__(self, kv, start):
        import torch

        from gradkv.torch import DiLoCo, EmbeddingBag, EmbeddingBagCollection, Optimizer

        def model_of(*names):
            return torch.nn.ParameterDict({name: torch.zeros(2) for name in names})

        self.model = model_of("w", "frozen")
        self.model["tied"] = self.model["w"]
        self.model["frozen"].requires_grad_(False).fill_(start)
        self.model.register_buffer("seen", torch.tensor(start))
        self.model.register_buffer("phase", torch.tensor([start * 1j]))
        self.optimizer = Optimizer(kv, self.model, prefix="model.", **MOMENTUM)

        self.local = model_of("a", "b")
        inner = torch.optim.SGD(self.local.parameters(), lr=1)
        schedule = {"every": 4, "fragments": 2, "overlap": 1}
        self.diloco = DiLoCo(kv, self.local, inner, prefix="local.", lr=0.5, momentum=0, **schedule)

        self.bag = EmbeddingBag(kv, "bag", 2, init="zeros", **MOMENTUM)
        self.features = EmbeddingBagCollection(kv, {"user": {"dim": 2}}, prefix="features.")
        self.stateful = self.optimizer, self.local, self.diloco, self.bag.optimizer

    def step(self, local_steps):
        import torch

        turns = [(self.model, self.optimizer)] + [(self.local, self.diloco)] * local_steps
        for model, optimizer in turns:
            optimizer.zero_grad()
            sum(p.sum() for p in model.parameters()).backward()
            optimizer.step()
        self.bag(torch.tensor([[5]])).sum().backward()

    def unseen_row(self):
        return self.features.tables["user"].pull([9]).tolist()


@recorded("torch-*")
def test_an_old_training_goes_on(files, daemon):
    import torch

    with job_in(daemon, files).open() as kv:
        states, unseen_row = torch.load(io.BytesIO(kv.restore()))
        keys = kv.keys()
        training = Training(kv, start=0)
        for part, state in zip(training.stateful, states, strict=True):
            part.load_state_dict(state)
        assert (training.diloco.outer_step, training.diloco.local_steps) == (1, 3)
        training.step(local_steps=1)

        assert kv.keys() == keys
        w = [-1 - 0.25 * 1.5] * 2  # the momentum, and the rate in the state
        found = {name: tensor.tolist() for name, tensor in training.model.state_dict().items()}
        assert found == {"w": w, "tied": w, "frozen": [7, 7], "seen": 7, "phase": [7j]}
        assert training.bag.table.pull([5]).tolist() == [w]
        assert training.unseen_row() == unseen_row
        # Each outer step undoes half of what was sent: 3 and 4 steps of a, and 1 and 4 of b.
        assert [p.tolist() for p in training.local.values()] == [[-4.5] * 2, [-5.5] * 2]
        assert training.diloco.outer_step == 2


def write_torch(scratch, folder):
    import torch

    job = job_in(gradkv.Server, scratch)
    with job.open() as kv:
        training = Training(kv, start=7)
        training.step(local_steps=7)  # so DiLoCo has an exchange under way
        for optimizer in training.optimizer, training.bag.optimizer:
            optimizer.param_groups[0]["lr"] = 0.25
        states = [training.optimizer.state_dict(moments=False)]
        states += [part.state_dict() for part in training.stateful[1:]]
        torch.save((states, training.unseen_row()), state := io.BytesIO())
        kv.checkpoint(state.getvalue())
    job.stop()
    shutil.copytree(scratch, folder, ignore=shutil.ignore_patterns("lock", "saved"))


if __name__ == "__main__":
    target = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        globals()["write_" + target.name.partition("-")[0]](Path(scratch), target)
