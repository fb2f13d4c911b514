"""Sends, all-to-all, a reduce to one rank, and the reductions that only collectives have."""

import numpy as np
import pytest
from numpy.testing import assert_equal

import gradkv

LENGTH = 70_001


def data(*seed, length=LENGTH, dtype=np.float32):
    return np.random.default_rng(seed).integers(-3, 4, length).astype(dtype)


def test_sends_keep_their_order_and_involve_no_third_rank(job):
    def worker(kv):
        if kv.rank < 2:
            other = 1 - kv.rank
            sends = [kv.send("x", data(kv.rank, n), other, wait=False) for n in range(3)]
            for n in range(3):
                assert_equal(kv.receive("x", np.empty(LENGTH, "f"), other), data(other, n))
            for send in sends:
                send.wait()

    job.run(3, worker)


def test_all_to_all_takes_any_sizes_and_gaps(job):
    def piece(sender, receiver):
        return (
            None if (sender, receiver) == (2, 1) else data(sender, receiver, length=5_000 * sender)
        )

    def worker(kv):
        expected = [piece(rank, kv.rank) for rank in range(3)]
        out = [None if one is None else np.empty_like(one) for one in expected]
        kv.all_to_all("x", [piece(kv.rank, rank) for rank in range(3)], out)
        assert_equal(out, expected)

    job.run(3, worker)


def test_a_reduce_changes_only_its_root(job):
    def worker(kv):
        kv.reduce("x", mine := data(kv.rank), root=1, reduce="max")
        return mine

    largest = np.max([data(rank) for rank in range(3)], 0)
    assert_equal(job.run(3, worker), [data(0), largest, data(2)])


def test_products_and_bits(job):
    ops = {
        "product": np.multiply,
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "xor": np.bitwise_xor,
    }
    cases = [(op, dtype) for op in ops for dtype in ("i1", "u1", "i4", "i8", "?")]
    cases += [("product", dtype) for dtype in ("f2", "f4", "f8")]

    def worker(kv):
        for op, dtype in cases:
            expected = ops[op].reduce([data(rank, dtype=dtype) for rank in range(3)], dtype=dtype)
            assert_equal(kv.allreduce("x", data(kv.rank, dtype=dtype), reduce=op), expected)
        with pytest.raises(gradkv.UnsupportedError, match="product is only for collectives"):
            kv.init("w", data(0), reduce="product")

    job.run(3, worker)


@pytest.mark.parametrize("call", ["allreduce", "broadcast", "reduce_scatter"])
def test_shapes_that_differ_are_refused(job, call):
    def worker(kv):
        for shapes in [(10, 20), (200,)], [(10, 20), (1, 10, 20)]:
            getattr(kv, call)("x", np.ones(shapes[kv.rank]))
        kv.barrier()
        getattr(kv, call)("x", np.ones([(10, 20), (20, 10)][kv.rank]))

    with pytest.raises(gradkv.MismatchError, match=r"f64\[10,20\].*\[20,10\]|\[20,10\].*\[10,20\]"):
        job.run(2, worker)


def test_a_transfer_that_cannot_be_made_is_an_error(job):
    def worker(kv):
        with pytest.raises(gradkv.InvalidError, match="rank 2 is not one of the 2"):
            kv.send("x", data(0), 2)
        with pytest.raises(gradkv.InvalidError, match="same rank"):
            kv.receive("x", data(0), kv.rank)
        kv.barrier()
        kv.send("x", data(0), 1) if kv.rank == 0 else kv.receive("x", data(0, length=5), 0)

    with pytest.raises(gradkv.MismatchError, match=r"transfer of f32\[5\]"):
        job.run(2, worker)
