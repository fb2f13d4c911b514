"""mode=hybrid: collectives spread over workers and spare servers, and keys stay on the servers.

test_hosts.py and test_host_failures.py check what all modes have in common.
"""

import os
import signal

import numpy as np
import pytest
from hosts import (
    INTERLEAVED,
    LARGE,
    LENGTH,
    Job,
    assert_carried,
    assert_same,
    data,
    total,
    zeros,
)

import gradkv


def hosts_of(n, ranks_each):
    return [list(range(host, n * ranks_each, n)) for host in range(n)]


@pytest.mark.parametrize("root", [{}, {"root": None}], ids=["a root", "no root"])
def test_a_script_needs_only_the_mode(network, root):
    def worker(kv):
        assert kv.mode == "hybrid"
        assert_same(kv.allreduce("x", data(kv.rank, LARGE)), total(range(kv.size), LARGE))
        assert kv.keys() == []

    Job(network, "hybrid", **root).run(worker)


@pytest.mark.parametrize("size", [1, 3])
def test_on_loopback_it_needs_no_security(ps, size):
    def worker(kv):
        expected = total(range(size), LENGTH)
        assert_same(kv.allreduce("x", data(kv.rank, LENGTH)), expected)
        kv.init("w", zeros())
        assert_same(kv.pushpull("w", data(kv.rank, LENGTH)), expected)
        return kv.mode

    assert ps.run(size, worker, mode="hybrid") == ["hybrid"] * size


@pytest.mark.parametrize(("n", "k", "ranks_each"), [(3, 1, 1), (3, 2, 2), (4, 2, 1)])
def test_spare_servers_take_load_off_every_link(network, n, k, ranks_each):
    """An allreduce would put 2(n - 1) / n on a link, and servers alone n / k."""
    job = Job(network, "hybrid", hosts_of(n, ranks_each), servers=[4, 5][:k])

    def worker(kv):
        mine, out = data(kv.rank, LARGE), zeros(LARGE)
        kv.allreduce("x", mine, out)
        carried = job.traffic(lambda: kv.allreduce("x", mine, out))
        assert_same(out, total(range(kv.size), LARGE))
        return carried / mine.nbytes

    carried = job.run(worker)[0]
    assert_carried(carried.max(), 2 * n * (n - 1) / (n * n + k * n - 2 * k), "the busiest")
    assert (carried[4 : 4 + k] > 0.9).all()


@pytest.mark.parametrize("ranks_each", [1, 2])
def test_a_lone_server_receives_a_stored_key_once(network, ranks_each):
    n = 4
    job = Job(network, "hybrid", hosts_of(n, ranks_each), servers=[4])

    def worker(kv):
        mine, w = data(kv.rank, LARGE), kv.init("w", zeros(LARGE), optimizer="add", reduce="sum")
        kv.pushpull("w", mine, w)
        carried = job.traffic(lambda: kv.pushpull("w", mine, w))
        assert_same(w, 2 * total(range(kv.size), LARGE))
        return carried / mine.nbytes

    carried = job.run(worker)[0]
    assert_carried(carried[4], 1, "the server")
    assert_carried(carried[:n].mean(0), (2 * n - 1) / n, "the workers")


def test_keys_and_tables_are_on_the_servers(network, tmp_path):
    job = Job(network, "hybrid")
    gradient, ids = total(range(job.size), LENGTH), np.arange(0, 3000, 3)
    rows = total(range(job.size), 8 * len(ids)).reshape(-1, 8)

    def step(kv):
        w = kv.init("w", zeros(), optimizer="sgd", lr=1, momentum=0.5, reduce="sum")
        table = kv.table("t", 8, init="zeros", optimizer="add", reduce="sum")
        table.push(ids, data(kv.rank, rows.size).reshape(rows.shape))
        return kv.pushpull("w", data(kv.rank, LENGTH), w), table.pull(ids)

    def first_run(kv):
        step(kv)
        with job.observe() as reader:
            assert_same(reader.pull("w"), -gradient)
            assert_same(reader.table("t").pull(ids), rows)
            servers = {part.server for part in reader.stat("w").parts}
            assert servers <= {server.address for server in job.servers}
        kv.checkpoint(b"one step")
        step(kv)

    job.run(first_run)
    assert_same(job.visit(lambda kv: kv.pull("w")), -2.5 * gradient)
    assert_same(job.visit(lambda kv: kv.pull("w"), checkpoint="latest"), -gradient)
    job.cli("export", tmp_path / "w.npy", "w")
    assert_same(np.load(tmp_path / "w.npy"), -2.5 * gradient)

    def resume(kv):
        assert kv.resumed
        assert kv.restore() == b"one step"
        w, got = step(kv)
        assert_same(w, -2.5 * gradient)
        assert_same(got, 2 * rows)

    job.run(resume, mode="ps", root=None)
    job.run(resume)


def test_after_a_rank_is_killed_the_job_goes_back_to_its_checkpoint(network):
    job = Job(network, "hybrid", INTERLEAVED, servers=[4])

    def step(kv):
        kv.init("w", zeros(), optimizer="add", reduce="sum")
        return kv.pushpull("w", data(kv.rank, LENGTH))

    def doomed(kv):
        step(kv)
        kv.checkpoint()
        step(kv)
        job.meet()
        if kv.rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        step(kv)

    with job.start(lambda rank: job.error_of(rank, doomed)) as ranks:
        assert all(isinstance(error, gradkv.LostError) for error in ranks.results(but=2))
    assert_same(job.run(step), [2 * total(range(4), LENGTH)] * 4)


def test_a_server_that_dies_is_named(network):
    server = network.start_server(5)
    job = Job(network, "hybrid", [[0, 3], [1], [2]], servers=[4, server])

    def worker(kv):
        kv.allreduce("x", zeros(LARGE))
        job.meet()
        if kv.rank == 0:
            os.kill(server.process.pid, signal.SIGKILL)
        for _ in range(100):
            kv.allreduce("x", zeros(LARGE))

    for error in job.errors(worker):
        assert isinstance(error, gradkv.LostError)
        assert server.address in str(error)


def test_it_does_not_listen_beyond_loopback_unless_that_is_secured_or_allowed(network):
    job = Job(network, "hybrid", [[0], [1]], insecure=None, connect_timeout=2)
    assert "insecure" in str(job.errors(lambda kv: None)[0])


def test_it_needs_servers_and_refuses_to_continue(ps):
    with pytest.raises(gradkv.Error, match="servers"):
        gradkv.open(mode="hybrid")
    with pytest.raises(gradkv.UnsupportedError, match="on_loss"):
        ps.open(mode="hybrid", on_loss="continue")


def test_ranks_must_agree_on_the_mode(network):
    job = Job(network, "hybrid", [[0], [1]], root=None)

    def program(rank):
        with pytest.raises(gradkv.MismatchError, match="mode"):
            job.open(rank, mode=["hybrid", "ps"][rank])

    job.each(program)
