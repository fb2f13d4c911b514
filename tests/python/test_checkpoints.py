"""Checkpoint, restore and rollback, and what a daemon keeps from a stop to its next start."""

import contextlib
import os

import numpy as np
import pytest
from durable import LARGE, DurableJob, bits, flip_bit, take_steps, train, unbroken

import gradkv


@pytest.fixture(params=[2, 0], ids=["ps", "allreduce"])
def job(request, daemon, tmp_path):
    return DurableJob(daemon, tmp_path, request.param)


@pytest.fixture
def ps(daemon, tmp_path):
    return DurableJob(daemon, tmp_path, 2)


def fail_after(job, work):
    def worker(kv):
        work(kv)
        kv.barrier()
        kv.abort("the test says so")

    with contextlib.suppress(gradkv.AbortedError):
        job.run(2, worker)


def count_to(kv, last, **checkpoint_options):
    """Adds 1 to every element and takes a checkpoint, until they are all `last`."""
    value = kv.init("w", np.zeros(LARGE, np.float32), optimizer="add", reduce="max")
    for number in range(int(value[0]) + 1, last + 1):
        kv.push("w", np.ones(LARGE, np.float32))
        kv.checkpoint(bytes([number]), **checkpoint_options)


# ---- Checkpoint and restore


def test_restore_rewinds_a_live_run_to_the_very_bits(job):
    def worker(kv):
        at_checkpoint = train(kv, 4, checkpoint_at=[4])
        take_steps(kv, 6)
        kv.configure("adam", lr=1)
        assert kv.restore() == b"step 4"
        assert bits(kv) == at_checkpoint
        return take_steps(kv, 7)

    assert job.run(2, worker) == unbroken(7)


def test_a_failed_run_is_rolled_back_and_says_how_far(job, caplog):
    fail_after(job, lambda kv: train(kv, 6, checkpoint_at=[1, 4]))
    assert job.run(2, bits) == unbroken(4)
    lost = "2 rounds" if job.mode == "ps" else "whatever came after it"
    assert f"goes back to checkpoint {job.generations()[0]}, of " in caplog.text
    assert f"and discards {lost}" in caplog.text
    assert job.run(2, lambda kv: train(kv, 7)) == unbroken(7)


def test_a_clean_end_is_not_rolled_back(ps, caplog):
    ps.run(2, lambda kv: train(kv, 4, checkpoint_at=[1]))
    assert ps.run(2, bits) == unbroken(4)
    assert "goes back" not in caplog.text


@pytest.mark.parametrize("threads", [1, 3])
def test_restore_after_a_crash_and_a_change_of_threads(ps, threads):
    ps.run(2, lambda kv: train(kv, 6, checkpoint_at=[4]))
    ps.kill()
    ps.start(threads=threads)
    assert ps.run(2, lambda kv: train(kv, 7)) == unbroken(7)


def test_an_observer_of_a_crashed_server_is_sent_to_the_checkpoint(ps):
    ps.run(1, lambda kv: count_to(kv, 1))
    ps.kill(1)
    ps.start(1)
    with ps.observe() as kv, pytest.raises(gradkv.DataError, match="checkpoint=latest") as refusal:
        kv.pull("w")
    assert "replace" not in str(refusal.value)
    with ps.observe(checkpoint="latest") as kv:
        assert (kv.pull("w") == 1).all()


def test_residuals_of_a_stateless_allreduce_are_kept(job):
    def average(kv):
        values = np.random.default_rng(kv.rank).standard_normal(5000, np.float32)
        return kv.allreduce("g", values, codec="1bit", pull_codec="2bit").tobytes()

    def before(kv):
        first = average(kv)
        kv.checkpoint()
        return first, average(kv)

    def after(kv):
        kv.restore()
        return average(kv)

    first, second = job.run(2, before)[0]
    assert first != second
    assert job.run(2, after) == [second, second]


def test_each_replica_set_gets_its_lowest_ranks_state(job):
    def state_of(rank):
        return bytes([rank]) * (0, 3, 700_000, 5)[rank]

    job.run(4, lambda kv: kv.checkpoint(state_of(kv.rank), replica_sets=[1, [3, 2]]))
    assert job.run(4, lambda kv: kv.restore()) == [state_of(rank) for rank in (0, 1, 2, 2)]


def test_a_rank_that_was_not_there_gets_the_shared_state(ps):
    ps.run(2, lambda kv: kv.checkpoint(bytes([kv.rank]), replica_sets=[0]))
    assert ps.run(3, lambda kv: kv.restore()) == [b"\0", b"\1", b"\1"]
    ps.run(2, lambda kv: kv.checkpoint(bytes([kv.rank]), replica_sets=[0, 1]))
    with pytest.raises(gradkv.MismatchError, match="of 2 ranks has no state for rank 2"):
        ps.run(3, lambda kv: kv.restore())


