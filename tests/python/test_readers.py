"""Asynchronous keys, staleness, observers and versioned reads."""

import os
import signal
import threading

import numpy as np
import pytest
from conftest import SPANS, Job, in_threads, together, until
from numpy.testing import assert_array_equal

import gradkv

COUNTER = {"optimizer": "add", "reduce": "sum", "consistency": "async"}


def ones(count=SPANS):
    return np.ones(count, np.float32)


def test_async_pushes_wait_for_nobody_and_each_counts_once(job):
    def worker(kv):
        w = kv.init("w", 0 * ones(), **COUNTER)
        if kv.rank == 0:
            for step in range(5):
                assert_array_equal(kv.pushpull("w", ones(), out=w), (step + 1) * ones())
        kv.barrier()
        for _ in range(10 * kv.rank):
            kv.push("w", ones())
        kv.barrier()
        assert_array_equal(kv.pull("w"), 35 * ones())
        assert kv.stat("w").version == 35

    job.run(3, worker)


def test_staleness_holds_back_a_rank_that_is_too_far_ahead(job):
    held = threading.Event()

    def worker(kv):
        w = kv.init("w", 0 * ones(), staleness=2, **COUNTER)
        if kv.rank == 0:
            kv.pushpull("w", ones(), out=w)
            kv.pushpull("w", ones(), out=w)
            request = kv.pushpull("w", ones(), out=w, wait=False)
            with pytest.raises(gradkv.PendingError):
                request.wait(0.2)
            held.set()
            assert_array_equal(request.wait(), 13 * ones())
        else:
            until(held.is_set)
            kv.push("w", 10 * ones())
        kv.barrier()

    job.run(2, worker)


def test_an_observer_reads_a_live_run_and_writes_only_between_runs(ps):
    with ps.open() as kv, ps.observe() as observer:
        assert (observer.rank, observer.size) == (-1, 0)
        kv.init("w", ones())
        kv.pushpull("w", 3 * ones())
        assert_array_equal(observer.pull("w"), 3 * ones())
        for write in lambda: observer.set("w", ones()), lambda: observer.delete("w"), observer.drop:
            with pytest.raises(gradkv.BusyError):
                write()
        for call in lambda: observer.push("w", ones()), observer.barrier:
            with pytest.raises(gradkv.UnsupportedError, match="observer"):
                call()
        kv.close()
        observer.set("w", 7 * ones())
    with ps.open() as kv:
        assert_array_equal(kv.pull("w"), 7 * ones())
    with ps.observe() as observer:
        observer.drop()
        assert ps.name not in [job.name for job in observer.jobs()]


@pytest.mark.parametrize("remedy", ["evict", "abort_run"])
def test_an_observer_sees_who_waits_for_whom_and_ends_it(ps, remedy):
    def part(index):
        if index < 2:
            error = gradkv.LostError if remedy == "evict" else gradkv.AbortedError
            with pytest.raises(error, match="too slow"), ps.open(index, 2, name=f"w{index}") as kv:
                kv.init("w", ones(3))
                if index == 0:
                    kv.pushpull("w", ones(3))
                until(kv.health)
            return

        def stuck():
            jobs = [j for j in observer.jobs() if (j.name, j.state) == (ps.name, "running")]
            return [(j, w) for j in jobs for w in j.waits if w.key == "w" and w.missing == [1]]

        with ps.observe() as observer:
            until(stuck)  # shards answer one by one, so this first report may be partly older
            job, wait = stuck()[0]
            assert (job.size, job.keys, job.bytes) == (2, 1, 12)
            assert [(r.name, r.pid) for r in job.ranks] == [(n, os.getpid()) for n in ("w0", "w1")]
            assert "rank 1" in wait.text
            observer.evict(1, "too slow") if remedy == "evict" else observer.abort_run("too slow")

    in_threads(3, part)


def test_newer_than_waits_for_the_next_version_and_can_be_cancelled(ps):
    with ps.open() as kv, ps.observe() as observer:
        kv.init("w", ones())
        request = observer.pull("w", newer_than=0, wait=False)
        with pytest.raises(gradkv.PendingError):
            request.wait(0.1)
        kv.push("w", 2 * ones())
        assert_array_equal(request.wait(), 2 * ones())
        assert request.version == 1
        assert_array_equal(observer.pull("w", newer_than=0), 2 * ones())

        request = observer.pull("w", newer_than=1, wait=False)
        request.cancel()
        with pytest.raises(gradkv.CancelledError):
            request.wait()
        assert_array_equal(observer.pull("w"), 2 * ones())


def test_a_worker_can_follow_what_another_publishes(job):
    def worker(kv):
        w = kv.init("w", 0 * ones())
        version = 0
        while version < 20:
            if kv.rank == 0:
                version += 1
                kv.set("w", version * ones())
            else:
                version = kv.pull("w", out=w, newer_than=version, wait=False).version
                assert w.min() == w.max() == version

    job.run(2, worker)


def test_an_observer_never_sees_a_mix_of_rounds(ps):
    ready, enough = threading.Event(), threading.Event()

    def train(kv):
        w = kv.init("w", 0 * ones(), optimizer="add", reduce="mean")
        ready.set()
        while not kv.allreduce("stop", np.array([enough.is_set()], np.int32))[0]:
            kv.pushpull("w", ones(), out=w)

    def watch():
        until(ready.is_set)
        try:
            with ps.observe() as observer:
                seen = set()
                while len(seen) < 20:
                    request = observer.pull("w", wait=False)
                    assert request.wait().min() == request.wait().max() == request.version
                    seen.add(request.version)
        finally:
            enough.set()

    together(lambda: ps.run(2, train), watch)


def test_50_observers_each_read_200_published_keys_at_one_version(daemon):
    job, keys = Job([daemon(threads=1), daemon(threads=2)]), list(range(200))
    readers, finished = 50, []

    def publish(version):
        kv.set(keys, [np.full(16, version, np.float32)] * len(keys))

    def part(index):
        if index == readers:
            version = 0
            while len(finished) < readers:
                version += 1
                publish(version)
            return
        try:
            with job.observe() as observer:
                out, version = np.empty((len(keys), 16), np.float32), 0
                for _ in range(3):
                    request = observer.pull(keys, list(out), newer_than=version, wait=False)
                    assert request.version > version
                    version = request.version
                    assert set(request.versions) == set(out.flat) == {version}
        finally:
            finished.append(index)

    with job.open() as kv:
        kv.init(keys, [np.zeros(16, np.float32) for _ in keys])
        in_threads(readers + 1, part)


def test_a_frozen_reader_does_not_hold_up_the_publisher(ps, python):
    with ps.open() as kv:
        big = kv.init("big", ones(8_000_000))
        reader = python(
            """
            with gradkv.open() as kv:
                request = kv.pull("big", newer_than=0, wait=False)
                kv.stat("big")
                print("asked")
                os.kill(os.getpid(), signal.SIGSTOP)
                print(request.wait().min() == request.wait().max() == request.version)
            """,
            ps.environment(role="observer", timeout=60),
        )
        assert reader.stdout.readline() == "asked\n"
        os.waitpid(reader.pid, os.WUNTRACED)
        for version in range(1, 6):
            big[:] = version
            kv.set("big", big, wait=False).wait(8)
        reader.send_signal(signal.SIGCONT)
        assert reader.stdout.read() == "True\n"
