"""reduce_scatter, and allgather into one buffer: collectives in which each rank owns a block."""

import conftest
import hosts
import numpy as np
import pytest
from conftest import in_threads
from hosts import (
    LARGE,
    LENGTH,
    MODES,
    Bfloat16,
    assert_close,
    assert_same,
    data,
    named_ranks,
    total,
    zeros,
)
from numpy.testing import assert_array_equal

import gradkv

BLOCKS = 0, 1, 4096, 4097, 30_001
DTYPES = np.float16, np.float64, np.int8, np.uint8, np.int32, np.int64


@pytest.fixture(params=MODES)
def job(request, servers):
    """A job on loopback, once in each mode."""
    job = conftest.Job(() if request.param == "allreduce" else servers)
    job.options["mode"] = request.param
    return job


def own_block(kv, values):
    return values.reshape(kv.size, values.size // kv.size)[kv.rank]


def check_reduce_scatter(kv):
    for block in BLOCKS:
        count = kv.size * block
        everyone = np.array([data(rank, count) for rank in range(kv.size)])
        mine, out = data(kv.rank, count), zeros(block)
        for reduce in ["sum", "mean", "min", "max"] if block < 5000 else ["mean"]:
            expected = own_block(kv, getattr(everyone, reduce)(0))
            assert kv.reduce_scatter("x", mine, out, reduce=reduce) is out
            assert_close(out, expected)
        assert_same(mine, everyone[kv.rank])
        assert_array_equal(
            kv.reduce_scatter("x", mine), own_block(kv, everyone.sum(0)), strict=True
        )
    count = kv.size * 9001
    for dtype in DTYPES:
        expected = own_block(kv, total(range(kv.size), count, dtype))
        result = kv.reduce_scatter("x", data(kv.rank, count, dtype))
        assert_array_equal(result, expected, strict=True)

    values = np.random.default_rng(0).integers(-255, 256, (kv.size, count))
    out = kv.reduce_scatter("x", Bfloat16.nearest(values[kv.rank]), Bfloat16.nearest(zeros(9001)))
    assert_same(out.widened(), Bfloat16.nearest(own_block(kv, values.sum(0))).widened())

    weights = [2, 0, 0.5, 7, 1, 3][: kv.size]
    mine = values[kv.rank].astype(np.float32)
    result = kv.reduce_scatter("x", mine, reduce="mean", weight=weights[kv.rank])
    assert_close(result, own_block(kv, np.average(values, 0, weights)), atol=1e-4)


def check_allgather(kv):
    for block, dtype in [(n, np.float32) for n in BLOCKS] + [(9001, one) for one in DTYPES]:
        expected = np.concatenate([data(rank, block, dtype) for rank in range(kv.size)])
        out = np.zeros_like(expected)
        assert kv.allgather("g", data(kv.rank, block, dtype), out=out) is out
        assert_same(out, expected)
        out[:] = 0
        own_block(kv, out)[:] = data(kv.rank, block, dtype)
        assert_same(kv.allgather("g", own_block(kv, out), out=out), expected)

    bits = np.random.default_rng(0).integers(0, 2**32, kv.size * 9001, np.uint32)
    bits[:2] = 0x8000_0000, 0x7F80_0001  # -0, and a NaN that arithmetic would change
    out = kv.allgather("g", own_block(kv, bits).view(np.float32), out=zeros(bits.size))
    assert_same(out.view(np.uint32), bits)

    parts = kv.allgather("g", data(kv.rank, kv.rank))
    assert [part.tolist() for part in parts] == [data(r, r).tolist() for r in range(kv.size)]


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("check", [check_reduce_scatter, check_allgather])
def test_each_rank_has_its_block(job, check, size):
    job.run(size, check)


@pytest.mark.parametrize("mode", MODES)
def test_on_hosts_a_block_is_still_its_ranks(network, mode):
    def worker(kv):
        check_reduce_scatter(kv)
        check_allgather(kv)

    hosts.Job(network, mode, hosts.UNEVEN).run(worker)


@pytest.mark.parametrize("mode", ["ps", "allreduce"])
def test_a_host_receives_no_block_twice_and_no_sum_that_is_not_its_own(network, mode):
    job = hosts.Job(network, mode, hosts.INTERLEAVED)

    def worker(kv):
        whole, block = zeros(kv.size * (LARGE // 2)), zeros(LARGE // 2)
        scattered = job.traffic(lambda: kv.reduce_scatter("x", whole, block))
        gathered = job.traffic(lambda: kv.allgather("g", block, out=whole))
        return scattered[:2] / whole.nbytes, gathered[:2] / whole.nbytes

    scattered, gathered = job.run(worker)[0]
    if mode == "ps":
        hosts.assert_carried(scattered[:, 1], 0.5, "reduce_scatter")
    assert (scattered[:, 1] < 1.1).all()
    assert (gathered[:, 1] < 1.1).all()


def test_a_sharded_step_with_requests_in_opposite_orders(job):
    """As in ZeRO: each rank updates its own rows of every layer, and all gather them in place."""
    shapes = {"a": (3, 7), "b": (300, 301), "c": (6000, 2)}

    def worker(kv):
        layers = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
        own = {name: np.split(w, kv.size)[kv.rank] for name, w in layers.items()}
        for _ in range(2):
            requests = {}
            for name in list(shapes)[:: 1 if kv.rank % 2 else -1]:
                grad = data(kv.rank, layers[name].size).reshape(shapes[name])
                out = np.empty_like(own[name])
                requests[name] = kv.reduce_scatter(name, grad, out, wait=False)
            for name, w in layers.items():
                own[name] -= requests[name].wait()
                kv.allgather(f"all of {name}", own[name], out=w)
        for w in layers.values():
            assert_same(w.ravel(), 1 - 2 * total(range(kv.size), w.size))
        assert kv.keys() == []

    job.run(3, worker)


def test_strided_tensors_go_through_a_copy(job):
    def worker(kv):
        wide = np.zeros((2 * 5000, 2), np.float32)
        wide[:, 0] = data(kv.rank, len(wide))
        block = kv.reduce_scatter("x", wide[:, 0], own_block(kv, wide[:, 1]))
        kv.allgather("g", block, out=wide[:, 1])
        assert_same(wide.T, [data(kv.rank, len(wide)), total(range(2), len(wide))])

    job.run(2, worker)


def test_a_deterministic_block_is_summed_in_rank_order(job):
    a, b, c = inputs = np.random.default_rng(0).standard_normal((3, 3 * LENGTH), np.float32)
    blocks = job.run(3, lambda kv: kv.reduce_scatter("x", inputs[kv.rank]), deterministic=True)
    assert np.concatenate(blocks).tobytes() == (a + b + c).tobytes()


def test_buffers_that_do_not_fit_are_refused_and_the_run_goes_on(job):
    def worker(kv):
        for call in (
            lambda: kv.reduce_scatter("x", zeros(7)),
            lambda: kv.reduce_scatter("x", zeros(8), zeros(8)),
            lambda: kv.reduce_scatter("x", zeros(8), zeros(3)),
            lambda: kv.reduce_scatter("x", zeros(8), np.zeros(4, np.int32)),
            lambda: kv.allgather("x", zeros(4), out=zeros(7)),
            lambda: kv.allgather("x", zeros(4), out=zeros(12)),
            lambda: kv.allgather("x", zeros(4), out=np.zeros(8, np.int32)),
        ):
            with pytest.raises((gradkv.InvalidError, gradkv.MismatchError), match="'x'"):
                call()
        assert_same(kv.reduce_scatter("x", data(kv.rank, 8)), own_block(kv, total(range(2), 8)))

    job.run(2, worker)


@pytest.mark.parametrize(
    ("block", "dtype", "words"),
    [
        (LENGTH, np.float32, "70001|140002"),
        (9, np.float32, r"\b(9|18)\b"),
        (5000, np.int32, "i32"),
    ],
    ids=["longer", "shorter", "another dtype"],
)
@pytest.mark.parametrize("call", ["reduce_scatter", "allgather"])
def test_blocks_that_differ_between_ranks_are_an_error_for_all(job, call, block, dtype, words):
    def rank(rank):
        part = np.zeros(block, dtype) if rank else zeros(5000)
        whole = np.tile(part, 2)
        with pytest.raises(gradkv.MismatchError, match=words) as caught, job.open(rank, 2) as kv:
            if call == "allgather":
                kv.allgather("x", part, out=whole)
            else:
                kv.reduce_scatter("x", whole, part)
        assert "'x'" in str(caught.value)
        assert named_ranks(caught.value) == {0, 1}

    in_threads(2, rank)
