"""The ranks of a host reduce among themselves first, and a program notices only the speed."""

import functools
import itertools

import numpy as np
import pytest
from conftest import PATIENCE_S
from hosts import (
    INTERLEAVED,
    LARGE,
    LENGTH,
    MODES,
    TWO_BY_TWO,
    Bfloat16,
    Job,
    assert_close,
    assert_same,
    data,
    forks,
    total,
    uneven_job,
    zeros,
)

SHORT = 20_001  # still well above what a rank sends by itself


@pytest.fixture(params=MODES)
def job(request, network):
    return uneven_job(network, request.param)


def noise(rank, count):
    return np.random.default_rng(rank).uniform(-1, 1, count).astype(np.float32)


# ---- Results


def check_sizes(kv):
    for count in 0, 1, 1025, 4096, 4097, 65_537, 200_003:
        expected = total(range(kv.size), count)
        assert_same(kv.allreduce("x", data(kv.rank, count)), expected)
        if count:
            first = kv.init(count, data(kv.rank, count))
            assert_same(first, data(0, count))
            assert_same(kv.pushpull(count, data(kv.rank, count)), expected)
            kv.push(count, 2 * data(kv.rank, count))
            assert_same(kv.pull(count), 2 * expected)


def check_clipping(kv):
    lengths = {"long": 200_003, "short": 9}
    keys, sums = list(lengths), [total(range(kv.size), n, np.float64) for n in lengths.values()]
    weights = kv.init(keys, [zeros(n) for n in lengths.values()], optimizer="add")
    kv.pushpull(keys, [data(kv.rank, n) for n in lengths.values()], weights, max_grad_norm=3)
    for actual, one in zip(weights, sums, strict=True):
        assert_close(actual, 3 * one / np.linalg.norm(np.concatenate(sums)))


def check_broadcasts_and_gathers(kv):
    lengths = [LENGTH, 0, 3, 20_000, 4097, 9000][: kv.size]
    parts = [data(rank, length) for rank, length in enumerate(lengths)]
    for root in range(kv.size):
        assert_same(kv.broadcast("b", data(kv.rank, LENGTH), root), data(root, LENGTH))
        gathered = kv.gather("g", parts[kv.rank], root)
        for got, part in zip(gathered or [], parts if kv.rank == root else [], strict=True):
            assert_same(got, part)
    for got, part in zip(kv.allgather("all", parts[kv.rank]), parts, strict=True):
        assert_same(got, part)


def check_keys_in_opposite_orders(kv):
    lengths = [(7, 5000, SHORT, LENGTH)[key % 4] + key for key in range(16)]
    keys = list(range(len(lengths)))
    names = [f"layer {key}" for key in keys]
    kv.init(names, [zeros(length) for length in lengths])
    for step in range(2):
        requests = {}
        for key in keys[:: 1 if (kv.rank + step) % 2 else -1]:
            mine, priority = data(kv.rank, lengths[key], step=key + step), key * kv.rank % 5
            call = kv.pushpull if key % 3 else kv.allreduce
            name = names[key] if key % 3 else f"sum {key}"
            requests[key] = call(name, mine, priority=priority, wait=False)
        for key, request in requests.items():
            assert_same(request.wait(), total(range(kv.size), lengths[key], step=key + step))
    batch = keys[kv.rank :] + keys[: kv.rank]
    sums = kv.pushpull([names[k] for k in batch], [data(kv.rank, lengths[k]) for k in batch])
    for key, one in zip(batch, sums, strict=True):
        assert_same(one, total(range(kv.size), lengths[key]))


PLACES = {
    "ps": {"mode": "ps"},
    "ps, 2x2, TLS": {"mode": "ps", "layout": TWO_BY_TWO, "servers": [5], "tls": True},
    "ps, a server beside ranks": {"mode": "ps", "servers": [0, 5]},
    "ps, its only server beside ranks": {"mode": "ps", "layout": INTERLEAVED, "servers": [0]},
    "ps, one host": {"mode": "ps", "layout": [[0, 1, 2]]},
    "ps, only TCP": {"mode": "ps", "layout": INTERLEAVED, "shared_memory": "off"},
    "allreduce": {"mode": "allreduce"},
    "allreduce, 2x2, TLS": {"mode": "allreduce", "layout": TWO_BY_TWO, "tls": True},
    "allreduce, rank 0 alone": {"mode": "allreduce", "layout": [[0], [1, 2, 3]]},
    "allreduce, only TCP": {"mode": "allreduce", "layout": TWO_BY_TWO, "shared_memory": "off"},
    "allreduce, ring": {"mode": "allreduce", "layout": INTERLEAVED, "algorithm": "ring"},
    "hybrid": {"mode": "hybrid"},
    "hybrid, a server beside ranks": {"mode": "hybrid", "servers": [0, 5]},
    "hybrid, TLS": {"mode": "hybrid", "layout": INTERLEAVED, "servers": [4], "tls": True},
}


