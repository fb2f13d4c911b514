"""A table's changes since a cursor, against full scans and against what the test itself wrote."""

import numpy as np
import pytest
import safetensors.numpy
from cli_support import cli, cli_json, refusal
from conftest import Job, until, while_repeating
from durable import DurableJob

import gradkv


def ones(count, dim=4):
    return np.ones((count, dim), np.float32)


def by_id(ids, rows):
    return {id_: row.tobytes() for id_, row in zip(ids.tolist(), rows, strict=True)}


def scanned(table):
    return {id_: row for page in table.scan() for id_, row in by_id(*page).items()}


class Copy:
    """What a server of predictions would keep."""

    def __init__(self):
        self.rows, self.cursor = {}, None

    def update(self, table):
        changes = table.changes(since=self.cursor)
        ids, deleted = changes.ids.tolist(), changes.deleted.tolist()
        assert (ids, deleted) == (sorted(set(ids)), sorted(set(deleted) - set(ids)))
        if changes.complete:
            self.rows.clear()
        for id_ in deleted:
            self.rows.pop(id_, None)
        self.rows.update(by_id(changes.ids, changes.rows))
        self.cursor = changes.cursor
        return changes


def told(changes):
    return changes.ids.tolist(), changes.deleted.tolist(), changes.complete


def test_changes_are_exactly_what_was_written_and_removed(job):
    step = np.array([0.1, 0.2, 0.3, 1000], np.float32)

    def worker(kv):
        t = kv.table("t", dim=4, init="zeros", optimizer="add", reduce="sum", pull_codec="int8")
        t.push([1, 2, 3, -1], ones(4))
        first = t.changes()
        kv.barrier()
        t.push([2 + kv.rank * 5], step)
        if kv.rank == 0:
            t.delete([3, 1, 99])
            t.set([1], 5 * ones(1))
        kv.barrier()
        second = t.changes(since=first.cursor)
        return first, second, t.changes(second.cursor)

    for first, second, third in job.run(2, worker):
        assert told(first) == ([1, 2, 3, 2**64 - 1], [], True)
        assert told(second) == ([1, 2, 7], [3], False)
        assert second.rows.tolist() == [[5] * 4, (2 + step).tolist(), step.tolist()]
        assert told(third) == ([], [], False)
        assert third.rows.shape == (0, 4)


BOUNDS = [
    {},
    {"max_rows": 200},
    {"expire_after": 4, "admit_after": 2},
    {"max_rows": 300, "expire_after": 6, "consistency": "async"},
]


@pytest.mark.parametrize("seed", range(len(BOUNDS)))
def test_a_copy_fed_only_by_changes_equals_a_scan(seed, daemon, tmp_path):
    job = Job([daemon(threads=lanes, data_dir=tmp_path / str(lanes)) for lanes in (2, 3)])
    rng = np.random.default_rng(seed)
    with job.open() as kv, job.observe() as observer:
        t = kv.table("t", dim=4, optimizer="adagrad", lr=0.1, **BOUNDS[seed])
        kv.checkpoint()
        readers = [(Copy(), observer.table("t"), 0.6), (Copy(), t, 0.1)]
        rolled_back, deletions = {copy for copy, _, _ in readers}, 0
        for step in range(200):
            ids = rng.integers(0, 600, rng.integers(0, 120))
            rows = rng.standard_normal((len(ids), 4), np.float32)
            deed = rng.choice(["push", "set", "delete", "bound"], p=[0.6, 0.15, 0.2, 0.05])
            if step % 70 == 40:
                kv.checkpoint()
            elif step % 70 == 60:
                kv.restore()
                rolled_back = {copy for copy, _, _ in readers}
            elif deed == "bound":
                t.configure(max_rows=int(rng.choice([0, 50, 250])))
            elif deed == "delete":
                t.delete(ids)
            else:
                getattr(t, deed)(ids, rows)
            expected = scanned(t)
            for copy, table, eagerness in readers:
                if rng.random() < eagerness:
                    changes = copy.update(table)
                    assert copy.rows == expected, step
                    assert changes.complete == (copy in rolled_back), step
                    rolled_back.discard(copy)
                    deletions += len(changes.deleted)
        assert deletions > 500


