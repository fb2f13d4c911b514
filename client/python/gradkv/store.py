"""A worker's or an observer's connection to a job."""

import contextlib
import logging
import math
import os
import threading
import traceback
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Self, overload

from gradkv import _core, _ops, _process, _staging, _tensors, info
from gradkv._ops import Key, Keys, Op
from gradkv._tensors import Tensor
from gradkv.errors import Error, InvalidError, MismatchError
from gradkv.publications import _Publications
from gradkv.request import Request
from gradkv.table import Table, each

_log = logging.getLogger("gradkv")
_LEVELS = {1: logging.ERROR, 2: logging.WARNING, 3: logging.INFO, 4: logging.DEBUG}


def _log_line(level: int, line: str) -> None:
    if _log.hasHandlers() or level <= 2:
        _log.log(_LEVELS[level], "%s", line)
    elif logging.lastResort:  # which would drop the very lines that log="info" asks for
        logging.lastResort.handle(logging.makeLogRecord({"msg": f"gradkv: {line}"}))


def _printable(text: str) -> str:
    return text.replace("\0", " ").encode(errors="replace").decode()


def _replica_set(sets: Iterable[int | Iterable[int]], rank: int, size: int) -> int:
    """The number of the set that holds `rank`. The ranks that none lists are set 0."""
    numbers: dict[int, int] = {}
    for number, members in enumerate(sets, 1):
        for member in members if isinstance(members, Iterable) else [members]:
            if member not in range(size):
                raise InvalidError(f"replica_sets names rank {member!r}, in a run of {size}")
            if numbers.setdefault(member, number) != number:
                raise InvalidError(f"replica_sets has rank {member} in two sets")
    return numbers.get(rank, 0)


