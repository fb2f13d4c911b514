"""The life of a store's connection, and how a batch gets to it."""

import contextlib
import logging
import math
import threading
import traceback
from typing import Any, Self

from gradkv import _core, _ops, _process, _staging, _tensors
from gradkv._ops import Op
from gradkv._tensors import Tensor
from gradkv.errors import Error, InvalidError
from gradkv.request import Request

_log = logging.getLogger("gradkv")
_LEVELS = {1: logging.ERROR, 2: logging.WARNING, 3: logging.INFO, 4: logging.DEBUG}


def _log_line(level: int, line: str) -> None:
    if _log.hasHandlers() or level <= 2:
        _log.log(_LEVELS[level], "%s", line)
    elif logging.lastResort:  # which would drop the very lines that log="info" asks for
        logging.lastResort.handle(logging.makeLogRecord({"msg": f"gradkv: {line}"}))


def _printable(text: str) -> str:
    return text.replace("\0", " ").encode(errors="replace").decode()


class _Session:
    """What all parts of `Store` build on."""

    rank: int
    """This worker's number, from 0; -1 for an observer."""
    size: int
    """How many workers the run has; 0 for an observer."""
    mode: str
    """One of "ps", "allreduce" and "hybrid"."""
    job: str
    resumed: bool
    """Whether the job held keys when it was opened."""
    joined_late: bool
    """Whether a `regroup` let it into a live run."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = _ops.expand(options)
        self._connection = _core.Connection()
        self._switching = threading.Lock()
        self._mail = threading.Thread(
            target=self._connection.read_mail, args=(_log_line,), name="gradkv", daemon=True
        )
        self.mode = ""
        self._mail.start()
        try:
            self._connection.open(_ops.spell(options))
            _process.stores.append(self)
            self._describe()
        except BaseException as error:
            self._give_up(error)
            raise

    def _describe(self) -> None:
        facts = self._connection.describe()
        self.rank, self.size, self.mode, self.job, self.resumed, self.joined_late = facts

    def _given(self, *names: str) -> dict[str, Any]:
        return _ops.given(self._options, *names)

    def _run(self, ops: list[Op], wait: bool, value: Any = None) -> Any:
        try:
            if wait:
                self._connection.execute(ops)
                return value
            return Request(self._connection.submit(ops), value)
        except _tensors.OnGpuError:
            pass
        with self._switching:  # a store that sees no GPU pays nothing for staging
            self._connection = _staging.around(self._connection)
        if wait:
            self._connection.execute(ops)
            return value
        return Request(self._connection.submit(ops), value)

    def _read(self, ops: list[Op], flags: int, wait: bool, out: Tensor) -> Any:
        if not (wait and flags & _ops.NEWER):
            return self._run(ops, wait, out)

        # This may wait for ever, and can be taken back: neither Ctrl-C nor a close need abort.
        request: Request = self._run(ops, False, out)
        try:
            return request.wait()
        except BaseException:
            request.cancel()
            raise

    @property
    def bytes_sent(self) -> int:
        """What this store has written to its sockets, headers included and TLS aside."""
        return self._connection.traffic()[0]

    @property
    def bytes_received(self) -> int:
        """What this store has read from its sockets, headers included and TLS aside."""
        return self._connection.traffic()[1]

    # ---- The end

    def health(self) -> None:
        """Raises the run's failure, if it has failed."""
        self._connection.health()

    def abort(self, why: str = "no reason was given") -> None:
        """Ends the run for every rank, with `why` in their error."""
        self._connection.abort(_printable(why))

    def abandon(self, why: str = "no reason was given") -> None:
        """As `abort`, but under on_loss="continue" only this rank goes, and counts as lost."""
        self._connection.abandon(_printable(why))

    def close(self) -> None:
        """Finishes this rank's requests and leaves the run. Raises its failure, if it failed.

        In allreduce and hybrid mode it serves the others until they close too. It may be repeated.
        """
        self._close(math.inf)

    @property
    def closed(self) -> bool:
        return not self._connection.is_open()

    def _close(self, patience_s: float) -> None:
        mine = True
        try:
            mine = self._connection.close(patience_s)
        finally:
            if mine and self.closed:
                if self in _process.stores:
                    _process.stores.remove(self)
                if threading.current_thread() is not self._mail:
                    self._mail.join(None if math.isinf(patience_s) else _process.EXIT_PATIENCE_S)

    def _abandon_for(self, error: BaseException) -> None:
        if self.mode and self.rank >= 0:
            with contextlib.suppress(Error):
                self.abandon(" ".join("".join(traceback.format_exception_only(error)).split()))

    def _give_up(self, error: BaseException) -> None:
        self._abandon_for(error)
        with contextlib.suppress(Error):
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._give_up(error)

    def __repr__(self) -> str:
        who = "observer" if self.rank < 0 else f"rank {self.rank} of {self.size}"
        return f"<gradkv.Store {self.job!r}, {who}, {'closed' if self.closed else self.mode}>"

    def __copy__(self) -> Self:
        """A copy of whatever holds a store shares it, as a process has one place in a run."""
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> Any:
        raise InvalidError("a store cannot be pickled: call gradkv.open() in each process")
