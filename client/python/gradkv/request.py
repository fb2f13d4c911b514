"""Calls that go on in the background."""

import logging
import math
from collections.abc import Callable
from typing import Any

from gradkv import _core
from gradkv.errors import PendingError

_log = logging.getLogger("gradkv")


class Request:
    """What a call with `wait=False` returns.

    Until it completes it borrows the call's tensors: do not write to an input or touch an output
    before `wait` has returned or `done` has said True. It keeps them alive, even if you drop it.
    By then an output on a GPU is filled, for every stream. The properties wait for it, and raise
    its error if it failed.
    """

    __slots__ = ("_callbacks", "_handle", "_value")

    def __init__(self, handle: _core.Request, value: Any) -> None:
        self._handle = handle
        self._value = value
        self._callbacks: list[Callable[[Request], object]] = []

    def wait(self, timeout: float | None = None) -> Any:
        """Returns what the blocking call would have, or raises what it would have.

        After `timeout` seconds it raises `PendingError`. After that or a KeyboardInterrupt the
        request goes on, and may be waited for again.
        """
        if not self._handle.wait(math.inf if timeout is None else timeout):
            raise PendingError(f"the request has not completed after {timeout} s; it goes on")
        self._handle.check()
        return self._value

    def done(self) -> bool:
        """Whether it has completed, well or not. Never waits."""
        return self._handle.wait(0)

    def cancel(self) -> None:
        """Makes pulls that wait for a newer version fail with `CancelledError`, within a second.

        Other operations cannot be taken back.
        """
        self._handle.cancel()

    def add_done_callback(self, callback: Callable[["Request"], object]) -> None:
        """Has `callback(request)` run once it completes: here and now if it has.

        Otherwise it runs on a thread of the store, which runs one callback at a time. A store that
        has been given tensors on a GPU has two such threads.
        """
        self._callbacks.append(callback)
        if not self._handle.watch(self._run_callbacks):
            self._run_callbacks()

    def _run_callbacks(self) -> None:
        try:
            self._fill_outputs()
        except BaseException:
            self._fill_outputs()
            raise
        finally:
            self._call_each()

    def _fill_outputs(self) -> None:
        try:
            self._handle.wait(0)
        except Exception:
            _log.exception("a request's outputs cannot be filled")

    def _call_each(self) -> None:
        while True:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            try:
                callback(self)
            except Exception:
                _log.exception("a request's callback failed")

    def _results(self) -> list[tuple[int, list[int], bool, bool, float]]:
        self.wait()
        return self._handle.results()

    @property
    def versions(self) -> list[int]:
        """For each tensor, its key's version after the operation. A version counts updates."""
        return [result[0] for result in self._results()]

    @property
    def version(self) -> int:
        """The key's version after the operation; of several keys, the lowest."""
        return min(self.versions, default=0)

    @property
    def skipped(self) -> list[int]:
        """The ranks that made the round change nothing, ascending. Empty if it took effect."""
        return sorted({rank for result in self._results() for rank in result[1]})

    @property
    def overflowed(self) -> bool:
        """Whether some elements kept their old state, because their update was not finite."""
        return any(result[2] for result in self._results())

    @property
    def grad_norm(self) -> float:
        """Under `max_grad_norm`: the norm before clipping, or NaN if the round was skipped."""
        return next((result[4] for result in self._results() if result[4]), 0.0)

    @property
    def created(self) -> bool:
        """Whether this init or set made a key."""
        return any(result[3] for result in self._results())


def warn_unseen(message: str) -> None:
    """The extension calls this."""
    _log.warning("a request that nobody waited for was refused: %s", message)
