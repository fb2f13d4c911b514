"""A worker's or an observer's connection to a job."""

import weakref
from collections.abc import Iterable
from typing import Any

from gradkv import _ops, _tensors, info
from gradkv._collectives import _Collectives
from gradkv._inspection import _Inspection
from gradkv._ops import Key, Keys, Op
from gradkv._publications import _Publications
from gradkv._tensors import Tensor
from gradkv.errors import InvalidError, MismatchError
from gradkv.request import Request
from gradkv.table import Table, _Rows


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


def _declaration(name: str, value: Tensor, options: dict[str, Any]) -> str:
    return _ops.spell({"shape": _tensors.shape_of(value, name), **_ops.expand(options)})


class Store(_Rows, _Collectives, _Publications, _Inspection):
    """One process's place in one job. `gradkv.open` makes it.

    A tensor is a NumPy array, a PyTorch tensor or any buffer. One that is contiguous and on the CPU
    is used where it is, and any other goes through a copy. A key is a str, or an int that stands
    for its decimal spelling. Where a call takes a key and a tensor it also takes a list of each,
    as one batch. With `wait=False` it returns a `Request` at once.

    Any thread may make any call. Ctrl-C in a blocking call aborts the run, since the call has to
    give its tensors back; in `Request.wait` it leaves the request and the run alone.
    """

    def __init__(self, **options: Any) -> None:
        self._layouts: dict[str, tuple[str, tuple[int, ...]] | None] = {}
        # What gradkv.torch knows of the job, and a delete or a restore outdates.
        self._entries: dict[str, Any] = {}  # the keys that stand for a model's tensor
        self._savers = weakref.WeakSet[Any]()  # each with a `_save` that brings those up to date
        self._learners: dict[str, list[Any]] = {}  # by the table that they train
        self._restores = 0
        self._replacements = 0  # of tables, as far as this rank can know
        super().__init__(options)

    # ---- Keys

    def init(self, key: Keys, value: Tensor, *, wait: bool = True, **options: Any) -> Any:
        """Declares a key, with options such as `optimizer="adam", lr=1e-3, codec="bf16"`.

        A new key gets rank 0's value and one that exists is kept. Either way `value` then holds
        what is stored, and is returned.
        """
        ops = [
            (_ops.INIT, name, one, one, _declaration(name, one, options))
            for name, one in _ops.pairs(key, value)
        ]
        self._layouts.update((op[1], None) for op in ops)
        return self._run(ops, wait, value)

    def set(
        self, key: Keys, value: Tensor, *, array: str = "value", wait: bool = True, **options: Any
    ) -> Any:
        """Replaces a key's value exactly and keeps its optimizer state, or creates it with options.

        It involves no other rank, so keep it apart from their sets and pushes of the key.
        `array` is as in `pull`. Setting the value drops "master" and "residual".
        """
        ops = [
            (_ops.SET, name, one, None, *_ops.rest(_declaration(name, one, options), array=array))
            for name, one in _ops.pairs(key, value)
        ]
        return self._run(ops, wait)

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
        rest = _ops.rest(
            flags=flags, priority=priority, newer_than=newer_than, first=first, array=array
        )
        ops: list[Op] = [
            (_ops.PULL, name, None, one, *rest)
            for name, outs in _ops.pairs(key, out)
            for one in _ops.several(name, outs)
        ]
        return self._read(ops, flags, wait, out)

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
        return _tensors.empty(_tensors.DTYPES["f32" if widened else dtype], shape)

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

    def recover(self) -> None:
        """For an observer: puts its job in order as the next run would, so that it can be written.

        That is the newest checkpoint or, with none, what a failure has left.
        """
        self._connection.recover()
        self._layouts = dict.fromkeys(self._layouts)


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