class Store(_Publications):
    """One process's place in one job. `gradkv.open` makes it.

    A tensor is a NumPy array, a PyTorch tensor or any buffer. One that is contiguous and on the CPU
    is used where it is, and any other goes through a copy. A key is a str, or an int that stands
    for its decimal spelling. Where a call takes a key and a tensor it also takes a list of each,
    as one batch. With `wait=False` it returns a `Request` at once.

    Any thread may make any call. Ctrl-C in a blocking call aborts the run, since the call has to
    give its tensors back; in `Request.wait` it leaves the request and the run alone.
    """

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

    def __init__(self, **options: Any) -> None:
        self._options = _ops.expand(options)
        self._layouts: dict[str, tuple[str, tuple[int, ...]] | None] = {}
        # For gradkv.torch: the keys that stand for a model's tensor, and the objects with a `_save`
        # that brings the job up to date with those.
        self._entries: dict[str, Any] = {}
        self._savers = weakref.WeakSet[Any]()
        self._restores = 0
        self._connection = _core.Connection()
        self._switching = threading.Lock()
        self._mail = threading.Thread(
            target=self._connection.read_mail, args=(_log_line,), name="gradkv", daemon=True
        )
        self._learners: dict[str, list[Any]] = {}  # gradkv.torch's, by the table that they train
        self._replacements = 0  # of tables, as far as this rank can know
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
        """Those of the named options that were given to `open`, or by the environment."""
        given = {n: self._options.get(n, os.environ.get(f"GRADKV_{n.upper()}")) for n in names}
        return {name: value for name, value in given.items() if value not in (None, "")}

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

    # ---- Keys

    def init(self, key: Keys, value: Tensor, *, wait: bool = True, **options: Any) -> Any:
        """Declares a key, with options such as `optimizer="adam", lr=1e-3, codec="bf16"`.

        A new key gets rank 0's value and one that exists is kept. Either way `value` then holds
        what is stored, and is returned.
        """
        ops = self._writes(_ops.INIT, key, value, options)
        self._layouts.update((op[1], None) for op in ops)
        return self._run(ops, wait, value)

    def set(
        self, key: Keys, value: Tensor, *, array: str = "value", wait: bool = True, **options: Any
    ) -> Any:
        """Replaces a key's value exactly and keeps its optimizer state, or creates it with options.

        It involves no other rank, so keep it apart from their sets and pushes of the key.
        `array` is as in `pull`. Setting the value drops "master" and "residual".
        """
        rest = (0, 0, 0, 0, 0, 0, None, _ops.array_number(array))
        return self._run([op + rest for op in self._writes(_ops.SET, key, value, options)], wait)

    @staticmethod
    def _writes(kind: int, keys: Keys, values: Tensor, options: dict[str, Any]) -> list[Op]:
        return [
            (
                kind,
                name,
                value,
                value if kind == _ops.INIT else None,
                _ops.spell({"shape": _tensors.shape_of(value, name), **_ops.expand(options)}),
            )
            for name, value in _ops.pairs(keys, values)
        ]

    def push(
        self,
        key: Keys,
        grad: Tensor,
        *,
        weight: float | None = None,
        skip: bool = False,
        priority: int = 0,
        wait: bool = True,
        max_grad_norm: float | None = None,
    ) -> Any:
        """Contributes to a key's next round: a rank's n-th push belongs to round n.

        A list of tensors for one key is reduced here and counts once. None takes part and
        contributes nothing. `weight` is the gradient's sample count, and `skip` makes the round
        change nothing. A larger `priority` goes first. `max_grad_norm` clips the reduced gradients
        of all these keys by their joint norm, and every rank must give the same.

        It does not wait for other ranks. With `wait=False` the request completes when the round
        closes, and tells what became of it.
        """
        flags = _ops.push_flags(weight, skip) | (_ops.DETACH if wait else 0)
        ops: list[Op] = [
            (_ops.PUSH, name, one, None, None, flags, weight or 0, priority)
            for name, grads in _ops.pairs(key, grad)
            for one in _ops.several(name, grads)
        ]
        return self._run(_ops.clipped(ops, max_grad_norm), wait)

    def pull(
        self,
        key: Keys,
        out: Tensor = None,
        *,
        newer_than: int | None = None,
        first: int | None = None,
        allow_torn: bool = False,
        array: str = "value",
        priority: int = 0,
        wait: bool = True,
    ) -> Any:
        """Reads a key after the round of this rank's last push, and returns `out` or a new array.

        `newer_than` waits for a version above that. `first` reads only as many elements as `out`
        holds, from that index of the flattened key. `allow_torn` accepts what a failed run left in
        the middle of a round. A read never mixes rounds, nor keys that are written in one batch.

        `array` names another of `KeyInfo.arrays`, such as "state_0" for Adam's first moment. Those
        of f16 and bf16 keys are f32.
        """
        flags = _ops.newer_flag(newer_than) | (_ops.ALLOW_TORN if allow_torn else 0)
        if first is not None:
            if out is None or first < 0:
                raise InvalidError("a pull of a range needs `out`, and `first` from 0 up")
            flags |= _ops.RANGE
        if out is None:
            made = [self._allocate(name, array) for name in _ops.names(key)]
            out = made if isinstance(key, _ops.LISTS) else made[0]
        rest = (
            None,
            flags,
            0,
            priority,
            0,
            newer_than or 0,
            first or 0,
            None,
            _ops.array_number(array),
        )
        ops: list[Op] = [
            (_ops.PULL, name, None, one, *rest)
            for name, outs in _ops.pairs(key, out)
            for one in _ops.several(name, outs)
        ]
        return self._read(ops, flags, wait, out)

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

    def _allocate(self, name: str, array: str) -> Tensor:
        """Remembers the layout only of keys that this store declared: others may be replaced."""
        layout = self._layouts.get(name)
        if layout is None:
            stat = self.stat(name)
            layout = stat.dtype, stat.shape
            if name in self._layouts:
                self._layouts[name] = layout
        dtype, shape = layout
        widened = array != "value" and dtype in ("f16", "bf16")
        return _tensors.empty("f32" if widened else dtype, shape)

    def pushpull(
        self,
        key: Keys,
        grad: Tensor,
        out: Tensor = None,
        *,
        weight: float | None = None,
        skip: bool = False,
        priority: int = 0,
        wait: bool = True,
        max_grad_norm: float | None = None,
    ) -> Any:
        """Pushes and pulls in one round trip, into `out` or else in place, and returns the result.

        This is the fast path. The other arguments are those of `push`.
        """
        if out is None:
            out = grad
        flags = _ops.push_flags(weight, skip)
        lists = type(grad) in _ops.LISTS or type(out) in _ops.LISTS
        if type(key) is str and out is not None and not lists and max_grad_norm is None:
            op = (_ops.PUSHPULL, key, grad, out, None, flags, weight or 0, priority)
            return self._run([op], wait, out)
        rest = (None, flags, weight or 0, priority)
        ops: list[Op] = []
        for (name, given), (_, wanted) in zip(
            _ops.pairs(key, grad), _ops.pairs(key, out), strict=True
        ):
            grads, outs = _ops.several(name, given), _ops.several(name, wanted)
            if any(one is None for one in outs):
                raise InvalidError(f"key '{name}': a pushpull of no gradient needs `out`")
            if len(grads) == len(outs) == 1:
                ops.append((_ops.PUSHPULL, name, grads[0], outs[0], *rest))
            else:
                ops += [(_ops.PUSH, name, one, None, *rest) for one in grads]
                ops += [(_ops.PULL, name, None, one, None, 0, 0, priority) for one in outs]
        return self._run(_ops.clipped(ops, max_grad_norm), wait, out)

    def configure(self, key: Keys, **hyperparameters: Any) -> None:
        """Changes numeric hyperparameters, such as `lr`, from this rank's next round of the key."""
        options = _ops.spell(hyperparameters)
        self._run([(_ops.CONFIGURE, name, None, None, options) for name in _ops.names(key)], True)

    def delete(self, key: Keys, *, wait: bool = True) -> Any:
        """Removes a key. It involves no other rank."""
        names = _ops.names(key)
        for name in names:
            self._layouts.pop(name, None)
            self._entries.pop(name, None)
            self._learners.pop(name, None)
        self._replacements += 1
        return self._run([(_ops.DELETE, name) for name in names], wait)

    # ---- Tables

    def table(self, name: Key, dim: int | None = None, **options: Any) -> Table:
        """Declares an embedding table, as `init` does a tensor. One that exists is kept.

        Beside a key's options it takes `init`, `scale`, `seed`, `max_rows`, `admit_after`,
        `expire_after` and `rowwise`. With neither `dim` nor options it only finds one that exists.
        """
        name = _ops.name(name)
        if dim is not None or options:
            spelled = _ops.spell({"dim": dim, **options})
            self._run([(_ops.INIT_TABLE, name, None, None, spelled)], True)
            self._layouts.pop(name, None)
            self._replacements += 1
        if dim is None:
            stat = self.stat(name)
            if not stat.is_table:
                raise MismatchError(f"key '{name}': it is a dense tensor, and not a table")
            dim = stat.shape[1]
        return Table(self, name, int(dim))

    def pull_rows(
        self,
        tables: Sequence[Table],
        ids: Sequence[Any],
        out: Sequence[Tensor] | None = None,
        *,
        newer_than: int | None = None,
        allow_torn: bool = False,
        array: str = "value",
        priority: int = 0,
        wait: bool = True,
        changed_since: Sequence[int | None] | None = None,
    ) -> Any:
        """`Table.pull` for several tables, as one request. It returns a list of their rows.

        Tables that are always written by one batch are read from the same round. `changed_since`
        has a version for each table, such as an earlier request's `versions`.
        """
        batch = each(self, tables, ids=ids, out=out, changed_since=changed_since)
        pulls = [
            table._pull_op(its_ids, its_out, newer_than, since, allow_torn, array, priority)
            for table, its_ids, its_out, since in batch
        ]
        ops, rows = [op for op, _ in pulls], [rows for _, rows in pulls]
        return self._read(ops, _ops.newer_flag(newer_than), wait, rows)

    def push_rows(
        self,
        tables: Sequence[Table],
        ids: Sequence[Any],
        grads: Sequence[Tensor],
        *,
        weight: float | None = None,
        skip: bool = False,
        priority: int = 0,
        wait: bool = True,
    ) -> Any:
        """`Table.push` for several tables, as one request. A table that repeats has one round.

        If any gradient is not finite, the round of every table changes nothing.
        """
        flags = _ops.push_flags(weight, skip) | (_ops.DETACH if wait else 0)
        ops = [
            table._op(
                _ops.PUSH_ROWS,
                () if its_ids is None else its_ids,
                rows,
                flags=flags,
                weight=weight,
                priority=priority,
            )
            for table, its_ids, rows in each(self, tables, ids=ids, grads=grads)
        ]
        return self._run(ops, wait)

    def set_rows(
        self,
        tables: Sequence[Table],
        ids: Sequence[Any],
        rows: Sequence[Tensor],
        *,
        array: str = "value",
        wait: bool = True,
    ) -> Any:
        """`Table.set` for several tables, as one request."""
        batch = each(self, tables, ids=ids, rows=rows)
        return self._run([t._op(_ops.SET_ROWS, i, r, array=array) for t, i, r in batch], wait)

    def delete_rows(self, tables: Sequence[Table], ids: Sequence[Any], *, wait: bool = True) -> Any:
        """`Table.delete` for several tables, as one request."""
        batch = each(self, tables, ids=ids)
        return self._run([table._op(_ops.DELETE_ROWS, its_ids) for table, its_ids in batch], wait)

    # ---- Collectives

    def allreduce(
        self,
        name: Keys,
        data: Tensor,
        out: Tensor = None,
        *,
        weight: float | None = None,
        wait: bool = True,
        **options: Any,
    ) -> Any:
        """Reduces `data` over all ranks, into `out` or else in place, and returns the result.

        It needs no init and stores nothing. The options are `reduce`, the codecs', `zstd` and
        `priority`; those given to `open` do not apply.
        """
        out = data if out is None else out
        return self._reduce(_ops.ALLREDUCE, name, data, out, weight, wait, options)

    def reduce_scatter(
        self,
        name: Keys,
        data: Tensor,
        out: Tensor = None,
        *,
        weight: float | None = None,
        wait: bool = True,
        **options: Any,
    ) -> Any:
        """Reduces `data`, which has a block for each rank, and returns this rank's of the result.

        That goes into `out`, which may be the same block of `data`, or else into a new tensor.
        The options are those of `allreduce`, but for `pull_codec`.
        """
        if out is None:
            blocks = [_tensors.block_of(one, n, self.size) for n, one in _ops.pairs(name, data)]
            out = blocks if isinstance(name, _ops.LISTS) else blocks[0]
        return self._reduce(_ops.REDUCE_SCATTER, name, data, out, weight, wait, options)

    def _reduce(
        self,
        kind: int,
        name: Keys,
        data: Tensor,
        out: Tensor,
        weight: float | None,
        wait: bool,
        options: dict[str, Any],
    ) -> Any:
        spelled = _ops.spell(options) if options else None
        rest = (_ops.push_flags(weight, False), weight or 0)
        if type(name) is str:
            op = (kind, name, data, out, _ops.with_shape(spelled, data), *rest)
            return self._run([op], wait, out)
        pairs = zip(_ops.pairs(name, data), _ops.pairs(name, out), strict=True)
        ops = [(kind, n, i, o, _ops.with_shape(spelled, i), *rest) for (n, i), (_, o) in pairs]
        return self._run(ops, wait, out)

    def reduce(
        self,
        name: Keys,
        data: Tensor,
        root: int = 0,
        *,
        weight: float | None = None,
        wait: bool = True,
        **options: Any,
    ) -> Any:
        """As `allreduce` in place, but only the root gets the result. The others get None."""
        if not 0 <= root < self.size:
            raise InvalidError(f"root {root} is not one of the {self.size} ranks")
        out = data if root == self.rank else None
        return self._reduce(_ops.ALLREDUCE, name, data, out, weight, wait, options)

    def broadcast(self, name: Keys, data: Tensor, root: int = 0, *, wait: bool = True) -> Any:
        """Copies the root's `data` over everybody else's, and returns it."""
        ops: list[Op] = []
        for key, one in _ops.pairs(name, data):
            ends = (one, None) if root == self.rank else (None, one)
            ops.append((_ops.BROADCAST, key, *ends, _ops.with_shape(None, one), 0, 0, 0, root))
        return self._run(ops, wait, data)

    def send(self, name: Keys, data: Tensor, to: int, *, wait: bool = True) -> Any:
        """Meets that rank's `receive` of the same name, and returns when it has arrived."""
        pairs = _ops.pairs(name, data)
        return self._run([(_ops.SEND, n, one, None, None, 0, 0, 0, to) for n, one in pairs], wait)

    def receive(self, name: Keys, out: Tensor, sender: int, *, wait: bool = True) -> Any:
        """Fills `out` with what that rank sends, which has its dtype and size, and returns it."""
        pairs = _ops.pairs(name, out)
        ops = [(_ops.RECEIVE, n, None, one, None, 0, 0, 0, sender) for n, one in pairs]
        return self._run(ops, wait, out)

    def all_to_all(
        self, name: Key, data: Sequence[Tensor], out: Sequence[Tensor], *, wait: bool = True
    ) -> Any:
        """Sends `data[r]` to each rank r, receives `out[r]` from it, and returns `out`.

        None leaves a transfer out, which both its ranks must do. So it also scatters and gathers.
        """
        if len(data) != self.size or len(out) != self.size:
            raise InvalidError(
                f"all_to_all '{name}' takes {self.size} inputs and outputs, one for each rank, "
                f"and not {len(data)} and {len(out)}"
            )
        key = _ops.name(name)
        ops: list[Op] = []
        for rank, (given, taken) in enumerate(zip(data, out, strict=True)):
            own = taken if rank == self.rank else None
            if given is not None or own is not None:
                ops.append((_ops.SEND, key, given, own, None, 0, 0, 0, rank))
            if taken is not None and rank != self.rank:
                ops.append((_ops.RECEIVE, key, None, taken, None, 0, 0, 0, rank))
        return self._run(ops, wait, out)

    def gather(self, name: Key, data: Tensor, root: int = 0) -> list[Any] | None:
        """Collects every rank's `data`, of any length: a list in rank order at the root, else None.

        Parts come as bytes, arrays or PyTorch tensors, whichever this rank gave. They have its
        dimensions after the first, if their lengths allow that, and are flat otherwise.
        """
        parts = self._connection.gather(_ops.name(name), data, root, False)
        return None if parts is None else [_tensors.gathered(*part, data) for part in parts]

    @overload
    def allgather(self, name: Key, data: Tensor) -> list[Any]: ...

    @overload
    def allgather(self, name: Keys, data: Tensor, out: Tensor, *, wait: bool = True) -> Any: ...

    def allgather(self, name: Any, data: Tensor, out: Tensor = None, *, wait: bool = True) -> Any:
        """As `gather`, with every rank getting the list.

        With `out` it is faster: all ranks give as much, and `out` gets it end to end and is
        returned. `data` may then be this rank's block of `out`.
        """
        if out is not None:
            pairs = zip(_ops.pairs(name, data), _ops.pairs(name, out), strict=True)
            return self._run([(_ops.ALLGATHER, n, i, o) for (n, i), (_, o) in pairs], wait, out)
        if not wait:
            raise InvalidError("allgather takes wait=False only with out")
        parts = self._connection.gather(_ops.name(name), data, 0, True) or ()
        return [_tensors.gathered(*part, data) for part in parts]

    def barrier(self, *, wait: bool = True) -> Any:
        """Returns when every rank has called it."""
        return self._run([(_ops.BARRIER, None)], wait)

    def drain(self, *, wait: bool = True) -> Any:
        """For a rank that has run out of data: rounds go on without it until all have called it."""
        return self._run([(_ops.DRAIN, None)], wait)

    def regroup(self) -> None:
        """Drains, and under on_loss="continue" then admits the workers that wait in `open`.

        It waits until there are `min_workers`, and may change `rank` and `size`. Other threads
        cannot use the store meanwhile. Not in allreduce mode.
        """
        self._connection.regroup()
        self._describe()

    # ---- Checkpoints

    def checkpoint(
        self,
        state: Any = b"",
        replica_sets: Iterable[int | Iterable[int]] | None = None,
        *,
        wait: bool = True,
    ) -> Request | None:
        """Saves every key with its optimizer's state, and the workers' own `state`, which is bytes.

        All ranks call it. `replica_sets` lists the ranks, or groups of ranks, that have a state of
        their own; the rest share one. Only the lowest rank's of each set is kept.

        It returns once the checkpoint will survive a crash. With `wait=False` it returns as soon
        as training may go on, and the request completes at that point.
        """
        number = _replica_set(() if replica_sets is None else replica_sets, self.rank, self.size)
        for saver in list(self._savers):
            saver._save()
        written = self._connection.checkpoint(state, number, wait)
        return written and Request(written, None)

    def restore(self) -> bytes | None:
        """Rewinds to the newest checkpoint and returns this rank's state, or None if there is none.

        All ranks call it. Pull the keys again afterwards. A newcomer to a live run may start as the
        others did: before its first push or collective, one call rewinds nothing and gives None.
        """
        self._layouts = dict.fromkeys(self._layouts)
        state = self._connection.restore()
        if state is None:
            return None
        self._entries.clear()
        self._restores += 1
        return bytes(state[0][1])

    def checkpoints(self, *, verify: bool = False) -> list[info.CheckpointInfo]:
        """The job's checkpoints, the newest first. With `verify`, the servers read all of them."""
        return [info.CheckpointInfo(*one) for one in self._connection.checkpoints(bool(verify))]

    # ---- Inspection and administration

    def keys(self, glob: str | None = None) -> list[str]:
        """The names of the job's keys that match a shell pattern, sorted."""
        return [fields[0] for fields in self._connection.keys(glob)]

    def stats(self, glob: str | None = None) -> list[info.KeyInfo]:
        """Describes the job's keys that match a shell pattern, sorted by name."""
        return [info._key(fields) for fields in self._connection.keys(glob)]

    def stat(self, key: Key, *, summarize: bool = False) -> info.KeyInfo:
        """Describes a key. With `summarize`, the servers also read its values."""
        return info._key(self._connection.stat(_ops.name(key), summarize)[0])

    def set_counts(self, key: Key, *, version: int, steps: int) -> None:
        """Gives a key the counts that it had elsewhere.

        An observer does so between runs. A rank does so between its rounds of the key, and keeps
        the version as it is.
        """
        if not all(0 <= count < 2**64 for count in (version, steps)):
            raise InvalidError(f"version={version}, steps={steps}: counts are from 0 to 2**64 - 1")
        self._connection.set_counts(_ops.name(key), version, steps)

    def jobs(self) -> list[info.JobInfo]:
        """The servers' jobs that this credential may see, with who waits for whom."""
        return [info._job(fields) for fields in self._connection.jobs()]

    def recover(self) -> None:
        """For an observer: puts its job in order as the next run would, so that it can be written.

        That is the newest checkpoint or, with none, what a failure has left.
        """
        self._connection.recover()
        self._layouts = dict.fromkeys(self._layouts)

    def drop(self) -> None:
        """For an observer: deletes its job, unless that has a live run."""
        self._connection.drop()

    def evict(self, rank: int, why: str = "evicted by an observer") -> None:
        """For an observer: treats a rank as lost."""
        self._connection.evict(rank, why)

    def abort_run(self, why: str = "aborted by an observer") -> None:
        """For an observer: fails the job's live run."""
        self._connection.abort_run(why)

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
            self.abandon(" ".join("".join(traceback.format_exception_only(error)).split()))

    def _give_up(self, error: BaseException) -> None:
        with contextlib.suppress(Error):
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


def open(servers: object = None, **options: Any) -> Store:
    """Joins a job, and returns when all of its ranks have.

    `servers` is "host:port,..." or a list; with none, the ranks run in allreduce mode. An option
    that is not given comes from GRADKV_<NAME> in the environment, then from the launcher, then
    from its default. Options of keys set the defaults of this store's keys. `gradkv.options()`
    lists them all.

    Use the store in a `with` block: leaving that by an exception calls `Store.abandon`, which
    tells the other ranks why.
    """
    return Store(servers=servers, **options)
