"""A daemon keeps to --max-memory, gives memory back, and serves its jobs when it is full."""

import contextlib
import itertools
import math
import os
import re
import select
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from cli_support import cli
from conftest import BIN, PATIENCE_S, Job, until
from durable import DurableJob, filled

import gradkv

pytestmark = pytest.mark.usefixtures("in_own_folder")

MIB = 1 << 18  # in f32 elements
DIM = 256  # so that a row takes 1 KiB
ROOM_MIB = 16  # for buffers in flight, which the limit does not count
SANITIZED = "asan" in os.environ.get("LD_PRELOAD", "")


@pytest.fixture
def durable(daemon, tmp_path):
    """durable(**flags) is a job on one daemon, of one lane."""
    return lambda **flags: DurableJob(daemon, tmp_path / "data", 1, threads=1, **flags)


def read_mib(status, figure):
    """A figure of /proc/PID/status, or 0 once the process has ended."""
    found = re.search(rf"{figure}:\s*(\d+) kB", status.read_text())
    return int(found[1]) / 1024 if found else 0


class Gauge:
    """A daemon's resident memory, beyond what it had when this was made."""

    def __init__(self, server):
        self._status = Path(f"/proc/{server.pid}/status")
        self.idle_mib = read_mib(self._status, "VmRSS")

    def is_below(self, mib):
        return SANITIZED or read_mib(self._status, "VmRSS") - self.idle_mib < mib

    def assert_peak_below(self, mib, idle=None):
        peak_mib = read_mib(self._status, "VmHWM") - (idle or self).idle_mib
        assert SANITIZED or peak_mib < mib