def test_a_copy_made_while_the_table_trains_is_right_once_it_rests(ps):
    with ps.open() as kv, ps.observe() as observer:
        t = kv.table("t", dim=2048, optimizer="sgd", lr=0.1, max_rows=1500)  # 63 rows to a page
        copy, rng = Copy(), np.random.default_rng(1)

        def step():
            t.push(rng.integers(0, 3000, 300), ones(300, 2048))
            t.delete(rng.integers(0, 3000, 50))

        def follow():
            until(lambda: copy.update(observer.table("t")) and kv.stat("t").version > 120)

        while_repeating(step, follow)
        assert not copy.update(observer.table("t")).complete
        assert copy.rows == scanned(t)


def test_only_what_changed_travels(ps):
    with ps.open() as kv, ps.observe() as observer:
        t = kv.table("t", dim=4)
        t.set(range(300_000), ones(300_000))
        first = observer.table("t").changes()
        assert np.array_equal(first.ids, np.arange(300_000))
        t.set(range(0, 300_000, 3000), 2 * ones(100))
        before = observer.bytes_received
        changes = observer.table("t").changes(first.cursor)
        assert changes.ids.tolist() == list(range(0, 300_000, 3000))
        assert observer.bytes_received - before < 10_000


def test_a_reader_that_missed_too_many_removals_gets_everything(daemon):
    with Job([daemon(threads=1)]).open() as kv:
        t = kv.table("t", dim=4)
        t.set(range(10_000), ones(10_000))
        old = t.changes().cursor
        t.delete(range(96))
        recent = t.changes(old).cursor
        t.delete(range(96, 4096))
        assert told(t.changes(old)) == ([], list(range(4096)), False)
        t.delete([4096])
        assert told(t.changes(old)) == (list(range(4097, 10_000)), [], True)
        assert told(t.changes(recent)) == ([], list(range(96, 4097)), False)

        t.configure(max_rows=10)
        cut = t.changes(recent)
        assert (len(cut.ids), cut.complete) == (10, True)
        assert told(t.changes(cut.cursor)) == ([], [], False)


@pytest.mark.parametrize("event", ["restart", "crash", "delete", "replace", "drop", "other table"])
def test_a_cursor_of_another_history_gives_everything(event, daemon, tmp_path):
    """The second history reaches the same version by as many writes."""
    job = DurableJob(daemon, tmp_path, 2)

    def write(name, id_, **options):
        with job.open(**options) as kv:
            t = kv.table(name, dim=4)
            t.changes()
            t.set([id_], ones(1))
            return t.changes().cursor

    cursor, name = write("t", 1), "u" if event == "other table" else "t"
    if event in ("restart", "crash"):
        (job.stop if event == "restart" else job.kill)(*[1] * (event == "restart"))
        job.start(*[1] * (event == "restart"))
    elif event in ("delete", "drop"):
        with job.observe() as kv:
            kv.drop() if event == "drop" else kv.delete("t")
    write(name, 2, if_exists="replace" if event == "replace" else "resume")
    with job.observe() as kv:
        expected = [1, 2] if event == "restart" else [2]
        assert told(kv.table(name).changes(cursor)) == (expected, [], True)


def test_a_checkpoint_always_gives_everything(daemon, tmp_path):
    job = DurableJob(daemon, tmp_path, 1)
    with job.open() as kv:
        kv.table("t", dim=4).set([3, 4], ones(2))
        kv.checkpoint()
        with job.observe(checkpoint="latest") as view:
            first = view.table("t").changes(kv.table("t").changes().cursor)
            assert told(first) == told(view.table("t").changes(first.cursor)) == ([3, 4], [], True)


