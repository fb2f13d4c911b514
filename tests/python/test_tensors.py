"""What can be a tensor, and what a request does with the memory that it borrows."""

import array
import ctypes
import gc
import itertools
import pickle
import queue
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from conftest import in_threads, until
from numpy.testing import assert_array_equal

import gradkv

DTYPES = ["float32", "float64", "float16", "int8", "uint8", "int32", "int64", "bool"]


@pytest.fixture
def kv(job):
    with job.open() as store:
        yield store


@pytest.fixture
def pair(job):
    """Both ranks of a run, for one thread to drive."""
    stores = in_threads(2, lambda rank: job.open(rank, 2))
    in_threads(2, lambda rank: stores[rank].init("k", np.zeros(6, np.float32)))
    yield stores
    in_threads(2, lambda rank: stores[rank].close())


def test_every_dtype_and_shape_comes_back(kv):
    for dtype in DTYPES:
        for shape in (), (0,), (3, 0), (2, 3, 4):
            value = (np.arange(np.prod(shape, dtype=int)) % 5 + 1).astype(dtype).reshape(shape)
            kv.init(f"{dtype}{shape}", value.copy())
            assert_array_equal(kv.pull(f"{dtype}{shape}"), value, strict=True)
            out = torch.zeros(shape, dtype=getattr(torch, dtype))
            assert_array_equal(kv.pull(f"{dtype}{shape}", out).numpy(), value, strict=True)


def test_bf16_and_parameters(kv):
    w = torch.nn.Parameter(torch.tensor([[1.0, 2.0]], dtype=torch.bfloat16))
    kv.init("w", w, optimizer="sgd", lr=0.5)
    kv.pushpull("w", w * 1, out=w)
    assert w.tolist() == [[0.5, 1.0]]
    assert kv.stat("w").dtype == "bf16"
    assert torch.equal(kv.pull("w"), w)


def test_autograd_notices_an_output_and_not_an_input(ps):
    w = torch.nn.Parameter(torch.ones(2))
    with ps.open() as kv:
        kv.init("w", w)
        loss = w.square().sum()
        kv.push("w", w)
        loss.backward(retain_graph=True)
        kv.pull("w", w)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        with torch.inference_mode():
            unversioned = torch.zeros(2)
        assert kv.pull("w", unversioned).tolist() == [1, 1]


def test_plain_buffers(kv, tmp_path):
    kv.set("bytes", b"abc")
    assert kv.pull("bytes", bytearray(3)) == b"abc"
    kv.set("floats", array.array("f", [1, 2]))
    assert list(kv.pull("floats", (ctypes.c_float * 2)())) == [1, 2]
    kv.pull("floats", np.memmap(tmp_path / "file", np.float32, "w+", shape=2)).flush()
    assert_array_equal(np.fromfile(tmp_path / "file", np.float32), [1, 2])
    kv.set("bytes", memoryview(b"x.y.z.")[::2])
    assert bytes(kv.pull("bytes")) == b"xyz"


def test_an_array_that_refuses_to_be_a_buffer_is_an_input_all_the_same(ps, monkeypatch):
    """As JAX's bfloat16 does. Before Python 3.12, only a class written in C can refuse so."""

    class Immutable:
        def __array__(self, dtype=None, copy=None):
            return np.arange(4, dtype=np.float16)

    def refuse(_):
        raise BufferError("bfloat16 buffer not supported by Python buffer protocol.")

    monkeypatch.setattr(gradkv._tensors, "memoryview", refuse, raising=False)
    with ps.open() as kv:
        kv.set("k", Immutable())
        assert_array_equal(kv.pull("k"), range(4))
        assert_array_equal(kv.reduce_scatter("r", Immutable()), range(4))
        with pytest.raises(gradkv.InvalidError, match="writable buffer, not Immutable"):
            kv.allreduce("r", Immutable())


@pytest.mark.parametrize("module", [np, torch])
def test_contiguous_memory_is_not_copied(kv, module):
    w = kv.init("w", module.ones(1_000_000, dtype=module.float32))
    own = w.ctypes.data if module is np else w.data_ptr()
    assert gradkv._tensors.adapt(w, "w", True, True)[0] == own
    tracemalloc.start()
    kv.pushpull("w", w)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 100_000


