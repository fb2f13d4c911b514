"""allreduce, broadcast, gather, barrier, drain and abort."""

import contextlib
import threading

import numpy as np
import pytest
import torch
from conftest import Job, in_threads, until
from numpy.testing import assert_allclose, assert_array_equal

import gradkv


def data(rank, count, dtype=np.float32):
    return ((np.arange(count) * (rank + 3) + rank) % 23).astype(dtype)


def check_allreduce(kv):
    for count in 0, 1, 2, 4097, 300_001:
        for reduce in "sum", "mean", "min", "max":
            expected = getattr(np, reduce)([data(rank, count) for rank in range(kv.size)], axis=0)
            mine = data(kv.rank, count)
            assert kv.allreduce("x", mine, reduce=reduce) is mine
            assert_allclose(mine, expected, rtol=1e-6)
    for dtype in np.float16, np.float64, np.int8, np.uint8, np.int32, np.int64:
        expected = sum(data(rank, 9000, dtype) for rank in range(kv.size))
        assert_array_equal(kv.allreduce("x", data(kv.rank, 9000, dtype)), expected, strict=True)
    assert kv.keys() == []


@pytest.mark.parametrize("size", [1, 2, 5])
def test_allreduce(job, size):
    job.run(size, check_allreduce)


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_allreduce_by_the_ring(size):
    Job().run(size, check_allreduce, algorithm="ring")


def test_the_ring_is_refused_with_servers(ps):
    with pytest.raises(gradkv.UnsupportedError, match="ring"):
        ps.open(algorithm="ring")


def test_allreduce_of_lists_with_weights_into_other_memory_in_any_order(job):
    def worker(kv):
        inputs, outs = [data(kv.rank, 5), data(kv.rank, 70_000)], [data(0, 5), data(0, 70_000)]
        kv.allreduce(["a", 1], inputs, out=outs, reduce="mean", weight=[1, 3][kv.rank])
        for given, out in zip(inputs, outs, strict=True):
            assert_array_equal(given, data(kv.rank, len(out)))
            assert_array_equal(out, (data(0, len(out)) + 3 * data(1, len(out))) / 4)
        names = list(range(20))[:: 1 if kv.rank else -1]
        requests = {n: kv.allreduce(n, np.full(9, n + kv.rank), wait=False) for n in names}
        for n, request in requests.items():
            assert_array_equal(request.wait(), np.full(9, 2 * n + 1))

    job.run(2, worker)


def test_allreduce_takes_its_own_codec_and_not_the_stores(job):
    values = np.random.default_rng(0).standard_normal(200_000).astype(np.float32)

    def worker(kv):
        assert_array_equal(kv.allreduce("exact", values.copy()), 2 * values)
        kv.barrier()
        before = kv.bytes_sent
        result = kv.allreduce("lossy", values.copy(), codec="int8", pull_codec="int8")
        kv.barrier()
        assert 0 < kv.bytes_sent - before < values.nbytes / 3
        assert_allclose(result, 2 * values, atol=0.1)
        return result

    assert_array_equal(*job.run(2, worker, codec="1bit"))


def test_broadcast_from_each_root(job):
    def worker(kv):
        for root in range(kv.size):
            for count in 0, 3, 300_001:
                assert_array_equal(kv.broadcast("b", data(kv.rank, count), root), data(root, count))
        parts = [bytearray(b"%d" % kv.rank), np.array([-0.0 * kv.rank, np.nan])]
        kv.broadcast(["text", "odd"], parts, root=2, wait=False).wait()
        assert parts[0] == b"2"
        assert parts[1].tobytes() == np.array([-0.0, np.nan]).tobytes()
        with pytest.raises(gradkv.Error, match="root"):
            kv.broadcast("b", data(0, 1), root=3)

    job.run(3, worker)


def test_gather_of_uneven_lengths(job):
    rows = [0, 100_000, 3]

    def worker(kv):
        parts = kv.gather("rows", data(kv.rank, rows[kv.rank] * 2).reshape(-1, 2), root=1)
        if kv.rank == 1:
            for rank, part in enumerate(parts):
                assert_array_equal(part, data(rank, rows[rank] * 2).reshape(-1, 2), strict=True)
        else:
            assert parts is None
        assert kv.allgather("text", b"ab" * kv.rank) == [b"", b"ab", b"abab"]
        scalars = kv.allgather("scalar", np.float64(kv.rank))
        assert_array_equal(scalars, [0.0, 1.0, 2.0], strict=True)
        for dtype in torch.bfloat16, torch.int64:
            tensors = kv.allgather("torch", torch.arange(kv.rank, dtype=dtype))
            assert [(t.dtype, t.tolist()) for t in tensors] == [
                (dtype, [0, 1][:n]) for n in range(3)
            ]

    job.run(3, worker)


def test_a_barrier_waits_for_the_last_rank(job):
    arrived = []

    def worker(kv):
        if kv.rank == 0:
            request = kv.barrier(wait=False)
            with pytest.raises(gradkv.PendingError):
                request.wait(0.1)
            arrived.append(0)
            request.wait()
        else:
            until(lambda: arrived)
            arrived.append(kv.rank)
            kv.barrier()
        assert sorted(arrived) == [0, 1, 2]

    job.run(3, worker)


@pytest.mark.parametrize("short_rank", [0, 2])
def test_collectives_go_on_without_a_rank_that_drains(job, short_rank):
    def worker(kv):
        for epoch in range(2):
            steps = 1 if kv.rank == short_rank else 3
            counts = [kv.allreduce("n", np.ones(5000))[-1] for _ in range(steps)]
            assert counts == [3, 2, 2][:steps], epoch
            kv.drain()

    job.run(3, worker)


def test_sizes_that_differ_are_an_error_for_all(job):
    def rank(rank):
        with pytest.raises(gradkv.MismatchError, match="'x'"), job.open(rank, 2) as kv:
            kv.allreduce("x", data(0, [10, 300_001][rank]))

    in_threads(2, rank)


def test_abort_tells_everyone_who_and_why(job):
    opened = threading.Barrier(3)

    def rank(rank):
        kv = job.open(rank, 3)
        opened.wait()
        with pytest.raises(gradkv.AbortedError, match=r"rank 1.*the disk is full"):
            if rank == 1:
                kv.abort("the disk is full")
            kv.allreduce("x", data(rank, 10))
        for call in kv.health, kv.barrier, kv.close:
            with pytest.raises(gradkv.AbortedError):
                call()
        assert kv.closed

    in_threads(3, rank)


def test_an_exception_in_a_with_block_aborts_the_run(job):
    def rank(rank):
        expected = ZeroDivisionError if rank else gradkv.AbortedError
        with pytest.raises(expected, match="no samples") as caught, job.open(rank, 2) as kv:
            if rank:
                raise ZeroDivisionError("no samples\nat all \udc80")
            kv.barrier()
        return str(caught.value)

    assert "ZeroDivisionError" in in_threads(2, rank)[0]


def test_a_rank_that_closes_early_is_named(job):
    def rank(rank):
        with contextlib.suppress(gradkv.LostError), job.open(rank, 2) as kv:
            if rank == 0:
                with pytest.raises(gradkv.LostError, match="rank 1"):
                    kv.allreduce("x", data(0, 10))

    in_threads(2, rank)
