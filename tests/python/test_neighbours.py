"""What is large, slow, numerous or stalled costs no more than it must, and ends no other run."""

import contextlib
import os
import threading
import time

import numpy as np
import pytest
from conftest import PATIENCE_S, Job, until, while_repeating
from durable import LARGE, DurableJob, filled
from mishaps import addresses, frozen

import gradkv

# ---- Large, slow and numerous

NEIGHBOUR = """
import select
with gradkv.open() as kv:
    w = kv.init("w", np.zeros(4))
    print("open")
    while not select.select([sys.stdin], [], [], 0.01)[0]:
        kv.pushpull("w", w)
print("alive")
"""


@pytest.mark.parametrize("call", ["push", "set", "pull"])
def test_a_huge_operation_on_rows_does_not_silence_the_lane(daemon, python, call):
    server = daemon(threads=1)
    neighbour = python(NEIGHBOUR, Job([server]).environment(timeout=0.5))
    assert neighbour.stdout.readline() == "open\n"
    count, dim = (1 << 20, 96) if call == "pull" else (3 << 20, 1)
    ids = np.random.default_rng(0).integers(0, 2**63, count)
    with Job([server]).open(timeout="10m") as kv:
        table = kv.table("t", dim=dim, optimizer="adam")
        if call == "pull":
            table.pull(ids)
        else:
            getattr(table, call)(ids, filled(1, (count, dim)))
            assert len(table) == count
    assert neighbour.communicate("\n", PATIENCE_S)[0] == "alive\n"


def test_a_worker_that_sorts_millions_of_ids_is_not_silent(daemon):
    ids = np.random.default_rng(0).integers(0, 1 << 17, 1 << 23)
    with Job([daemon()]).open(timeout=0.5) as kv:
        table = kv.table("t", dim=1, init="zeros", optimizer="add")
        table.push(ids, filled(1, (len(ids), 1)))
        assert np.array_equal(table.pull(np.arange(1 << 17))[:, 0], np.bincount(ids))


def test_a_slow_reader_of_a_busy_job_receives_the_model_once(daemon, link):
    keys, length = [f"k{i}" for i in range(100)], 5000
    daemons = [daemon(threads=2), daemon(threads=2)]
    job, links = Job(daemons), [link(server) for server in daemons]
    for path in links:
        path.down.bytes_per_s = 2e6

    def read():
        with job.observe(servers=addresses(links)) as reader:
            for _ in range(6):
                before = reader.bytes_received
                assert len(np.unique(reader.pull(keys))) == 1
                assert (reader.bytes_received - before) / (4 * length * len(keys)) < 1.3

    with job.open() as kv:
        kv.init(keys, [filled(0, length) for _ in keys], optimizer="add")
        while_repeating(lambda: kv.pushpull(keys, [filled(1, length) for _ in keys]), read)


COLLECTIVES = {
    "checkpoint": lambda kv: kv.checkpoint(b"state"),
    "gather": lambda kv: kv.gather("g", filled(kv.rank, 4)),
    "allgather": lambda kv: kv.allgather("g", filled(kv.rank, 4)),
}


@pytest.mark.parametrize("call", COLLECTIVES)
def test_what_a_rank_sends_does_not_grow_with_the_ranks(daemon, tmp_path, call):
    def worker(kv):
        kv.init("w", filled(0, 4))
        kv.barrier()
        before = kv.bytes_sent
        COLLECTIVES[call](kv)
        return kv.bytes_sent - before

    def sent_bytes(size):
        job = DurableJob(daemon, tmp_path / str(size), 1, threads=1)
        return job.run(size, worker, timeout="10m")  # which keeps heartbeats out of the count

    few, many = sent_bytes(4), sent_bytes(48)
    assert max(many[1:]) <= 1.25 * max(few[1:])
    assert many[0] <= 1.25 * few[0] + 8 * len(many)  # it stores the list of the replica sets


# ---- A pause of everything

PAUSED = """
print("loaded")
input()  # so that no rank waits for another to start
with gradkv.open() as kv:
    w = kv.init("w", np.zeros(4), optimizer="add", reduce="sum")
    round = kv.pushpull("w", np.ones(4), out=w, wait=False) if kv.rank == 0 else None
    kv.barrier()
    print("ready")
    input()
    round.wait() if round else kv.pushpull("w", np.ones(4), out=w)
    print(kv.pushpull("w", np.ones(4))[0])
"""


