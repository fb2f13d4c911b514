"""All that gradkv asks of a GPU, and the process's pool of pinned memory."""

import bisect
import functools
import logging
import os
import re
import sys
import threading
from typing import Any, NamedTuple

from gradkv._tensors import Tensor
from gradkv.errors import InvalidError

_log = logging.getLogger("gradkv")

_LIMIT_VARIABLE = "GRADKV_GPU_PINNED_BYTES"
_DEFAULT_LIMIT = "1G"
_SLAB_BYTES = 64 << 20
_ALIGNMENT_BYTES = 256


class Cuda:
    """Streams and events as CUDA has them. Tests put an imitation in its place."""

    def record(self, device: Any) -> Any:
        """An event after the work so far on this thread's current stream. It has synchronize()."""
        cuda = sys.modules["torch"].cuda
        event = cuda.Event(blocking=True)  # whoever waits for it sleeps
        event.record(cuda.current_stream(device))
        return event

    def new_stream(self, device: Any) -> Any:
        """It has wait_event(), which holds back its later work and not the thread."""
        return sys.modules["torch"].cuda.Stream(device, priority=-1)

    def use(self, stream: Any) -> None:
        """Makes it current for good, since going back to device 0 would make a context there."""
        cuda = sys.modules["torch"].cuda
        cuda.set_device(stream.device)
        cuda.set_stream(stream)

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Queues it on the current stream. With memory that is not pinned it may block."""
        with sys.modules["torch"].inference_mode(target.is_inference()):
            target.copy_(source, non_blocking=True)

    def pin(self, size_bytes: int) -> Tensor:
        torch = sys.modules["torch"]
        return torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)


driver = Cuda()


class Block(NamedTuple):
    slab: int
    start: int
    end: int


class Pool:
    """Pins at most `limit_bytes`, a slab at a time, and keeps them. Any thread may use it.

    It never waits for room: the calls that hold the memory may need a later one to complete.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._room_bytes = limit_bytes
        self._slabs: list[Tensor] = []
        self._free: list[Block] = []  # sorted, and no two touch
        self._lock = threading.Lock()
        self._quiet = limit_bytes == 0

    def take(self, size_bytes: int) -> Block | None:
        """None if there is no room."""
        size_bytes += -size_bytes % _ALIGNMENT_BYTES
        with self._lock:
            fits = (i for i, free in enumerate(self._free) if free.end - free.start >= size_bytes)
            index = next(fits, len(self._free))
            if index == len(self._free) and not self._grow(size_bytes):
                return None
            slab, start, end = self._free.pop(index)
            if start + size_bytes < end:
                self._free.insert(index, Block(slab, start + size_bytes, end))
            return Block(slab, start, start + size_bytes)

    def memory(self, block: Block) -> Tensor:
        return self._slabs[block.slab][block.start : block.end]

    def give(self, block: Block) -> None:
        slab, start, end = block
        with self._lock:
            first = last = bisect.bisect(self._free, block)
            if first and self._free[first - 1].slab == slab and self._free[first - 1].end == start:
                first -= 1
                start = self._free[first].start
            if last < len(self._free) and self._free[last][:2] == (slab, end):
                end = self._free[last].end
                last += 1
            self._free[first:last] = [Block(slab, start, end)]

    def _grow(self, size_bytes: int) -> bool:
        """By a power of two, which is what PyTorch would round up to."""
        most_bytes = 1 << self._room_bytes.bit_length() >> 1
        slab_bytes = min(max(1 << (size_bytes - 1).bit_length(), _SLAB_BYTES), most_bytes)
        if slab_bytes < size_bytes:
            self._warn(f"the pool is full: raise {_LIMIT_VARIABLE}, by default {_DEFAULT_LIMIT}")
            return False
        try:
            self._slabs.append(driver.pin(slab_bytes))
        except (RuntimeError, MemoryError) as error:
            self._room_bytes = 0
            self._warn(f"no more can be pinned: {error}")
            return False
        self._room_bytes -= slab_bytes
        self._free.append(Block(len(self._slabs) - 1, 0, slab_bytes))
        return True

    def _warn(self, why: str) -> None:
        if not self._quiet:
            _log.warning("some GPU tensors are copied slowly, without pinned memory, as %s", why)
        self._quiet = True


@functools.cache
def pool() -> Pool:
    text = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT
    if not (size := re.fullmatch(r"([0-9]+)([KMG]?)", text.upper())):
        raise InvalidError(f"{_LIMIT_VARIABLE}={text}: expected a size, such as 512M or 4G")
    return Pool(int(size[1]) << {"": 0, "K": 10, "M": 20, "G": 30}[size[2]])
