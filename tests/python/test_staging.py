"""How tensors on a GPU are ordered, pooled and failed, against the imitation in fake_gpu.py."""

import gc
import os
import queue
import random
import signal
import sys
import threading
import traceback
import weakref

import fake_gpu
import numpy as np
import pytest
import torch
from conftest import PATIENCE_S, in_threads, until
from fake_gpu import on_gpu
from torch import nn

import gradkv
import gradkv.torch
from gradkv import _gpu, _staging

LIMIT_BYTES = 1 << 16


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    monkeypatch.setattr(_gpu, "driver", driver := fake_gpu.Driver())
    monkeypatch.setenv("GRADKV_GPU_PINNED_BYTES", "64K")
    _gpu.pool.cache_clear()
    yield driver
    driver.stop()
    _gpu.pool.cache_clear()


@pytest.fixture
def kv(ps):
    with ps.open() as store:
        store.init("k", np.zeros(4, np.float32))
        yield store


def full(value, count=4):
    return on_gpu(torch.full((count,), float(value)))


def pool_is_whole():
    return _gpu.pool().take(LIMIT_BYTES) is not None


def test_a_pull_of_changed_rows_keeps_the_others(kv):
    table, out = kv.table("t", 1, optimizer="add", init="zeros"), full(0, 3)
    table.set(range(3), torch.tensor([1.0, 2, 3]))
    version = table.pull(range(3), out, wait=False).version
    table.pull(range(3), out, changed_since=version)  # from which on the table keeps track
    kv.allreduce("a", full(9, 3))  # leaves other values in the pool
    table.push([1], torch.ones(1))
    assert table.pull(range(3), out, changed_since=version).tolist() == [1, 3, 3]


def test_every_call_gives_what_it_does_on_the_cpu(job):
    def calls(kv, place):
        def new(*shape, dtype=torch.float32):
            return place((torch.arange(24)[: np.prod(shape)] + kv.rank).to(dtype).reshape(shape))

        w = kv.init(f"w{place}", new(6, 4).T, optimizer="sgd", lr=1)
        grad, whole, parts = new(4, 6), new(2, 3), new(2, 3)
        table = kv.table(f"t{place}", 3, optimizer="add", init="zeros")
        table.push([1, 2], new(2, 3))
        results = [
            kv.pushpull(f"w{place}", grad, out=w).clone(),
            grad,
            *kv.pushpull(f"w{place}", [grad, grad], out=[new(24), new(4, 6)]),
            kv.pull(f"w{place}", new(6, 4).T, newer_than=1),
            *kv.allreduce(["a", "b", "c"], [new(3, dtype=torch.bfloat16), new(0), torch.ones(2)]),
            kv.allreduce("d", new(3, dtype=torch.int64), torch.zeros(6, dtype=torch.int64)[::2]),
            kv.broadcast("e", new(2, dtype=torch.bool), root=1),
            kv.reduce_scatter("f", whole, whole[kv.rank]),
            kv.allgather("g", parts[kv.rank], parts),
            *kv.allgather("h", new(2 + kv.rank)),
            table.pull([2, 1], new(2, 3)),
        ]
        return [(one.dtype, one.tolist()) for one in results]

    for staged, plain in job.run(2, lambda kv: (calls(kv, on_gpu), calls(kv, torch.asarray))):
        assert staged == plain
    assert pool_is_whole()


def test_an_input_is_read_after_its_streams_work_and_the_caller_goes_on(kv, gpu):
    data, busy = full(0), gpu.current.hold()
    gpu.current.put(lambda: data.fill_(7))
    request = kv.pushpull("k", data, wait=False)
    later = gpu.current.hold()  # which the call must not wait for
    with pytest.raises(gradkv.PendingError):
        request.wait(0.05)
    busy.set()
    assert request.wait(PATIENCE_S) is data
    assert kv.pull("k").tolist() == [7] * 4
    later.set()