@pytest.mark.parametrize("place", PLACES)
def test_results_do_not_depend_on_where_ranks_and_servers_are(network, place):
    def worker(kv):
        check_sizes(kv)
        check_clipping(kv)
        check_broadcasts_and_gathers(kv)
        check_keys_in_opposite_orders(kv)

    Job(network, **PLACES[place]).run(worker)


def test_a_host_with_more_ranks_than_a_group_holds(network):
    def worker(kv):
        assert_same(kv.allreduce("x", data(kv.rank, LENGTH)), total(range(18), LENGTH))

    Job(network, "ps", [range(17), [17]], servers=[5]).run(worker)


def test_every_dtype_and_reduction(job):
    def inputs(dtype):
        """Integers wrap, and f64 has bits that f32 would lose."""
        random, shape = np.random.default_rng(0), (job.size, SHORT)
        if np.issubdtype(dtype, np.integer):
            return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
        bound = {np.float16: 300, np.float32: 2**20, np.float64: 2**48}[dtype]
        return random.integers(-bound, bound, shape).astype(dtype)

    def worker(kv):
        for dtype in np.float16, np.float32, np.float64, np.int8, np.uint8, np.int32, np.int64:
            values = inputs(dtype)
            wanted = {"sum": values.sum(0, dtype), "min": values.min(0), "max": values.max(0)}
            for reduce, expected in wanted.items():
                key = f"{reduce} of {dtype.__name__}"
                kv.init(key, np.zeros_like(expected), reduce=reduce)
                stored = kv.pushpull(key, values[kv.rank].copy())
                assert_same(stored, expected, key)
                result = kv.allreduce("x", values[kv.rank].copy(), reduce=reduce)
                assert_same(result, expected, key)
            if np.issubdtype(dtype, np.floating):
                result = kv.allreduce("x", values[kv.rank].copy(), reduce="mean")
                assert_close(result, values.mean(0, np.float64), 4 * np.finfo(dtype).eps)
        flags = inputs(np.int8) > 64
        assert_same(kv.allreduce("x", flags[kv.rank].copy(), reduce="max"), flags.any(0))
        assert_same(kv.allreduce("x", ~flags[kv.rank], reduce="min"), (~flags).all(0))

        # Sums of 16-bit floats are rounded once, even if a host's sum does not fit the dtype.
        random = np.random.default_rng(1)
        values = random.integers(-255, 256, (kv.size, LENGTH))
        expected = Bfloat16.nearest(values.sum(0)).widened()
        result = kv.allreduce("x", Bfloat16.nearest(values[kv.rank]))
        assert_same(result.widened(), expected)
        kv.init("bf16", Bfloat16.nearest(zeros()))
        result = kv.pushpull("bf16", Bfloat16.nearest(values[kv.rank]))
        assert_same(result.widened(), expected)
        values = random.integers(-2047, 2048, (kv.size, LENGTH))
        values[:, 0] = 60_000, -60_000, -60_000, 60_000, 1, 2
        result = kv.allreduce("x", values[kv.rank].astype(np.float16))
        assert_same(result, values.sum(0).astype(np.float16))

    job.run(worker)


