"""max_grad_norm, against NumPy."""

import math
import re

import numpy as np
import pytest
from conftest import PATIENCE_S, Job, until
from durable import DurableJob

import gradkv

SIZES = {"large": 300_001, "middling": 20_000, "small": 7, "empty": 0}
KEYS = list(SIZES)


def gradients(rank, step, dtype=np.float32):
    rng = np.random.default_rng([rank, step])
    return [rng.standard_normal(size, np.float32).astype(dtype) for size in SIZES.values()]


def declare(kv, dtype=np.float32, **options):
    weights = [np.zeros(size, dtype) for size in SIZES.values()]
    return kv.init(KEYS, weights, optimizer="sgd", lr=1, **options)


def clipped(reduced, limit):
    norm = math.sqrt(sum(np.square(one).sum() for one in reduced))
    return norm, [one * min(1, limit / (norm + 1e-6)) for one in reduced]


def mean(weights, step, dtype=np.float32):
    given = [gradients(rank, step, dtype) for rank in range(len(weights))]
    return [np.average(np.float64(each), 0, weights) for each in zip(*given, strict=True)]


@pytest.mark.parametrize(
    ("dtype", "limit"),
    [
        *((dtype, 2.5) for dtype in (np.float32, np.float64, np.float16)),
        *((np.float32, limit) for limit in (1000, math.inf)),
    ],
)
def test_the_reduced_gradient_is_scaled_to_the_limit(job, dtype, limit):
    def worker(kv):
        weights = declare(kv, dtype)
        own = gradients(kv.rank, 0, dtype)
        step = kv.pushpull(KEYS, own, weights, weight=kv.rank + 1, max_grad_norm=limit, wait=False)
        return step.grad_norm, weights

    norm, expected = clipped(mean([1, 2, 3], 0, dtype), limit)
    assert 2.5 < norm < 1000
    for seen, weights in job.run(3, worker):
        assert seen == pytest.approx(norm, 1e-6)
        tolerance = 1e-3 if dtype == np.float16 else 1e-6
        for actual, one in zip(weights, expected, strict=True):
            np.testing.assert_allclose(actual, -one, tolerance, tolerance * min(1, limit / norm))


def test_a_sum_is_clipped_as_a_sum_and_other_keys_are_left_alone(job):
    def worker(kv):
        a, b = kv.init(["a", "b"], [np.zeros(2), np.zeros(2)], optimizer="add")
        other = kv.pushpull("b", np.array([30.0, 40.0]), b, wait=False)
        step = kv.pushpull("a", [np.array([1.5, 2.0])] * 2, a, max_grad_norm=1, wait=False)
        return step.grad_norm, *step.wait(), *other.wait()

    assert job.run(2, worker) == [pytest.approx((10, 0.6, 0.8, 60, 80))] * 2


def test_the_bits_do_not_depend_on_where_the_keys_are(servers):
    def worker(kv):
        weights, norms = declare(kv), []
        for step in range(3):
            own = gradients(kv.rank, step)
            norms.append(kv.pushpull(KEYS, own, weights, max_grad_norm=1, wait=False).grad_norm)
        return norms, b"".join(one.tobytes() for one in weights)

    runs = [Job(some).run(3, worker, deterministic=True) for some in ([], servers[:1], servers)]
    assert all(result == runs[0][0] for run in runs for result in run)


def test_clipping_costs_no_more_bytes_to_speak_of(ps):
    with ps.open() as kv:
        weights, costs = declare(kv), []
        for limit in None, 1:
            before = kv.bytes_sent + kv.bytes_received
            kv.pushpull(KEYS, gradients(0, 0), weights, max_grad_norm=limit)
            costs.append(kv.bytes_sent + kv.bytes_received - before)
    assert costs[1] < 1.01 * costs[0]


