"""The optimizers against torch.optim, schedules, gradients that are not finite, and determinism."""

import hashlib
import itertools

import numpy as np
import pytest
import torch
from conformance import PEERS
from conftest import SPANS, Job
from numpy.testing import assert_allclose, assert_array_equal

import gradkv

CASES = [
    ("sgd", {}),
    ("sgd", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01}),
    ("sgd", {"lr": 0.05, "momentum": 0.8, "nesterov": True, "maximize": True}),
    ("adam", {}),
    ("adam", {"lr": 0.02, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
    ("adamw", {}),
    ("adamw", {"lr": 0.01, "betas": (0.7, 0.9), "weight_decay": 0.3, "maximize": True}),
    ("adagrad", {}),
    (
        "adagrad",
        {"lr": 0.1, "lr_decay": 0.05, "initial_accumulator_value": 0.2, "weight_decay": 0.1},
    ),
    ("rmsprop", {}),
    ("rmsprop", {"lr": 3e-3, "alpha": 0.9, "momentum": 0.5, "centered": True, "eps": 1e-3}),
]
NOISE = np.random.default_rng(0).standard_normal(SPANS + 10_000).astype(np.float32)


def gradient(step, rank, count=SPANS):
    return NOISE[step * 97 + rank * 13 + 1 :][:count]


def reference(name, hypers, start, gradients):
    weights = torch.tensor(start)
    optimizer = PEERS[name]([weights], **hypers)
    for step in gradients:
        weights.grad = torch.tensor(step)
        optimizer.step()
    return weights.numpy()


@pytest.mark.parametrize(("name", "hypers"), CASES)
def test_matches_torch_optim(job, name, hypers):
    def worker(kv):
        w = kv.init("w", NOISE[:SPANS].copy(), optimizer=name, **hypers)
        assert len({part.server for part in kv.stat("w").parts}) > 1
        for step in range(50):
            kv.pushpull("w", gradient(step, kv.rank), out=w)
        return w

    first, second = job.run(2, worker)
    means = ((gradient(step, 0) + gradient(step, 1)) / 2 for step in range(50))
    assert_allclose(first, reference(name, hypers, NOISE[:SPANS], means), rtol=1e-5, atol=1e-5)
    assert_array_equal(first, second)


def test_f64_matches_torch_optim_closely(job):
    gradients = [gradient(step, 0, 999).astype(np.float64) for step in range(50)]
    with job.open() as kv:
        w = kv.init("w", np.ones(999), optimizer="adamw", lr=0.01)
        for step in gradients:
            kv.pushpull("w", step, out=w)
    assert_allclose(w, reference("adamw", {"lr": 0.01}, np.ones(999), gradients), rtol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_master_weights_keep_steps_too_small_for_the_dtype(job, dtype):
    with job.open() as kv:
        w = kv.init("w", torch.ones(8, dtype=dtype), optimizer="sgd", lr=2**-13)
        for _ in range(128):
            kv.pushpull("w", torch.ones(8, dtype=dtype), out=w)
    assert w.tolist() == [1 - 2**-6] * 8


def test_the_state_is_torchs_and_moves_to_another_job_by_hand(servers):
    gradients = [gradient(step, 0).astype(np.float16) for step in range(5)]
    weights = torch.ones(SPANS)
    peer = torch.optim.Adam([weights], lr=0.25)
    with Job(servers).open() as kv:
        w = kv.init("w", np.ones(SPANS, np.float16), optimizer="adam", lr=0.5)
        kv.configure("w", lr=0.25)
        for step in gradients[:4]:
            kv.push("w", step)
            weights.grad = torch.tensor(step).float()
            peer.step()
        kv.pull("w")
        stat = kv.stat("w")
        arrays = {array: kv.pull("w", array=array) for array in stat.arrays}
        unbroken = kv.pushpull("w", gradients[4], out=w)
        with pytest.raises(gradkv.InvalidError, match="expected one of value, master"):
            kv.pull("w", array="exp_avg")
    assert (stat.declared_options["lr"], stat.options["lr"]) == (0.5, 0.25)
    assert list(arrays) == ["value", "master", "state_0", "state_1"]
    for array, name in ("state_0", "exp_avg"), ("state_1", "exp_avg_sq"):
        assert_allclose(arrays[array], peer.state[weights][name], rtol=1e-5, atol=1e-6)

    with (other := Job(servers[:2])).open() as kv:
        kv.init("w", arrays.pop("value"), optimizer="adam", lr=0.25)
    with other.observe() as kv:
        for array, values in arrays.items():
            kv.set("w", values, array=array)
        kv.set_counts("w", version=stat.version, steps=stat.steps)
    with other.open() as kv:
        kv.init("w", w.copy(), optimizer="adam", lr=0.25)
        assert_array_equal(kv.pushpull("w", gradients[4]), unbroken)


def test_a_rank_sets_the_steps_between_rounds(job):
    def worker(kv):
        kv.init("w", np.zeros(SPANS, "f"), optimizer="adagrad", lr=1, lr_decay=1)
        if kv.rank == 0:
            with pytest.raises(gradkv.UnsupportedError, match="can change its version, which is 0"):
                kv.set_counts("w", version=1, steps=3)
            kv.set_counts("w", version=0, steps=3)
        return kv.pushpull("w", np.ones(SPANS, "f"))

    assert_allclose(job.run(2, worker), -1 / (1 + 3), rtol=1e-6)


def test_the_state_of_a_tables_rows_can_be_read_and_set(job):
    with job.open() as kv:
        table = kv.table("t", dim=2, init="zeros", optimizer="adagrad", lr=1, eps=0)
        table.push([7], np.float32([[3, 4]]))
        assert table.pull([7], array="state_0").tolist() == [[9, 16]]
        table.set([7], np.float32([[16, 9]]), array="state_0")
        table.push([7], np.float32([[3, 4]]))
        assert_allclose(table.pull([7]), [[-1 - 3 / 5, -1 - 4 / 5]], rtol=1e-6)


def test_a_new_rate_reaches_every_chunk_at_once_and_survives_a_restart(ps):
    def steps(first, last):
        def worker(kv):
            w = kv.init("w", np.zeros(SPANS, np.float32), optimizer="sgd", lr=1)
            for step in range(first, last):
                if step == 5:
                    kv.configure("w", lr=0.25)
                kv.push("w", np.ones(SPANS, np.float32))
                if kv.rank == 0 or step == last - 1:  # so that rank 1 runs ahead
                    kv.pull("w", out=w)
                    assert w.min() == w.max() == -min(step + 1, 5) - 0.25 * max(step - 4, 0)
            return kv.stat("w").options["lr"], kv.resumed

        return ps.run(2, worker)

    assert steps(0, 7) == [(0.25, False)] * 2
    assert steps(7, 10) == [(0.25, True)] * 2


def test_where_ranks_configure_different_rates_the_lowest_wins(job, caplog):
    def worker(kv):
        w = kv.init("w", np.zeros(SPANS, np.float32), optimizer="sgd", lr=1)
        kv.configure("w", lr=[0.5, 4][kv.rank])
        kv.pushpull("w", np.ones(SPANS, np.float32), out=w)
        assert w.min() == w.max() == -0.5

    job.run(2, worker)
    assert "'w'" in caplog.text
    assert "the lower rank wins" in caplog.text


@pytest.mark.parametrize("codec", ["none", "fp16", "bf16", "int8", "int4", "2bit", "1bit", "topk"])
def test_one_nan_skips_the_round_of_every_key_everywhere(job, codec):
    """The run that met the NaN must go on as if the round had not been."""
    sizes = [10, 5000, SPANS]

    def train(kv, prefix, poisoned_step):
        keys = [f"{prefix}{i}" for i in range(3)]
        weights = kv.init(keys, [NOISE[:n].copy() for n in sizes], optimizer="adam", lr=0.01)
        for step in range(4):
            grads = [gradient(step, kv.rank, n).copy() for n in sizes]
            if step == poisoned_step:
                before = [w.copy() for w in weights]
                bad = [g.copy() for g in grads]
                if kv.rank == 1:
                    bad[-1][-1] = np.nan
                request = kv.pushpull(keys, bad, out=weights, wait=False)
                assert (request.skipped, request.versions) == ([1], [step] * 3)
                assert_array_equal(np.concatenate(weights), np.concatenate(before))
            assert kv.pushpull(keys, grads, out=weights, wait=False).skipped == []
        return np.concatenate(weights)

    def worker(kv):
        return train(kv, "poisoned", 2), train(kv, "clean", None)

    results = job.run(3, worker, codec=codec, pull_codec=codec, deterministic=True)
    poisoned, clean = results[0]
    assert np.isfinite(poisoned).all()
    for other, _ in results[1:]:
        assert_array_equal(other, poisoned)
    if codec in ("none", "fp16", "bf16"):  # the others' residuals have seen one more gradient
        assert_array_equal(poisoned, clean)
    assert_allclose(poisoned, clean, atol=0.1)


def test_without_an_optimizer_a_nan_passes_through(job):
    def worker(kv):
        kv.init("k", np.zeros(3, np.float32))
        return kv.pushpull("k", np.array([1, np.nan if kv.rank else 0, np.inf], np.float32))

    for result in job.run(2, worker):
        assert_array_equal(result, [2, np.nan, np.inf])


def test_an_update_that_overflows_keeps_the_old_element_and_says_so(job):
    with job.open() as kv:
        w = kv.init("w", np.array([3e38, 1], np.float32), optimizer="sgd", lr=1)
        assert kv.pushpull("w", np.array([-3e38, 1], np.float32), out=w, wait=False).overflowed
        assert_array_equal(w, np.array([3e38, 0], np.float32))


def test_deterministic_sums_ignore_the_order_of_arrival(job):
    values = np.array([1e8, 1, -1e8, 1], np.float32)

    def worker(kv):
        kv.init("k", np.zeros(3, np.float32))
        results = set()
        for order in itertools.permutations(range(4)):
            for rank in order:
                if rank == kv.rank:
                    kv.push("k", np.full(3, values[rank]))
                kv.barrier()
            results.add(kv.pull("k").tobytes())
        return results

    in_rank_order = ((values[0] + values[1]) + values[2]) + values[3]
    assert job.run(4, worker, deterministic=True) == [{np.full(3, in_rank_order).tobytes()}] * 4


def test_deterministic_bits_do_not_depend_on_servers_lanes_kernels_or_mode(daemon):
    def worker(kv):
        keys, sizes = ["big", "half", "sum"], [SPANS, 9001, 70_000]
        weights = [
            kv.init("big", NOISE[:SPANS].copy(), optimizer="adam", lr=0.01),
            kv.init("half", np.ones(9001, np.float16), optimizer="sgd", lr=0.1, momentum=0.9),
            kv.init("sum", np.zeros(70_000, np.float32)),
        ]
        for step in range(5):
            grads = [
                (gradient(step, kv.rank, n) * 3.0**kv.rank).astype(w.dtype)
                for n, w in zip(sizes, weights, strict=True)
            ]
            kv.pushpull(keys, grads, out=weights, weight=1 + 0.1 * kv.rank)
        return hashlib.sha256(b"".join(w.tobytes() for w in weights)).hexdigest()

    digests = {"allreduce": Job().run(5, worker, deterministic=True)}
    for lanes, kernels in itertools.product([1, 2], ["scalar", "simd"]):
        servers = [daemon(threads=lanes, sum=kernels) for _ in range(3)]
        for count in 1, 3:
            digests[count, lanes, kernels] = Job(servers[:count]).run(5, worker, deterministic=True)
    assert len({digest for ranks in digests.values() for digest in ranks}) == 1, digests