def test_weights_and_pushes_of_nothing(job):
    """Of some ranks of a host, of a whole host, and of everyone."""
    values = np.array([data(rank, SHORT) for rank in range(job.size)])
    cases = [
        [1, 2, 3, 4, 5, 6],
        [0.25, 1000, 0, 0.5, 7, 1],
        [0, 1, 2, 0, 3, 4],
        [None, 1, None, 3, 1, 2],
        [2, None, None, 1, None, 0],
        [None, None, None, None, 5, None],
    ]

    def worker(kv):
        out = kv.init("mean", zeros(SHORT), reduce="mean")
        kv.init("min", zeros(SHORT), reduce="min")
        for weights in cases:
            weight = weights[kv.rank]
            mine = None if weight is None else values[kv.rank]
            expected = np.average(values, 0, [one or 0 for one in weights])
            assert_close(kv.pushpull("mean", mine, out, weight=weight), expected)
            result = kv.allreduce("x", values[kv.rank].copy(), reduce="mean", weight=weight or 0)
            assert_close(result, expected)
            least = values[[one is not None for one in weights]].min(0)
            assert_same(kv.pushpull("min", mine, zeros(SHORT)), least)
        mine = values[kv.rank] if kv.rank % 2 else None
        request = kv.pushpull("mean", mine, zeros(SHORT), weight=0, wait=False)
        assert_same(request.wait(), out)
        assert request.version == len(cases)

    job.run(worker)


def test_a_skipped_round_changes_nothing_and_names_the_ranks(job):
    def worker(kv):
        keys, lengths = ["large", "small"], [LENGTH, 3]
        w = kv.init(keys, [zeros(n) for n in lengths], optimizer="sgd", lr=1, reduce="sum")
        causes = itertools.cycle([np.nan, "skip", np.inf])
        culprits = [[rank] for rank in range(kv.size)] + [[0, 3], [2, 4, 5], [1, 3]]
        for steps, (ranks, cause) in enumerate(zip(culprits, causes, strict=False)):
            grads, guilty = [data(kv.rank, n) for n in lengths], kv.rank in ranks
            if guilty and cause != "skip":
                grads[steps % 2][-1] = cause
            request = kv.pushpull(keys, grads, w, skip=guilty and cause == "skip", wait=False)
            assert (request.skipped, request.versions) == (ranks, [steps, steps])
            for one in w:
                assert_same(one, -steps * total(range(kv.size), len(one)))
            assert kv.pushpull(keys, [data(kv.rank, n) for n in lengths], wait=False).skipped == []

        values = np.array([data(rank, LENGTH) for rank in range(kv.size)])
        values[3, 0], values[2, -1] = np.nan, np.inf
        assert_same(kv.allreduce("no optimizer", values[kv.rank].copy()), values.sum(0))

    job.run(worker)


def test_optimizers_follow_their_formulas(job):
    weights = np.arange(1, job.size + 1)

    def worker(kv):
        keys, start = ["sgd", "adam"], noise(9, SHORT)
        got = [
            kv.init("sgd", start.copy(), optimizer="sgd", lr=0.1, momentum=0.9),
            kv.init("adam", start.copy(), optimizer="adam", lr=0.1),
        ]
        sgd, adam, b, m, v = start.astype(float), start.astype(float), 0, 0, 0
        for t, tuner in enumerate([*range(kv.size), 3, 0], 1):
            lr = 0.1 / t
            grads = [data(rank, SHORT, step=t) for rank in range(kv.size)]
            if kv.rank == tuner:
                kv.configure(keys, lr=lr)
            kv.pushpull(keys, [grads[kv.rank]] * 2, got, weight=weights[kv.rank].item())
            g = np.average(grads, 0, weights)
            b, m, v = 0.9 * b + g, 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            sgd -= lr * b
            adam -= lr * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
            assert_close(got, [sgd, adam], 1e-5, 1e-5, what=f"rank {tuner} set the rate")
        return np.array(got).tobytes()

    assert len(set(job.run(worker))) == 1


@pytest.mark.parametrize("shared_memory", ["auto", "off"])
def test_a_deterministic_sum_is_in_rank_order(job, shared_memory):
    inputs = np.random.default_rng(0).standard_normal((job.size, LENGTH), np.float32)

    def worker(kv):
        kv.init("w", zeros())
        sums = kv.allreduce("x", inputs[kv.rank].copy()), kv.pushpull("w", inputs[kv.rank].copy())
        assert {one.tobytes() for one in sums} == {functools.reduce(np.add, inputs).tobytes()}

    job.run(worker, deterministic=True, shared_memory=shared_memory)


# ---- The order of calls


