"""An imitation of a GPU: streams are threads that run their work later, and can be held up."""

import queue
import threading

import torch
from conftest import PATIENCE_S


class OnGpu(torch.Tensor):
    is_cpu, is_cuda = False, True


def on_gpu(tensor):
    return tensor.as_subclass(OnGpu)


class Event(threading.Event):
    def synchronize(self):
        assert self.wait(PATIENCE_S), "a stream hangs"


class Stream:
    def __init__(self):
        self._work = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        while work := self._work.get():
            work()
            del work

    def put(self, work):
        self._work.put(work)

    def wait_event(self, event):
        self.put(event.synchronize)

    def hold(self):
        """Holds back all later work until the event that it returns is set."""
        self.wait_event(event := Event())
        return event


class Driver:
    """Stands in for gradkv._gpu.Cuda. `before_copy` may hold up a copy, or fail it."""

    def __init__(self):
        self._local = threading.local()
        self.streams, self.slabs, self.copies = [], [], []
        self.before_copy = lambda target: None

    @property
    def current(self):
        if not hasattr(self._local, "stream"):
            self.use(self.new_stream(None))
        return self._local.stream

    def record(self, device):
        self.current.put((event := Event()).set)
        return event

    def new_stream(self, device):
        self.streams.append(stream := Stream())
        return stream

    def use(self, stream):
        self._local.stream = stream

    def copy(self, target, source):
        self.before_copy(target)
        host = source if target.is_cuda else target
        pinned = any(host.untyped_storage().data_ptr() == slab.data_ptr() for slab in self.slabs)
        self.copies.append(("up" if target.is_cuda else "down", host.data_ptr(), pinned))
        self.current.put(lambda: target.copy_(source))

    def pin(self, size_bytes):
        self.slabs.append(torch.full((size_bytes,), 0xFF, dtype=torch.uint8))
        return self.slabs[-1]

    def stop(self):
        for stream in self.streams:
            stream.put(None)
