"""The connection behind a process group: its options, its opening and its end."""

import atexit
import contextlib
import datetime
import multiprocessing.util
import os
import sys
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch.distributed as dist

from gradkv import _ops, _process
from gradkv.errors import Error, InvalidError
from gradkv.store import Store
from gradkv.torch import _codecs
from gradkv.torch._meeting import meet

# The group decides these. It keeps nothing, so it leaves a named job to `gradkv.open`.
FIXED = {
    "job": "",
    "role": "worker",
    "on_loss": "fail",
    "if_exists": "resume",
    "checkpoint": "",
    "replicas": 1,
    "slots": 0,
}
LONGEST_WAIT_S = 1e8


def _setting(options: Mapping[str, Any], name: str) -> str:
    return _ops.spell_value(_ops.given(options, name).get(name, ""))


def _warn_of_codecs(options: Mapping[str, Any]) -> None:
    for way, codec in _codecs.lossy_ways(_ops.given(options, *_codecs.DIRECTIONS)).items():
        warnings.warn(
            f"the gradkv process group is always exact, so it ignores {way}={codec}: "
            "use gradkv.torch.compress(model, codec=...)",
            stacklevel=2,
        )


def _check_security(options: Mapping[str, Any]) -> None:
    insecure = _setting(options, "insecure").lower() not in ("", "false", "0", "no", "off")
    if not (insecure or _setting(options, "key_file") or _setting(options, "tls_cert")):
        raise InvalidError(
            "the ranks are on several hosts, so they must listen beyond loopback: on every host, "
            "set GRADKV_KEY_FILE to a copy of one key from 'gradkv keygen', or on a trusted "
            "network set GRADKV_INSECURE=true"
        )


def _mode(options: Mapping[str, Any], is_world: bool) -> dict[str, str]:
    has_servers = _setting(options, "servers") and _setting(options, "mode").lower() != "allreduce"
    return {"mode": "hybrid"} if is_world and has_servers else {"mode": "allreduce", "servers": ""}


def _subgroup_trace(path: str, group: str) -> str:
    """A subgroup numbers its ranks for itself, so its files are told apart by process."""
    file = Path(path)
    return str(file.with_stem(f"{file.stem}.group-{group}.pid-{os.getpid()}")) if path else ""


def connect(
    store: dist.Store,
    rank: int,
    size: int,
    timeout: datetime.timedelta,
    options: Mapping[str, Any],
    subgroup: str | None,
) -> Store:
    if decided := sorted(options.keys() & {*FIXED, "rank", "size", "run_id"}):
        raise InvalidError(f"pg_options cannot have {', '.join(decided)}: the group decides that")
    if subgroup is None:
        _warn_of_codecs(options)
    wait_s = min(max(timeout.total_seconds(), 0.01), LONGEST_WAIT_S)
    chosen: dict[str, Any] = {**options, **FIXED, **_mode(options, subgroup is None)}
    for name in "stall_timeout", "connect_timeout":
        chosen[name] = _setting(options, name) or wait_s
    if subgroup is not None:
        chosen["trace"] = _subgroup_trace(_setting(options, "trace"), subgroup)

    with meet(store, rank, size) as venue:
        if not venue.one_host:
            _check_security(options)
        chosen["root"] = options.get("root") if subgroup is None else None
        chosen["root"] = chosen["root"] or venue.root
        return Store(**chosen, rank=rank, size=size, run_id=venue.run_id)


class Closer:
    """Closes a connection when told to or when the program ends, on a thread of its own.

    A rank serves the others until they close too. PyTorch's programs expect not to wait for that,
    and may end their groups in any order. The process waits for the threads before it exits: after
    its own threads and its `atexit` functions, which may still use the groups.
    """

    _all: ClassVar[set["Closer"]] = set()
    _pid = 0
    _crash: BaseException | None = None  # of a child of multiprocessing

    def __init__(self, kv: Store) -> None:
        if Closer._pid != os.getpid():
            Closer._pid = os.getpid()
            Closer._all.clear()
            Closer._watch_child()
        self._kv = kv
        self._told = threading.Event()
        self._thread = threading.Thread(target=self._run, name="gradkv closer", daemon=True)
        self._thread.start()
        Closer._all.add(self)

    def close(self) -> None:
        self._told.set()

    def _run(self) -> None:
        self._told.wait()
        # Whatever a failure of the run has cost this rank was raised by the call that it cost.
        with contextlib.suppress(Error):
            self._kv.close()
        Closer._all.discard(self)

    @staticmethod
    def _watch_child() -> None:
        """multiprocessing catches its children's exceptions, and forked ones skip `atexit`."""

        def note_crash() -> None:
            error = sys.exception()
            if isinstance(error, SystemExit):  # mp.spawn turns an exception into one
                error = (error.__context__ or error) if error.code else None
            Closer._crash = error

        def watch() -> None:
            threading.main_thread().join()
            Closer.close_all()

        if multiprocessing.parent_process():
            multiprocessing.util.Finalize(None, note_crash, exitpriority=0)
            if multiprocessing.get_start_method(allow_none=True) != "spawn":
                threading.Thread(target=watch, name="gradkv watcher", daemon=False).start()

    @staticmethod
    def close_all() -> None:
        """After a crash it ends the runs, so that the launcher need not wait for the others."""
        closers = Closer._all.copy() if Closer._pid == os.getpid() else set()
        crash = Closer._crash or _process.uncaught()
        for closer in closers:
            if crash:
                closer._kv._abandon_for(crash)
            closer.close()
        for closer in closers:
            closer._thread.join(_process.EXIT_PATIENCE_S if crash else None)


atexit.register(Closer.close_all)
