"""Embedding tables, against NumPy and the optimizers' formulas."""

import math

import numpy as np
import pytest
from conftest import Job, in_threads, while_repeating

import gradkv

EDGE_IDS = [0, 2**53 + 1, 2**63, 2**64 - 1]


def ones(count, dim):
    return np.ones((count, dim), np.float32)


def stored(table):
    return {int(i): row for ids, rows in table.scan() for i, row in zip(ids, rows, strict=True)}


def batch(rank, step, dim, vocabulary=300, count=200):
    rng = np.random.default_rng([rank, step])
    return rng.integers(0, vocabulary, count), rng.standard_normal((count, dim), np.float32)


def test_rows_come_in_request_order_and_repeats_are_summed(job):
    def worker(kv):
        t = kv.table("t", dim=3, init="zeros", optimizer="add")
        ids = [EDGE_IDS[i] for i in (3, 1, 3, 0, 2, 3)]
        t.push(ids, np.arange(18, dtype=np.float32).reshape(6, 3))
        t.push([], ones(0, 3))
        assert t.pull([]).shape == (0, 3)
        assert sorted(stored(t)) == EDGE_IDS
        return t.pull([2**63, 2**53, 2**64 - 1, 0, 2**53 + 1, -1])

    last = [42, 48, 54]
    for rows in job.run(2, worker):
        assert rows.tolist() == [[24, 26, 28], [0, 0, 0], last, [18, 20, 22], [6, 8, 10], last]


def test_a_push_of_nothing_does_not_hide_the_later_ones_of_its_batch(job):
    def worker(kv):
        t = kv.table("t", dim=2, init="zeros", optimizer="add")
        kv.push_rows([t, t, t], [None, [7], [7, 8]], [None, ones(1, 2), ones(2, 2)])
        return t.pull([7, 8])

    for rows in job.run(2, worker):
        assert rows.tolist() == [[4, 4], [2, 2]]


def test_consecutive_ids_spread_evenly(ps):
    with ps.open() as kv:
        t = kv.table("t", dim=1)
        t.set(range(100_000), np.arange(100_000, dtype=np.float32))
        stat = kv.stat("t", summarize=True)
        assert (stat.is_table, stat.shape, stat.bytes) == (True, (100_000, 1), 400_000)
        assert [part.size for part in stat.parts] == pytest.approx([100_000 / 6] * 6, rel=0.05)
        assert (stat.summary.max, stat.summary.mean) == (99_999, 49_999.5)
        assert kv.jobs() and kv.stats()[0].shape == stat.shape
        ids, rows = map(np.concatenate, zip(*t.scan(batch=7001), strict=True))
        assert np.array_equal(np.sort(ids), np.arange(100_000))
        assert np.array_equal(rows[:, 0], ids)


def test_mistakes_are_refused_by_name_and_change_nothing(job):
    with job.open() as kv:
        t = kv.table("t", dim=4, optimizer="sgd")
        kv.init("w", np.zeros(4, np.float32))
        for call, message in [
            (lambda: t.pull(np.array([1.0])), "integers, not float64"),
            (lambda: t.pull([1.5]), "integers"),
            (lambda: t.pull([2**64]), "at most 64 bits"),
            (lambda: t.pull([True]), "integers"),
            (lambda: t.push([1, 2], ones(3, 4)), "2 rows of dim 4 are 8 elements"),
            (lambda: t.push([1, 2], ones(4, 2)), "dim 4"),
            (lambda: t.push([1], np.ones((1, 4))), "given 4 of f64"),
            (lambda: t.push([1], None), "needs their gradients"),
            (lambda: t.configure(momentum=0.9), "turned on or off"),
            (lambda: kv.pull("t"), "it is a table"),
            (lambda: kv.set("t", ones(1, 4)), "it is a table"),
            (lambda: kv.table("w"), "not a table"),
            (lambda: gradkv.Table(kv, "w", 4).pull([1]), "not a table"),
            (lambda: gradkv.Table(kv, "u", 4).set([1], ones(1, 4)), "no such key"),
            (lambda: kv.table("u", seed=1), "needs dim"),
            (lambda: kv.table("u", dim=4, codec="topk"), "codec=topk.*fp16, bf16 or int8"),
            (lambda: kv.table("u", dim=4, codec="int4"), "codec=int4.*fp16, bf16 or int8"),
            (lambda: kv.table("u", dim=4, pull_codec="1bit"), "pull_codec=1bit"),
            (lambda: kv.table("u", dim=4, optimizer="sgd", rowwise=True), "optimizer=adagrad"),
            (lambda: kv.init("u", ones(1, 4), max_rows=5), "for tables"),
            (lambda: kv.init("u", ones(0, 4), dim=4), "for tables"),
        ]:
            with pytest.raises(gradkv.Error, match=message):
                call()
        assert (len(t), kv.stat("t").version, kv.keys()) == (0, 0, ["t", "w"])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("dim", r"a table of f32\[5\] rows, but rank 0 declared a table of f32\[4\]"),
        ("seed", "seed=5"),
    ],
)
def test_ranks_must_declare_alike(job, option, message):
    def worker(kv):
        kv.table("t", **{"dim": 4, option: 4 + kv.rank})
        kv.barrier()

    with pytest.raises(gradkv.MismatchError, match=message):
        job.run(2, worker)