def test_a_state_that_was_restored_does_not_outlive_its_replica_set(job):
    def worker(kv):
        kv.checkpoint(b"old" * 100, replica_sets=[0, 1])
        kv.restore()
        kv.checkpoint(b"new")
        return kv.restore(), kv.keys(".gradkv/state*")

    assert job.run(2, worker) == [(b"new", [".gradkv/state/0"])] * 2


def test_restore_deletes_updated_keys_that_the_checkpoint_lacks(job):
    def worker(kv):
        kv.init("deleted", np.ones(3))
        assert kv.restore() is None
        kv.checkpoint()
        kv.delete("deleted")
        kv.init(["unused", "used"], [np.ones(3), np.ones(3)])
        kv.pushpull("used", np.ones(3))
        assert kv.restore() == b""
        return kv.keys()

    assert job.run(1, worker) == [["deleted", "unused"]]


def test_only_the_newest_are_kept(job):
    def worker(kv):
        count_to(kv, 5)
        return kv.checkpoints(verify=True)

    listed = job.run(2, worker, keep_checkpoints=2)[0]
    assert [(c.id[-7:], c.problem) for c in listed] == [("-000005", ""), ("-000004", "")]
    assert job.generations() == [c.id for c in listed]
    assert listed[0].bytes == sum(path.stat().st_size for path in job.files(listed[0].id))


def test_values_are_compressed_only_where_it_pays(job):
    def worker(kv):
        kv.init("zeros", np.zeros(LARGE, np.float32))
        kv.checkpoint()
        kv.init("noise", np.random.default_rng(0).standard_normal(LARGE, np.float32))
        kv.checkpoint()
        return [c.bytes / (4 * LARGE) for c in kv.checkpoints()]

    with_noise, zeros = job.run(1, worker)[0]
    assert zeros < 0.01
    assert 1 < with_noise < 1.01


def test_checkpoints_in_the_background_follow_each_other(job):
    job.run(2, lambda kv: train(kv, 6, checkpoint_at=[1, 2, 3, 4], wait=False))
    assert len(job.generations()) == 3
    assert job.run(2, lambda kv: train(kv, 7)) == unbroken(7)


def test_an_observer_reads_any_checkpoint_during_a_run(ps):
    with ps.open() as kv:
        count_to(kv, 3)
        kv.push("w", np.ones(LARGE, np.float32))
        for checkpoint, number in ("latest", 3), (kv.checkpoints()[2].id, 1):
            with ps.observe(checkpoint=checkpoint) as reader:
                assert (reader.pull("w") == number).all()
                with pytest.raises(gradkv.UnsupportedError, match="cannot be written to"):
                    reader.delete("w")
        assert (kv.pull("w") == 4).all()
    with pytest.raises(gradkv.NotFoundError, match="has no checkpoint first"):
        ps.observe(checkpoint="first")


def test_if_exists_heeds_checkpoints(job):
    job.run(2, lambda kv: count_to(kv, 1))
    job.kill()
    job.start()
    with pytest.raises(gradkv.Error, match="if_exists=fail"):
        job.run(2, lambda kv: None, if_exists="fail")
    assert job.run(2, lambda kv: kv.restore()) == [b"\1"] * 2
    assert job.run(2, lambda kv: (kv.keys(), kv.restore()), if_exists="replace") == [([], None)] * 2
    assert job.generations() == []


def test_a_checkpoint_needs_a_name_and_a_place(servers, tmp_path):
    for options, remedy in [
        ({"servers": servers, "job": "homeless"}, "give every gradkvd --data-dir"),
        ({"job": "homeless"}, "give every rank data_dir"),
        ({"data_dir": tmp_path}, "give it a name with job=NAME"),
    ]:
        with gradkv.open(**options) as kv:
            with pytest.raises(gradkv.UnsupportedError, match=remedy):
                kv.checkpoint()
            assert kv.restore() is None


def test_checkpoints_of_other_servers_are_refused(ps):
    ps.run(1, lambda kv: count_to(kv, 1))
    ps.kill()
    ps.start()
    for servers in ps.daemons[::-1], ps.daemons[:1]:
        with pytest.raises(gradkv.MismatchError, match="in the same order"):
            ps.open(servers=servers)
    assert ps.run(1, lambda kv: kv.restore()) == [b"\1"]