def test_a_push_waits_for_no_sibling(job):
    def worker(kv):
        kv.init("w", zeros(), optimizer="add", reduce="sum")
        for late in range(kv.size):
            if kv.rank == late:
                job.meet()
            for _ in range(2):
                grad = data(kv.rank, LENGTH)
                kv.push("w", grad)
                grad[:] = -1
            if kv.rank != late:
                job.meet()
            assert_same(kv.pull("w"), 2 * (late + 1) * total(range(kv.size), LENGTH))

    job.run(worker)


@pytest.mark.parametrize("mode", ["ps", "hybrid"])
def test_an_observer_sees_what_was_pushed_before_a_barrier(network, mode):
    job = Job(network, mode, servers=[4])

    def worker(kv):
        out = kv.init("w", zeros(LARGE))
        mine, expected = data(kv.rank, LARGE), total(range(kv.size), LARGE)
        with job.observe() as reader:
            for step in range(kv.size):
                kv.push("w", mine + step)
                kv.barrier()
                if kv.rank == step:
                    assert reader.pull("w", out, wait=False).version == step + 1
                    assert_same(out, expected + kv.size * step)

    job.run(worker)


def test_rounds_go_on_without_the_ranks_that_drain(job):
    """Each rank runs out first in turn, then a whole host, and then one after another."""
    epochs = [[1 if rank == short else 2 for rank in range(6)] for short in range(6)]
    epochs += [[0, 2, 2, 0, 2, 2], [1, 2, 3, 4, 0, 2]]

    def worker(kv):
        kv.init("w", zeros(SHORT), reduce="mean")
        for steps in epochs:
            for step in range(steps[kv.rank]):
                active = [rank for rank in range(kv.size) if step < steps[rank]]
                mine, expected = data(kv.rank, SHORT, step=step), total(active, SHORT, step=step)
                assert_same(kv.allreduce("x", mine.copy()), expected, str(steps))
                if step == steps[kv.rank] - 1:
                    kv.push("w", mine)
                else:
                    assert_close(kv.pushpull("w", mine), expected / len(active))
            kv.drain()
            last = max(steps) - 1
            active = [rank for rank in range(kv.size) if steps[rank] > last]
            assert_close(kv.pull("w"), total(active, SHORT, step=last) / len(active))
            kv.barrier()

    job.run(worker)


def test_a_last_push_counts_though_its_rank_closes_at_once(job):
    for staying in [0, 4], [1, 2, 3]:

        def worker(kv, staying=staying):
            kv.init("w", zeros(LARGE))
            kv.push("w", data(kv.rank, LARGE, step=staying[0]))
            if kv.rank in staying:
                assert_same(kv.pull("w"), total(range(kv.size), LARGE, step=staying[0]))

        job.run(worker)


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4, 5], [4, 3, 5, 2, 1, 0]], ids=["up", "down"])
def test_with_servers_a_rank_closes_while_its_siblings_make_no_call(network, order):
    """Those that stay can still read, and push what is asynchronous."""
    job, closed = Job(network, "ps"), [forks.Event() for _ in order]
    expected = total(range(job.size), LARGE)

    def program(rank):
        turn = order.index(rank)
        with job.open(rank) as kv:
            kv.init("w", zeros(LARGE))
            kv.init("async", zeros(), consistency="async", optimizer="add")
            kv.push("w", data(rank, LARGE))
            if turn:
                assert closed[turn - 1].wait(PATIENCE_S)
                assert_same(kv.pull("w"), expected)
            assert_same(kv.pushpull("async", data(rank, LENGTH)), total(order[: turn + 1], LENGTH))
        closed[turn].set()

    job.each(program)
    assert_same(job.visit(lambda kv: kv.pull("w")), expected)


def test_a_deleted_key_comes_back_as_another(job):
    lives = [
        (LENGTH, np.float32, {"codec": "topk"}),
        (LENGTH, np.float32, {"codec": "topk", "ratio": 1}),  # which would send an old residual
        (9, np.float32, {}),
        (2 * LENGTH, np.int64, {}),
        (LENGTH, np.float64, {}),
    ]

    def worker(kv):
        for life, (count, dtype, options) in enumerate(lives):
            kv.init("w", np.zeros(count, dtype), **options)
            request = kv.pushpull("w", data(kv.rank, count, dtype), wait=False)
            assert request.version == 1
            if life:
                assert_close(request.wait(), total(range(kv.size), count, dtype))
            kv.barrier()
            if kv.rank == life:
                kv.delete("w")
            kv.barrier()

    job.run(worker)


