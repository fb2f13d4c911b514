"""Codecs from end to end: what is held back arrives later, and what is exact stays so."""

import numpy as np
import pytest
import torch
from conftest import SPANS
from numpy.testing import assert_allclose, assert_array_equal

VALUES = np.random.default_rng(0).uniform(-1, 1, SPANS).astype(np.float32)
CODECS = ["fp16", "bf16", "int8", "int4", "2bit", "1bit", "topk"]
WITH_FEEDBACK = CODECS[2:]
SETTINGS = {"threshold": 1, "ratio": 0.25}


def norm(values):
    return np.linalg.norm(values.astype(np.float64))


@pytest.mark.parametrize("codec", WITH_FEEDBACK)
@pytest.mark.parametrize("direction", ["codec", "pull_codec"])
def test_what_an_allreduce_holds_back_arrives_in_later_rounds(job, direction, codec):
    """With no residual, each round would repeat the first, and its error."""
    values, options = VALUES[:20_001], {direction: codec, "reduce": "mean", **SETTINGS}

    def worker(kv):
        return np.array([kv.allreduce("x", values.copy(), **options) for _ in range(60)])

    rounds, others = job.run(2, worker)
    assert_array_equal(rounds, others)
    assert norm(rounds.mean(axis=0) - values) < norm(rounds[0] - values) / 4


@pytest.mark.parametrize("codec", WITH_FEEDBACK)
def test_under_an_optimizer_results_are_changes_and_readers_get_the_members_values(job, codec):
    """Quantized, weights of 1000 would lose an update of this size for good."""
    start, rounds = 1000 + VALUES[::-1], 12
    options = {"pull_codec": codec, "threshold": 0.25, "ratio": 0.25, "optimizer": "sgd", "lr": 1}

    def worker(kv):
        w = kv.init("w", start.copy(), **options)
        kv.barrier()
        received = kv.bytes_received
        for step in range(rounds):
            kv.pushpull("w", VALUES * (step == 0), out=w)
        if job.mode == "ps":
            assert kv.bytes_received - received < rounds * w.nbytes / 2
            with job.observe() as reader:
                assert_array_equal(reader.pull("w"), w)
        assert_array_equal(kv.pull("w", out=np.zeros_like(w)), w)
        return w

    first, second = job.run(2, worker)
    assert_array_equal(first, second)
    assert norm(first - (start - VALUES)) < norm(VALUES) * (0.3 if codec == "2bit" else 0.03)


def through_int4(x):
    """What docs/dev/formats.md says that f32 values arrive as."""
    blocks = np.pad(x, (0, -len(x) % 256)).reshape(-1, 256)
    scale = np.abs(blocks).max(axis=1, keepdims=True) / np.float32(7)
    return (np.rint(blocks * (1 / scale)) * scale).ravel()[: len(x)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("direction", ["codec", "pull_codec"])
def test_int4_gives_numpys_values_round_after_round(ps, direction, dtype):
    given = torch.from_numpy(VALUES).to(dtype)
    residual = np.zeros_like(VALUES)
    with ps.open() as kv:
        for _ in range(3):
            owed = residual + given.float().numpy()
            residual = owed - through_int4(owed)
            result = kv.allreduce("x", given.clone(), **{direction: "int4"})
            assert torch.equal(result, torch.from_numpy(through_int4(owed)).to(dtype))


@pytest.mark.parametrize("codec", ["none", "bf16", "int8", "topk"])
def test_zstd_changes_no_bit_and_shrinks_both_directions(job, codec):
    sparse = np.where(VALUES > 0.8, VALUES, 0)

    def worker(kv):
        outcomes = []
        for zstd in False, True:
            options = {"codec": codec, "pull_codec": codec, "zstd": zstd, **SETTINGS}
            w = kv.init(f"{zstd}", np.zeros(SPANS, np.float32), **options)
            kv.barrier()
            before = np.array([kv.bytes_sent, kv.bytes_received])
            kv.barrier()
            kv.pushpull(f"{zstd}", sparse * (kv.rank + 1), out=w)
            kv.barrier()
            outcomes.append((w, [kv.bytes_sent, kv.bytes_received] - before))
            kv.barrier()
        return outcomes

    for (plain, plain_bytes), (packed, packed_bytes) in job.run(2, worker):
        assert packed.tobytes() == plain.tobytes()
        assert (packed_bytes < 0.8 * plain_bytes).all()


@pytest.mark.parametrize("codec", CODECS)
def test_a_sum_beyond_the_codec_of_results_arrives_as_it_is(job, codec):
    """Each rank's value is within the codec's range, and their sum is not."""
    value = np.float32({"fp16": 60000, "bf16": 1.7e38}.get(codec, 2.0**116))

    def worker(kv):
        return kv.allreduce("x", np.full(9, value), pull_codec=codec)

    for result in job.run(2, worker):
        assert_allclose(result, 2 * value, rtol=0)


@pytest.mark.parametrize("resumed", [False, True])
def test_the_first_result_after_an_init_is_compressed_for_every_rank(ps, resumed):
    def worker(kv):
        weights = kv.init("w", VALUES.copy(), optimizer="sgd", lr=1, pull_codec="int8")
        kv.barrier()
        before = kv.bytes_received
        kv.pushpull("w", VALUES / 4, out=weights)
        assert kv.bytes_received - before < VALUES.nbytes / 3
        return weights

    for _ in range(1 + resumed):
        first, second = ps.run(2, worker, host_reduce="off")
    assert_array_equal(first, second)
    assert_allclose(first, VALUES * (0.5 if resumed else 0.75), atol=0.005)
