"""A backup stays in step with a primary whose daemon is unlike its own, or is dropped in time."""

import numpy as np
from conftest import until
from hosts import assert_same

MIB = 1 << 18  # in f32 elements


def ones(count):
    return np.ones(count, np.float32)


def test_a_checkpoint_without_room_on_one_daemon_costs_no_backup(cluster):
    job = cluster(2)
    roomy, cramped = job.daemons
    cramped.flags["max_memory"] = "18M"  # for 4 MiB, Adam's states and the sum, but for no copies
    with job.start().open(slots=2) as kv:
        kv.init("w", ones(4 * MIB), optimizer="adam")
        kv.pushpull("w", ones(4 * MIB))
        until(job.is_settled)
        for _ in range(6):
            checkpoint = kv.checkpoint(b"", wait=False)
            values = kv.pushpull("w", ones(4 * MIB))
            checkpoint.wait()
        assert "lost its backup" not in roomy.log + cramped.log
        cramped.kill()
        assert_same(kv.pull("w"), values)


def test_a_backup_whose_disk_hangs_is_dropped_and_fails_no_checkpoint(cluster, disk):
    job = cluster(2, peer_timeout="2s")
    with disk.mounted():
        job.start()
    with job.open(slots=2, stall_timeout=60) as kv:
        kv.init("w", ones(MIB))
        until(job.is_settled)
        (backup,) = job.daemons[1].data_dir.glob("slots/*/*.0.*")
        disk.stall("fsync", backup)
        kv.checkpoint(b"")
        until(lambda: "its disk has done nothing" in job.daemons[0].log)
        disk.mend()
        until(job.is_settled)


def test_a_new_backup_has_a_table_as_it_was_declared_and_as_it_is_configured(cluster):
    job = cluster(2).start()
    ids, gradients = np.arange(3000), ones((3000, 16))
    declared = {"optimizer": "sgd", "lr": 1, "init": "zeros"}
    with job.open(slots=2) as kv:
        rows = kv.table("rows", 16, **declared)
        rows.push(ids, gradients)
        rows.configure(lr=2)
        until(job.is_settled)
        job.daemons[0].stop()
        job.daemons[0].start()
        until(job.is_settled)
        job.daemons[1].kill()
        rows.push(ids, gradients)
        assert_same(rows.pull(ids), -3 * gradients)
    with job.open() as kv:
        assert_same(kv.table("rows", 16, **declared).pull(ids), -3 * gradients)