def noise(shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def grow(kv, kind, mib):
    """Stores about that much under the name of its kind, and trains it."""
    if kind == "dense":
        for i in range(mib // 3):
            kv.init(f"dense{i}", noise(MIB, i), optimizer="adam")
            kv.pushpull(f"dense{i}", noise(MIB))
    else:
        table = kv.table("table", dim=DIM, init="zeros", optimizer="add")
        for i in range(mib):
            table.push(range(1024 * i, 1024 * (i + 1)), noise((1024, DIM), i))
        table.pull([])


def sample(kv, kind):
    return (kv.pull("dense0") if kind == "dense" else kv.table("table").pull(range(99))).tobytes()


class Neighbour(contextlib.ExitStack):
    """Another job, which takes all the memory that it can."""

    def __init__(self, job):
        super().__init__()
        self.job, self._names = Job(job.daemons), itertools.count()
        self._kv = self.enter_context(self.job.open())

    def fill_up(self, lengths=(MIB, 10_000, 100, 1)):
        for length in lengths:
            with pytest.raises(gradkv.OutOfMemoryError):
                for _ in range(10_000):
                    self._kv.set(next(self._names), filled(0, length))


# ---- Restoring


@pytest.mark.parametrize("kind", ["dense", "table"])
def test_a_restore_that_does_not_fit_changes_nothing(durable, kind):
    job = durable(max_memory="48M")
    with job.open() as kv:
        grow(kv, kind, 18)
        expected, large = sample(kv, kind), kv.keys()
        kv.init("w", filled(0, 10), optimizer="add")
        kv.checkpoint(b"1")
        kv.delete(large)
        kv.pushpull("w", filled(5, 10))
        with Neighbour(job) as neighbour:
            neighbour.fill_up([MIB])
            with pytest.raises(gradkv.OutOfMemoryError):
                kv.restore()
            assert kv.keys() == ["w"]
            assert (kv.pushpull("w", filled(1, 10)) == 6).all()
        cli("drop", "--force", neighbour.job.name, job=job)
        assert kv.restore() == b"1"
        assert sample(kv, kind) == expected


@pytest.mark.parametrize("kind", ["dense", "table"])
def test_a_job_that_fills_most_of_the_limit_is_restored_within_it(durable, kind):
    job = durable(max_memory="128M")
    gauge = Gauge(job.daemons[0])
    with job.open() as kv:
        grow(kv, kind, 90)
        expected = sample(kv, kind)
        kv.checkpoint(b"1")
        grow(kv, kind, 90)
        gauge.assert_peak_below(128 + ROOM_MIB)
        assert kv.restore() == b"1"
        assert sample(kv, kind) == expected
    gauge.assert_peak_below(128 + ROOM_MIB)


@pytest.mark.parametrize("kind", ["dense", "table"])
def test_a_save_is_loaded_by_more_threads_within_the_limit(durable, daemon, kind):
    job = durable(max_memory="128M")
    expected = job.run(1, lambda kv: (grow(kv, kind, 90), sample(kv, kind))[1])
    job.stop()
    job.start(threads=8, max_memory="128M")
    Gauge(job.daemons[0]).assert_peak_below(128 + ROOM_MIB, idle=Gauge(daemon(threads=8)))
    assert job.run(1, lambda kv: sample(kv, kind)) == expected


def test_a_save_that_more_threads_would_inflate_is_loaded_or_refused_within_the_limit(
    durable, daemon
):
    job = durable(max_memory="32M")
    with job.open() as kv:
        for i in range(300):
            kv.table(f"t{i}", dim=16).set(range(500), noise((500, 16)))
    job.stop()
    idle, peak_mib = Gauge(daemon(threads=64)), 0
    flags = "--listen=127.0.0.1:0", "--threads=64", "--max-memory=32M", "--data-dir"
    command = [BIN / "gradkvd", *flags, job.root / "rank-0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as loader:
        try:
            status = Path(f"/proc/{loader.pid}/status")

            def has_started_or_ended():
                nonlocal peak_mib
                is_over = select.select([loader.stdout], [], [], 0)[0]
                peak_mib = max(peak_mib, read_mib(status, "VmHWM"))
                return is_over

            until(has_started_or_ended)
        finally:
            loader.terminate()
    assert SANITIZED or peak_mib - idle.idle_mib < 32 + ROOM_MIB
    job.start(threads=1)
    assert job.run(1, lambda kv: len(kv.table("t299"))) == [500]


# ---- Reading a checkpoint


def read_by_observer(job):
    with job.observe(checkpoint="latest") as kv:
        dense = {key: kv.pull(key) for key in kv.keys("dense*")}
        assert sum(len(ids) for ids, _ in kv.table("table").scan()) == len(kv.table("table"))
        return dense["dense0"], kv.table("table").pull(range(1024))


def read_by_export(job):
    cli("export", "-o", "checkpoint=latest", "e.safetensors", job=job)
    tensors = safetensors.numpy.load_file("e.safetensors")
    return tensors["dense0"], tensors["table.rows"][:1024]


def read_by_dump(job):
    cli("dump", "--checkpoint", "latest", "d", job=job)
    values = safetensors.numpy.load_file("d/values.safetensors")
    ids = safetensors.numpy.load_file("d/ids.safetensors")["table"]
    return values["dense0"], values["table"][ids.argsort()[:1024]]


READERS = [read_by_observer, read_by_export, read_by_dump]


def grow_and_checkpoint(kv, mib):
    """Returns what the readers are to find."""
    grow(kv, "dense", mib // 2)
    grow(kv, "table", mib // 2)
    kv.checkpoint(b"1")
    return kv.pull("dense0"), noise((1024, DIM))


def same(found, expected):
    return all(map(np.array_equal, found, expected))


@pytest.mark.parametrize("read", READERS)
def test_reading_a_checkpoint_takes_a_few_mib(durable, read):
    job = durable()
    with job.open() as kv:
        kv.set("dense of one piece", noise(32 * MIB))
        expected = grow_and_checkpoint(kv, 64)
    job.kill()
    job.start(threads=1)
    gauge = Gauge(job.daemons[0])
    assert same(read(job), expected)
    gauge.assert_peak_below(ROOM_MIB)


@pytest.mark.parametrize("read", READERS)
def test_a_live_jobs_checkpoint_is_read_on_a_full_daemon(durable, read):
    job = durable(max_memory="32M")
    with job.open() as kv, Neighbour(job) as neighbour:
        expected = grow_and_checkpoint(kv, 18)
        kv.pushpull("dense0", noise(MIB))
        neighbour.fill_up()
        assert same(read(job), expected)
        kv.pushpull("dense0", noise(MIB))


def test_a_reader_of_a_checkpoint_is_not_charged_to_the_run(durable):
    job = durable(max_job_memory="50M")
    with job.open() as kv:
        grow(kv, "table", 20)
        kv.checkpoint()
        with job.observe(checkpoint="latest") as reader:
            assert len(reader.table("table")) == 20 * 1024
            grow(kv, "table", 36)
            assert len(kv.table("table")) == 36 * 1024


def test_a_reader_goes_on_after_its_checkpoint_has_been_pruned(durable):
    job = durable()
    with job.open(keep_checkpoints=1) as kv:
        expected = grow_and_checkpoint(kv, 12)
        (pruned,) = job.generations()
        with job.observe(checkpoint="latest") as reader:
            grow_and_checkpoint(kv, 12)
            until(lambda: pruned not in [one.id for one in kv.checkpoints()])
            assert same((reader.pull("dense0"), reader.table("table").pull(range(1024))), expected)
    until(lambda: pruned not in job.generations())


# ---- A full daemon


@pytest.mark.parametrize("size", [1, 3])
def test_a_dense_job_is_served_on_a_daemon_that_a_neighbour_has_filled(durable, size):
    def step(kv, expected):
        assert (kv.pushpull("w", filled(1, 1000)) == expected).all()

    def take_turns(kv, *actions):
        kv.init("w", filled(0, 1000), optimizer="add", reduce="mean")
        for action in actions:
            if kv.rank == 0:
                neighbour.fill_up()
            action(kv)

    def restore(kv):
        assert kv.restore() == b"state"

    job = durable(max_memory="16M")
    actions = (
        lambda kv: step(kv, 1),
        lambda kv: kv.barrier(),
        lambda kv: kv.checkpoint(b"state"),
        lambda kv: step(kv, 2),
        restore,
        lambda kv: step(kv, 2),
    )
    with Neighbour(job) as neighbour:
        job.run(size, lambda kv: take_turns(kv, *actions))
        neighbour.fill_up()
        job.run(size, lambda kv: take_turns(kv, restore, lambda kv: step(kv, 2)))
        neighbour.fill_up()
        with job.observe() as kv:
            assert (kv.pull("w") == 2).all()
        for folder, flags, value in ("job", [], 2), ("checkpoint", ["--checkpoint=latest"], 1):
            cli("dump", *flags, folder, job=job)
            assert (safetensors.numpy.load_file(f"{folder}/values.safetensors")["w"] == value).all()


def test_small_keys_stay_within_the_limit(daemon):
    server = daemon(threads=1, max_memory="32M")
    gauge, batch = Gauge(server), 500
    with Job([server]).open() as kv, pytest.raises(gradkv.OutOfMemoryError):
        for first in range(0, 1_000_000, batch):
            keys = range(first, first + batch)
            kv.init(keys, list(filled(0, (batch, 4))), optimizer="adam")
            kv.pushpull(keys, list(filled(1, (batch, 4))))
    gauge.assert_peak_below(32 + 8)


def test_pulls_that_nobody_reads_stay_within_the_limit(daemon, link):
    server = daemon(threads=1, max_memory="64M")
    job, gauge, length = Job([server]), Gauge(server), 24 * MIB
    paths, reads = [link(server) for _ in range(8)], []
    with job.open() as kv, contextlib.ExitStack() as readers:
        kv.init("w", filled(0, length), optimizer="add")
        for path in paths:
            reader = readers.enter_context(job.observe(servers=path, timeout="10m"))
            readers.callback(path.close)
            path.down.hold_after(100_000)
            reads.append(reader.pull("w", wait=False))
            until(lambda path=path: path.down.is_held() or reads[-1].done())
            assert (kv.pushpull("w", filled(1, length)) == len(reads)).all()
        gauge.assert_peak_below(64 + ROOM_MIB + 3 * len(paths))
        for path in paths:
            path.down.release()
        for read in reads:
            with contextlib.suppress(gradkv.OutOfMemoryError, gradkv.LostError):
                assert read.wait(PATIENCE_S).min() == read.wait().max()
        with contextlib.suppress(gradkv.LostError):
            readers.close()


# ---- Giving memory back


@pytest.mark.parametrize("kind", ["dense", "table"])
@pytest.mark.parametrize("how", ["drop", "delete"])
def test_memory_that_a_job_gives_up_goes_back_to_the_system(daemon, kind, how):
    server = daemon(threads=1)
    job, gauge = Job([server]), Gauge(server)
    with job.open() as kv:
        grow(kv, kind, 96)
        assert SANITIZED or not gauge.is_below(64)
        if kind == "table":
            # This only saves time. The daemon looks at its usage once a second, and what came and
            # went between two looks waits for a sweep that is half a minute away.
            time.sleep(1.2)
        if how == "delete":
            kv.delete(kv.keys())
            until(lambda: gauge.is_below(32))
    if how == "drop":
        cli("drop", "--force", job.name, job=job)
        until(lambda: gauge.is_below(32))


# ---- Tables

BATCH = 500


def push_new_rows(table, first, end):
    for start in range(first, end, BATCH):
        table.push(range(start, start + BATCH), filled(1, (BATCH, DIM)))
        table.pull([])


@pytest.mark.parametrize("max_rows", [2000, 8000])
@pytest.mark.parametrize("order", ["no checkpoint", "init first", "restore first"])
def test_max_rows_is_a_remedy_for_a_table_that_has_filled_the_memory(durable, order, max_rows):
    job, options = durable(max_memory="16M"), {"dim": DIM, "init": "zeros", "optimizer": "add"}
    checkpointed = 0 if order == "no checkpoint" else 4000
    with pytest.raises(gradkv.OutOfMemoryError, match="max_rows"), job.open() as kv:
        table = kv.table("t", **options)
        push_new_rows(table, 0, checkpointed)
        if checkpointed:
            kv.checkpoint()
        push_new_rows(table, checkpointed, 40_000)

    with job.open() as kv:
        if order == "restore first":
            kv.restore()
        table = kv.table("t", max_rows=max_rows, **options)
        if order == "init first":
            kv.restore()
        table.push([], filled(0, (0, DIM)))
        assert len(table) == min(max_rows, checkpointed or max_rows)
        assert not checkpointed or all((rows == 1).all() for _, rows in table.scan())
        push_new_rows(table, 100_000, 125_000)
        assert len(table) == max_rows


@pytest.mark.parametrize("vocabulary", [1, 36, 1000, 50_000])
def test_a_vocabulary_is_not_evicted_if_max_rows_leaves_room_for_uneven_lanes(ps, vocabulary):
    lanes = 6
    max_rows = math.ceil(vocabulary + 5 * math.sqrt(vocabulary * lanes) + 5 * lanes)
    with ps.open() as kv:
        for seed in range(10):
            ids = np.random.default_rng(seed).integers(0, 2**63, vocabulary)
            table = kv.table(f"t{seed}", dim=1, max_rows=max_rows)
            table.push(ids, filled(1, (vocabulary, 1)))
            assert (len(table), len(kv.stat(table.name).parts)) == (vocabulary, lanes)
        kv.delete(kv.keys())
