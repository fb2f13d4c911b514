"""DiLoCo's count of outer steps, and how it reaches ranks that were not there to count."""

import contextlib
import weakref

import numpy as np

from gradkv.errors import NotFoundError
from gradkv.store import Store
from gradkv.torch._names import VERBATIM

_welcomed = weakref.WeakSet[Store]()


class Tally:
    """A run counts on from the updates of `last_key`, which lack only the steps that were undone.

    Ranks agree through a key that listings and exports leave out. It lasts until the next
    checkpoint, which cannot come before a newcomer has read it.
    """

    def __init__(self, kv: Store, last_key: str) -> None:
        self._kv = kv
        self._last_key = last_key
        self._key = f".gradkv/diloco:{last_key}"
        self.set(self.updates())
        self.is_newcomer = False
        """Whether this rank has yet to take part, with others that are already training."""
        if kv.joined_late and kv not in _welcomed:
            _welcomed.add(kv)
            with contextlib.suppress(NotFoundError):
                self.is_newcomer = self._take(kv.pull(self._key).tolist())

    def updates(self) -> int:
        return self._kv.stat(self._last_key).steps

    def set(self, outer_step: int) -> None:
        self.outer_step = outer_step
        self._restores = self._kv._restores

    def follow_restore(self) -> None:
        if self._restores != self._kv._restores:
            self.set(self.updates())

    def _take(self, agreed: list[int]) -> bool:
        self.outer_step, anyone_trains = agreed
        return bool(anyone_trains)

    def meet(self, *, trains_on: bool) -> bool:
        """Drains, and then all take the largest count. Tells whether any rank trains on."""
        self._kv.drain()
        self._kv.init(self._key, np.zeros(2, np.int64), **VERBATIM)
        own = np.array([self.outer_step, trains_on], np.int64)
        return self._take(self._kv.pushpull(self._key, own).tolist())
