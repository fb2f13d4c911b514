"""Newcomers, readers and writers that meet another's work half done."""

import contextlib
import os
import random
import signal

import numpy as np
import pytest
from conftest import PATIENCE_S, Job, describe, in_threads, together, until, while_repeating
from durable import LARGE, DurableJob, filled
from mishaps import addresses, kill

import gradkv

# ---- Elastic membership


@pytest.mark.parametrize("member_leaves", [False, True], ids=["member stays", "member is lost"])
@pytest.mark.parametrize("history", ["checkpoint", "restore", "nothing"])
def test_a_newcomers_first_restore_gives_the_members_state(
    daemon, tmp_path, history, member_leaves
):
    job = DurableJob(daemon, tmp_path, 2)
    job.options["on_loss"] = "continue"
    if history == "restore":
        job.run(1, lambda kv: kv.checkpoint(b"7"))

    def admit():
        until(lambda: member.regroup() or member.size == 2)
        if member_leaves:
            member.abandon()

    member = job.open()
    member.restore()
    if history == "checkpoint":
        member.checkpoint(b"6")
        member.checkpoint(b"7")
    member.init("w", filled(0), optimizer="add")
    member.pushpull("w", filled(8))
    with together(job.open, admit)[0] as newcomer:
        try:
            assert newcomer.restore() == (None if history == "nothing" else b"7")
            assert (newcomer.init("w", filled(0), optimizer="add") == 8).all()
        finally:
            with contextlib.suppress(gradkv.AbortedError):
                member.close()


def test_a_newcomer_is_told_that_a_server_has_restarted(daemon, python):
    daemons = [daemon(), daemon()]
    job = Job(daemons)
    job.options |= {"on_loss": "continue", "timeout": "10m"}
    member = python("kv = gradkv.open(); print('open'); input()", job.environment())
    assert member.stdout.readline() == "open\n"
    member.send_signal(signal.SIGSTOP)
    os.waitpid(member.pid, os.WUNTRACED)
    kill(daemons[1])
    daemon(listen=daemons[1].address)
    with pytest.raises(gradkv.Error, match="restart"):
        job.open()


@pytest.mark.parametrize("kind", ["dense", "table"])
def test_deleting_a_key_that_only_a_lost_rank_has_pushed_ends_no_run(ps, kind):
    def declare(rank):
        kv = ps.open(rank, 2, on_loss="continue")
        kv.init("other", filled(0))
        return kv, kv.table("w", dim=1) if kind == "table" else kv.init("w", filled(0))

    (survivor, _), (lost, key) = in_threads(2, declare)
    with survivor, ps.observe() as observer:
        if kind == "table":
            key.push(range(100), filled(1, (100, 1)))
        else:
            lost.push("w", filled(1))
        until(lambda: any(wait.key == "w" for wait in describe(observer).waits))
        lost.abandon()
        with contextlib.suppress(gradkv.AbortedError):
            lost.close()
        until(lambda: describe(observer).ranks[1].state == "lost")
        survivor.delete("w")
        assert (survivor.pushpull("other", filled(3)) == 3).all()
        assert survivor.keys() == ["other"]


# ---- Readers