# ---- Codecs


def test_codecs_lose_nothing_and_keep_their_range(job):
    values = np.array([noise(rank, SHORT) for rank in range(job.size)])
    weights = np.arange(1, job.size + 1)
    # What is left of one gradient after 24 rounds of zeros, as a root mean square.
    left = {"int8": 1e-6, "topk": 1e-6, "1bit": 0.01, "2bit": 0.06}
    settings = {"ratio": 0.25, "threshold": 0.0625}

    def check_feedback(kv, reduce, weight, expected, scale):
        keys = [f"{codec} {reduce}" for codec in left]
        for key, codec in zip(keys, left, strict=True):
            kv.init(key, zeros(SHORT), optimizer="add", reduce=reduce, codec=codec, **settings)
        for step in range(50 if kv.mode == "hybrid" else 25):
            kv.push(keys, [values[kv.rank] * (step == 0)] * len(keys), weight=weight)
        for key, bound in zip(keys, left.values(), strict=True):
            assert np.sqrt(np.mean((kv.pull(key) - expected) ** 2)) < bound * scale, key

    def worker(kv):
        check_feedback(kv, "sum", None, values.sum(0), kv.size)
        check_feedback(kv, "mean", kv.rank + 1, np.average(values, 0, weights), 1)

        result = kv.allreduce("2bit", zeros() + 0.75, codec="2bit", threshold=0.5)
        assert_close(result, 0.5 * kv.size)

        w = kv.init("fp16", zeros(), optimizer="sgd", lr=1, reduce="sum", codec="fp16")
        assert kv.pushpull("fp16", zeros() + 65_504, w, wait=False).skipped == []
        assert_close(w, -65_504 * kv.size)
        beyond = zeros() + (70_000 if kv.rank == 4 else 1)
        assert kv.pushpull("fp16", beyond, w, wait=False).skipped == [4]
        result = kv.allreduce("x", zeros() + 65_504, codec="fp16", reduce="mean", weight=1000)
        assert_close(result, 65_504)

        options = {"pull_codec": "topk", "ratio": 0.25}
        rounds = [kv.allreduce("back", values[kv.rank] * (n == 0), **options) for n in range(6)]
        assert np.count_nonzero(rounds[0]) < 0.26 * SHORT
        assert_close(sum(rounds), values.sum(0), atol=1e-5)

        w = kv.init("w", zeros(SHORT) + 100, optimizer="add", reduce="sum", zstd=True, **options)
        for step in range(6):
            kv.pushpull("w", values[kv.rank] * (step == 0), w)
        assert_close(w, 100 + values.sum(0), atol=1e-4)
        assert_same(kv.pull("w"), w)
        return np.array([*rounds, w]).tobytes()

    assert len(set(job.run(worker))) == 1


@pytest.mark.parametrize("mode", MODES)
def test_a_checkpoint_keeps_what_a_codec_holds_back(network, mode):
    """Each run restores what the one before has held back, and adds to it."""
    job = Job(network, mode, [[0, 3], [1, 2, 4]], servers=[4])
    keys, choices = ["sum", "mean"], ["off", "auto", "auto", "off"]

    def worker(kv, run):
        assert kv.restore() == (b"%d" % (run - 1) if run else None)
        for key in keys:
            kv.init(key, zeros(SHORT), optimizer="add", reduce=key, codec="topk", ratio=0.25)
        for _ in range(8 if mode == "hybrid" else 4):  # where two relays in a row hold some back
            kv.push(keys, [zeros(SHORT), zeros(SHORT)])
        pushed = sum((total(range(kv.size), SHORT, step=step) for step in range(run)), zeros(SHORT))
        assert_close(kv.pull(keys), [pushed, pushed / kv.size], 1e-5)
        kv.push(keys, [data(kv.rank, SHORT, step=run)] * 2)
        assert (kv.pull("sum") - pushed).sum() < total(range(kv.size), SHORT, step=run).sum() / 2
        kv.checkpoint(b"%d" % run)
        kv.pushpull(keys, [noise(kv.rank, SHORT), noise(kv.rank, SHORT)])
        if run == 2:  # in the middle of a run as well
            kv.restore()
            kv.checkpoint(b"%d" % run)

    for run, choice in enumerate(choices):
        job.run(functools.partial(worker, run=run), host_reduce=choice)