def test_unwritten_rows_follow_their_distribution_and_store_nothing(job):
    with job.open() as kv:
        t = kv.table("normal", dim=50, init="normal", scale=2, seed=1)
        rows = t.pull(range(4000))
        assert len(t) == 0
        values = np.sort(rows.ravel())
        cdf = np.array([(1 + math.erf(x / 2 / math.sqrt(2))) / 2 for x in values[::100]])
        assert np.abs(cdf - np.arange(len(cdf)) / len(cdf)).max() < 0.004
        assert np.abs(np.corrcoef(rows.T) - np.eye(50)).max() < 0.08
        assert np.array_equal(kv.table("same", dim=50, scale=2, seed=1).pull(range(4000)), rows)
        assert not np.array_equal(kv.table("other", dim=50, scale=2, seed=2).pull([0]), rows[:1])
        uniform = kv.table("uniform", dim=50, init="uniform", scale=3).pull(range(4000))
        assert np.quantile(uniform, [0, 0.25, 0.5, 1]) == pytest.approx([-3, -1.5, 0, 3], abs=0.03)


def test_a_sync_round_counts_empty_pushes(job):
    """As in MXNet's test of row_sparse keys: ranks push some rows or none, and pull a few."""

    def worker(kv):
        t = kv.table("t", dim=5, init="zeros", optimizer="sgd", lr=1, maximize=True, reduce="sum")
        expected = np.zeros((40, 5), np.float32)
        for step in range(6):
            for rank in range(3):
                ids = batch(rank, step, 5, 40, 0 if (rank + step) % 3 == 0 else 9)[0]
                np.add.at(expected, ids, rank + 1)
                if rank == kv.rank:
                    t.push(ids, ones(len(ids), 5) * (rank + 1))
            wanted = batch(kv.rank, 100 + step, 5, 40, 25)[0].reshape(5, 5)
            assert np.array_equal(t.pull(wanted), expected[wanted])
        assert t.pull([], wait=False).version == 6

    job.run(3, worker)


def sgd(w, g, state, step):
    state[0] = 0.9 * state[0] + g
    return w - 0.1 * state[0]


def adam(w, g, state, step):
    state[0] = 0.9 * state[0] + 0.1 * g
    state[1] = 0.999 * state[1] + 0.001 * g * g
    return w - 0.1 * state[0] / (1 - 0.9**step) / (np.sqrt(state[1] / (1 - 0.999**step)) + 1e-8)


def rowwise(w, g, state, step):
    state[0] += np.mean(g * g)
    return w - 0.1 * g / (np.sqrt(0.5 + state[0]) + 1e-10)


def ftrl(w, g, state, step):
    root = np.sqrt(state[1] + g * g)
    state[0] += g - (root - np.sqrt(state[1])) / 0.1 * w
    state[1] += g * g
    shrunk = np.sign(state[0]) * np.maximum(np.abs(state[0]) - 0.2, 0)
    return -shrunk / ((1 + root) / 0.1 + 0.3)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (sgd, {"optimizer": "sgd", "momentum": 0.9}),
        (adam, {"optimizer": "adam"}),
        (rowwise, {"optimizer": "adagrad", "rowwise": True, "initial_accumulator_value": 0.5}),
        (ftrl, {"optimizer": "ftrl", "l1": 0.2, "l2": 0.3}),
    ],
)
def test_optimizers_update_only_pushed_rows_with_the_weighted_mean(job, formula, options):
    def worker(kv):
        t = kv.table("t", dim=19, scale=1, lr=0.1, **options)
        before = t.pull(range(1000))
        for step in range(1, 6):
            t.push(*batch(kv.rank, step, 19, 1000), weight=1 + 2 * kv.rank)
        return before, t.pull(range(1000))

    (before, after), other = job.run(2, worker)
    expected, states = before.astype(np.float64), np.zeros((1000, 2, 19))
    for step in range(1, 6):
        mean = np.zeros_like(expected)
        for rank in range(2):
            ids, grads = batch(rank, step, 19, 1000)
            np.add.at(mean, ids, grads * (1 + 2 * rank) / 4)
        for i in np.flatnonzero(mean.any(axis=1)):
            expected[i] = formula(expected[i], mean[i], states[i], step)
    np.testing.assert_allclose(after, expected, atol=1e-4)
    assert np.array_equal(after, other[1])
    assert 0 < (after == before).all(axis=1).sum() < 1000


