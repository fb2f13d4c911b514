"""A publication's versions, what they cost on the wire, and their place beside a job's runs."""

import threading

import numpy as np
import pytest
from cli_support import cli, write_secret
from conftest import PATIENCE_S, Job, until
from published_weights import SHAPES, SIZE_BYTES, bits, noise, stepped
from publishing import MIB, followers, newest, through

import gradkv

# ---- Versions


def test_each_version_arrives_with_its_note_from_several_servers(ps):
    with ps.observe() as kv, ps.observe() as reader, reader.follow("policy") as follower:
        assert (follower.version, follower.tensors, follower.note) == (0, {}, b"")
        for step in range(3):
            assert kv.publish("policy", stepped(step), note=b"step\0%d" % step) == step + 1
            assert follower.update(PATIENCE_S) == follower.version == step + 1
            assert bits(follower.tensors) == bits(stepped(step))
            assert follower.note == b"step\0%d" % step
        assert list(follower.tensors) == list(SHAPES)
        for timeout in 0, 0.15:
            with pytest.raises(gradkv.PendingError, match="'policy' has no newer version"):
                follower.update(timeout)
        assert kv.publish("policy", stepped(2)) == follower.update(0) == 4


def test_a_follower_may_start_before_the_job_exists(ps, background):
    with ps.observe() as reader, reader.follow("policy") as follower:
        with pytest.raises(gradkv.PendingError):
            follower.update(0.05)
        updating = background(follower.update)
        with ps.open() as kv:
            kv.publish("policy", noise(1))
        assert updating.result(PATIENCE_S) == 1
        assert bits(follower.tensors) == bits(noise(1))


@pytest.mark.parametrize("missed", [2, 40])
def test_a_follower_that_is_behind_takes_the_newest(ps, missed):
    with ps.observe() as kv, kv.follow("policy") as follower:
        kv.publish("policy", stepped(0))
        follower.update(PATIENCE_S)
        for step in range(1, missed + 2):
            kv.publish("policy", stepped(step))
        assert follower.update(PATIENCE_S) == missed + 2
        assert bits(follower.tensors) == bits(stepped(missed + 1))


def test_only_apply_touches_the_tensors(ps):
    with ps.observe() as kv, kv.follow("policy", out=noise(0)) as follower:
        with pytest.raises(gradkv.InvalidError, match="call fetch first"):
            follower.apply()
        kv.publish("policy", noise(1), b"one")
        assert follower.fetch(PATIENCE_S) == 1
        assert (follower.version, follower.note, bits(follower.tensors)) == (0, b"", bits(noise(0)))
        kv.publish("policy", noise(2))
        assert follower.apply() == 1
        assert (follower.note, bits(follower.tensors)) == (b"one", bits(noise(1)))
        assert follower.fetch(PATIENCE_S) == 2
        assert follower.update(0) == 2
        assert bits(follower.tensors) == bits(noise(2))