def test_checkpoints_of_another_number_of_ranks_are_refused(daemon, tmp_path):
    job = DurableJob(daemon, tmp_path, 0)
    job.run(2, lambda kv: count_to(kv, 1))
    with pytest.raises(gradkv.MismatchError, match="rank number 1 of 2, which is now 1 of 1"):
        job.open()
    assert job.run(2, lambda kv: kv.restore()) == [b"\1"] * 2


@pytest.mark.parametrize("taken", ["directory", "port"])
def test_a_second_daemon_says_what_is_taken_and_touches_nothing(daemon, tmp_path, taken):
    def contents():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    job = DurableJob(daemon, tmp_path, 2)
    job.run(1, lambda kv: count_to(kv, 1))
    job.stop(1)
    before, first = contents(), job.daemons[0].address
    flags, complaint = {
        "directory": ({"data_dir": tmp_path / "rank-0"}, f"{tmp_path}/rank-0 is in use"),
        "port": ({"data_dir": tmp_path / "rank-1", "listen": first}, f"{first}.*in use"),
    }[taken]
    with pytest.raises(gradkv.OperatingSystemError, match=complaint):
        daemon(**flags)
    assert contents() == before
    job.kill(0)
    job.start(0, listen=first)
    job.start(1)
    assert job.run(1, lambda kv: kv.restore()) == [b"\1"]


def test_a_data_directory_serves_one_rank_at_a_time(tmp_path):
    in_use = pytest.raises(gradkv.BusyError, match=f"{tmp_path}/rank-0 is in use")
    with gradkv.open(job="a", data_dir=tmp_path), in_use:
        gradkv.open(job="b", data_dir=tmp_path)


# ---- Damage

