"""Keys: rounds, weights, set, delete, inspection, and what is refused."""

import logging
import re

import numpy as np
import pytest
from conftest import ROOT, SPANS, Job, describe, free_address, in_threads, until
from numpy.testing import assert_allclose, assert_array_equal

import gradkv


def f32(value, count=4):
    return np.full(count, value, np.float32)


def test_a_world_of_one_needs_nothing():
    with gradkv.open() as kv:
        assert (kv.rank, kv.size, kv.mode, kv.resumed) == (0, 1, "allreduce", False)
        w = kv.init("w", f32(1), optimizer="sgd", lr=0.5)
        assert kv.pushpull("w", f32(4), out=w) is w
        assert_array_equal(w, f32(-1))
    assert kv.closed
    assert kv.bytes_sent == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_mxnet_dense_rows(job, dtype):
    """MXNet's own distributed test: 7 workers, and the update w += 2 * sum."""
    workers, shapes = 7, {3: (2, 3), 99: (1200, 1200)}

    def worker(kv):
        for key, shape in shapes.items():
            kv.init(key, np.ones(shape, dtype), optimizer="sgd", lr=2, reduce="sum")
        for i in range(3):
            for key, shape in shapes.items():
                kv.push(key, np.full(shape, -(kv.rank + 1), dtype))
                value = kv.pull(key)
                assert (value.shape, value.dtype) == (shape, dtype)
                assert value.min() == value.max() == 1 + (i + 1) * workers * (workers + 1)

    job.run(workers, worker)


def test_mxnet_2bit_row(job):
    workers, shapes = 7, {"small": (2, 3), "large": (1200, 1200)}

    def worker(kv):
        for key, shape in shapes.items():
            kv.init(key, np.zeros(shape, np.float32), optimizer="sgd", lr=2, reduce="sum")
        for push, times in zip([0, 0.4, 0.1, 0.2, 0.3, 0.5], [0, 0, 1, 1, 2, 3], strict=True):
            for key, shape in shapes.items():
                value = kv.pushpull(key, np.full(shape, -push, np.float32))
                assert value.min() == value.max() == times * workers

    job.run(workers, worker, codec="2bit", threshold=0.5)


@pytest.mark.parametrize("codec", ["fp16", "bf16", "int8", "int4", "2bit", "1bit", "topk"])
def test_init_and_set_are_exact_under_a_codec(job, codec):
    first, second = np.random.default_rng(0).standard_normal((2, 20_000), np.float32)

    def worker(kv):
        assert_array_equal(kv.init("w", first * (kv.rank + 1), codec=codec), first)
        assert_array_equal(kv.pull("w"), first)
        kv.barrier()
        if kv.rank == 1:
            kv.set("w", second)
        kv.barrier()
        assert_array_equal(kv.pull("w"), second)

    job.run(2, worker)


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_without_an_optimizer_the_reduced_value_replaces_the_key(job, reduce):
    pushes = np.random.default_rng(1).integers(-99, 99, (2, 4, SPANS)).astype(np.float32)

    def worker(kv):
        kv.init("k", f32(5, SPANS), reduce=reduce)
        for round_ in pushes:
            result = kv.pushpull("k", round_[kv.rank].copy())
            assert_array_equal(result, getattr(np, reduce)(round_, axis=0))

    job.run(4, worker)


def test_pushes_run_ahead_of_the_other_ranks(job):
    def worker(kv):
        kv.init("n", np.zeros(SPANS, np.int64), optimizer="add", reduce="sum")
        if kv.rank == 1:
            kv.broadcast("rank 0 has pushed everything", f32(0))
        buffer = np.empty(SPANS, np.int64)
        for i in range(5):
            buffer[:] = 10**i * (kv.rank + 1)
            kv.push("n", buffer)
        buffer[:] = -1
        if kv.rank == 0:
            kv.broadcast("rank 0 has pushed everything", f32(0))
        assert_array_equal(kv.pull("n"), np.full(SPANS, 33333))
        assert kv.stat("n").version == 5

    job.run(2, worker)


