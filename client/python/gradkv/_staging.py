"""Batches with tensors on a GPU, which go through stages in the host's memory.

The caller only records an event on its current stream. Then three threads of the store take turns:
the sender copies the inputs after that event and submits the batch, in the order of the calls; the
receiver copies the outputs back; the notifier runs callbacks, which may wait for the other two.

A request completes when its last copy has finished. So every stream sees the result, and no tensor
or stage is let go while the GPU uses it.
"""

import contextlib
import dataclasses
import functools
import math
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, cast

from gradkv import _core, _gpu, _ops, _tensors
from gradkv._ops import Op
from gradkv._tensors import Tensor
from gradkv.errors import Error, OperatingSystemError
from gradkv.request import warn_unseen

_WAIT_SLICE_S = 0.05
_IN, _OUT, _FLAGS = 2, 3, 5  # in an Op
_MAY_BE_IN_PLACE = (_ops.PUSHPULL, _ops.ALLREDUCE)

# A connection's methods that need not come after the calls that wait for their copies.
_UNORDERED = ("abandon", "abort", "describe", "health", "is_open", "traffic")


def _await(event: threading.Event, deadline_s: float = math.inf) -> bool:
    """In slices: a signal that comes just before a wait, or to another thread, does not end it."""
    while not event.wait(min(deadline_s - time.monotonic(), _WAIT_SLICE_S)):
        if not time.monotonic() < deadline_s:
            return False
    return True


@dataclasses.dataclass(eq=False)
class _Stage:
    like: Tensor
    source: Tensor = None
    target: Tensor = None
    uses: int = 0
    block: _gpu.Block | None = None
    host: Tensor = None

    def allocate(self, pool: _gpu.Pool) -> None:
        count, dtype = self.like.numel(), self.like.dtype
        self.block = pool.take(count * self.like.element_size()) if count else None
        if self.block:
            self.host = pool.memory(self.block).view(dtype)[:count]
        else:
            self.host = sys.modules["torch"].empty(count, dtype=dtype, device="cpu")

    def can_bring_back(self, other: "_Stage") -> bool:
        forms = {(t.device, t.dtype, t.numel()) for t in (self.like, other.like)}
        return self.uses == other.uses == len(forms) == 1


def _plan(ops: list[Op]) -> tuple[list[list[Any]], list[_Stage]]:
    """The operations with a stage in place of each tensor on a GPU, and those stages."""
    planned = [list(op) for op in ops]
    stages: dict[object, _Stage] = {}
    for op in planned:
        for place, value in enumerate(op[_IN : _OUT + 1], _IN):
            if _tensors.on_gpu(value):
                t = _tensors.borrow_torch(value, op[1], writes=place == _OUT)
                view = t.device, t.data_ptr(), t.dtype, t.shape, t.stride(), t.is_neg()
                stage = op[place] = stages.setdefault(view, _Stage(t))
                stage.uses += 1
                setattr(stage, "source" if place == _IN else "target", t)
                if op[0] == _ops.PULL_ROWS and op[_FLAGS] & _ops.CHANGED:
                    stage.source = t  # for the rows that do not come
    for op in planned:
        if op[0] in _MAY_BE_IN_PLACE:
            given, wanted = op[_IN], op[_OUT]
            if type(given) is type(wanted) is _Stage and given.can_bring_back(wanted):
                given.target, op[_OUT], wanted.uses = wanted.target, given, 0
    return planned, [stage for stage in stages.values() if stage.uses]


