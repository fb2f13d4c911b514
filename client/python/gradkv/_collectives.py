"""A store's calls in which ranks meet, and which store nothing."""

from collections.abc import Sequence
from typing import Any, overload

from gradkv import _ops, _tensors
from gradkv._ops import Key, Keys, Op
from gradkv._session import _Session
from gradkv._tensors import Tensor
from gradkv.errors import InvalidError


class _Collectives(_Session):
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
            rest = _ops.rest(_ops.with_shape(None, one), root=root)
            ops.append((_ops.BROADCAST, key, *ends, *rest))
        return self._run(ops, wait, data)

    def send(self, name: Keys, data: Tensor, to: int, *, wait: bool = True) -> Any:
        """Meets that rank's `receive` of the same name, and returns when it has arrived."""
        rest = _ops.rest(root=to)
        ops = [(_ops.SEND, n, one, None, *rest) for n, one in _ops.pairs(name, data)]
        return self._run(ops, wait)

    def receive(self, name: Keys, out: Tensor, sender: int, *, wait: bool = True) -> Any:
        """Fills `out` with what that rank sends, which has its dtype and size, and returns it."""
        rest = _ops.rest(root=sender)
        ops = [(_ops.RECEIVE, n, None, one, *rest) for n, one in _ops.pairs(name, out)]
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
                ops.append((_ops.SEND, key, given, own, *_ops.rest(root=rank)))
            if taken is not None and rank != self.rank:
                ops.append((_ops.RECEIVE, key, None, taken, *_ops.rest(root=rank)))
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
