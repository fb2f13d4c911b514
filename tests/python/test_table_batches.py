"""Calls on several tables as one request."""

import threading

import numpy as np
import pytest
from conftest import in_threads, until

import gradkv


def full(count, dim, value):
    return np.full((count, dim), value, np.float32)


def declare(kv, dims, **options):
    options = {"init": "zeros", "optimizer": "add", **options}
    return [kv.table(f"t{i}", dim, **options) for i, dim in enumerate(dims)]


def test_a_batch_sets_pushes_deletes_and_pulls_each_table(job):
    def worker(kv):
        a, b, c = tables = declare(kv, [1, 2, 3], optimizer="sgd", lr=1)
        if kv.rank == 0:
            kv.set_rows([a, b], [[1, 2], [1]], [full(2, 1, 10), full(1, 2, 20)])
            kv.delete_rows([a, c], [[2], [9]])
        kv.barrier()
        # The weights are 1 and 3. `a` comes twice, and rank 0 has nothing for `c`.
        ids = [[1], [kv.rank], [5] if kv.rank else None, [1]]
        grads = [full(1, 1, 1), full(1, 2, 4), full(1, 3, 8) if kv.rank else None, full(1, 1, 2)]
        kv.push_rows([a, b, c, a], ids, grads, weight=1 + 2 * kv.rank)
        mine = full(2, 2, 0)
        rows = kv.pull_rows(tables, [[1, 2], [0, 1], [5]], [None, mine, None])
        assert rows[1] is mine
        return [one[:, 0].tolist() for one in rows]

    assert job.run(2, worker) == [[[7, 0], [-1, 17], [-8]]] * 2


def test_a_batch_with_one_bad_member_changes_no_table(ps):
    with ps.open() as kv, gradkv.open() as other:
        tables, ids, good = declare(kv, [2, 2]), [[1], [1]], full(1, 2, 1)
        assert kv.push_rows(tables, ids, [good, good * np.inf], wait=False).skipped == [0]
        for error, words, arguments in [
            (gradkv.MismatchError, "'t1'.* dim 2", (tables, ids, [good, full(1, 3, 1)])),
            (gradkv.MismatchError, "'t1'.*1 rows", (tables, ids, [good, full(2, 2, 1)])),
            (gradkv.InvalidError, "grads: 2 tables need a list of 2, not 1", (tables, ids, [good])),
            (gradkv.InvalidError, "ids: .* not one ndarray", (tables, np.ones(2, int), [good] * 2)),
            (gradkv.InvalidError, "a list of tables", (["t0", "t1"], ids, [good] * 2)),
            (gradkv.InvalidError, "another store's", (declare(other, [2, 2]), ids, [good] * 2)),
        ]:
            with pytest.raises(error, match=words):
                kv.push_rows(*arguments)
        assert not np.any(kv.pull_rows(tables, ids))
        assert kv.pull_rows([], []) == []


@pytest.mark.parametrize("count", [1, 3000], ids=["one shard each", "pinned"])
def test_an_observer_reads_all_tables_from_one_round(ps, count):
    """Every round adds the same to every row, so each value tells its round."""
    declared, enough = threading.Event(), threading.Event()
    ids = [range(i, i + count) for i in range(5)]

    def train(rank):
        with ps.open(rank, 2) as kv:
            tables = declare(kv, [4] * 5, reduce="sum")
            declared.set()
            while not enough.is_set():
                kv.push_rows(tables, ids, [full(count, 4, 1)] * 5, wait=False).wait()
            kv.drain()

    def watch():
        try:
            until(declared.is_set)
            with ps.observe() as kv:
                tables, version = [kv.table(f"t{i}") for i in range(5)], 0
                for turn in range(40):
                    newer_than = version if turn % 2 else None
                    request = kv.pull_rows(tables, ids, newer_than=newer_than, wait=False)
                    assert len(np.unique(request.wait())) == 1
                    assert request.versions == [request.version] * 5
                    version = request.version
                assert version >= 20
        finally:
            enough.set()

    in_threads(3, lambda i: train(i) if i < 2 else watch())


def test_changed_since_fills_in_what_has_changed_even_through_a_copy(job):
    def worker(kv):
        tables, ids = declare(kv, [2, 3], reduce="sum"), [range(50), range(50)]
        kv.push_rows(tables, ids, [full(50, 2, 1), full(50, 3, 1)])
        out = [full(50, 2, 0), full(50, 6, 0)[:, ::2]]
        versions = kv.pull_rows(tables, ids, out, wait=False).versions
        kv.pull_rows(tables, ids, out, changed_since=versions)  # a table's first has it keep track
        kv.push_rows(tables, [[kv.rank]] * 2, [full(1, 2, 5), full(1, 3, 5)])
        kv.pull_rows(tables, ids, out, changed_since=versions)
        assert [rows[:, 0].tolist() for rows in out] == [[7, 7] + [2] * 48] * 2

        out[0][:] = -1  # which shows what comes
        tables[0].pull(ids[0], out[0], changed_since=versions[0])
        assert out[0][:2, 0].tolist() == [7, 7]
        assert (out[0] == -1).mean() > 0.5
        with pytest.raises(gradkv.InvalidError, match="needs the `out`"):
            tables[0].pull(ids[0], changed_since=versions[0])

    job.run(2, worker)
