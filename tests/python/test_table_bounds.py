"""What bounds a table: expire_after against a model of it, and a max_rows that changes."""

import numpy as np
import pytest
from cli_support import cli
from conftest import Job
from durable import DurableJob

import gradkv

AFTER = 5
EXPIRING = {"dim": 3, "init": "zeros", "optimizer": "add", "expire_after": AFTER}


def ids_of(rank, step):
    return np.random.default_rng([rank, step]).integers(0, 3000, 150)


def ones(ids):
    return np.ones((len(ids), 3), np.float32)


def contents(table):
    return {int(i): row[0] for ids, rows in table.scan() for i, row in zip(ids, rows, strict=True)}


def expected_after(steps, ranks=2):
    """Each id's count of pushes since it last expired."""
    counts, last = {}, {}
    for step in range(steps):
        for one in np.concatenate([ids_of(rank, step) for rank in range(ranks)]).tolist():
            counts[one], last[one] = counts.get(one, 0) + 1, step
        counts = {one: count for one, count in counts.items() if step - last[one] < AFTER}
    return counts


def train(kv, steps):
    table = kv.table("t", **EXPIRING)
    for step in steps:
        table.push(ids_of(kv.rank, step), ones(ids_of(kv.rank, step)))
        assert contents(table) == expected_after(step + 1, kv.size), step
        kv.barrier()


def test_a_row_expires_when_so_many_rounds_have_not_pushed_it(job):
    job.run(2, lambda kv: train(kv, range(14)), deterministic=True)


@pytest.mark.parametrize("consistency", ["sync", "async"])
def test_only_rounds_that_count_make_a_row_older(ps, consistency):
    with ps.open() as kv:
        table = kv.table("t", **EXPIRING | {"expire_after": 2, "consistency": consistency})
        table.push(range(50), ones(range(50)))
        table.push([], ones([]))
        for _ in range(3):
            table.push(None, None)
            table.push([1], ones([1]), skip=True)
            table.set([100], ones([100]))
            table.pull(range(50))
        assert len(table) == 51
        table.push([], ones([]))
        assert contents(table) == {100: 1}
        table.push([], ones([]))
        assert len(table) == 0


def test_ids_that_await_admission_expire_too(ps):
    with ps.open() as kv:
        table = kv.table("t", **EXPIRING | {"expire_after": 2, "admit_after": 2})
        for ids in [1, 2], [], [1], [2]:
            table.push(ids, ones(ids))
        assert contents(table) == {1: 1}


@pytest.mark.parametrize("way", ["checkpoint", "save", "dump"])
def test_ages_survive_a_move_to_other_lanes(daemon, tmp_path, way):
    def first(kv):
        train(kv, range(7))
        if way == "checkpoint":
            kv.checkpoint()

    job = DurableJob(daemon, tmp_path, 1)
    job.run(2, first)
    if way == "dump":
        cli("dump", tmp_path / "dump", job=job)
        job = Job([daemon(threads=3), daemon(threads=1)])
        assert cli("load", tmp_path / "dump", job=job).stderr == ""
    else:
        (job.kill if way == "checkpoint" else job.stop)()
        job.start(threads=1)
    job.run(2, lambda kv: train(kv, range(7, 14)))


def test_expire_after_is_for_tables_and_is_fixed(ps):
    with ps.open() as kv:
        with pytest.raises(gradkv.InvalidError, match=r"expire_after=3.*it is for tables"):
            kv.init("w", np.zeros(3, np.float32), expire_after=3)
        with pytest.raises(gradkv.InvalidError, match="expire_after is fixed"):
            kv.table("t", **EXPIRING).configure(expire_after=9)
        kv.init("w", np.zeros(3, np.float32))
        with pytest.raises(gradkv.DataError, match="no array 6"):
            kv.pull("w", array="last_push")
        with pytest.raises(gradkv.InvalidError, match="max_rows is for tables"):
            kv.configure("w", max_rows=5)


def fill(table, ids):
    for one in ids:
        table.push([one], ones([one]))


def test_configure_lowers_raises_and_lifts_the_bound(daemon):
    with Job([daemon(threads=1)]).open() as kv:
        table = kv.table("t", dim=3)
        fill(table, range(20))
        table.configure(max_rows=8)
        assert sorted(contents(table)) == list(range(12, 20))
        table.configure(max_rows=10)
        fill(table, range(20, 25))
        assert sorted(contents(table)) == list(range(15, 25))
        assert int(kv.stat("t").options["max_rows"]) == 10
        table.configure(max_rows=0)
        fill(table, range(25, 40))
        assert len(table) == 25


def test_a_rank_may_declare_a_table_that_another_has_bounded_already(ps):
    def worker(kv):
        if kv.rank == 0:
            table = kv.table("t", dim=3, max_rows=6000)
            table.configure(max_rows=60)
            len(table)
        kv.barrier()
        table = kv.table("t", dim=3, max_rows=6000)
        table.push(range(1000), ones(range(1000)))
        return len(table)

    assert ps.run(2, worker) == [60, 60]


@pytest.mark.parametrize("way", ["checkpoint", "dump"])
def test_a_configured_bound_lasts_until_the_declaration_changes(daemon, tmp_path, way):
    def rows_kept(job, declared):
        with job.open() as kv:
            table = kv.table("t", dim=3, max_rows=declared)
            before = len(table)
            table.push(range(1000, 2000), ones(range(1000)))
            return before, len(table)

    job = DurableJob(daemon, tmp_path, 1)
    with job.open() as kv:
        table = kv.table("t", dim=3, max_rows=10)
        table.configure(max_rows=100)
        table.push(range(1000), ones(range(1000)))
        kv.checkpoint()
    if way == "dump":
        cli("dump", tmp_path / "dump", job=job)
        job = Job([daemon(threads=1)])
        cli("load", tmp_path / "dump", job=job)
    else:
        job.kill()
        job.start()
    assert rows_kept(job, 10) == (100, 100)
    assert rows_kept(job, 20) == (20, 20)


def test_a_deterministic_run_refuses_a_bound(ps):
    with (
        ps.open(deterministic=True) as kv,
        pytest.raises(gradkv.UnsupportedError, match="max_rows"),
    ):
        kv.table("t", dim=3).configure(max_rows=5)