def test_lists_of_keys_in_opposite_orders(job):
    def worker(kv):
        keys = list(range(50))[:: 1 if kv.rank else -1]
        kv.init(keys, [f32(0, key * 100) for key in keys])
        kv.push(keys, [f32(key + kv.rank, key * 100) for key in keys])
        for key, value in zip(keys, kv.pull(keys), strict=True):
            assert_array_equal(value, f32(2 * key + 1, key * 100))

    job.run(2, worker)


def test_an_integer_key_is_its_decimal_spelling(job):
    with job.open() as kv:
        kv.init([7, np.int64(-3), 2**70], [f32(1), f32(2), f32(3)])
        assert kv.keys() == ["-3", str(2**70), "7"]
        assert_array_equal(kv.pull("7"), f32(1))
        assert_array_equal(kv.pull(-3), f32(2))
        with pytest.raises(gradkv.InvalidError, match="not float"):
            kv.pull(7.0)


def test_several_values_for_one_key_count_as_one_push(job):
    def worker(kv):
        kv.init(["a", "b"], [f32(0, SPANS), f32(0)])
        kv.push("a", [f32(1, SPANS), f32(2, SPANS), f32(4, SPANS)][: kv.rank + 2])
        assert_array_equal(kv.pull("a"), f32(10, SPANS))
        outs = [[f32(0, SPANS), f32(0, SPANS)], f32(0)]
        kv.pushpull(["a", "b"], [[f32(3, SPANS), f32(5, SPANS)], [f32(1), f32(1)]], out=outs)
        assert_array_equal(outs[0], [f32(16, SPANS)] * 2)
        assert_array_equal(outs[1], f32(4))
        assert_array_equal(kv.pushpull("b", [f32(1), f32(2)]), [f32(6)] * 2)
        assert kv.stat("a").version == 2

    job.run(2, worker)


def test_weights_missing_gradients_and_skips(job):
    def worker(kv):
        w = kv.init("w", f32(0), optimizer="sgd", lr=1)
        kv.pushpull("w", f32([2, 10, 99][kv.rank]), out=w, weight=[3, 1, 0][kv.rank])
        assert_array_equal(w, f32(-4))
        kv.pushpull("w", f32(6) if kv.rank == 1 else None, out=w)
        assert_array_equal(w, f32(-10))
        kv.pushpull("w", None, out=w)
        assert_array_equal(w, f32(-10))
        request = kv.pushpull("w", f32(1), out=w, skip=kv.rank > 0, wait=False)
        assert (request.skipped, request.version) == ([1, 2], 2)
        assert_array_equal(w, f32(-10))
        request = kv.push("w", f32(1), wait=False)
        assert (request.skipped, request.version, request.overflowed) == ([], 3, False)

    job.run(3, worker)


def test_ranks_with_uneven_numbers_of_batches_all_finish(job):
    batch_sizes = [[32] * 10, [32] * 10, [32] * 6 + [5]]
    random = np.random.default_rng(2)
    samples = [[random.standard_normal((n, 6)) for n in sizes] for sizes in batch_sizes]

    def worker(kv):
        w = kv.init("w", np.zeros(6), optimizer="sgd", lr=1)
        for batch in samples[kv.rank]:
            kv.pushpull("w", batch.mean(axis=0), out=w, weight=len(batch))
        kv.drain()
        kv.pull("w", out=w)
        return w, kv.allreduce("all take part again", np.ones(1))[0]

    steps = [np.concatenate([rank[i] for rank in samples if i < len(rank)]) for i in range(10)]
    for w, count in job.run(3, worker):
        assert_allclose(w, -sum(step.mean(axis=0) for step in steps), rtol=1e-12)
        assert count == 3