def test_a_waiting_pull_never_mixes_a_lost_writers_batch_with_its_successors(daemon, link):
    keys, length = [f"k{i}" for i in range(16)], 50_000

    def publish(kv, value, **how):
        return kv.set(keys, [filled(value, length)] * len(keys), **how)

    def start_writer(**options):
        kv = job.open(**options)
        kv.init(keys, [filled(0, length) for _ in keys])
        return kv

    server = daemon(threads=1)
    job, path = Job([server]), link(server)
    first = start_writer(servers=path)
    publish(first, 1)
    with job.observe() as reader:
        read = reader.pull(keys, newer_than=reader.stat(keys[0]).version, wait=False)
        reader.stat(keys[0])  # by whose answer the pulls have arrived
        path.up.hold_after(4 * length * len(keys) // 2)
        publish(first, 2, wait=False)
        until(path.up.is_held)
        path.close()
        with pytest.raises(gradkv.LostError):
            first.close()
        until(lambda: describe(reader).state == "failed")
        with start_writer() as second:
            for value in range(3, 3 + PATIENCE_S):
                publish(second, value)
                with contextlib.suppress(gradkv.PendingError, gradkv.DataError):
                    read.wait(1)
                if read.done():
                    break
        with contextlib.suppress(gradkv.DataError):
            assert len(np.unique(read.wait(0))) == 1


def test_an_observer_under_continue_accepts_no_torn_read(daemon, link):
    daemons = [daemon(threads=1), daemon(threads=1)]
    job, (first, second) = Job(daemons), [link(server) for server in daemons]
    job.options["on_loss"] = "continue"
    patience = {"stall_warning": 1, "stall_timeout": 1}
    with job.open(servers=addresses([first, second])) as kv, job.observe(**patience) as reader:
        kv.init("w", filled(1))
        share = sum(part.size for part in kv.stat("w").parts if part.server == first.address)
        sent_bytes = first.up.moved_bytes + 4 * share
        second.up.hold_after(1)
        kv.set("w", filled(2), wait=False)
        try:
            until(lambda: first.up.moved_bytes > sent_bytes)
            with contextlib.suppress(gradkv.DataError, gradkv.TimedOutError):
                assert np.unique(reader.pull("w")).tolist() == [1]
        finally:
            second.up.release()


@pytest.mark.parametrize("length", [2, 8, LARGE])
def test_a_reader_notices_that_a_key_has_another_shape(ps, length):
    ps.run(1, lambda kv: kv.init("w", filled(1, 4)))
    with ps.observe() as reader:
        reader.pull("w")
        ps.run(1, lambda kv: kv.init("w", filled(2, length)), if_exists="replace")
        assert np.array_equal(reader.pull("w"), filled(2, length))


@pytest.mark.parametrize("seed", range(3))
def test_what_an_observer_knew_of_a_key_never_decides_a_call(ps, seed):
    """Two take turns at random, and a dictionary says what each call must come to."""
    dice, held = random.Random(seed), {}
    ps.run(1, lambda kv: kv.init("other", filled(0)))
    with ps.observe() as first, ps.observe() as second:
        for turn in range(400):
            kv = dice.choice([first, second])
            values = {
                name: np.full(dice.choice([2, 40_000]), turn, dice.choice(["f4", "f4", "i8"]))
                for name in dice.sample("ab", dice.choice([1, 1, 2]))
            }
            names, tensors = list(values), list(values.values())
            absent = values.keys() - held.keys()
            unfit = any(
                (held[name].shape, held[name].dtype) != (values[name].shape, values[name].dtype)
                for name in values.keys() - absent
            )
            call = dice.choice(["set", "pull", "pull", "delete"])
            if call == "delete":
                with contextlib.suppress(gradkv.NotFoundError):
                    kv.delete(names[0])
                held.pop(names[0], None)
            elif unfit or (absent and call == "pull"):
                missing = [gradkv.NotFoundError] * bool(absent and call == "pull")
                with pytest.raises((*missing, *[gradkv.MismatchError] * unfit)):
                    getattr(kv, call)(names, tensors)
                held |= {name: values[name] for name in absent.intersection(kv.keys())}
            elif call == "set":
                kv.set(names, tensors)
                held |= values
            else:
                kv.pull(names, tensors)
                assert all(np.array_equal(values[name], held[name]) for name in names)


def test_a_rank_deletes_the_key_that_another_has_put_in_the_place_of_its_own(job):
    def worker(kv):
        kv.init("w", filled(1))
        kv.barrier()
        if kv.rank == 0:
            kv.delete("w")
            kv.set("w", filled(2))
        kv.barrier()
        if kv.rank == 1:
            kv.delete("w")
        kv.barrier()
        return kv.keys()

    assert job.run(2, worker) == [[], []]


# ---- Checkpoints


@pytest.mark.parametrize("verify", [False, True], ids=["listed", "verified"])
@pytest.mark.parametrize("late", [0, 1])
def test_a_checkpoint_that_is_being_pruned_is_not_called_damaged(
    daemon, tmp_path, link, late, verify
):
    job = DurableJob(daemon, tmp_path, 2)
    links = [link(server) for server in job.daemons]

    def take_checkpoints():
        links[late].up.delay_s = 0.005  # so that one server prunes before the other
        for _ in range(6):
            kv.checkpoint()

    def look():
        assert [c for c in observer.checkpoints(verify=verify) if c.damaged] == []

    with job.open(servers=addresses(links), keep_checkpoints=1) as kv:
        kv.set("w", filled(1, 1000))
        with job.observe() as observer:
            while_repeating(look, take_checkpoints)


def test_a_checkpoint_has_a_followers_configure_on_every_part(daemon, tmp_path, link):
    """Each connection is late in turn, since the checkpoint's own traffic flushes some of them."""
    job = DurableJob(daemon, tmp_path, 6, threads=1)
    links = [link(server) for server in job.daemons]

    def worker(rank):
        with job.open(rank, 2, **({"servers": addresses(links)} if rank else {})) as kv:
            kv.init("w", filled(0, 2 * LARGE), optimizer="sgd", lr=1)
            for lr, late in enumerate(links, 2):
                if rank == 1:
                    late.up.delay_s = 0.1
                    kv.configure("w", lr=lr)
                kv.checkpoint()
                if rank == 1:
                    late.up.delay_s = 0
                kv.restore()
                before = kv.pull("w")
                assert np.unique(kv.pushpull("w", filled(-1, 2 * LARGE)) - before).tolist() == [lr]

    in_threads(2, worker)