def test_a_skipped_round_has_no_norm_and_one_that_overflows_changes_nothing(job):
    def worker(kv):
        w = kv.init("w", np.ones(3, np.float32), optimizer="adamw", reduce="sum")
        bad = np.float32([1, math.nan if kv.rank else 1, 1])
        skipped = kv.pushpull("w", bad, w, max_grad_norm=1, wait=False)
        assert skipped.skipped == [1] and math.isnan(skipped.grad_norm)
        huge = kv.pushpull("w", np.float32([3e38, 1, 1]), w, max_grad_norm=1, wait=False)
        assert huge.overflowed and huge.grad_norm == math.inf
        return w.tolist(), huge.version

    assert job.run(2, worker) == [([1, 1, 1], 0)] * 2


def test_a_drain_and_a_checkpoint_come_after_the_pushes_before_them(daemon, tmp_path):
    def worker(kv):
        declare(kv)
        for step in range(1 + kv.rank):
            kv.push(KEYS, gradients(kv.rank, step), max_grad_norm=1)
        kv.drain()
        kv.push(KEYS, gradients(kv.rank, 2), max_grad_norm=1)
        kv.checkpoint()
        kv.restore()
        return kv.pull("large")

    steps = mean([1, 1], 0), [np.float64(one) for one in gradients(1, 1)], mean([1, 1], 2)
    expected = -sum(clipped(step, 1)[1][0] for step in steps)
    for weights in DurableJob(daemon, tmp_path, 2).run(2, worker):
        np.testing.assert_allclose(weights, expected, atol=1e-8)


def test_a_run_that_waits_for_its_turn_does_not_cut_the_last_round_off(daemon, link, background):
    near, far = daemon(threads=1), daemon(threads=1)
    job, slow = Job([near, far]), link(far)
    with job.open(servers=f"{near.address},{slow}", shared_memory="off") as kv:
        kv.init("a", np.zeros(2, np.float32), optimizer="sgd", lr=1)  # which the second server gets
        successor = background(lambda: job.run(1, lambda kv: kv.pull("a")))
        slow.up.delay_s = 0.1
        kv.push("a", np.float32([3, 4]), max_grad_norm=1, wait=False)
    np.testing.assert_allclose(successor.result(PATIENCE_S)[0], [-0.6, -0.8], rtol=1e-5)


@pytest.mark.parametrize(("limit", "complaint"), [(None, "without"), (2, "same max_grad_norm")])
def test_ranks_that_clip_differently_end_the_run(job, limit, complaint):
    def worker(kv):
        weights = declare(kv)
        kv.pushpull(KEYS, gradients(0, 0), weights, max_grad_norm=limit if kv.rank else 1)

    with pytest.raises(gradkv.MismatchError, match=complaint):
        job.run(2, worker)


def test_a_rank_that_waits_for_the_norm_of_another_key_is_named(ps, caplog):
    def worker(kv):
        weights, count = declare(kv), 2 - kv.rank
        own = gradients(0, 0)[:count]
        kv.pushpull(KEYS[:count], own, weights[:count], max_grad_norm=1, wait=False)
        if kv.rank == 1:
            until(lambda: re.search("'large' round 1: rank 0 .* clipped with it", caplog.text))
            kv.abort("seen")

    with pytest.raises(gradkv.AbortedError, match="seen"):
        ps.run(2, worker, stall_warning=0.1)


def test_what_cannot_be_clipped_is_refused(ps):
    with ps.open() as kv:
        one = np.ones(2, np.float32)
        kv.init("plain", one)
        kv.init("async", one, optimizer="sgd", consistency="async")
        for key in "plain", "async":
            with pytest.raises(gradkv.UnsupportedError, match=f"'{key}': max_grad_norm needs"):
                kv.pushpull(key, one, max_grad_norm=1)
        for limit in 0, -1, math.nan:
            with pytest.raises(gradkv.InvalidError, match="above 0"):
                kv.pushpull("plain", one, max_grad_norm=limit)
        kv.health()