def test_set_keeps_the_optimizer_state_and_creates_keys(job):
    with job.open() as kv:
        w = kv.init("w", f32(0), optimizer="sgd", lr=1, momentum=0.5)
        kv.push("w", f32(2))
        assert not kv.set("w", f32(100), wait=False).created
        assert_array_equal(kv.pushpull("w", f32(0), out=w), f32(99))
        table = np.arange(6, dtype=np.int32).reshape(2, 3)
        assert kv.set("new", table, wait=False).created
        assert_array_equal(kv.pull("new"), table, strict=True)


def test_a_deleted_key_can_come_back_with_another_shape(job):
    with job.open() as kv:
        kv.init(["a", "b"], [np.zeros((2, 3)), f32(1)])
        assert kv.pull("a").shape == (2, 3)
        kv.delete("a")
        assert kv.keys() == ["b"]
        for call in kv.pull, kv.stat, kv.delete, lambda key: kv.push(key, f32(1)):
            with pytest.raises(gradkv.NotFoundError, match="'a'"):
                call("a")
        kv.init("a", np.ones((3, 2), np.int64))
        assert_array_equal(kv.pull("a"), np.ones((3, 2), np.int64), strict=True)


def test_keys_and_stat(job):
    value = np.linspace(-1, 3, 3 * SPANS, dtype=np.float32).reshape(3, -1)
    value[0, 5] = np.inf

    def worker(kv):
        kv.init("layer.w", value.copy(), optimizer="adam", lr=0.25, betas=(0.5, 0.75))
        kv.init(["layer.é", "step"], [f32(0, 0), np.zeros((), np.int64)])
        kv.barrier()
        assert kv.keys("layer.*") == ["layer.w", "layer.é"]
        assert [(k.dtype, k.shape) for k in kv.stats()[1:]] == [("f32", (0,)), ("i64", ())]
        stat = kv.stat("layer.w", summarize=True)
        assert (stat.shape, stat.size, stat.bytes) == (value.shape, value.size, value.nbytes)
        assert stat.version == 0
        assert stat.options.items() >= {"optimizer": "adam", "lr": 0.25, "beta2": 0.75}.items()
        assert sum(part.size for part in stat.parts) == value.size
        assert (stat.summary.min, stat.summary.max, stat.summary.infinities) == (-1, 3, 1)
        assert stat.summary.mean == pytest.approx(1, abs=1e-4)
        assert sum(stat.summary.histogram) == value.size - 1
        assert kv.stat("step").summary is None

    job.run(2, worker)


def test_a_range_of_a_key(job):
    value = np.arange(SPANS, dtype=np.float32)
    with job.open() as kv:
        kv.init("k", value)
        assert_array_equal(kv.pull("k", f32(0, 200_000), first=4095), value[4095:204_095])
        with pytest.raises(ValueError, match="'k'"):
            kv.pull("k", f32(0, 2), first=SPANS - 1)


def test_a_named_job_resumes_is_replaced_or_is_refused(ps):
    with ps.open() as kv:
        assert (kv.job, kv.resumed) == (ps.name, False)
        assert kv.init("w", f32(1), wait=False).created
    with ps.open() as kv:
        assert kv.resumed
        assert_array_equal(kv.init("w", f32(2)), f32(1))
        with pytest.raises(gradkv.MismatchError, match=r"'w'.*\[5\].*\[4\]|'w'.*\[4\].*\[5\]"):
            kv.init("w", f32(2, 5))
    with pytest.raises(gradkv.ExistsError, match=ps.name):
        ps.open(if_exists="fail")
    with ps.open(if_exists="replace") as kv:
        assert kv.keys() == []


def test_ranks_that_declare_different_shapes_all_hear_both(job):
    def worker(kv):
        kv.init("w", np.zeros((2, 3) if kv.rank else (3, 2), np.float32))
        kv.barrier()

    def outcome(rank):
        with pytest.raises(gradkv.MismatchError) as caught, job.open(rank, 2) as kv:
            worker(kv)
        return str(caught.value)

    for message in in_threads(2, outcome):
        assert "[2,3]" in message and "[3,2]" in message