def test_a_pause_of_every_process_is_nobodys_silence_or_stall(daemon, python):
    server, limits = daemon(), {"timeout": 1.5, "stall_warning": 2, "stall_timeout": 2}
    runs = (Job([server]), "fail"), (Job([server]), "continue"), (Job(), "fail")
    ranks = [
        python(PAUSED, job.environment(rank=rank, size=2, on_loss=on_loss, **limits))
        for job, on_loss in runs
        for rank in range(2)
    ]

    def expect(line):
        assert [rank.stdout.readline() for rank in ranks] == [line] * len(ranks)

    def release():
        for rank in ranks:
            print(file=rank.stdin, flush=True)

    expect("loaded\n")
    release()
    expect("ready\n")
    with frozen(server, *ranks):
        time.sleep(2.5)
    release()
    assert [rank.stdout.read() for rank in ranks] == ["4.0\n"] * len(ranks)


# ---- Stalled disks

STALLED = """
import logging
logging.basicConfig(stream=sys.stdout, format="%(levelname)s %(message)s")
kv = gradkv.open(stall_warning=0.2, stall_timeout=1)
kv.set("w", np.ones(1000))
print("open")
input()
try:
    kv.checkpoint(wait=os.environ["CALL"] == "checkpoint")
    kv.close()
except gradkv.Error as error:
    print(type(error).__name__, error)
try:
    kv.close()
except gradkv.TimedOutError:
    pass
print("closed")
"""


@pytest.mark.parametrize("call", ["checkpoint", "close"])
@pytest.mark.parametrize("servers", [1, 0], ids=["ps", "allreduce"])
def test_a_wait_for_a_stalled_disk_warns_and_then_ends(
    daemon, tmp_path, disk, python, servers, call
):
    with disk.mounted():
        job = DurableJob(daemon, tmp_path / "data", servers)
        worker = python(STALLED, job.environment() | {"CALL": call})
    assert worker.stdout.readline() == "open\n"
    disk.stall("fsync", job.root)
    lines = worker.communicate("\n", PATIENCE_S)[0].replace(str(tmp_path), "").splitlines()
    assert any(line.startswith("WARNING") and "disk" in line for line in lines), lines
    assert any(line.startswith("TimedOutError") and "disk" in line for line in lines), lines
    assert lines[-1] == "closed"


@contextlib.contextmanager
def while_stalled(disk, call):
    """The block runs while `call` waits for the disk. The call must succeed afterwards."""
    errors = []

    def run():
        try:
            call()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        until(disk.has_struck)
        yield
        assert thread.is_alive()
    finally:
        disk.mend()
        thread.join(PATIENCE_S)
    assert not errors and not thread.is_alive()


def store_and_checkpoint(kv):
    kv.set("w", np.random.default_rng(0).random(LARGE, np.float32))
    kv.checkpoint(b"state")


@pytest.mark.parametrize("whose", ["its own", "another"])
def test_a_stalled_verification_delays_no_checkpoint(daemon, tmp_path, disk, whose):
    def verify():
        with job.observe() as kv:
            assert not any(one.damaged for one in kv.checkpoints(verify=True))

    with disk.mounted():
        job = DurableJob(daemon, tmp_path / "data", 1, threads=1)
    job.run(1, store_and_checkpoint)
    disk.stall("bulk-read", job.generations()[0])
    with while_stalled(disk, verify):
        (job if whose == "its own" else Job(job.daemons)).run(1, store_and_checkpoint)


def test_a_stalled_checkpoint_delays_no_other_jobs(daemon, tmp_path, disk):
    with disk.mounted():
        job = DurableJob(daemon, tmp_path / "data", 1, threads=1)
    threads = f"/proc/{job.daemons[0].pid}/task"
    at_rest = len(os.listdir(threads))
    job.run(1, store_and_checkpoint)
    disk.stall("fsync", f"{job.files(job.generations()[0])[0].parents[1]}/")
    with while_stalled(disk, lambda: job.run(1, store_and_checkpoint)):
        other = Job(job.daemons)
        other.run(1, store_and_checkpoint)
        assert other.run(1, gradkv.Store.restore) == [b"state"]
        until(lambda: len(os.listdir(threads)) == at_rest)
