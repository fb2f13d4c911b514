"""Tensors on a real GPU, which several ranks share. It needs only an installed wheel:

pytest --noconftest test_gpu.py
"""

import concurrent.futures
import copy
import os
import socket
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradkv
import gradkv.torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

GPU = "cuda:0"
RANKS = 3
RANK_SUM = sum(range(RANKS))
PATIENCE_S = 120


@pytest.fixture(params=["ps", "allreduce"])
def run(request):
    """run(worker) calls worker(kv) on each rank: a thread with a stream of its own."""

    def one_rank(worker, rank, place):
        with (
            torch.cuda.stream(torch.cuda.Stream(GPU)),
            gradkv.open(rank=rank, size=RANKS, stall_timeout=PATIENCE_S, **place) as kv,
        ):
            result = worker(kv)
            torch.cuda.current_stream().synchronize()
            return result

    def run_all(worker):
        torch.cuda.synchronize()
        with concurrent.futures.ThreadPoolExecutor(RANKS) as threads:
            return list(threads.map(lambda rank: one_rank(worker, rank, place), range(RANKS)))

    if request.param == "ps":
        with gradkv.Server() as server:
            place = {"servers": server.address, "job": "gpu"}
            yield run_all
    else:
        with socket.socket() as holder:  # keeps the port free for rank 0
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            place = {"root": f"127.0.0.1:{holder.getsockname()[1]}"}
            yield run_all


def keep_busy():
    """Queues some hundreds of milliseconds on the current stream."""
    torch.cuda._sleep(1_000_000_000)


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 8)).to(GPU)


def loss(model, step, ranks):
    seeds = [torch.Generator().manual_seed(10 * step + rank) for rank in ranks]
    batch = torch.cat([torch.randn(4, 64, generator=seed) for seed in seeds])
    return model(batch.to(GPU)).square().mean()


def train(model, optimizer, ranks):
    for step in range(4):
        optimizer.zero_grad()
        loss(model, step, ranks).backward()
        optimizer.step()
    return [parameter.detach().cpu() for parameter in model.parameters()]


def trained_alone(size):
    model = new_model()
    return train(model, torch.optim.SGD(model.parameters(), lr=0.1), range(size))


def test_every_dtype_and_layout(run):
    def worker(kv):
        for name in "float32", "float64", "float16", "bfloat16", "int8", "int32", "int64":
            values = torch.arange(24).reshape(4, 6).to(getattr(torch, name))
            for view in lambda t: t, lambda t: t.T, lambda t: t[1:, ::2], lambda t: t[:0]:
                result = kv.allreduce(name, view((values + kv.rank).to(GPU)))
                assert_close(result.cpu(), view(RANKS * values + RANK_SUM))
        with torch.inference_mode():
            assert kv.allreduce("inference", torch.ones(2, device=GPU)).tolist() == [RANKS] * 2

    run(worker)


def test_collectives(run):
    def worker(kv):
        own = torch.full((5,), float(kv.rank), device=GPU)
        whole = kv.allgather("gathered", own, own.new_empty(RANKS, 5))
        assert whole[:, 0].tolist() == list(range(RANKS))
        assert kv.reduce_scatter("scattered", whole).tolist() == [[RANKS * kv.rank] * 5]
        assert [part[0] for part in kv.allgather("list", own)] == list(range(RANKS))
        assert kv.broadcast("told", own, root=1).tolist() == [1] * 5

    run(worker)


def test_copies_follow_the_callers_stream_and_do_not_block_it(run):
    def worker(kv):
        data = torch.zeros(1 << 22, device=GPU)
        kv.allreduce("warm", data.fill_(0))  # loading a kernel may wait for the whole GPU
        keep_busy()
        data.fill_(kv.rank)
        request = kv.allreduce("late", data, wait=False)
        behind = kv.allreduce("late", torch.ones(len(data)), wait=False)
        assert not torch.cuda.current_stream().query()
        with torch.cuda.stream(torch.cuda.Stream(GPU)):
            assert (request.wait() == RANK_SUM).all()
        assert (behind.wait() == RANKS).all()

        keep_busy()
        data.fill_(kv.rank)
        assert (kv.broadcast("over", data, root=1) == 1).all()

    run(worker)


def test_a_callback_sees_the_result(run):
    def worker(kv):
        data, seen = torch.ones(1 << 22, device=GPU), concurrent.futures.Future()
        request = kv.allreduce("x", data, wait=False)
        request.add_done_callback(lambda _: seen.set_result(data.min().item()))
        return seen.result(PATIENCE_S)

    assert run(worker) == [RANKS] * RANKS


def test_more_than_the_pool_holds(run, monkeypatch):
    pool = gradkv._gpu.Pool(4 << 20)
    monkeypatch.setattr(gradkv._gpu, "pool", lambda: pool)

    def worker(kv):
        tensors = {n: torch.full((100_000 * n,), float(n), device=GPU) for n in range(1, 13)}
        order = sorted(tensors, reverse=kv.rank == 0)
        for request in [kv.allreduce(n, tensors[n], wait=False) for n in order]:
            request.wait()
        assert all((tensor == RANKS * n).all() for n, tensor in tensors.items())

    run(worker)
    assert [(slab.is_pinned(), len(slab)) for slab in pool._slabs] == [(True, 4 << 20)]


def test_the_optimizer_matches_torch(run):
    models = [new_model() for _ in range(RANKS)]

    def worker(kv):
        model = models[kv.rank]
        return train(model, gradkv.torch.Optimizer(kv, model, lr=0.1), [kv.rank])

    assert_close(run(worker), [trained_alone(RANKS)] * RANKS)


def ddp_rank(rank, folder, server):
    dist = torch.distributed
    dist.init_process_group("gradkv", f"file://{folder}/meet", rank=rank, world_size=2)
    expected, start = trained_alone(2), new_model()
    with gradkv.open(server, job="hook", rank=rank, size=2) as kv:
        for hooked in False, True:
            model = nn.parallel.DistributedDataParallel(copy.deepcopy(start), bucket_cap_mb=0.005)
            if hooked:
                model.register_comm_hook(kv, gradkv.torch.ddp_hook)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            assert_close(train(model, optimizer, [rank]), expected)
    dist.destroy_process_group()


def test_ddp_through_the_backend_and_through_the_hook(tmp_path):
    with gradkv.Server() as server:
        words = [sys.executable, __file__, tmp_path, server.address]
        env = {**os.environ, "MASTER_ADDR": "127.0.0.1"}
        ranks = [subprocess.Popen([*words, str(rank)], env=env) for rank in range(2)]
        try:
            assert [rank.wait(PATIENCE_S) for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()


if __name__ == "__main__":
    ddp_rank(int(sys.argv[3]), *sys.argv[1:3])