def test_the_bits_depend_on_neither_mode_nor_servers(servers):
    def worker(kv):
        t = kv.table("t", dim=64, optimizer="adagrad", lr=0.1, admit_after=2)
        for step in range(4):
            t.push(*batch(kv.rank, step, 64, 5000, 4000))
        return t.pull(range(5000)).tobytes()

    jobs = Job(), Job(servers), Job(servers[:1])
    assert len({rows for job in jobs for rows in job.run(3, worker, deterministic=True)}) == 1


@pytest.mark.parametrize("zstd", [False, True])
@pytest.mark.parametrize(("codec", "error"), [("fp16", 2**-10), ("bf16", 2**-7), ("int8", 0.01)])
def test_codecs_keep_each_row_to_its_own_scale(job, codec, error, zstd):
    rows = batch(0, 0, 40, count=3000)[1] * np.logspace(-2, 3, 3000, dtype=np.float32)[::-1, None]
    rows[::2] = 0

    def worker(kv):
        t = kv.table("t", dim=40, init="zeros", codec=codec, pull_codec=codec, zstd=zstd)
        sent = kv.bytes_sent
        t.push(range(3000), rows / 2)
        pulled = t.pull(range(3000))
        assert kv.bytes_sent - sent < rows.nbytes * 0.8
        return pulled

    first, second = job.run(2, worker)
    assert np.array_equal(first, second)
    assert (np.abs(first - rows).max(axis=1) <= error * np.abs(rows).max(axis=1)).all()
    assert not np.array_equal(first, rows)


def test_set_keeps_the_state_and_delete_forgets_it(job):
    with job.open() as kv:
        t = kv.table("t", dim=2, optimizer="adagrad", lr=1)
        initial = t.pull([2])
        t.push([1, 2], ones(2, 2) * 3)
        t.set([1, 1], np.array([[5, 5], [7, 7]], np.float32))
        t.delete([2, 99])
        assert (len(t), t.pull([2]).tolist()) == (1, initial.tolist())
        t.configure(lr=2)
        t.push([1, 2], ones(2, 2) * 4)
        np.testing.assert_allclose(t.pull([1, 2]), [[7 - 2 * 4 / 5] * 2, initial[0] - 2])
        kv.delete("t")
        assert len(kv.table("t", dim=3)) == 0


def test_a_gradient_that_is_not_finite_skips_the_round_on_every_shard(job):
    def worker(kv):
        t = kv.table("t", dim=2, optimizer="sgd")
        grads = ones(100, 2)
        grads[7, 1] = np.nan if kv.rank else 1
        request = t.push(range(100), grads, wait=False)
        assert (request.skipped, request.version, len(t)) == ([1], 0, 0)

    job.run(2, worker)


def test_ranks_without_data_leave_the_mean_alone(job):
    def worker(kv):
        t = kv.table("t", dim=1, init="zeros", optimizer="sgd", lr=1)
        t.push(*(([5], ones(1, 1)) if kv.rank else (None, None)))
        for _ in range(3 * kv.rank):
            t.push([5], ones(1, 1))
        kv.drain()
        return t.pull(5).tolist()

    assert job.run(2, worker) == [[-4], [-4]]


@pytest.mark.parametrize("staleness", [None, 1])
def test_async_pushes_each_count_once(job, staleness):
    def worker(kv):
        t = kv.table(
            "t", dim=64, init="zeros", optimizer="add", consistency="async", staleness=staleness
        )
        for step in range(1, 21):
            t.push(range(3000), ones(3000, 64))
            least = step + 2 * (step - 1) if staleness else step
            assert t.pull(range(0, 3000, 7)).min() >= least
        kv.barrier()
        assert (t.pull(range(3000)) == 60).all()

    job.run(3, worker)