def test_an_output_is_written_after_its_streams_work_and_the_network_does_not_wait(kv, gpu):
    out, busy = full(1), gpu.current.hold()
    gpu.current.put(lambda: out.fill_(7))
    request = kv.pull("k", out, wait=False)
    until(lambda: gpu.copies)
    assert not request.done()
    busy.set()
    assert request.wait().tolist() == [0] * 4


def test_a_request_completes_only_when_its_copy_back_has_finished(kv, gpu):
    holds, seen = queue.Queue(), queue.Queue()
    gpu.before_copy = lambda _: holds.put(gpu.current.hold())
    request = kv.pull("k", out := full(1), wait=False)
    request.add_done_callback(lambda _: seen.put(out.tolist()))
    copying = holds.get(timeout=PATIENCE_S)
    with pytest.raises(gradkv.PendingError):
        request.wait(0.05)
    assert not request.done() and seen.empty() and not pool_is_whole()
    copying.set()
    assert seen.get(timeout=PATIENCE_S) == [0] * 4
    assert request.done() and request.version == 0 and pool_is_whole()


def test_one_call_is_on_the_network_while_the_next_is_copied(kv, gpu):
    first = kv.allreduce("a", full(1), wait=False)
    busy = gpu.current.hold()
    second = kv.allreduce("b", full(2), wait=False)
    assert first.wait(PATIENCE_S).tolist() == [1] * 4
    assert not second.done()
    busy.set()


def test_later_calls_stay_behind_one_that_waits_for_the_gpu(kv, gpu):
    def behind(call, value):
        busy = gpu.current.hold()
        kv.push("k", full(value), wait=False)
        threading.Timer(0.03, busy.set).start()
        return call()

    assert behind(lambda: kv.pull("k", np.zeros(4, np.float32)), 1)[0] == 1
    assert behind(lambda: kv.pull("k", np.zeros(4, np.float32), wait=False), 2).wait()[0] == 2
    assert behind(lambda: kv.allgather("g", b"") and kv.pull("k"), 3)[0] == 3
    busy = gpu.current.hold()
    requests = [kv.pushpull("k", data, wait=False) for data in (full(4), torch.ones(4), full(6))]
    kv.health()
    busy.set()
    assert [request.version for request in requests] == [4, 5, 6]


def test_beyond_the_pool_calls_go_on_unpinned(job, gpu, caplog):
    """The ranks' orders are opposite, so waiting for room would be for ever."""

    def worker(kv):
        names = range(6)[:: 1 if kv.rank else -1]
        requests = {n: kv.allreduce(n, full(n, 6000), wait=False) for n in names}
        assert all((request.wait() == 2 * n).all() for n, request in requests.items())
        assert (kv.allreduce("large", full(1, LIMIT_BYTES)) == 2).all()

    job.run(2, worker)
    assert sum(map(len, gpu.slabs)) == LIMIT_BYTES
    assert {pinned for _, _, pinned in gpu.copies} == {True, False}
    assert caplog.text.count("GRADKV_GPU_PINNED_BYTES") == 1
    assert pool_is_whole()


def test_the_pool_lends_no_byte_twice_and_keeps_its_limit(gpu, monkeypatch):
    monkeypatch.setattr(_gpu, "_SLAB_BYTES", 4096)
    pool, lent, chance = _gpu.Pool(50_000), [], random.Random(0)
    for _ in range(3000):
        size_bytes = chance.randint(1, 1 << chance.randint(1, 14))
        if lent and chance.random() < 0.45:
            pool.give(lent.pop(chance.randrange(len(lent))))
        elif new := pool.take(size_bytes):
            assert len(pool.memory(new)) >= size_bytes
            assert not any(
                b.slab == new.slab and b.start < new.end and new.start < b.end for b in lent
            )
            lent.append(new)
    sizes = [len(slab) for slab in gpu.slabs]
    assert 40_000 < sum(sizes) <= 50_000
    assert all(size.bit_count() == 1 for size in sizes)
    for block in lent:
        pool.give(block)
    assert all(pool.take(size) for size in sorted(sizes, reverse=True))


