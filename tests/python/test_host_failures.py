"""Ranks that share a host err, stall, die or freeze, and the error names the rank."""

import contextlib
import itertools
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from conftest import describe, until
from hosts import (
    INTERLEAVED,
    LARGE,
    LENGTH,
    MODES,
    Job,
    assert_same,
    data,
    named_ranks,
    total,
    uneven_job,
    zeros,
)

import gradkv

MISTAKES = {
    "a longer tensor": lambda kv: kv.allreduce("x", zeros(LENGTH + 1)),
    "a tiny tensor": lambda kv: kv.allreduce("x", zeros(3)),
    "another dtype": lambda kv: kv.allreduce("x", np.zeros(LENGTH, np.int32)),
    "another reduction": lambda kv: kv.allreduce("x", zeros(), reduce="max"),
    "a broadcast": lambda kv: kv.broadcast("x", zeros()),
}


@pytest.mark.parametrize("mode", MODES)
def test_collectives_that_differ_are_an_error_for_all(network, mode):
    cases = [([2], mistake) for mistake in MISTAKES] + [([1, 3], "a longer tensor")]
    for culprits, mistake in cases:
        job = Job(network, mode, INTERLEAVED)

        def worker(kv, culprits=culprits, mistake=mistake, job=job):
            job.meet()
            if kv.rank in culprits:
                MISTAKES[mistake](kv)
            else:
                kv.allreduce("x", zeros())

        for error in job.errors(worker):
            assert isinstance(error, gradkv.MismatchError), (mistake, error)
            assert "'x'" in str(error)
            assert named_ranks(error) & set(culprits), (mistake, error)


@pytest.mark.parametrize("early", [0, 2])
@pytest.mark.parametrize("mode", MODES)
def test_a_rank_that_closes_early_is_named(network, mode, early):
    job = Job(network, mode, INTERLEAVED)

    def program(rank):
        with contextlib.suppress(gradkv.LostError), job.open(rank) as kv:
            kv.pushpull("w", kv.init("w", zeros()))
            if rank != early:
                with pytest.raises(gradkv.LostError, match="should call drain") as caught:
                    kv.pushpull("w", zeros())
                assert named_ranks(caught.value) == {early}

    job.each(program)


def missing(observer):
    """The ranks that `gradkv status` would show the job to wait for."""
    return {rank for wait in describe(observer).waits for rank in wait.missing}


@pytest.mark.parametrize("mode", MODES)
def test_a_stall_names_the_late_rank_and_not_its_host(network, mode, caplog):
    job = uneven_job(network, mode)

    def worker(kv):
        kv.init(["3", "1"], [zeros(), zeros()])
        for late, call in (3, kv.pushpull), (1, kv.pushpull), (0, kv.allreduce):
            key = str(late)

            def is_named(late=late, key=key):
                lines = [line for line in caplog.messages if f"'{key}'" in line]
                return {late} in map(named_ranks, lines)

            if kv.rank == late:
                if job.mode == "ps" or (job.mode == "hybrid" and call != kv.allreduce):
                    with job.observe() as reader:
                        until(lambda late=late: missing(reader) == {late})
                job.meet()
            request = call(key, data(kv.rank, LENGTH), wait=False)
            if kv.rank != late:
                until(is_named)
                job.meet()
            assert_same(request.wait(), total(range(kv.size), LENGTH))

    job.run(worker, stall_warning=0.1)


def test_a_stall_that_ends_the_run_names_the_late_rank(network):
    def start(mode, late):
        job = Job(network, mode, INTERLEAVED)

        def worker(kv):
            job.meet()
            if kv.rank == late:
                until(kv.health)
            kv.allreduce("x", zeros())

        return job.start(lambda rank: job.error_of(rank, worker, stall_timeout=2))

    with contextlib.ExitStack() as stack:
        cases = list(itertools.product(MODES, [0, 2]))
        runs = [stack.enter_context(start(*case)) for case in cases]
        for (mode, late), run in zip(cases, runs, strict=True):
            for error in run.results(but=late):
                assert isinstance(error, gradkv.TimedOutError), (mode, error)
                assert named_ranks(str(error).partition("'x'")[2]) == {late}, (mode, error)


def holdings(pid="self"):
    """A process's counts of descriptors, threads and shared rings."""
    rings = Path(f"/proc/{pid}/maps").read_text().count("memfd:gradkv")
    return len(os.listdir(f"/proc/{pid}/fd")), len(os.listdir(f"/proc/{pid}/task")), rings


def start_losing(job, victim, mishap, midway):
    """Each survivor returns its error, once it has given back all that it held."""

    def worker(kv):
        w = kv.init("w", zeros(LARGE))
        kv.pushpull("w", w)
        job.meet()
        if kv.rank == victim:
            if midway:
                before, request = kv.bytes_sent, kv.pushpull("w", w, wait=False)
                while kv.bytes_sent - before < w.nbytes / 8 and not request.done():
                    os.sched_yield()
            os.kill(os.getpid(), mishap)
        for _ in range(2):
            kv.pushpull("w", w)

    def program(rank):
        before = holdings()
        error = job.error_of(rank, worker, timeout=2)
        until(lambda: holdings() == before)
        return error

    return job.start(program)


@pytest.mark.parametrize("mishap", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "freezes"])
@pytest.mark.parametrize("mode", MODES)
def test_a_lost_rank_is_named_and_nothing_is_left(network, mode, mishap):
    server = network.start_server(4)
    before = holdings(server.process.pid)
    cases = list(itertools.product(INTERLEAVED[0], [False, True]))
    with contextlib.ExitStack() as stack:
        runs = []
        for victim, midway in cases:
            job = Job(network, mode, INTERLEAVED, [server])
            runs.append(stack.enter_context(start_losing(job, victim, mishap, midway)))
        for (victim, midway), run in zip(cases, runs, strict=True):
            for error in run.results(but=victim):
                assert isinstance(error, gradkv.LostError), (victim, midway, error)
                assert victim in named_ranks(error), (victim, midway, error)
    until(lambda: holdings(server.process.pid) == before)


def test_under_continue_a_rank_outlives_its_sibling(network):
    job = Job(network, "ps", INTERLEAVED, on_loss="continue")

    def program(rank):
        with job.open(rank) as kv:
            kv.init("w", zeros())
            assert_same(kv.pushpull("w", data(rank, LENGTH)), total(range(4), LENGTH))
            job.meet()
            if rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            assert_same(kv.pushpull("w", data(rank, LENGTH)), total([1, 2, 3], LENGTH))

    with job.start(program) as ranks:
        ranks.results(but=0)
