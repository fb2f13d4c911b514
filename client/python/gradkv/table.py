"""Embedding tables: any 64-bit id to a row of float32."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from gradkv import _ops, _tensors
from gradkv._ops import Op
from gradkv._session import _Session
from gradkv._tensors import Tensor
from gradkv.errors import InvalidError, MismatchError

if TYPE_CHECKING:
    from gradkv.store import Store

_SCAN_BYTES = 4 << 20


def _unsigned(one: Any) -> int:
    if isinstance(one, bool) or not -(2**63) <= operator.index(one) < 2**64:
        raise TypeError
    return operator.index(one) % 2**64


def as_ids(ids: Any, table: str) -> Any:
    """The ids' 64 bits as an int64 array of their shape, which is how the extension takes them."""
    if _tensors.is_torch(ids):
        if ids.is_floating_point():
            raise InvalidError(f"table '{table}': ids are integers, not {ids.dtype}")
        ids = ids.cpu().numpy()
    if isinstance(ids, range) and max(abs(ids.start), abs(ids.stop), abs(ids.step)) < 2**62:
        ids = np.arange(ids.start, ids.stop, ids.step)
    try:
        array = np.asarray(ids)
        # NumPy makes floats of a list that has ids both below and above 2**63.
        if array.dtype.kind not in "iu" and (array is not ids or array.dtype == object):
            flat = [_unsigned(one) for one in np.asarray(ids, object).flat]
            array = np.array(flat, np.uint64).reshape(array.shape)
    except (TypeError, ValueError):
        raise InvalidError(f"table '{table}': ids are integers of at most 64 bits") from None
    if array.dtype.kind not in "iu":
        raise InvalidError(f"table '{table}': ids are integers, not {array.dtype}")
    return array.astype(np.int64, copy=False)


@dataclass(frozen=True, eq=False)
class Changes:
    """What brings a copy of a table up to date. `Table.changes` makes it.

    Store the `rows` under their `ids`, and remove those of `deleted` that the copy has. Both kinds
    of ids ascend, and none is in both. If `complete`, these are all the rows, so drop any other.
    `cursor` is for the next call, which another process may make.
    """

    ids: npt.NDArray[np.uint64]
    rows: npt.NDArray[np.float32]
    deleted: npt.NDArray[np.uint64]
    cursor: str
    complete: bool