def test_the_journal_is_counted_and_gives_way_to_a_run(daemon):
    count, job = 500_000, Job([daemon(threads=1, max_memory="32MiB")])
    with job.open() as kv, job.observe() as observer:
        t = kv.table("t", dim=1)
        for first in range(0, count, 100_000):
            t.set(range(first, first + 100_000), ones(100_000, 1))

        def memory():
            return observer.jobs()[0].memory_bytes

        alone = memory()
        cursor = observer.table("t").changes().cursor
        assert 4 * count < memory() - alone < 5 * count
        kv.init("w", np.zeros((2**25 - alone - 2**20) // 8, np.float32))  # 1 MiB is left
        until(lambda: memory() < 2**25)
        t.delete([0])
        for _ in range(2):
            changes = observer.table("t").changes(cursor)
            assert (len(changes.ids), changes.complete) == (count - 1, True)
            cursor = changes.cursor


def test_a_pull_of_changed_rows_sees_an_eviction_that_came_before_the_journal(ps):
    with ps.open() as kv:
        t = kv.table("t", dim=4, init="zeros")
        t.set(range(100), ones(100))
        held = t.pull(range(100))
        t.configure(max_rows=12)
        t.pull(range(100), held, changed_since=kv.stat("t").version)
        assert held[:, 0].sum() == 12


def test_bad_cursors_and_keys_are_named(ps):
    with ps.open() as kv:
        t = kv.table("t", dim=4)
        t.set([1], ones(1))
        good = t.changes().cursor
        for bad in "7", "yesterday", good[:-1], good + "\n", "-" + good:
            with pytest.raises(gradkv.InvalidError, match="is not a cursor"):
                t.changes(bad)
        with pytest.raises(gradkv.InvalidError, match="a str, not int"):
            t.changes(7)
        assert told(t.changes("9" + good)) == ([1], [], True)
        kv.delete("t")
        with pytest.raises(gradkv.NotFoundError, match="'t'"):
            t.changes(good)
        kv.set("t", ones(1))
        with pytest.raises(gradkv.MismatchError, match="not a table"):
            t.changes(good)


def test_export_since_writes_changes_and_tells_the_next_cursor(ps, tmp_path):
    path = tmp_path / "changes.safetensors"

    def saved():
        return {name: t.tolist() for name, t in safetensors.numpy.load_file(path).items()}

    with ps.open() as kv:
        t = kv.table("t", dim=2)
        t.set([9, 3, 5], np.array([[9, 9], [3, 3], [5, 5]], np.float32))
        kv.set("bias", np.ones(1, np.float32))
        first = cli_json("export", "--since", "0", path, job=ps)
        assert (first["rows"], first["deleted"], first["complete"]) == (3, 0, True)
        assert saved() == {
            "bias": [1],
            "t.ids": [3, 5, 9],
            "t.rows": [[3, 3], [5, 5], [9, 9]],
            "t.deleted": [],
            "t.complete": True,
        }
        t.set([4], ones(1, 2))
        t.delete([9, 3])
        said = cli("export", "--since", first["cursor"], path, "t", job=ps).stdout.splitlines()
        expected = {"t.ids": [4], "t.rows": [[1, 1]], "t.deleted": [3, 9], "t.complete": False}
        assert saved() == expected
        assert said[1] == "table 't' has 1 row written and 2 deleted"
        cursor = said[2].removeprefix("next cursor: ")
        assert told(t.changes(cursor)) == ([], [], False)

        cli("export", "--since", cursor, tmp_path / "none.npz", "t", job=ps)
        with np.load(tmp_path / "none.npz") as none:
            assert (none["t.rows"].shape, bool(none["t.complete"])) == ((0, 2), False)
        assert cli_json("export", "--since", "", path, "t", job=ps)["complete"]
        assert "not a cursor" in refusal("export", "--since", "x", path, job=ps, status=2)
        kv.table("u", dim=2)
        assert "include 2" in refusal("export", "--since", "0", path, job=ps, status=2)
        assert "include 0" in refusal("export", "--since", "0", path, "bias", job=ps, status=2)