class _Thread:
    """Runs tasks in order, with a stream of its own on each GPU."""

    def __init__(self, job: str) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._streams: dict[object, Any] = {}
        self.thread = threading.Thread(target=self._run, name=f"gradkv {job}", daemon=True)

    def _run(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # and with it the tensors

    def put(self, task: Callable[..., object], *arguments: object) -> None:
        self._tasks.put(functools.partial(task, *arguments))

    def stop(self) -> None:
        self._tasks.put(None)

    def enter(self, device: object) -> Any:
        if device not in self._streams:
            self._streams[device] = _gpu.driver.new_stream(device)
        _gpu.driver.use(self._streams[device])
        return self._streams[device]

    def copy(self, device: object, after: object, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """Copies each (target, source) after an event. Even if it fails, none goes on."""
        if not pairs:
            return
        self.enter(device).wait_event(after)
        try:
            for target, source in pairs:
                _gpu.driver.copy(target, source)
        finally:
            _gpu.driver.record(device).synchronize()


class _Flight:
    """One batch. It has the methods of `_core.Request`."""

    error: Exception | None = None  # one that `handle` does not have
    seen = False

    def __init__(self, owner: "Stager", ops: list[Op]) -> None:
        self._owner = owner
        self.ops, self.stages = _plan(ops)
        devices = {stage.like.device for stage in self.stages}
        self.events = {device: _gpu.driver.record(device) for device in devices}
        self.handle: _core.Request | None = None
        self.sent = threading.Event()
        self.landed = threading.Event()
        self.callback: Callable[[], None] | None = None
        self.cancelled = False
        self.unwanted = False

    def stages_on(self, device: object) -> list[_Stage]:
        return [stage for stage in self.stages if stage.like.device == device]

    def wait(self, timeout_s: float) -> bool:
        if self.landed.is_set():
            return True
        deadline_s = time.monotonic() + timeout_s
        self._owner.check_process()
        if not _await(self.sent, deadline_s):
            return False
        # This may be a callback, on the very thread that would bring the news.
        if self.handle:
            if not self.handle.wait(deadline_s - time.monotonic()):
                return False
            self._owner.completed(self)
        return _await(self.landed, deadline_s)

    def check(self) -> None:
        self.seen = True
        if self.error:
            raise self.error
        assert self.handle
        self.handle.check()

    def results(self) -> list[tuple[int, list[int], bool, bool, float]]:
        return self.handle.results() if self.handle else []

    def watch(self, callback: Callable[[], None]) -> bool:
        self._owner.check_process()
        with self._owner.lock:
            if self.landed.is_set():
                return False
            self.callback = self.callback or callback
            return True

    def cancel(self) -> None:
        self.cancelled = True
        if self.handle:
            self.handle.cancel()

    def __del__(self) -> None:
        if self.error and not self.seen:
            warn_unseen(str(self.error))


class Stager:
    """Stands in for a `_core.Connection`, and takes tensors on a GPU too."""

    def __init__(self, connection: _core.Connection) -> None:
        self._connection = connection
        self._pool = _gpu.pool()
        self._threads = [_Thread(job) for job in ("sender", "receiver", "notifier")]
        self._sender, self._receiver, self._notifier = self._threads
        self.lock = threading.RLock()
        self._flights: set[_Flight] = set()  # until they land
        self._all_sent = threading.Event()  # that of the last flight
        self._all_sent.set()
        self._forked = False

    def __getattr__(self, name: str) -> Any:
        if name not in _UNORDERED:
            _await(self._all_sent)
        return getattr(self._connection, name)

    def forked(self) -> None:
        self._forked = True
        self._all_sent = threading.Event()
        self._all_sent.set()
        self._connection.forked()

    def check_process(self) -> None:
        if self._forked:
            self._connection.health()  # which explains

    def is_idle(self) -> bool:
        return not self._flights and self._connection.is_idle()

    # ---- On the caller's thread

    def submit(self, ops: list[Op]) -> _core.Request | _Flight:
        if self._all_sent.is_set():
            with contextlib.suppress(_tensors.OnGpuError):
                return self._connection.submit(ops)
        return self._queue(ops)

    def execute(self, ops: list[Op]) -> None:
        if self._all_sent.is_set():
            with contextlib.suppress(_tensors.OnGpuError):
                return self._connection.execute(ops)
        flight = self._queue(ops)
        try:
            flight.wait(math.inf)
        except BaseException:
            flight.unwanted = flight.seen = True
            self._connection.abort("a blocking call was interrupted")
            flight.landed.wait(0.5)  # for a copy that has begun
            raise
        return flight.check()

    def _queue(self, ops: list[Op]) -> _Flight:
        self.check_process()
        flight = _Flight(self, ops)
        with self.lock:
            if not self._connection.is_open():
                self._connection.health()  # which explains
            for one in self._threads:
                if one.thread.ident is None:
                    one.thread.start()
            self._sender.put(self._send, flight)
            self._all_sent = flight.sent
            self._flights.add(flight)
        return flight

    def close(self, patience_s: float) -> bool:
        deadline_s, all_sent, mine = time.monotonic() + patience_s, self._all_sent, True
        try:
            _await(all_sent, deadline_s)
        finally:
            if not all_sent.is_set():
                self._abandon("it was closed while a call waited for its GPU")
            try:
                mine = self._connection.close(deadline_s - time.monotonic())
            finally:
                if mine and not self._connection.is_open():
                    self._stop(deadline_s)
        return mine

    def _stop(self, deadline_s: float) -> None:
        with self.lock:
            self._sender.put(self._wind_down)
        for one in self._threads:
            if one.thread.is_alive() and one.thread is not threading.current_thread():
                one.thread.join(min(deadline_s - time.monotonic(), threading.TIMEOUT_MAX))

    def _abandon(self, why: str) -> None:
        with contextlib.suppress(Error):
            self._connection.abandon(why)

    # ---- On the sender

    def _send(self, flight: _Flight) -> None:
        try:
            self._copy_inputs(flight)
            ops = [tuple(x.host if type(x) is _Stage else x for x in op) for op in flight.ops]
            flight.handle = self._connection.submit(ops)
        except Exception as error:
            flight.error = error.with_traceback(None)
        flight.sent.set()
        with contextlib.suppress(Error):
            if flight.cancelled:
                flight.cancel()
        if not (flight.handle and flight.handle.watch(functools.partial(self.completed, flight))):
            self.completed(flight)

    def _copy_inputs(self, flight: _Flight) -> None:
        try:
            for device, event in flight.events.items():
                self._sender.enter(device)
                stages = flight.stages_on(device)
                for stage in stages:
                    stage.allocate(self._pool)
                pairs = [
                    (s.host.view(s.source.shape), s.source) for s in stages if s.source is not None
                ]
                self._sender.copy(device, event, pairs)
        except Exception as error:
            why = f"key '{flight.ops[0][1]}': cannot copy it from the GPU: {error}"
            # Otherwise this rank's next call would meet the other ranks' present one.
            self._abandon(" ".join(why.split()))
            raise OperatingSystemError(why) from None

    def _wind_down(self) -> None:
        """The connection is closed, so every request has completed."""
        with self.lock:
            for flight in self._flights:
                self.completed(flight)
        self._receiver.put(self._notifier.stop)
        self._receiver.stop()
        self._sender.stop()

    # ---- On the receiver

    def completed(self, flight: _Flight) -> None:
        """Any thread may say so, any number of times."""
        self._receiver.put(self._land, flight)

    def _land(self, flight: _Flight) -> None:
        if flight.landed.is_set():
            return
        try:
            if flight.handle and flight.handle.wait(0) and flight.results() and not flight.unwanted:
                self._copy_outputs(flight)
        except Exception as error:
            flight.error = error.with_traceback(None)
        for stage in flight.stages:
            if stage.block:
                self._pool.give(stage.block)
        flight.ops, flight.stages = [], []
        with self.lock:
            self._flights.discard(flight)
            flight.landed.set()
            callback, flight.callback = flight.callback, None
        if callback:
            self._notifier.put(callback)

    def _copy_outputs(self, flight: _Flight) -> None:
        try:
            for device, event in flight.events.items():
                stages = [stage for stage in flight.stages_on(device) if stage.target is not None]
                pairs = [(s.target, s.host.view(s.target.shape)) for s in stages]
                self._receiver.copy(device, event, pairs)
        except Exception as error:
            why = f"key '{flight.ops[0][1]}': cannot copy the result to the GPU: {error}"
            raise OperatingSystemError(why) from None


def around(connection: Any) -> _core.Connection:
    """The connection, able to take tensors on a GPU."""
    return cast(_core.Connection, connection if type(connection) is Stager else Stager(connection))