class Table:
    """A table of a job. `Store.table` makes it.

    Ids are an array, a tensor or a list of integers, of any shape and in any order, and may repeat.
    A negative id stands for its 64 bits, so -1 is 2**64 - 1. Rows are float32, with the ids' shape
    and then `dim`. With `wait=False` a call returns a `Request`, which borrows the ids too.
    """

    def __init__(self, kv: "Store", name: str, dim: int) -> None:
        self.name = name
        self.dim = dim
        self._kv = kv

    def _op(self, kind: int, ids: Any, rows: Tensor = None, **rest: Any) -> Op:
        ids = as_ids(ids, self.name)
        shape: tuple[int, ...] = getattr(rows, "shape", ())
        if len(shape) > 1 and shape != ids.shape and shape[-1] != self.dim:
            raise MismatchError(
                f"table '{self.name}': its rows have dim {self.dim}, but these have the shape "
                f"{tuple(shape)}"
            )
        tensors = (None, rows) if kind == _ops.PULL_ROWS else (rows, None)
        return kind, self.name, *tensors, *_ops.rest(ids=ids, **rest)

    def _pull_op(
        self,
        ids: Any,
        out: Tensor,
        newer_than: int | None,
        changed_since: int | None,
        allow_torn: bool,
        array: str,
        priority: int,
    ) -> tuple[Op, Tensor]:
        """The operation, and where its rows go."""
        numbers = as_ids(ids, self.name)
        flags = _ops.newer_flag(newer_than) | (_ops.ALLOW_TORN if allow_torn else 0)
        if changed_since is not None:
            if out is None or changed_since < 0:
                raise InvalidError(
                    f"table '{self.name}': changed_since needs the `out` and the version of an "
                    "earlier pull of these ids"
                )
            flags, newer_than = flags | _ops.CHANGED, changed_since
        if out is None:
            out = _tensors.empty("float32", (*numbers.shape, self.dim), _tensors.is_torch(ids))
        op = self._op(
            _ops.PULL_ROWS,
            numbers,
            out,
            flags=flags,
            priority=priority,
            newer_than=newer_than,
            array=array,
        )
        return op, out

    def pull(
        self,
        ids: Any,
        out: Tensor = None,
        *,
        newer_than: int | None = None,
        allow_torn: bool = False,
        array: str = "value",
        priority: int = 0,
        wait: bool = True,
        changed_since: int | None = None,
    ) -> Any:
        """Reads rows after the round of this rank's last push. Pulling stores nothing.

        Returns `out`, or else a new array, or a new tensor on the CPU if the ids are PyTorch's.
        The other arguments are those of `Store.pull`, but for `changed_since`. That is the version
        at which this store pulled the same ids into `out`, after any restore and the table's
        creation. Only the rows that may have changed since then travel.
        """
        op, out = self._pull_op(ids, out, newer_than, changed_since, allow_torn, array, priority)
        return self._kv._read([op], _ops.newer_flag(newer_than), wait, out)

    def push(
        self,
        ids: Any,
        grads: Tensor,
        *,
        weight: float | None = None,
        skip: bool = False,
        priority: int = 0,
        wait: bool = True,
    ) -> Any:
        """Contributes to the table's next round, as `Store.push` does. Repeated ids are summed.

        A push of no ids counts in the round's mean. With `grads=None` it contributes nothing.
        """
        return self._kv.push_rows(
            [self], [ids], [grads], weight=weight, skip=skip, priority=priority, wait=wait
        )

    def set(self, ids: Any, rows: Tensor, *, array: str = "value", wait: bool = True) -> Any:
        """Replaces rows exactly and keeps their optimizer state. It involves no other rank."""
        return self._kv.set_rows([self], [ids], [rows], array=array, wait=wait)

    def delete(self, ids: Any, *, wait: bool = True) -> Any:
        """Makes rows as if they had never been written. `Store.delete` removes the whole table."""
        return self._kv.delete_rows([self], [ids], wait=wait)

    def configure(self, **hyperparameters: Any) -> None:
        """Changes numeric hyperparameters, such as `lr`, from this rank's next round."""
        self._kv.configure(self.name, **hyperparameters)

    def scan(self, batch: int | None = None) -> Iterator[tuple[Any, Any]]:
        """Yields the stored rows in no set order, as arrays (ids, rows) of at most `batch` each.

        On a busy table it spans rounds, and gives each row that is stored all the while once.
        """
        if batch is None:
            batch = _SCAN_BYTES // (8 + 4 * self.dim)
        cursor, count = 0, batch
        while count == batch:
            ids, rows = np.empty(batch, np.int64), np.empty((batch, self.dim), np.float32)
            cursor, count = self._kv._connection.scan(self.name, cursor, ids, rows)
            if count:
                yield ids[:count].view(np.uint64), rows[:count]

    def changes(self, since: str | None = None) -> Changes:
        """The rows that were written, and the ids that were removed, since a cursor.

        With None it gives every row. So it does if the servers cannot tell what has changed, as
        after a restore or a restart. What changes during the call comes again with the next.
        """
        if not isinstance(since, str | None):
            raise InvalidError(
                f"table '{self.name}': since is the cursor of earlier changes, which is a str, "
                f"not {type(since).__name__}"
            )
        ids, rows, dim, deleted, cursor, complete = self._kv._connection.changes(self.name, since)
        return Changes(
            np.frombuffer(ids, np.uint64),
            np.frombuffer(rows, np.float32).reshape(-1, dim),
            np.frombuffer(deleted, np.uint64),
            cursor,
            complete,
        )

    def __len__(self) -> int:
        """How many rows are stored, after the round of this rank's last push."""
        self.pull((), allow_torn=True)
        return self._kv.stat(self.name).shape[0]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<gradkv.Table {self.name!r}, dim {self.dim}>"


def _each(kv: _Session, tables: Sequence[Table], **lists: Any) -> Iterator[tuple[Any, ...]]:
    """The tables of a batch, each with its member of every list. None is a list of Nones."""
    if not isinstance(tables, _ops.LISTS) or not all(isinstance(t, Table) for t in tables):
        raise InvalidError("a batch takes a list of tables, as kv.table(name) returns them")
    for table in tables:
        if table._kv is not kv:
            raise InvalidError(
                f"table '{table.name}' is another store's: find it with this one's table(name)"
            )
    for what, given in lists.items():
        if given is not None and (not isinstance(given, _ops.LISTS) or len(given) != len(tables)):
            found = _ops.how_many(given)
            raise InvalidError(
                f"{what}: {len(tables)} tables need a list of {len(tables)}, not {found}"
            )
    columns = ([None] * len(tables) if given is None else given for given in lists.values())
    return zip(tables, *columns, strict=True)


class _Rows(_Session):
    """A store's calls for the rows of several tables."""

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
        batch = _each(self, tables, ids=ids, out=out, changed_since=changed_since)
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
            for table, its_ids, rows in _each(self, tables, ids=ids, grads=grads)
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
        batch = _each(self, tables, ids=ids, rows=rows)
        return self._run([t._op(_ops.SET_ROWS, i, r, array=array) for t, i, r in batch], wait)

    def delete_rows(self, tables: Sequence[Table], ids: Sequence[Any], *, wait: bool = True) -> Any:
        """`Table.delete` for several tables, as one request."""
        batch = _each(self, tables, ids=ids)
        return self._run([table._op(_ops.DELETE_ROWS, its_ids) for table, its_ids in batch], wait)
