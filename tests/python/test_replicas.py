"""Servers of a job with replicas die, freeze, stop and come back while it trains."""

import concurrent.futures
import errno
import re
import shutil
import threading

import numpy as np
import pytest
from cli_support import cli, write_secret
from conftest import PATIENCE_S, Job, free_address, until
from hosts import LOOPBACK, assert_same, data, total
from replicated import (
    LENGTH,
    Training,
    async_key,
    checkpoints,
    clipping,
    collectives,
    counting,
    lossy_adam,
    publication,
    table,
    training,
)

import gradkv

WORKLOADS = [lossy_adam, clipping, table, counting, async_key, collectives, publication]
EVERYTHING = [clipping, table, counting, collectives, publication, checkpoints]


def replace(run, job, daemon, harm):
    """Harms the daemon, trains without it, and starts it again."""
    harm()
    run.until(lambda: job.is_redundant_without(daemon))
    run.go_on()
    daemon.start()
    run.until(job.is_settled)
    run.go_on()


def count_after(steps):
    return sum(total(range(2), LENGTH, step=step) for step in range(steps))


def resume(job, **options):
    """What a new run finds: the state of its checkpoint, and the key of `counting`."""

    def worker(kv):
        return kv.restore(), kv.pull("count")

    return job.run(2, worker, **options)[0]


def stored(job, **options):
    with job.observe(replicas=None, **options) as kv:
        return kv.pull("count")


# ---- In the middle of a run ----


@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_server_of_the_roster_is_killed_and_comes_back(cluster, servers, workload):
    job = cluster().start()
    with training(job, [workload]) as run:
        victim = job.primary_of(0)
        replace(run, job, victim, victim.kill)
        assert job.primary_of(0) is victim
        assert f"over from {victim}" in run.warnings
        run.finish_as_on(servers)


def test_a_frozen_server_is_replaced_and_does_no_harm_when_it_wakes(cluster, servers):
    job = cluster(peer_timeout="2s").start()
    with training(job, EVERYTHING, timeout=4) as run:
        victim = job.primary_of(0)
        victim.freeze()
        run.until(lambda: job.is_redundant_without(victim))
        run.go_on()
        victim.thaw()
        run.until(job.is_settled)
        run.go_on()
        run.finish_as_on(servers)


@pytest.mark.parametrize("count", [2, 3])
def test_all_servers_are_restarted_in_turn(cluster, servers, count):
    job = cluster(count).start()
    with training(job, EVERYTHING) as run:
        for daemon in job.daemons:
            daemon.stop()
            assert daemon.address not in {slot.primary for slot in job.slots()}
            daemon.start()
            run.go_on(1)
        run.finish_as_on(servers)


def test_a_checkpoint_that_a_kill_falls_into_is_whole(cluster, disk):
    job = cluster()
    victim, *others = job.daemons
    with disk.mounted():
        victim.start()
    for daemon in others:
        daemon.start()
    with training(job, [counting, checkpoints]) as run:
        disk.stall("fsync", str(victim.data_dir))
        run.until(disk.has_struck)
        victim.kill()
        run.go_on(1)
        steps = run.finish()[0].steps
    state, count = resume(job)
    assert state == b"%d" % steps
    assert_same(count, count_after(steps))