def test_memory_that_cannot_be_pinned_is_done_without(kv, gpu, caplog):
    def refuse(_):
        raise RuntimeError("out of memory")

    gpu.pin = refuse
    assert kv.pushpull("k", full(3)).tolist() == [3] * 4
    assert "no more can be pinned: out of memory" in caplog.text


def test_the_optimizer_has_one_stage_for_each_parameter(ps, gpu):
    with ps.open() as kv:
        model = nn.ParameterList([full(1, 100), full(2, 200)])
        optimizer = gradkv.torch.Optimizer(kv, model, lr=1)
        gpu.copies.clear()
        for parameter in model:
            parameter.grad = full(0.5, len(parameter))
        optimizer.step()
    assert [(p[0].item(), p.grad[0].item()) for p in model] == [(0.5, 0.5), (1.5, 0.5)]
    assert [way for way, _, _ in gpu.copies] == ["down", "down", "up", "up"]
    assert len({address for _, address, _ in gpu.copies}) == 2


def test_an_input_of_several_operations_is_copied_once_and_kept_apart_from_their_results(kv, gpu):
    data, outs = full(3), [full(0), full(0)]
    kv.allreduce(["a", "b"], [data, data], outs, weight=2)
    assert [one[0].item() for one in (data, *outs)] == [3, 6, 6]
    assert [way for way, _, _ in gpu.copies] == ["down", "up", "up"]
    assert len({address for _, address, _ in gpu.copies}) == 3


def test_a_refusal_leaves_the_output_and_the_run_alone(kv, monkeypatch, caplog):
    monkeypatch.setenv("GRADKV_GPU_PINNED_BYTES", "lots")
    with pytest.raises(gradkv.InvalidError, match="GRADKV_GPU_PINNED_BYTES=lots"):
        kv.push("k", full(1))
    monkeypatch.setenv("GRADKV_GPU_PINNED_BYTES", "64k")
    with pytest.raises(gradkv.InvalidError, match="share memory"):
        kv.pull("k", full(1, 1).expand(4), wait=False)
    out, called = full(1), threading.Event()
    with pytest.raises(gradkv.NotFoundError):
        kv.pull("absent", out)
    request = kv.allreduce("a", out, wait=False, codec="unheard of")
    request.add_done_callback(lambda _: called.set())
    until(called.is_set)
    for _ in range(2):
        with pytest.raises(gradkv.InvalidError, match="unheard of"):
            request.wait()
    kv.allreduce("a", out, wait=False, codec="unseen")
    kv.pull("unknown", out, wait=False)
    until(lambda: "unseen" in caplog.text and "'unknown'" in caplog.text)
    assert out.tolist() == [1] * 4
    assert kv.pull("k", out).tolist() == [0] * 4
    assert pool_is_whole()


def failing(direction):
    def before_copy(target):
        if target.is_cuda == (direction == "up"):
            raise RuntimeError("CUDA error: unspecified launch failure")

    return before_copy


def test_an_input_that_cannot_be_copied_ends_the_run(job, gpu):
    gpu.before_copy = failing("down")

    def rank(index):
        with pytest.raises(gradkv.AbortedError, match="launch failure"), job.open(index, 2) as kv:
            if index:
                with pytest.raises(gradkv.OperatingSystemError, match=r"'a'.*launch failure"):
                    kv.allreduce("a", full(1))
            kv.allreduce("a", torch.ones(4))

    in_threads(2, rank)
    assert pool_is_whole()


def test_an_output_that_cannot_be_copied_fails_every_wait(kv, gpu):
    gpu.before_copy, called = failing("up"), threading.Event()
    request = kv.pull("k", full(1), wait=False)
    request.add_done_callback(lambda _: called.set())
    until(called.is_set)
    for _ in range(2):
        with pytest.raises(gradkv.OperatingSystemError, match=r"'k'.*launch failure"):
            request.wait()
    assert request.done() and pool_is_whole()


