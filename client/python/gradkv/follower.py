"""A reader of a publication."""

import contextlib
import math
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Self

from gradkv import _core, _outputs
from gradkv._tensors import Tensor
from gradkv.errors import Error, InvalidError, PendingError

# How long a thread waits for a version before the others have a turn: briefly, if one may apply.
_TURN_S, _BRIEF_TURN_S = 1.0, 0.05


class Follower:
    """What `Store.follow` returns. It holds one whole version, and outlasts lost servers.

    Only `apply` and `update` touch the tensors. Any thread may make any call, so one can `fetch`
    while another goes on using them. Neither an error nor Ctrl-C harms it or a run.
    """

    name: str
    tensors: Mapping[str, Tensor]
    """`out`, or else its own, which later versions overwrite while their dtypes and shapes stay."""
    files: dict[str, bytes]
    """Those that came with the tensors, such as a model's config.json."""
    version: int
    """That of `tensors`; 0 before the first."""
    note: bytes

    def __init__(
        self,
        connection: _core.Connection,
        name: str,
        out: Mapping[str, Tensor] | None,
        slices: Mapping[str, tuple[int, int, int]] | None,
        only: Iterable[str] | None,
        as_torch: bool,
    ) -> None:
        self._out, wanted = _outputs.choose(out, slices, only)
        self._handle = connection.follow(name, wanted, out is not None or only is not None)
        self._as_torch = as_torch
        self._applied: object = None
        self._queue, self._lock = threading.Lock(), threading.RLock()
        self.name, self.version, self.note = name, 0, b""
        self.tensors, self.files = {} if out is None else out, {}

    def update(self, timeout: float | None = None) -> int:
        """Waits for a version newer than it holds, takes the newest, and returns its number.

        After `timeout` seconds without one it raises `PendingError`, but it finishes a transfer
        that has begun. After any error it holds the version that it held.
        """
        if self._is_ahead():
            with contextlib.suppress(PendingError):
                self.fetch(0)
        if not self._is_ahead():
            self.fetch(timeout)
        return self.apply()

    def fetch(self, timeout: float | None = None) -> int:
        """The first half of `update`: gets a newer version than the last that was fetched."""
        self._handle.check()
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            with self._turn():
                left_s = max(0, deadline - time.monotonic())
                turn_s = _BRIEF_TURN_S if self._is_ahead() else _TURN_S
                try:
                    self._handle.fetch(min(left_s, turn_s))
                    return self._fetched()[0]
                except PendingError:
                    if left_s <= turn_s:
                        raise

    def apply(self) -> int:
        """The second half: puts what was fetched into the tensors. It needs no server.

        It raises `MismatchError`, and touches nothing, if `out` does not fit the version. Ctrl-C
        is raised only once the tensors are whole.
        """
        self._handle.check()
        with self._turn():
            version, note, described = fetched = self._fetched()
            what = f"version {version} of '{self.name}'"
            filling = _outputs.Filling(self._handle, what, described)
            tensors = filling.own(self.tensors, self._as_torch) if self._out is None else self._out
            files = filling.files()
            filling.place(tensors)

            def finish() -> None:
                filling.write()
                if self._out is None:
                    self.tensors = tensors
                self.version, self.note, self.files, self._applied = version, note, files, fetched

            try:
                finish()
            except Error:
                raise
            except BaseException:
                finish()
                raise
            return version

    def _is_ahead(self) -> bool:
        """Whether a version has been fetched, and not applied."""
        fetched = self._handle.fetched()
        return fetched is not None and fetched is not self._applied

    def _fetched(self) -> tuple[int, bytes, list[tuple[str, str, list[int], int]]]:
        if fetched := self._handle.fetched():
            return fetched
        raise InvalidError(f"there is no version of '{self.name}' to apply: call fetch first")

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """The queue keeps a thread that has had its turn from taking the next one too."""
        with contextlib.ExitStack() as held:
            with self._queue:
                held.enter_context(self._lock)
            yield

    def close(self) -> None:
        """Frees its copy and its connections. The tensors stay. It may be repeated.

        A thread that is in `fetch` gets `CancelledError`, as it does when the store is closed.
        """
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<gradkv.Follower of {self.name!r}, version {self.version}>"
