"""Tables in checkpoints, rollbacks and the daemon's save, against a run that never stopped."""

import numpy as np
import pytest
from conftest import Job, in_threads
from mishaps import addresses

import gradkv

OPTIONS = {"dim": 24, "optimizer": "adam", "lr": 0.1, "seed": 5, "admit_after": 2}


def train(kv, steps):
    t = kv.table("t", **OPTIONS)
    for step in steps:
        rng = np.random.default_rng([kv.rank, step])
        t.push(rng.integers(0, 20_000, 4000), rng.standard_normal((4000, 24), np.float32))
    return t.pull(range(20_000)).tobytes(), len(t), kv.stat("t").version


@pytest.fixture(scope="module")
def unbroken():
    return Job().run(2, lambda kv: train(kv, range(6)))


def restart(job, daemon, folder, threads):
    servers = [daemon(threads=n, data_dir=folder / str(i)) for i, n in enumerate(threads)]
    job.options["servers"] = addresses(servers)
    return servers


@pytest.mark.parametrize("mode", ["ps", "allreduce"])
def test_a_restore_rewinds_rows_state_and_admission(mode, daemon, tmp_path, unbroken):
    def worker(kv):
        t = kv.table("t", **OPTIONS)
        train(kv, range(3))
        written = kv.checkpoint(wait=False)
        train(kv, range(50, 53))  # while the rows are being written
        written.wait()
        for change in lambda: t.delete(range(9000)), lambda: t.set(7, np.ones(24, np.float32)):
            kv.restore()
            change()
        kv.restore()
        return train(kv, range(3, 6))

    job = Job([daemon(threads=2, data_dir=tmp_path)] if mode == "ps" else ())

    def rank(number):
        own = {} if mode == "ps" else {"data_dir": tmp_path / str(number)}
        with job.open(number, 2, **own) as kv:
            return worker(kv)

    assert in_threads(2, rank) == unbroken


def test_a_failed_run_rolls_back_on_other_numbers_of_threads(daemon, tmp_path, unbroken):
    def fail(kv):
        train(kv, range(3))
        kv.checkpoint()
        train(kv, range(50, 52))
        raise ZeroDivisionError

    job = Job(["later"])
    servers = restart(job, daemon, tmp_path, [2, 3])
    with pytest.raises(ZeroDivisionError):
        job.run(2, fail)
    for server in servers:
        server.stop()
    restart(job, daemon, tmp_path, [3, 1])
    with job.observe(checkpoint="latest") as kv:
        assert (kv.stat("t").version, kv.checkpoints(verify=True)[0].problem) == (3, "")
    assert job.run(2, lambda kv: train(kv, range(3, 6))) == unbroken


def test_the_save_carries_a_table_to_other_numbers_of_threads(daemon, tmp_path, unbroken):
    job = Job(["later"])
    for threads, steps in (1, range(2)), (4, range(2, 4)), (3, range(4, 6)):
        (server,) = restart(job, daemon, tmp_path, [threads])
        result = job.run(2, lambda kv, steps=steps: train(kv, steps))
        server.stop()
    assert result == unbroken


def test_the_order_of_eviction_survives_a_change_of_threads(daemon, tmp_path):
    job, options = Job(["later"]), {"dim": 1, "optimizer": "add", "max_rows": 12_000}
    ones = np.ones(1000, np.float32)
    for threads, firsts in (3, range(9000, -1, -1000)), (1, range(10_000, 17_000, 1000)):
        (server,) = restart(job, daemon, tmp_path, [threads])
        with job.open() as kv:
            t = kv.table("t", **options)
            for first in firsts:
                t.push(range(first, first + 1000), ones)
            kept = {int(i) for ids, _ in t.scan() for i in ids}
        server.stop()
    assert len(kept) == 12_000
    assert kept >= set(range(4000))
    assert not kept & set(range(6000, 10_000))


def test_a_damaged_row_is_noticed(daemon, tmp_path):
    with Job([daemon(threads=1, data_dir=tmp_path)]).open() as kv:
        kv.table("t", dim=4).set(range(1000), np.full((1000, 4), 3, np.float32))
        kv.checkpoint()
        (file,) = tmp_path.rglob("*.gkv")
        file.write_bytes(file.read_bytes().replace(np.float32(3).tobytes(), b"1234", 1))
        assert "checksum" in kv.checkpoints(verify=True)[0].problem
        with pytest.raises(gradkv.DataError, match="checksum"):
            kv.restore()