def test_options_are_quoted_and_checked(ps):
    name = "a \"quoted\\ name' é"
    with ps.open(name=name, deterministic=True, codec=None, timeout="5s") as kv:
        assert describe(kv).ranks[0].name == name
        with pytest.raises(gradkv.InvalidError, match="did you mean 'momentum'"):
            kv.init("w", f32(0), optimizer="sgd", momentun=0.9)
        with pytest.raises(gradkv.InvalidError, match="did you mean 'adam'"):
            kv.init("w", f32(0), optimizer="adan")
        with pytest.raises(gradkv.InvalidError, match=r"unknown option 'learning_rate'$"):
            kv.init("w", f32(0), optimizer="sgd", learning_rate=0.1)
        for key in "a\0b", "\ud800", "", "k" * 1025:
            with pytest.raises(gradkv.InvalidError):
                kv.init(key, f32(0))
        kv.init("w", f32(0), optimizer="sgd", lr=np.float32(0.5), shape=(2, 2))
        assert (kv.stat("w").options["lr"], kv.stat("w").shape) == (0.5, (2, 2))
    with pytest.raises(gradkv.InvalidError, match="did you mean 'servers'"):
        gradkv.open(server="127.0.0.1:1")
    of_key = {option.name: option.of_key for option in gradkv.options()}
    assert of_key["lr"] and not of_key["servers"]


def test_only_a_misspelled_variable_is_warned_of(monkeypatch, caplog):
    for name in "SERVER", "LR", "RUN_ID", "RESTART_COUNT", "HOME", "PORT":
        monkeypatch.setenv(f"GRADKV_{name}", "1")
    gradkv.open().close()
    assert caplog.messages == [
        "GRADKV_SERVER is no option, and is ignored: did you mean GRADKV_SERVERS?"
    ]


def test_a_wait_for_a_server_is_logged_with_its_cause(caplog):
    address = free_address()
    with pytest.raises(gradkv.TimedOutError):
        gradkv.open(servers=address, stall_warning="50ms", connect_timeout="1s")
    assert f"for server {address}: Connection refused" in caplog.text


@pytest.mark.parametrize("option", [{"on_loss": "continue"}, {"role": "observer"}])
def test_allreduce_mode_refuses_by_name_what_it_cannot_do(option):
    [value] = option.values()
    with pytest.raises(gradkv.UnsupportedError, match=value):
        Job().open(mode="allreduce", **option)


def test_allreduce_mode_refuses_to_regroup():
    with gradkv.open() as kv, pytest.raises(gradkv.UnsupportedError, match="regroup"):
        kv.regroup()


def test_a_stall_is_logged_and_then_ends(job, caplog):
    def rank(rank):
        limits = {"stall_warning": "100ms", "stall_timeout": "1500ms"}
        with pytest.raises(gradkv.TimedOutError, match="rank 1"), job.open(rank, 2, **limits) as kv:
            kv.init("slow", f32(0))
            if rank == 0:
                kv.pushpull("slow", f32(1))
            until(kv.health)

    in_threads(2, rank)
    warnings = [r.message for r in caplog.records if r.levelno == logging.WARNING]
    assert any("'slow'" in line and "rank 1" in line for line in warnings), warnings
    assert {record.name for record in caplog.records} == {"gradkv"}


def test_every_status_of_the_header_has_its_exception():
    header = (ROOT / "include/gradkv.h").read_text()
    statuses = re.findall(r"^ +(GKV_E_\w+) = (\d+),", header, re.MULTILINE)
    assert len(statuses) >= 16
    for name, number in statuses:
        error = gradkv.errors.from_status(int(number), "text")
        assert (error.status, str(error)) == (name, "text")
        assert type(error).__name__ in gradkv.__all__