DAMAGE = {
    "truncated": (lambda p: os.truncate(p, p.stat().st_size - 28), "ends too early"),
    "emptied": (lambda p: os.truncate(p, 0), "ends too early"),
    "flipped": (lambda p: flip_bit(p, -40), "a checksum does not match"),
    "newer": (lambda p: flip_bit(p, 8), "has format version 17"),
    "missing": (lambda p: p.unlink(), "some of its files are missing"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_restore_falls_back_past_damage_and_says_so(job, caplog, kind):
    damage, complaint = DAMAGE[kind]

    def worker(kv):
        count_to(kv, 2)
        if kv.rank == 0:
            damage(job.files(job.generations()[0])[-1])
        kv.barrier()
        newest, older = kv.checkpoints(verify=True)
        assert (complaint in newest.problem, newest.damaged) == (True, True)
        assert (older.problem, older.damaged) == ("", False)
        assert kv.restore() == b"\1"
        assert (kv.pull("w") == 1).all()
        count_to(kv, 3)
        return newest.id, older.id, kv.restore()

    newest, older, state = job.run(2, worker)[0]
    assert state == b"\3"
    assert f"checkpoint {newest} of job '{job.name}' is unusable" in caplog.text
    assert complaint in caplog.text
    assert f"falls back to checkpoint {older}" in caplog.text


def test_no_byte_of_a_file_can_change_unnoticed(tmp_path):
    with gradkv.open(job="j", data_dir=tmp_path) as kv:
        kv.init("w", np.arange(4, dtype=np.float32), optimizer="adam")
        kv.pushpull("w", np.ones(4, np.float32))
        kv.checkpoint(b"state")
        (path,) = tmp_path.glob("*/*/*/*.gkv")
        for at in range(path.stat().st_size):
            flip_bit(path, at)
            assert str(path) in kv.checkpoints(verify=True)[0].problem
            if at % 64 == 0:
                with pytest.raises(gradkv.DataError, match="has no usable checkpoint"):
                    kv.restore()
            flip_bit(path, at)
        assert kv.restore() == b"state"


def test_a_job_with_only_damaged_checkpoints_does_not_start_afresh(job):
    job.run(2, lambda kv: count_to(kv, 1))
    job.kill()
    job.start()
    flip_bit(job.files("*")[0], -40)
    for _ in range(2):
        with pytest.raises(gradkv.Error, match=r"has no usable checkpoint.*is damaged"):
            job.run(2, lambda kv: None)


def test_a_damaged_checkpoint_does_not_push_out_a_sound_one(job):
    job.run(2, lambda kv: count_to(kv, 2), keep_checkpoints=2)
    damaged, sound = job.generations()
    flip_bit(job.files(damaged)[0], -40)
    job.run(2, lambda kv: (kv.restore(), count_to(kv, 2)), keep_checkpoints=2)
    assert job.generations()[1:] == [sound]


# ---- Stopping and starting a daemon


def test_a_restart_keeps_all_and_evicts_no_checkpoint(ps, caplog):
    def uncoded(result):  # the workers' residuals end with them
        return {name: found for name, found in result[0].items() if name != "coded"}

    ps.run(2, lambda kv: train(kv, 4, checkpoint_at=[1]), keep_checkpoints=1)
    checkpoints = ps.generations()
    for threads in 3, 1:
        ps.stop()
        assert f"job '{ps.name}' is saved" in ps.daemons[0].log
        ps.start(threads=threads)
    assert ps.run(2, bits) == unbroken(4)
    assert uncoded(ps.run(2, lambda kv: take_steps(kv, 7))) == uncoded(unbroken(7))
    assert "goes back" not in caplog.text
    assert ps.generations() == checkpoints


def test_a_configured_rate_applies_to_every_chunk_and_survives_a_restart(ps):
    def descend(kv, steps):
        w = kv.init("w", np.zeros(LARGE, np.float32), optimizer="sgd", lr=1)
        for step in steps:
            if step == 5:
                kv.configure("w", lr=0.25)
            kv.pushpull("w", np.ones(LARGE, np.float32), out=w)
            assert (w == -min(step + 1, 5) - 0.25 * max(step - 4, 0)).all()
        return kv.stat("w")

    ps.run(2, lambda kv: descend(kv, range(7)))
    ps.stop()
    ps.start()
    key = ps.run(2, lambda kv: descend(kv, range(7, 9)))[0]
    assert key.options["lr"] == 0.25
    assert len({part.server for part in key.parts}) == 2


def test_a_stop_in_mid_run_rolls_every_server_back(ps):
    def worker(kv):
        train(kv, 6, checkpoint_at=[4])
        kv.barrier()
        if kv.rank == 0:
            ps.stop(1)
        kv.barrier()

    with pytest.raises(gradkv.LostError):
        ps.run(2, worker)
    ps.start(1)
    assert ps.run(2, bits) == unbroken(4)


def test_a_save_is_good_for_one_start(ps):
    ps.run(1, lambda kv: (count_to(kv, 1), kv.push("w", np.ones(LARGE, np.float32))))
    ps.stop()
    ps.start()
    ps.run(1, lambda kv: count_to(kv, 3))
    ps.kill()
    ps.start()
    assert (ps.run(1, lambda kv: kv.pull("w"))[0] == 3).all()


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_save_is_set_aside_for_the_last_checkpoint(ps, kind):
    ps.run(1, lambda kv: (count_to(kv, 1), kv.push("w", np.ones(LARGE, np.float32))))
    ps.stop(1)
    DAMAGE[kind][0](ps.files("saved")[0])
    ps.start(1)
    assert f"job '{ps.name}' is not loaded, and its save is set aside" in ps.daemons[1].log
    assert ps.files("saved.damaged")
    assert (ps.run(1, lambda kv: kv.pull("w"))[0] == 1).all()


def test_a_save_that_cannot_be_told_whose_it_is_is_not_set_aside_in_silence(ps):
    ps.run(1, lambda kv: (count_to(kv, 0), kv.push("w", np.ones(LARGE, np.float32))))
    ps.stop(1)
    for path in ps.files("saved"):
        os.truncate(path, 0)
    ps.start(1)
    assert "is set aside" in ps.daemons[1].log
    with pytest.raises(gradkv.DataError, match="has lost its part"):
        ps.open()


def test_a_daemon_too_small_for_its_save_leaves_it_alone(ps):
    ps.run(1, lambda kv: kv.set("w", np.ones(LARGE, np.float32)))
    ps.stop(0)
    with pytest.raises(gradkv.OperatingSystemError, match=f"cannot load job '{ps.name}'"):
        ps.start(0, max_memory="100K")
    ps.start(0)
    assert (ps.run(1, lambda kv: kv.pull("w"))[0] == 1).all()


def test_dropped_and_temporary_jobs_do_not_come_back(ps):
    ps.run(1, lambda kv: count_to(kv, 1))
    with ps.observe() as admin:
        admin.drop()
    with contextlib.suppress(gradkv.LostError), gradkv.open(servers=ps.daemons) as kv:
        kv.init("w", np.ones(3))
        ps.stop()
    assert [path.name for path in ps.root.glob("*/*")] == ["lock", "lock"]


def test_a_jobs_name_is_never_a_path(daemon, tmp_path):
    names = ["../up", "/", ".", "é" * 127, "a/b", "a_b", "lock"]
    with daemon(data_dir=tmp_path / "data") as server:
        for name in names:
            with gradkv.open(server, job=name) as kv:
                kv.checkpoint(name.encode())
    server = daemon(data_dir=tmp_path / "data")
    for name in names:
        with gradkv.open(server, job=name) as kv:
            assert kv.restore() == name.encode()
    assert os.listdir(tmp_path) == ["data"]
