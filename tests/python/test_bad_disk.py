"""A disk that is full, fails or stalls costs the checkpoint in hand, and nothing else."""

import resource
import socket
import subprocess

import numpy as np
import pytest
from cli_support import GRADKV, cli_json, environment, fill
from conftest import PATIENCE_S, together, until
from durable import DurableJob

import gradkv

LEN = 300_007


@pytest.fixture
def job(daemon, tmp_path, disk):
    """On two servers, of which the second has the disk that can fail."""
    job = DurableJob(daemon, tmp_path / "data", 2)
    job.stop(1)
    with disk.mounted():
        job.start(1)
    return job


def weights(number):
    return np.random.default_rng(number).standard_normal(LEN, np.float32)


def advance(kv, number):
    kv.init("w", weights(0), reduce="max")
    assert (kv.pushpull("w", weights(number)) == weights(number)).all()


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("full", r"cannot write \S+\.gkv: No space left on device"),
        ("limit", r"cannot write \S+\.gkv: File too large"),
        ("sync", r"cannot sync \S+\.gkv: Input/output error"),
        ("sync of a directory", r"cannot sync \S+: Input/output error"),
        ("rename", r"cannot rename \S+\.tmp: Input/output error"),
    ],
)
def test_a_failed_checkpoint_leaves_the_one_before(job, disk, fault, complaint):
    def set_fault(kv, on):
        if kv.rank == 0:
            disk.order(fault if on else "")
            limit = 100_000 if on and fault == "limit" else resource.RLIM_INFINITY
            limits = limit, resource.RLIM_INFINITY
            resource.prlimit(job.daemons[1].pid, resource.RLIMIT_FSIZE, limits)
        kv.barrier()

    def worker(kv):
        advance(kv, 1)
        kv.checkpoint(b"1")
        before = job.generations()
        advance(kv, 2)
        set_fault(kv, True)
        with pytest.raises(gradkv.OperatingSystemError, match=complaint) as failure:
            kv.checkpoint(b"2")
        assert job.daemons[1].address in str(failure.value)
        advance(kv, 3)
        assert job.generations() == before
        assert kv.restore() == b"1"
        assert (kv.pull("w") == weights(1)).all()
        set_fault(kv, False)
        kv.checkpoint(b"again")
        assert kv.restore() == b"again"

    job.run(2, worker, keep_checkpoints=1)
    assert f"job '{job.name}': cannot " in job.daemons[1].log


def test_an_error_of_writeback_fails_the_checkpoint_although_the_sync_succeeds(job, disk):
    disk.order("writeback")
    job.options["servers"] = job.daemons[1].address
    with job.open() as kv:
        kv.set("w", np.tile(weights(0), 60))
        with pytest.raises(gradkv.OperatingSystemError, match=r"cannot write .*: Input/output"):
            kv.checkpoint()


def test_a_failure_in_the_background_is_told_even_if_nobody_asks(job, disk, caplog):
    disk.order("full")
    with job.open() as kv:
        advance(kv, 1)
        with pytest.raises(gradkv.OperatingSystemError, match="No space left on device"):
            kv.checkpoint(wait=False).wait()
        assert "No space left on device" not in caplog.text
        kv.checkpoint(wait=False)
    assert "No space left on device" in caplog.text


def test_training_goes_on_while_the_disk_stalls_and_leaves_the_cut_alone(job, disk):
    with job.open() as kv:
        kv.init("w", weights(0), optimizer="sgd", lr=1, momentum=0.5)
        at_cut = kv.pushpull("w", weights(1))
        disk.order("stall")
        written = kv.checkpoint(b"cut", wait=False)
        next_step = kv.pushpull("w", weights(2))
        kv.pushpull("w", weights(3))
        assert not written.done()
        disk.mend()
        written.wait()
        assert kv.restore() == b"cut"
        assert (kv.pull("w") == at_cut).all()
        assert (kv.pushpull("w", weights(2)) == next_step).all()


def test_the_name_of_a_failed_checkpoint_is_not_used_again(job, disk):
    with job.open() as kv:
        advance(kv, 1)
        disk.order("full")
        with pytest.raises(gradkv.Error, match="No space left"):
            kv.checkpoint()
        disk.mend()
        kv.checkpoint()
        assert [c.id[-7:] for c in kv.checkpoints()] == ["-000002"]


def test_a_checkpoint_that_a_crash_cut_short_does_not_count(job, disk, caplog):
    with pytest.raises(gradkv.LostError), job.open() as kv:
        advance(kv, 1)
        kv.checkpoint(b"1")
        advance(kv, 2)
        disk.order("stall")
        written = kv.checkpoint(b"2", wait=False)
        until(lambda: len(job.files("*-000002")) == 2)
        job.kill(1)
        written.wait()
    job.start(1)
    assert [c["problem"] for c in cli_json("checkpoints", job=job)] == ["it was not finished", None]
    with job.open(keep_checkpoints=2) as kv:
        assert kv.restore() == b"1"
        kv.checkpoint()
        assert [c.problem for c in kv.checkpoints()] == ["", ""]
    assert "unusable" not in caplog.text


def test_a_failed_save_is_logged_and_the_job_goes_back_to_its_checkpoint(job, disk):
    with job.open() as kv:
        advance(kv, 1)
        kv.checkpoint()
        advance(kv, 2)
    disk.order("full")
    job.stop()
    assert [server._process.returncode for server in job.daemons] == [0, 1]
    assert "cannot save" in job.daemons[1].log
    assert "No space left on device" in job.daemons[1].log
    job.start()
    with job.open() as kv:
        assert (kv.pull("w") == weights(1)).all()


def test_systemd_is_asked_for_time_for_as_long_as_a_save_takes(daemon, tmp_path, disk, monkeypatch):
    def hear(*expected):
        for lines in expected:
            while not lines <= set(systemd.recv(4096).decode().splitlines()):
                pass

    def let_it_save():
        try:
            hear({"STOPPING=1"}, saving, saving)
        finally:
            disk.mend()

    saving = {"STATUS=saving jobs", "EXTEND_TIMEOUT_USEC=30000000", "WATCHDOG=1"}
    loading = {"STATUS=loading jobs", "EXTEND_TIMEOUT_USEC=30000000"}
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    monkeypatch.setenv("NOTIFY_SOCKET", "notify")
    with disk.mounted(), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("notify")
        systemd.settimeout(PATIENCE_S)
        job = DurableJob(daemon, tmp_path / "data", 1)
        job.run(1, lambda kv: advance(kv, 1))
        disk.order("stall")
        together(job.stop, let_it_save)
        job.start()
        hear(loading, {"READY=1"})
        assert (job.run(1, lambda kv: kv.pull("w"))[0] == weights(1)).all()


def test_a_dump_notices_that_the_job_was_used_meanwhile(ps, tmp_path, disk):
    fill(ps, {"w": weights(1)})
    disk.order("stall")
    stalled = {"LD_PRELOAD": str(disk.library), "ASAN_OPTIONS": "verify_asan_link_order=0"}
    with disk.mounted():
        env, folder = environment(ps) | stalled, tmp_path / "dump"
    with subprocess.Popen([GRADKV, "dump", folder], env=env, stderr=subprocess.PIPE) as dump:
        try:
            until(folder.exists)
            fill(ps, {"w": weights(2)})
        finally:
            disk.mend()
        assert b"was in use during the dump" in dump.communicate(timeout=PATIENCE_S)[1]
    assert (dump.returncode, folder.exists()) == (1, False)