LAYOUTS = {
    "transposed": lambda: np.zeros((6, 4), np.float32).T,
    "every other": lambda: np.zeros((4, 12), np.float32)[:, ::2],
    "reversed": lambda: np.zeros((4, 6), np.float32)[::-1],
    "big-endian": lambda: np.zeros((4, 6), ">f4"),
    "unaligned": lambda: np.frombuffer(bytearray(97), np.float32, offset=1).reshape(4, 6),
    "torch transposed": lambda: torch.zeros(6, 4).T,
    "torch slice": lambda: torch.zeros(5, 9)[1:, 2:8],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("wait", [True, False])
def test_strided_tensors_go_by_their_indices(kv, layout, wait):
    values = np.arange(24, dtype=np.float32).reshape(4, 6)
    tensor = LAYOUTS[layout]()
    tensor[:] = torch.from_numpy(values) if "torch" in layout else values
    kv.init("w", tensor, optimizer="sgd", lr=3)
    assert_array_equal(kv.pull("w"), values)
    result = kv.pushpull("w", tensor, wait=wait)
    assert (result if wait else result.wait()) is tensor
    assert_array_equal(np.asarray(tensor), -2 * values)


def test_mistakes_are_named_and_change_nothing(kv):
    good = kv.init("w", np.ones(4, np.float32), optimizer="sgd", lr=1)
    frozen = good.copy()
    frozen.flags.writeable = False
    mistakes = [
        ("'w'.*read-only", lambda: kv.pull("w", frozen)),
        ("'w'.*read-only", lambda: kv.pushpull("w", frozen)),
        ("'w'.*read-only bytes", lambda: kv.pull("w", bytes(16))),
        ("'w'.*share memory", lambda: kv.pull("w", torch.zeros(1).expand(4))),
        ("'w'.*(f64.*f32|f32.*f64)", lambda: kv.push("w", np.ones(4))),
        ("'w'.*(5.*4|4.*5)", lambda: kv.push("w", np.ones(5, np.float32))),
        ("'w'.*(3.*4|4.*3)", lambda: kv.pushpull("w", good, out=np.ones(3, np.float32))),
        ("'w'.*complex64", lambda: kv.push("w", np.ones(4, np.complex64))),
        ("'w'.*int16", lambda: kv.push("w", torch.ones(4, dtype=torch.int16))),
        ("'w'.*object", lambda: kv.push("w", np.array([None] * 4))),
        ("'w'.*sparse", lambda: kv.push("w", torch.ones(4).to_sparse())),
        ("'w'.*meta", lambda: kv.push("w", torch.ones(4, device="meta"))),
        ("'w'.*not float", lambda: kv.push("w", [1.0, 2.0, 3.0, 4.0])),
        ("'w'.*not str", lambda: kv.push("w", "text")),
        ("'w'.*empty list", lambda: kv.push("w", [])),
        ("'w'.*needs `out`", lambda: kv.pushpull("w", None)),
        ("2 keys need a list of 2", lambda: kv.push(["w", "v"], [good])),
        ("weight", lambda: kv.push("w", good, weight=-1)),
        ("weight", lambda: kv.push("w", good, weight=float("nan"))),
        ("'v'", lambda: kv.push(["w", "v"], [good, good])),
        ("pickled", lambda: pickle.dumps(kv)),
    ]
    for message, mistake in mistakes:
        with pytest.raises(gradkv.Error, match=message):
            mistake()
    assert kv.pull("w", wait=False).version == 0
    assert_array_equal(kv.pushpull("w", frozen, out=good), np.zeros(4))


def test_empty_lists_do_nothing(kv):
    assert kv.init([], []) == kv.pull([]) == kv.pushpull([], [], wait=False).wait() == []


def test_a_dropped_request_keeps_its_tensors_until_it_completes(pair):
    grad, out = np.ones(6, np.float32), np.zeros(12, np.float32)
    alive = weakref.ref(grad)
    pair[0].pushpull("k", grad, out=out[::2], wait=False)
    del grad
    gc.collect()
    assert alive() is not None
    pair[1].push("k", np.ones(6, np.float32))
    until(lambda: alive() is None)
    assert_array_equal(out, [2, 0] * 6)


def test_a_buffer_cannot_be_resized_while_it_is_borrowed(pair):
    buffer = array.array("f", range(6))
    request = pair[0].pushpull("k", buffer, wait=False)
    with pytest.raises(BufferError):
        buffer.append(0)
    assert not request.done()
    pair[1].push("k", np.ones(6, np.float32))
    until(request.done)
    buffer.append(7)
    assert list(buffer) == [1, 2, 3, 4, 5, 6, 7]


def test_a_refusal_that_nobody_waits_for_is_logged(kv, caplog):
    kv.pull("absent", np.zeros(1), wait=False)
    until(lambda: "'absent'" in caplog.text)


def test_callbacks_run_once_and_may_call_the_store(pair, caplog):
    results = queue.Queue()
    request = pair[0].pushpull("k", np.ones(12, np.float32)[::2], wait=False)
    request.add_done_callback(lambda _: 1 / 0)
    request.add_done_callback(lambda done: results.put((done.wait()[0], pair[0].pull("k")[0])))
    del request
    pair[1].push("k", np.ones(6, np.float32))
    assert results.get(timeout=30) == (2, 2)
    assert "ZeroDivisionError" in caplog.text

    request = pair[0].pull("k", wait=False)
    request.wait()
    request.add_done_callback(lambda _: results.put(threading.current_thread()))
    assert results.get_nowait() is threading.current_thread()
    assert results.empty()


@pytest.fixture
def strided_outputs(ps, monkeypatch):
    """A store, its keys, their outputs, and what the copies back raise, by their number."""
    raises, copies, copy = {}, itertools.count(), np.copyto

    def copy_or_raise(target, source):
        if error := raises.get(next(copies)):
            raise error
        copy(target, source)

    with ps.open() as kv:
        keys = list(range(8))
        kv.init(keys, [np.ones(3) for _ in keys])
        monkeypatch.setattr(np, "copyto", copy_or_raise)
        yield kv, keys, np.zeros((3, 8)).T, raises


@pytest.mark.parametrize("way", ["wait", "callback", "blocking"])
def test_copying_back_goes_on_after_ctrl_c(strided_outputs, way):
    kv, keys, outs, raises = strided_outputs
    raises[2], seen = KeyboardInterrupt, []
    if way == "blocking":
        with pytest.raises(KeyboardInterrupt):
            kv.pull(keys, list(outs))
    elif way == "wait":
        request = kv.pull(keys, list(outs), wait=False)
        with pytest.raises(KeyboardInterrupt):
            request.wait()
        assert outs.sum() == 6
        request.wait()
    else:
        request = kv.pull(keys, list(outs), wait=False)
        with pytest.raises(KeyboardInterrupt):
            request.wait()
        raises[4] = KeyboardInterrupt
        with pytest.raises(KeyboardInterrupt):
            request.add_done_callback(lambda _: seen.append(outs.sum()))
        assert seen == [24]
    assert outs.all()
    assert kv._connection.is_idle()


def test_a_copy_back_that_cannot_be_made_fails_every_wait_and_callbacks_run(pair):
    out, called = np.zeros(12, np.float32)[::2], threading.Event()
    request = pair[0].pushpull("k", np.ones(6, np.float32), out=out, wait=False)
    request.add_done_callback(lambda _: called.set())
    out.flags.writeable = False
    pair[1].push("k", np.ones(6, np.float32))
    until(called.is_set)
    for _ in range(2):
        with pytest.raises(ValueError, match="read-only"):
            request.wait()
    out.flags.writeable = True
    assert_array_equal(request.wait(), [2] * 6)


def test_threads_share_a_store(job):
    def worker(kv):
        def thread(index):
            w = kv.init(index, np.zeros(5000), optimizer="add", reduce="sum")
            for step in range(50):
                result = kv.pushpull(index, np.ones(5000), out=w, wait=step % 2 == 0)
                assert (result.wait() if step % 2 else result).min() == 2 * (step + 1)

        in_threads(4, thread)

    job.run(2, worker)


def test_close_may_race_with_other_threads(job):
    def race(number):
        kv, calls = job.open(job=f"{job.name}-{number}"), []
        kv.init("k", np.zeros(5000))

        def thread(index):
            if index < 2:
                until(lambda: len(calls) > 20)
                return kv.close()
            with pytest.raises(
                (gradkv.InvalidError, gradkv.CancelledError), match=r"closed|called off"
            ):
                while True:
                    if index == 2:
                        kv.pull("k", newer_than=10**9)
                    request = kv.pushpull("k", np.ones(5000), wait=index == 3)
                    calls.append(request.wait() if index == 4 else None)

        in_threads(6, thread)
        assert kv.closed

    in_threads(10, race)  # at once, as calling off the pull takes each of them a second


def test_requests_outlive_their_store(job):
    with job.open() as kv:
        kv.init("k", np.zeros(3))
        request = kv.pushpull("k", np.ones(6)[::2], wait=False)
    assert_array_equal(request.wait(0), np.ones(3))
    assert request.version == 1
    with pytest.raises(gradkv.InvalidError, match="closed"):
        kv.pull("k")


def test_calls_leak_nothing(kv):
    w, strided = kv.init("w", np.ones(4, np.float32)), np.ones(8, np.float32)[::2]

    def calls():
        for _ in range(200):
            kv.pushpull("w", w)
            assert kv.pushpull("w", strided, wait=False).skipped == []
            kv.allgather("g", w), kv.stat("w", summarize=True), kv.keys()
            with pytest.raises(gradkv.MismatchError):
                kv.push("w", w[:2])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    held = [calls() for _ in range(4)]
    tracemalloc.stop()
    assert min(np.diff(held)) < 200 * 16  # a leak grows every time, and a cache only now and then
