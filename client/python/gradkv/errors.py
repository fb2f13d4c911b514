"""One exception for each status of the C library."""

from typing import ClassVar


class Error(Exception):
    """The base of all that gradkv raises. `status` is the name of the C library's constant."""

    status: ClassVar[str] = ""


class InvalidError(Error, ValueError):
    """A bad argument or option. Nothing was changed."""

    status = "GKV_E_INVALID"


class NotFoundError(Error, KeyError):
    """There is no such key, job or rank."""

    status = "GKV_E_NOT_FOUND"

    def __str__(self) -> str:
        return Error.__str__(self)  # KeyError would put it in quotes


class ExistsError(Error):
    """The job exists, and it was opened with if_exists="fail"."""

    status = "GKV_E_EXISTS"


class MismatchError(Error, ValueError):
    """A dtype, size or option differs from the key's, or from another rank's."""

    status = "GKV_E_MISMATCH"


class UnsupportedError(Error):
    """This mode, role or version cannot do that."""

    status = "GKV_E_UNSUPPORTED"


class DeniedError(Error):
    """Authentication failed, or the credential does not allow it."""

    status = "GKV_E_DENIED"


class BusyError(Error):
    """Not while the job has a live run."""

    status = "GKV_E_BUSY"


class OutOfMemoryError(Error, MemoryError):
    """Out of memory here, or over a server's limit or quota."""

    status = "GKV_E_MEMORY"


class PendingError(Error, TimeoutError):
    """A wait ran out of time. A request goes on, and still borrows its tensors."""

    status = "GKV_E_PENDING"


class TimedOutError(Error, TimeoutError):
    """connect_timeout or stall_timeout passed."""

    status = "GKV_E_TIMEOUT"


class LostError(Error):
    """A rank or server died, froze, was cut off or left too early."""

    status = "GKV_E_LOST"


class AbortedError(Error):
    """A rank or an operator ended the run."""

    status = "GKV_E_ABORTED"


class CancelledError(Error):
    """A wait for a newer version was cancelled, or its store or follower was closed."""

    status = "GKV_E_INTERRUPTED"


class DataError(Error):
    """Stored data is missing, or was caught in the middle of a round."""

    status = "GKV_E_DATA"


class ProtocolError(Error):
    """The peer does not speak gradkv, or broke the protocol."""

    status = "GKV_E_PROTOCOL"


class OperatingSystemError(Error):
    """The operating system refused something."""

    status = "GKV_E_SYSTEM"


_BY_STATUS: dict[int, type[Error]] = {
    1: InvalidError,
    2: NotFoundError,
    3: ExistsError,
    4: MismatchError,
    5: UnsupportedError,
    6: DeniedError,
    7: BusyError,
    8: OutOfMemoryError,
    9: PendingError,
    10: TimedOutError,
    11: LostError,
    12: AbortedError,
    13: CancelledError,
    14: DataError,
    15: ProtocolError,
    16: OperatingSystemError,
}


def from_status(status: int, message: str) -> Error:
    """The exception for a gkv_status."""
    return _BY_STATUS.get(status, Error)(message)