def test_without_waiting_the_tensors_are_free_at_once(daemon, link):
    job = Job([server := daemon()])
    with job.observe(**through(slow := link(server))) as kv:
        kv.publish("policy", noise(1))
        slow.up.hold_after(MIB // 2)
        request = kv.publish("policy", tensors := noise(2), wait=False)
        tensors["embedding"][:] = 0
        with pytest.raises(gradkv.PendingError):
            request.wait(0.05)
        assert newest(job) == (1, bits(noise(1)))
        done = threading.Event()
        request.add_done_callback(lambda _: done.set())
        slow.up.release()
        assert done.wait(PATIENCE_S)
        assert request.wait() == request.version == 2
        assert newest(job) == (2, bits(noise(2)))
        kv.publish("policy", noise(3), wait=False)  # which closing finishes
    assert newest(job) == (3, bits(noise(3)))


def test_tensors_that_were_changed_behind_its_back_come_right(ps):
    with ps.observe() as kv, kv.follow("policy") as follower:
        for step in range(3):
            kv.publish("policy", stepped(step))
            follower.update(PATIENCE_S)
            assert bits(follower.tensors) == bits(stepped(step))
            follower.tensors["embedding"][::7] = 1
        follower.apply()
        assert bits(follower.tensors) == bits(stepped(2))


def test_publications_are_listed_with_their_followers_and_removed(ps):
    with ps.observe() as kv, ps.observe(name="actor") as reader:
        kv.publish("policy", noise(1))
        kv.publish("critic", {"w": np.zeros(5, np.uint8)})
        follower = reader.follow("policy")
        follower.update(PATIENCE_S)
        kv.publish("policy", noise(2))
        listed = [(one.name, one.version, one.tensors, one.bytes) for one in kv.publications()]
        assert listed == [("critic", 1, 1, 5), ("policy", 2, 3, SIZE_BYTES)]
        until(lambda: followers(kv) == {"actor": 1})

        kv.unpublish("policy")
        assert [one.name for one in kv.publications()] == ["critic"]
        with pytest.raises(gradkv.NotFoundError, match="policy"):
            kv.unpublish("policy")
        with pytest.raises(gradkv.PendingError):
            follower.update(0.05)
        assert bits(follower.tensors) == bits(noise(1))
        assert kv.publish("policy", noise(3)) == follower.update(PATIENCE_S) == 1
        assert bits(follower.tensors) == bits(noise(3))


@pytest.mark.parametrize(
    "slices",
    [
        {"embedding": (0, 700, 1499), "block.weight": (1, 29, 30), "block.bias": (0, 5, 5)},
        {"embedding": (1, 3, 350), "block.weight": (2, 0, 1)},
    ],
)
def test_a_follower_takes_slices_along_any_dimension(ps, slices):
    def cut(name, tensor):
        dim, start, stop = slices.get(name, (0, 0, len(tensor)))
        return tensor.take(range(start, stop), axis=dim)

    with ps.observe() as kv, kv.follow("policy", slices=slices) as follower:
        for tensors in stepped(0), stepped(1), noise(1):
            kv.publish("policy", tensors)
            follower.update(PATIENCE_S)
            assert bits(follower.tensors) == bits({n: cut(n, t) for n, t in tensors.items()})


@pytest.mark.parametrize(
    ("how", "named"),
    [
        ({"only": ["head"]}, "head"),
        ({"slices": {"block.bias": (0, 70, 78)}}, "block.bias"),
        ({"slices": {"block.bias": (1, 0, 1)}}, "block.bias"),
    ],
)
def test_what_a_version_lacks_is_named(ps, how, named):
    with ps.observe() as kv:
        kv.publish("policy", noise(1))
    with pytest.raises(gradkv.MismatchError, match=named):
        newest(ps, **how)


# ---- Bytes on the wire


def to_bf16(masters):
    whole = masters.view(np.uint32)
    return ((whole + 0x7FFF + (whole >> 16 & 1)) >> 16).astype(np.uint16)


@pytest.mark.parametrize(("rate", "share"), [(5.5e-7, 0.005), (2.7e-6, 0.02)])
def test_a_changed_value_costs_under_1_7_bytes_each_way(daemon, link, rate, share):
    job, random = Job([server := daemon(threads=2)]), np.random.default_rng(1)
    masters = 0.1 * random.standard_normal(8 * MIB, np.float32)
    before = to_bf16(masters)
    after = to_bf16(masters + rate * random.standard_normal(len(masters), np.float32))
    changed = np.count_nonzero(before != after)
    assert changed / len(masters) == pytest.approx(share, rel=0.1)

    up, down = link(server), link(server)
    with job.observe(**through(up)) as kv, job.observe(**through(down)) as reader:
        follower = reader.follow("policy")
        for weights in before, after:
            sent, received = up.up.moved_bytes, down.down.moved_bytes
            kv.publish("policy", {"w": weights})
            follower.update(PATIENCE_S)
        assert np.array_equal(follower.tensors["w"], after)
        assert 0.5 < (up.up.moved_bytes - sent) / changed <= 1.7
        assert 0.5 < (down.down.moved_bytes - received) / changed <= 1.7
        assert kv.bytes_sent == pytest.approx(up.up.moved_bytes, rel=0.01)
        assert reader.bytes_received == pytest.approx(down.down.moved_bytes, rel=0.01)


def test_where_all_changes_a_version_costs_its_size_and_tied_tensors_nothing(daemon, link):
    job = Job([server := daemon(threads=2)])
    with job.observe(**through(wire := link(server))) as kv, kv.follow("policy") as follower:
        for seed in 1, 2:
            sent, received = wire.up.moved_bytes, wire.down.moved_bytes
            tensors = noise(seed)
            tensors["embedding"] = tensors["head"] = tensors["embedding"].T
            kv.publish("policy", tensors)
            follower.update(PATIENCE_S)
            assert bits(follower.tensors) == bits(tensors)
            assert 0.9 < (wire.up.moved_bytes - sent) / SIZE_BYTES <= 1.02
            assert 0.9 < (wire.down.moved_bytes - received) / SIZE_BYTES <= 1.02


@pytest.mark.parametrize(
    "how",
    [
        {"only": ["block.weight"]},
        {"out": {"block.weight": noise(0)["block.weight"]}},
        {"only": ["embedding"], "slices": {"embedding": (0, 0, 200)}},
    ],
)
def test_a_follower_receives_little_more_than_it_wants(daemon, link, how):
    job = Job([server := daemon(threads=2)])
    with job.observe() as kv, job.observe(**through(wire := link(server))) as reader:
        kv.publish("policy", noise(1))
        (follower := reader.follow("policy", **how)).update(PATIENCE_S)
        assert len(follower.tensors) == 1
        assert wire.down.moved_bytes < SIZE_BYTES / 3


# ---- Roles, limits and runs


def test_a_key_that_may_only_read_follows_and_cannot_publish(daemon, tmp_path):
    lines = {
        role: f"{role} {cli('keygen').stdout.split()[1]} {role} *\n" for role in ("read", "write")
    }
    for name, text in {**lines, "all": "".join(lines.values())}.items():
        write_secret(tmp_path / name, text)
    job = Job([daemon(keys=tmp_path / "all")])
    with job.observe(key_file=tmp_path / "write") as kv:
        kv.publish("policy", noise(1))
    with job.observe(key_file=tmp_path / "read") as kv, kv.follow("policy") as follower:
        with pytest.raises(gradkv.DeniedError, match="may only read"):
            kv.publish("policy", noise(2))
        with pytest.raises(gradkv.DeniedError, match="may only read"):
            kv.unpublish("policy")
        assert follower.update(PATIENCE_S) == 1
        assert bits(follower.tensors) == bits(noise(1))


@pytest.mark.parametrize("limit", ["max_memory", "max_job_memory"])
def test_a_version_beyond_the_memory_limit_is_refused_and_the_last_stays(daemon, limit):
    job = Job([daemon(threads=2, **{limit: "32M"})])
    with job.observe() as kv:
        for seed in range(1, 31):  # which together are beyond it too
            kv.publish("policy", noise(seed))
        with pytest.raises(gradkv.OutOfMemoryError, match="memory"):
            kv.publish("policy", {"w": np.random.default_rng(1).bytes(40 * MIB)})
        assert newest(job) == (30, bits(noise(30)))
        version = kv.publish("policy", noise(31))
    assert newest(job) == (version, bits(noise(31)))


def test_a_publication_stands_outside_runs_and_their_rollbacks(daemon, tmp_path):
    job = Job([daemon(threads=2, data_dir=tmp_path)])
    with job.observe() as reader, reader.follow("policy") as follower:
        with job.open() as kv:
            w = kv.init("w", np.zeros(3, np.float32), optimizer="add")
            kv.publish("policy", stepped(0))
            kv.checkpoint()
            kv.pushpull("w", np.ones(3, np.float32), out=w)
            kv.publish("policy", stepped(1))
            assert reader.publish("critic", {"w": w}) == 1
            kv.restore()
            assert newest(job) == (2, bits(stepped(1)))
            kv.pushpull("w", np.ones(3, np.float32), out=w)
            kv.publish("policy", stepped(2))
            kv.abort("a bad batch")
            with pytest.raises(gradkv.AbortedError):
                kv.close()
        assert follower.update(PATIENCE_S) == 3
        with job.open() as kv:
            assert not kv.init("w", w, optimizer="add").any()
            assert kv.publish("policy", stepped(3)) == follower.update(PATIENCE_S) == 4
        assert bits(follower.tensors) == bits(stepped(3))


def test_of_a_tensor_that_all_ranks_give_the_lowests_is_taken(ps):
    def work(kv):
        tensors = {"shared": np.full(3, kv.rank), f"own{kv.rank}": np.full(2, kv.rank)}
        first = kv.publish("policy", tensors, b"%d" % kv.rank, collective=True)
        return first, kv.publish(
            "policy", tensors, b"%d" % kv.rank, collective=True, wait=False
        ).wait()

    assert ps.run(3, work) == [(1, 2)] * 3
    with ps.observe() as kv, kv.follow("policy") as follower:
        follower.update(PATIENCE_S)
    got = {name: tensor.tolist() for name, tensor in follower.tensors.items()}
    assert got == {"shared": [0, 0, 0], "own0": [0, 0], "own1": [1, 1], "own2": [2, 2]}
    assert follower.note == b"0"


@pytest.mark.parametrize("call", ["drain", "regroup"])
def test_a_collective_version_in_the_background_outlasts_a_drain(ps, call):
    def work(kv):
        for version in range(1, 4):
            tensors = {f"own{kv.rank}": np.full(MIB, version, np.uint8)}
            request = kv.publish("policy", tensors, collective=True, wait=False)
            getattr(kv, call)()
            assert request.wait() == version

    ps.run(2, work)


def test_a_drain_that_cannot_wait_for_a_collective_version_is_refused(daemon, link):
    job = Job([server := daemon()])
    with job.open(**through(slow := link(server))) as kv:
        slow.up.hold_after(MIB // 2)
        request = kv.publish("policy", noise(1), collective=True, wait=False)
        try:
            with pytest.raises(gradkv.BusyError, match="collective version"):
                kv.drain(wait=False)
        finally:
            slow.up.release()
        assert request.wait() == 1
        kv.drain(wait=False).wait()


def test_ranks_that_differ_on_a_shape_are_all_told(ps):
    def work(kv):
        with pytest.raises(gradkv.MismatchError, match="'w'"):
            kv.publish("policy", {"w": np.zeros(3 + kv.rank)}, collective=True)
        return kv.publications()

    assert ps.run(2, work) == [[], []]


def test_allreduce_mode_has_nowhere_to_keep_one():
    with Job().open() as kv:
        with pytest.raises(gradkv.UnsupportedError, match="servers"):
            kv.publish("policy", noise(1))
        with pytest.raises(gradkv.UnsupportedError, match="servers"):
            kv.follow("policy")


def test_a_follower_that_is_alone_in_a_temporary_job_is_warned(ps, caplog):
    with ps.observe() as kv, kv.follow("policy"):
        assert not caplog.text
    with gradkv.open(servers=ps.options["servers"]) as kv, kv.follow("policy"):
        until(lambda: "give job=NAME role=observer" in caplog.text)