def test_an_observer_reads_on_through_a_kill(cluster):
    job, ends = cluster().start(), threading.Event()

    def watch(kv):
        versions = [0]
        while not ends.is_set():
            versions.append(kv.pull("count", newer_than=versions[-1], wait=False).version)
        return versions

    with (
        training(job, [counting]) as run,
        job.observe(reconnect=False) as kv,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        watching = pool.submit(watch, kv)
        try:
            replace(run, job, job.daemons[0], job.daemons[0].kill)
        finally:
            ends.set()
        versions = watching.result()
        steps = run.finish()[0].steps
        assert versions == sorted(set(versions))
        assert_same(kv.pull("count"), count_after(steps))


def test_ranks_that_sum_within_their_host_first_go_on(cluster):
    job = cluster().start()
    how = {"hosts": (LOOPBACK,) * 3, "host_reduce": "auto", "deterministic": False}
    with training(job, [counting, collectives, table], **how) as run:
        replace(run, job, job.daemons[0], job.daemons[0].kill)
        run.finish()


def test_a_hybrid_run_goes_on(cluster):
    job = cluster().start()
    how = {"mode": "hybrid", "root": free_address(), "deterministic": False}
    with training(job, [counting, collectives, checkpoints], **how) as run:
        replace(run, job, job.daemons[0], job.daemons[0].kill)
        run.finish()


def test_an_elastic_run_outlives_a_server_then_a_worker_then_another_server(cluster, python):
    job = cluster().start()
    source = """
        with gradkv.open() as kv:
            kv.init("w", np.zeros(100_000, np.float32), optimizer="add", reduce="mean")
            for _ in range(2):  # a third push could be a round of its own in the regroup
                kv.pushpull("w", np.ones(100_000, np.float32))
            signal.pause()
    """
    other = python(source, job.environment(rank=1, size=2, on_loss="continue"))
    ones = np.ones(100_000, np.float32)
    with job.open(0, 2, on_loss="continue") as kv:
        weights = kv.init("w", 0 * ones, optimizer="add", reduce="mean")

        def step_through(kill):
            request = kv.pushpull("w", ones.copy(), wait=False)
            kill()
            weights[:] += 1
            assert_same(request.wait(), weights)

        until(job.is_settled)
        step_through(job.daemons[0].kill)
        until(lambda: job.is_redundant_without(job.daemons[0]))
        step_through(other.kill)
        kv.regroup()
        assert kv.size == 1
        step_through(job.daemons[1].kill)


def test_a_run_that_loses_both_copies_of_a_slot_ends_and_goes_back_to_its_checkpoint(cluster):
    job = cluster().start()
    with training(job, [counting, checkpoints], timeout=1) as run:
        for daemon in job.daemons[:2]:
            daemon.freeze()
        for daemon in job.daemons[:2]:
            daemon.kill()
        outcomes = run.outcomes()
    for outcome in outcomes:
        assert isinstance(outcome.error, gradkv.LostError)
        assert "slot" in str(outcome.error)
    for daemon in job.daemons[:2]:
        daemon.start()
    state, count = resume(job)
    assert int(state) >= max(outcome.steps for outcome in outcomes)
    assert_same(count, count_after(int(state)))


# ---- Between runs ----


def train(job, workloads=(counting,), **options):
    """Returns how many steps it has done."""
    with training(job, workloads, **options) as run:
        return run.finish()[0].steps


def test_a_later_run_needs_only_some_of_the_servers_and_not_the_first(cluster):
    job = cluster().start()
    steps = train(job)
    job.daemons[0].kill()
    some = {"servers": [job.daemons[0].address, job.daemons[2].address], "replicas": None}
    assert_same(job.run(2, lambda kv: kv.pull("count"), **some)[0], count_after(steps))
    assert_same(stored(job, servers=job.daemons[1].address), count_after(steps))


def test_a_checkpoint_outlives_one_server_after_another_with_their_disks(cluster):
    job = cluster().start()
    steps = train(job, [counting, checkpoints])
    with training(job, [counting]) as run:
        for daemon in job.daemons:

            def delete(daemon=daemon):
                daemon.kill()
                shutil.rmtree(daemon.data_dir)

            replace(run, job, daemon, delete)
    state, count = resume(job)  # leaving the block has killed the workers
    assert state == b"%d" % steps
    assert_same(count, count_after(steps))


def test_a_cluster_that_is_stopped_keeps_what_no_checkpoint_has(cluster):
    job = cluster().start()
    steps = train(job)
    for daemon in job.daemons:
        daemon.process.terminate()
    for daemon in job.daemons:
        daemon.stop()
    job.start()
    assert_same(job.run(2, lambda kv: kv.pull("count"))[0], count_after(steps))
    until(job.is_settled)


@pytest.mark.parametrize("disks_lost", [0, 1])
def test_a_cluster_that_crashes_goes_back_to_its_checkpoint(cluster, disks_lost):
    job = cluster().start()
    steps = train(job, [counting, checkpoints])
    train(job)
    for daemon in job.daemons:
        daemon.freeze()
    for daemon in job.daemons:
        daemon.kill()
    for daemon in job.daemons[:disks_lost]:
        shutil.rmtree(daemon.data_dir)
    state, count = resume(job.start())
    assert state == b"%d" % steps
    assert_same(count, count_after(steps))


def stop_in_turn(job):
    """Returns the daemon that ends up with every slot."""
    *others, last = job.daemons
    for daemon in others:
        daemon.stop()
        until(lambda d=daemon: d is others[-1] or job.is_redundant_without(d))
    assert {slot.primary for slot in job.slots()} == {last.address}
    last.stop()
    return last


def test_a_server_with_the_wrong_directory_is_refused_and_destroys_nothing(cluster):
    job = cluster().start()
    steps = train(job)
    last = stop_in_turn(job)
    last.flags["data_dir"] = job.folder / "not-mounted"
    with pytest.raises(gradkv.DataError, match=f"{last} lacks the files of slot 0: start it with"):
        job.start().open()
    assert "lacks the files" in cli("servers", job=job).stdout
    last.stop()
    last.flags["data_dir"] = last.data_dir
    last.start()
    assert_same(stored(job), count_after(steps))


def test_former_holders_keep_their_files_until_there_are_two_others(cluster):
    job = cluster().start()
    steps = train(job, [counting, checkpoints])
    last = stop_in_turn(job)
    shutil.rmtree(last.data_dir)
    with pytest.raises(gradkv.DataError, match=f"gradkv servers remove {last} --gone"):
        job.start().open()
    last.stop()
    cli("servers", "remove", last, "--gone", "--force", job=job)
    state, count = resume(job)
    assert state == b"%d" % steps
    assert_same(count, count_after(steps))


def test_a_job_that_is_dropped_leaves_no_files_and_is_made_anew(cluster):
    job = cluster().start()
    train(job, [counting, checkpoints])
    with job.observe() as kv:
        kv.drop()
    until(lambda: not list(job.folder.glob("*/slots/*/*")))
    assert job.run(2, lambda kv: (kv.restore(), kv.keys()), slots=5) == [(None, [])] * 2
    assert len(job.slots()) == 5


def test_a_publisher_and_a_follower_go_on_when_their_job_is_made_anew_with_replicas(cluster):
    job = cluster(2).start()
    with job.observe(replicas=1) as early, early.follow("policy") as follower:
        early.publish("policy", {"w": np.zeros(3)})
        follower.update(PATIENCE_S)
        early.drop()
        with job.open() as kv:
            assert early.publish("policy", {"w": np.arange(3.0)}) == 1
            assert [one.version for one in kv.publications()] == [1]
            assert follower.update(PATIENCE_S) == 1
            assert follower.tensors["w"].tolist() == [0, 1, 2]


def test_a_server_may_fall_silent_in_the_middle_of_its_list_of_jobs(cluster, link):
    job = cluster(2).start()
    job.open().close()
    wire = link(job.daemons[0])
    with gradkv.open(servers=wire, job="other", role="observer", shared_memory="off") as kv:
        assert [one.name for one in kv.jobs()] == [job.name]
        wire.connections_left = 1  # for the first page
        assert kv.jobs() == []


def test_spare_slots_without_replicas_have_one_copy(cluster):
    job = cluster(2).start()
    job.options |= {"replicas": 1, "slots": 6}
    with training(job, [counting, checkpoints], timeout=1) as run:
        assert [slot.backup for slot in job.slots()] == [None] * 6
        job.daemons[1].kill()
        for outcome in run.outcomes():
            assert isinstance(outcome.error, gradkv.LostError)
            assert job.daemons[1].address in str(outcome.error)
    job.daemons[1].start()
    state, count = resume(job)
    assert_same(count, count_after(int(state)))
    with pytest.raises(gradkv.MismatchError, match="made with replicas=1"):
        job.open(replicas=2)


# ---- etcd ----


def test_without_etcd_training_goes_on_and_a_takeover_outwaits_every_timeout(cluster, etcd):
    """The server that is left has the backup of slot 1, and loses that of slot 0."""
    job = cluster(2, etcd=etcd()).start()
    with training(job, [counting], timeout=1, stall_warning=0.5) as run:
        job.etcd.kill()
        run.until(lambda: all("no slot can fail over" in each.log for each in job.daemons))
        run.go_on()
        job.daemons[1].kill()
        for slot in 0, 1:
            run.until(lambda s=slot: re.search(rf"waiting [4-9]\S* s for slot {s}", run.warnings))
        assert "and cannot reach etcd" in run.warnings
        assert " over: " not in job.daemons[0].log
        job.etcd.restart()
        run.go_on()
        run.finish()


def test_a_job_whose_map_etcd_has_lost_trains_on_and_is_not_made_anew(cluster, etcd):
    job = cluster(etcd=etcd()).start()
    with training(job, [counting, checkpoints]) as run:
        job.etcd.kill()
        kept = job.etcd.data.rename(job.folder / "kept")
        job.etcd.restart()
        run.until(lambda: all("etcd has lost the map" in each.log for each in job.daemons))
        run.go_on()
        steps = run.finish()[0].steps
    for daemon in job.daemons:
        daemon.kill()
    with pytest.raises(gradkv.DataError, match="put etcd's data back"):
        job.start().open()

    job.etcd.kill()
    shutil.rmtree(job.etcd.data)
    kept.rename(job.etcd.data)
    job.etcd.restart()
    assert_same(resume(job)[1], count_after(steps))


def test_an_older_map_from_a_backup_of_etcd_is_not_followed(cluster):
    job = cluster().start()
    steps = train(job)
    older = job.read_map()
    for daemon in job.daemons:
        daemon.stop()
        daemon.start()
        until(job.is_settled)
    newest = job.read_map()
    job.write_map(older)
    until(lambda: all("etcd has gone back" in daemon.log for daemon in job.daemons))
    assert_same(stored(job), count_after(steps))
    for daemon in job.daemons:
        daemon.stop()
    with pytest.raises(gradkv.DataError, match="put etcd's newest data back"):
        job.start().open()
    assert job.read_map() == older
    job.write_map(newest)
    assert_same(job.run(2, lambda kv: kv.pull("count"))[0], count_after(steps))


def test_a_job_without_a_map_opens_on_a_server_that_has_never_reached_etcd(cluster, etcd):
    job = cluster(2, etcd=etcd()).start()
    job.options["replicas"] = None
    job.run(1, lambda kv: kv.init("w", data(0, LENGTH)))
    job.etcd.kill()
    job.daemons[0].stop()
    job.daemons[0].start()
    assert_same(job.run(1, lambda kv: kv.pull("w"))[0], data(0, LENGTH))


def test_a_timeout_that_a_takeover_would_outlast_is_warned_of(cluster):
    job = cluster(2, peer_timeout="20s").start()
    for timeout, is_short in (39, True), (40, False):
        with Training(job, [counting], steps=0, timeout=timeout) as run:
            run.finish()
            assert ("twice the servers' --peer-timeout" in run.warnings) == is_short


# ---- Backups that cannot be made ----


def test_a_backup_without_memory_is_given_up_and_made_when_there_is_room(cluster):
    job = cluster(2).start()
    large, small = job.daemons
    values = np.tile(data(0, 1 << 20), 10)
    with job.open(slots=2) as kv:
        kv.init("w", values.copy())
        until(job.is_settled)
        small.stop()
        small.flags["max_memory"] = "16M"  # which is less than either slot
        small.start()
        until(lambda: "--max-memory is 16 MiB" in large.log)
        assert not any(slot.backup for slot in job.slots())
        assert_same(kv.pull("w"), values)

        small.stop()
        small.flags["max_memory"] = None
        small.start()
        until(job.is_settled)
        large.kill()
        assert_same(kv.pull("w"), values)


def test_a_backup_whose_disk_fails_is_made_again_and_fails_no_checkpoint(cluster, disk):
    job = cluster(2)
    with disk.mounted():
        job.start()
    with training(job, [counting, checkpoints]) as run:
        (backup,) = job.daemons[1].data_dir.glob("slots/*/*.0.*")
        disk.fail("fsync", errno.EIO, backup)
        run.until(lambda: "slot 0 has lost its backup" in job.daemons[0].log)
        run.until(job.is_settled)
        job.daemons[0].kill()
        run.go_on()
        steps = run.finish()[0].steps
    assert_same(resume(job)[1], count_after(steps))


def write_key(path, name, rights):
    return write_secret(path, " ".join([*cli("keygen", name).stdout.split()[:2], rights]) + "\n")


@pytest.mark.parametrize("rights", ["admin *", "admin [!-]*", "write *"])
def test_daemons_with_keys_take_a_backup_only_from_an_admin(cluster, tmp_path, rights):
    team = write_key(tmp_path / "team", "team", "write *")
    peer = write_key(tmp_path / "peer", "peer", rights)
    keys = write_secret(tmp_path / "keys", team.read_text() + peer.read_text())
    job = cluster(keys=keys, peer_key=peer).start()
    with Training(job, [counting], key_file=team) as run:
        run.go_on()
        if rights == "admin *":
            run.until(job.is_settled)
            replace(run, job, job.daemons[0], job.daemons[0].kill)
        else:
            run.until(lambda: all("is not an admin's" in each.log for each in job.daemons))
            assert not any(slot.backup for slot in job.slots())
        run.finish()


def test_a_server_that_is_not_among_the_peers_is_refused(cluster):
    job = cluster()
    job.daemons[0].flags["peers"] = job.daemons[1].address
    with pytest.raises(gradkv.DeniedError, match=f"{job.daemons[2]}: add that to its --peers"):
        job.start().open()
    assert not job.slots()


def test_replicas_without_an_etcd_say_what_to_start(servers):
    with pytest.raises(gradkv.UnsupportedError, match="give every gradkvd --etcd"):
        Job(servers).open(replicas=2)


def test_replicas_need_two_servers(cluster):
    with pytest.raises(gradkv.InvalidError, match="replicas=2 needs as many servers"):
        cluster(1).start().open()


@pytest.mark.parametrize("slots", ["1", "8"])
def test_an_observer_heeds_no_slots_from_the_environment(ps, monkeypatch, slots):
    with ps.open() as kv:
        kv.init("w", np.ones(2))
    monkeypatch.setenv("GRADKV_SLOTS", slots)
    with ps.observe(replicas=1) as kv:
        assert kv.pull("w").tolist() == [1, 1]


def test_replicas_need_a_name(servers):
    with pytest.raises(gradkv.UnsupportedError, match="give job=NAME"):
        Job(servers).open(job=None, replicas=2)