def test_the_least_recently_updated_rows_are_evicted():
    with gradkv.open() as kv:
        t = kv.table("t", dim=1, init="zeros", optimizer="add", max_rows=100)
        recent = {}
        for step in range(300):
            ids = np.unique(batch(0, step, 1, 400, 8)[0])
            t.pull(range(400))
            t.push(ids, ones(len(ids), 1))
            for i in ids.tolist():
                recent[i] = recent.pop(i, 0) + 1
            recent = dict(list(recent.items())[-100:])
        assert {i: row[0] for i, row in stored(t).items()} == recent


def test_max_rows_bounds_all_shards_together(job):
    def worker(kv):
        t = kv.table("t", dim=8, optimizer="adam", max_rows=1001)
        for step in range(20):
            t.push([0, *range(1 + 500 * step, 500 * step + 500)], ones(500, 8))
        assert len(t) == 1001
        assert {0, *range(9501, 10_000)} <= set(stored(t))

    job.run(2, worker)


def test_an_id_is_admitted_after_so_many_rounds(job):
    def worker(kv):
        t = kv.table("t", dim=1, init="zeros", optimizer="add", admit_after=3)
        for step in range(4):
            ids = [i for i in range(1, 5) if step < i] * 2
            t.push(ids, ones(len(ids), 1))
        assert {i: row[0] for i, row in stored(t).items()} == {3: 4, 4: 8}

    job.run(2, worker)


def test_an_observer_never_reads_a_mix_of_rounds(ps):
    def watch():
        with ps.observe() as observer:
            t, version = observer.table("t"), 0
            for _ in range(30):
                request = t.pull(range(500), newer_than=version, wait=False)
                version = request.version
                assert (request.wait() == version).all()
            with pytest.raises(gradkv.BusyError):
                t.delete([1])

    with ps.open() as kv:
        trained = kv.table("t", dim=4, init="zeros", optimizer="add")
        while_repeating(lambda: trained.push(range(500), ones(500, 4), wait=False).wait(), watch)


def test_survivors_go_on_without_a_lost_rank(ps):
    def rank(number):
        kv = ps.open(number, 3, on_loss="continue")
        t = kv.table("t", dim=1, init="zeros", optimizer="sgd", lr=1)
        for step in range(4):
            if (number, step) == (2, 2):
                kv.abandon("gone")
                with pytest.raises(gradkv.Error):
                    kv.close()
                return None
            t.push(range(50), ones(50, 1) * 2 * number, wait=False).wait()
        with kv:
            return set(t.pull(range(50)).ravel())

    assert in_threads(3, rank) == [{-6}, {-6}, None]


def test_a_stalled_round_names_the_rank(job):
    def worker(kv):
        t = kv.table("t", dim=1)
        if kv.rank == 0:
            t.push([1], ones(1, 1), wait=False).wait()
        t.pull([], newer_than=5)

    with pytest.raises(gradkv.TimedOutError, match=r"'t' round 1: rank 1 .* has not pushed it"):
        in_threads(2, lambda r: worker(job.open(r, 2, stall_timeout=30 if r else 0.3)))


def test_the_memory_limit_stops_growth_and_not_updates(daemon):
    job = Job([daemon(threads=1, max_memory="4M")])
    with job.open() as kv:
        t = kv.table("t", dim=64, optimizer="sgd")
        with pytest.raises(gradkv.OutOfMemoryError, match=r"table 't'.*max-memory"):
            for step in range(100):
                t.set(range(1000 * step, 1000 * step + 1000), ones(1000, 64))
        assert len(t) == 1000 * step
        assert kv.jobs()[0].memory_bytes <= len(t) * (256 + 32)
        t.push(range(100), ones(100, 64), wait=False).wait()
        with pytest.raises(gradkv.OutOfMemoryError, match="so many rows"):
            t.pull(range(60_000))
        kv.delete("t")
        assert kv.jobs()[0].memory_bytes == 0


def test_a_named_job_keeps_its_tables(ps):
    for count in 1, 2:
        with ps.open() as kv:
            t = kv.table("t", dim=65536, init="zeros", optimizer="add")
            t.push([1, 2, 3], ones(3, 65536))
            assert (t.pull([3, 1]) == count).all()
            assert len(stored(t)) == 3