@pytest.mark.parametrize("first", [on_gpu, torch.asarray])
def test_a_callback_may_wait_for_another_call(kv, gpu, first):
    results = queue.Queue()
    request = kv.pull("k", first(torch.zeros(4)), newer_than=0, wait=False)
    request.add_done_callback(lambda _: results.put(kv.pull("k", full(0)).tolist()))
    kv.push("k", torch.ones(4))
    assert results.get(timeout=PATIENCE_S) == [1] * 4


def test_a_dropped_request_fills_its_output_and_lets_go(kv, gpu):
    busy, grad, out = gpu.current.hold(), full(5), full(0)
    kv.pushpull("k", grad, out, wait=False)
    memory = weakref.ref(grad.untyped_storage())
    del grad
    gc.collect(1)
    assert memory() is not None and not kv._connection.is_idle()
    busy.set()
    until(lambda: memory() is None and kv._connection.is_idle())
    assert out.tolist() == [5] * 4


def test_a_pull_can_be_cancelled_before_it_is_sent(kv, gpu):
    busy = gpu.current.hold()
    kv.push("k", full(1), wait=False)
    request = kv.pull("k", full(0), newer_than=9, wait=False)
    request.cancel()
    busy.set()
    with pytest.raises(gradkv.CancelledError):
        request.wait(PATIENCE_S)


def test_close_finishes_the_calls_and_their_callbacks_and_ends_the_threads(job, gpu):
    before, seen = set(threading.enumerate()), []
    with job.open() as kv:
        busy, out = gpu.current.hold(), full(0)
        request = kv.allreduce("a", full(2), out, wait=False)
        request.add_done_callback(lambda _: seen.append(out.tolist()))
        threading.Timer(0.03, busy.set).start()
    assert seen == [[2] * 4] and request.done()
    with pytest.raises(gradkv.InvalidError, match="closed"):
        kv.allreduce("a", out)
    assert not [t for t in set(threading.enumerate()) - before if t.name.startswith("gradkv")]


def test_a_close_that_cannot_wait_for_the_gpu_fails_the_call(ps, gpu):
    kv, busy = ps.open(), gpu.current.hold()
    request = kv.allreduce("a", full(2), wait=False)
    with pytest.raises(gradkv.AbortedError, match="waited for its GPU"):
        kv._close(0.2)
    busy.set()
    with pytest.raises(gradkv.InvalidError, match="closed"):
        request.wait(PATIENCE_S)


def interrupt(call):
    """Sends Ctrl-C once `call` waits for a request."""
    main = threading.get_ident()

    def waits():
        frames = traceback.walk_stack(sys._current_frames()[main])
        return any(frame.f_code is _staging._Flight.wait.__code__ for frame, _ in frames)

    def send():
        until(waits)
        signal.pthread_kill(main, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=send).start()
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        signal.signal(signal.SIGINT, previous)


def test_ctrl_c_leaves_a_request_going(kv, gpu):
    busy = gpu.current.hold()
    request = kv.allreduce("a", full(2), full(0), wait=False)
    interrupt(request.wait)
    busy.set()
    assert request.wait().tolist() == [2] * 4


def test_ctrl_c_in_a_blocking_call_aborts_the_run_and_leaves_the_output(ps, gpu):
    busy, out = gpu.current.hold(), full(0)
    with pytest.raises(gradkv.AbortedError, match="interrupted"), ps.open() as kv:
        interrupt(lambda: kv.allreduce("a", full(2), out))
        busy.set()
    assert out.tolist() == [0] * 4


def test_a_forked_child_is_refused_and_does_not_hang(kv, gpu):
    busy = gpu.current.hold()
    request = kv.pushpull("k", data := full(1), wait=False)
    if not (child := os.fork()):
        refused = 0
        try:
            for call in request.wait, kv.keys, lambda: kv.push("k", data):
                with pytest.raises(gradkv.InvalidError, match="before a fork"):
                    call()
                refused += 1
            kv.close()
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    busy.set()
    assert request.version == 1
