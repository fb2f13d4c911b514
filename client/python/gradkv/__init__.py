"""gradkv: a parameter server for training over ordinary networks.

    with gradkv.open() as kv:
        kv.init("w", w, optimizer="adam", lr=1e-3)
        for batch in batches:
            kv.pushpull("w", gradient(w, batch), out=w)

The same program runs against servers, or with none in allreduce mode. Start with `open` and
`Store`; the PyTorch integration is in `gradkv.torch`.
"""

from gradkv import _system

with _system.naming_missing_libraries():
    from gradkv import _core

from gradkv.cluster import JobMap, ServerInfo, SlotInfo, add_server, read_map, remove_server
from gradkv.errors import (
    AbortedError,
    BusyError,
    CancelledError,
    DataError,
    DeniedError,
    Error,
    ExistsError,
    InvalidError,
    LostError,
    MismatchError,
    NotFoundError,
    OperatingSystemError,
    OutOfMemoryError,
    PendingError,
    ProtocolError,
    TimedOutError,
    UnsupportedError,
)
from gradkv.follower import Follower
from gradkv.info import (
    CheckpointInfo,
    FollowerInfo,
    JobInfo,
    KeyInfo,
    OptionInfo,
    Part,
    PublicationInfo,
    RankInfo,
    Summary,
    WaitInfo,
    options,
)
from gradkv.request import Request
from gradkv.server import Server
from gradkv.store import Store
from gradkv.store import open as open  # not in __all__, where it would hide the built-in
from gradkv.table import Changes, Table

__version__: str = _core.version

__all__ = [
    "AbortedError",
    "BusyError",
    "CancelledError",
    "Changes",
    "CheckpointInfo",
    "DataError",
    "DeniedError",
    "Error",
    "ExistsError",
    "Follower",
    "FollowerInfo",
    "InvalidError",
    "JobInfo",
    "JobMap",
    "KeyInfo",
    "LostError",
    "MismatchError",
    "NotFoundError",
    "OperatingSystemError",
    "OptionInfo",
    "OutOfMemoryError",
    "Part",
    "PendingError",
    "ProtocolError",
    "PublicationInfo",
    "RankInfo",
    "Request",
    "Server",
    "ServerInfo",
    "SlotInfo",
    "Store",
    "Summary",
    "Table",
    "TimedOutError",
    "UnsupportedError",
    "WaitInfo",
    "add_server",
    "options",
    "read_map",
    "remove_server",
]
