"""Observers whose servers restart, or whose links are cut."""

import contextlib
import os
import threading

import numpy as np
import pytest
from conftest import Job, in_threads, until
from durable import RestartingJob

import gradkv


def filled(value, length=4):
    return np.full(length, value, np.float32)


def restart(job, observer, **flags):
    job.stop()
    until(lambda: is_cut_off(observer))
    job.start(**flags)


def fill(job, value, length=4):
    with job.open() as kv:
        kv.set("w", filled(value, length))


def is_cut_off(kv):
    try:
        kv.health()
    except gradkv.LostError:
        return True
    return False


@pytest.fixture
def kept(daemon, tmp_path):
    job = RestartingJob(daemon, tmp_path)
    fill(job, 1)
    return job


def test_whichever_call_comes_next_works(kept):
    with kept.open() as kv:
        kv.table("t", dim=4).set([7], filled(7))
    with kept.observe() as kv:
        t = kv.table("t")
        calls = [
            lambda: kv.pull("w").tolist() == [1] * 4,
            lambda: kv.pull("w", filled(0), wait=False).wait().tolist() == [1] * 4,
            lambda: [key.name for key in kv.stats()] == ["t", "w"],
            lambda: kv.stat("t").shape == (1, 4),
            lambda: [job.name for job in kv.jobs()] == [kept.name],
            lambda: [ids.tolist() for ids, _ in t.scan()] == [[7]],
            lambda: t.changes().ids.tolist() == [7],
            lambda: kv.checkpoints() == [],
            lambda: kv.checkpoint() or len(kv.checkpoints()) == 1,
            lambda: kv.set("w", filled(2)) or kv.pull("w")[0] == 2,
            lambda: kv.drop() or kv.jobs() == [],
        ]
        for number, call in enumerate(calls):
            restart(kept, kv)
            assert call(), number
            kv.health()


def test_calls_fail_until_every_server_is_back_and_nothing_leaks(kept):
    with kept.observe(connect_timeout=0.05) as kv:
        kept.stop()
        until(lambda: is_cut_off(kv))
        kept.start(0)
        descriptors = []
        for call in kv.jobs, kv.stats, lambda: kv.pull("w"), lambda: kv.set("w", filled(9)):
            with pytest.raises(gradkv.LostError, match=r"; and cannot reconnect: .*127\.0\.0\.1"):
                call()
            descriptors.append(len(os.listdir("/proc/self/fd")))
        assert descriptors[-1] <= descriptors[0]
        kept.start(1)
        assert kv.pull("w")[0] == 1
        kept.stop()
        until(lambda: is_cut_off(kv))  # which is no reason for the close to fail


@pytest.mark.parametrize("opened_first", [False, True])
def test_a_replaced_job_is_read_as_it_is_and_refuses_one_write(opened_first, daemon):
    job = RestartingJob(daemon)
    if not opened_first:
        fill(job, 1)
    with job.observe() as kv:
        fill(job, 1)
        assert kv.pull("w")[0] == 1
        for lanes, call in [
            (3, lambda: kv.set("w", filled(9, 300_000))),
            (1, lambda: kv.pull("w", newer_than=5)),
            (2, kv.drop),
        ]:
            restart(job, kv, threads=lanes)
            fill(job, lanes, 300_000)
            assert np.array_equal(kv.pull("w"), filled(lanes, 300_000))
            with pytest.raises(gradkv.DataError, match="lost or replaced while this observer"):
                call()
            assert kv.pull("w")[0] == lanes
            kv.set("w", filled(4, 300_000))


def test_a_series_of_writes_does_not_go_on_into_a_job_that_has_lost_its_start(daemon):
    job = RestartingJob(daemon)
    with job.observe() as kv:
        kv.set("first", filled(1))
        restart(job, kv)
        with pytest.raises(gradkv.DataError, match="lost or replaced"):
            kv.set("second", filled(2))
        assert kv.jobs() == []


def test_a_write_that_is_cut_off_fails_and_is_not_repeated(daemon, link):
    servers = [daemon(threads=1), daemon(threads=1)]
    way, direct = link(servers[1]), Job(servers)
    length = 1_000_000
    with direct.open() as kv:
        kv.set("w", filled(1, length))
    with direct.observe(servers=f"{servers[0]},{way}", timeout=0.5) as kv:
        kv.pull("w")
        way.up.hold_after(100_000)
        with pytest.raises(gradkv.LostError):
            kv.set("w", filled(2, length))
        way.cut()
        until(lambda: "interrupted" in (kv.jobs()[0].failure or ""))
        with pytest.raises(gradkv.DataError):
            kv.pull("w")
        assert set(kv.pull("w", allow_torn=True).tolist()) == {1, 2}
        kv.set("w", filled(3, length))
        assert np.array_equal(kv.pull("w"), filled(3, length))


def test_a_scan_does_not_span_a_reconnection(kept):
    with kept.observe() as kv:
        t = kv.table("t", dim=1)
        t.set(range(100), filled(0, 100))
        pages = t.scan(batch=10)
        next(pages)
        restart(kept, kv)
        with pytest.raises(gradkv.LostError, match="start it again"):
            next(pages)
        assert sum(len(ids) for ids, _ in t.scan(batch=10)) == 100


def test_the_latest_checkpoint_stays_the_one_that_was_opened(kept):
    with kept.observe() as kv:
        kv.checkpoint()
        with kept.observe(checkpoint="latest") as view:
            kv.set("w", filled(2))
            kv.checkpoint()
            restart(kept, view)
            until(lambda: is_cut_off(kv))
            assert (view.pull("w")[0], kv.pull("w")[0]) == (1, 2)


def test_a_checkpoint_that_has_gone_does_not_pass_for_one_without_the_key(kept):
    with kept.observe(keep_checkpoints=1) as kv:
        kv.checkpoint()
        with kept.observe(checkpoint="latest") as view:
            kv.checkpoint()
            restart(kept, view)
            with pytest.raises(gradkv.DataError, match="has no checkpoint"):
                view.pull("w")


@pytest.mark.parametrize("who", ["worker", "reconnect=false", "aborted"])
def test_some_stay_cut_off(who, kept):
    kv = kept.open() if who == "worker" else kept.observe(reconnect=who != "reconnect=false")
    restart(kept, kv)
    if who == "aborted":
        kv.abort()
    for call in lambda: kv.pull("w"), kv.close:
        with pytest.raises(gradkv.LostError):
            call()


def test_many_threads_share_a_connection_whose_link_is_cut_again_and_again(daemon, link):
    server = daemon(threads=2)
    way, job, enough = link(server), Job([server]), threading.Event()
    with job.open() as kv:
        kv.set("w", filled(5, 100_000))
    successes = [0] * 4
    with job.observe(servers=str(way)) as kv:
        reads = [
            lambda: kv.pull("w").sum() == 500_000,
            lambda: kv.pull("w", filled(0, 100_000), wait=False).wait().sum() == 500_000,
            lambda: kv.stat("w", summarize=True).summary.mean == 5,
            lambda: kv.health() or kv.jobs()[0].keys == 1,
        ]

        def read(index):
            while not enough.is_set():
                with contextlib.suppress(gradkv.LostError):
                    assert reads[index]()
                    successes[index] += 1

        def cut():
            try:
                for _ in range(15):
                    way.cut()
                    successes[:] = [0] * 4
                    until(lambda: min(successes) >= 3)
            finally:
                enough.set()

        in_threads(5, lambda index: read(index) if index < 4 else cut())
