"""The tensors that a follower fills: which it wants, and how a whole version gets into them."""

import operator
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from gradkv import _core, _named, _ops, _shards, _tensors
from gradkv._tensors import Tensor
from gradkv.errors import InvalidError, MismatchError

FILE_PREFIX = ".gradkv/files/"
_WHOLE = (-1, 0, 0)


def _by_name(argument: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise InvalidError(
            f"`{argument}` is a mapping by tensors' names, not {type(given).__name__}"
        )
    return {_ops.name(key): value for key, value in given.items()}


def _slice(name: str, given: Any) -> tuple[int, int, int]:
    try:
        dim, start, stop = map(operator.index, given)
        if 0 <= dim < 2**31 and 0 <= start <= stop < 2**64:
            return dim, start, stop
    except (TypeError, ValueError):
        pass
    raise InvalidError(
        f"tensor '{name}': a slice is (dim, start, stop), with none negative and start <= stop, "
        f"not {given!r}"
    )


def _slice_of_shard(name: str, dtensor: Tensor) -> tuple[int, int, int]:
    if box := _shards.box_of(dtensor, name):
        cuts = [
            (dim, start, start + extent)
            for dim, (start, extent) in enumerate(zip(*box, strict=True))
            if extent != dtensor.shape[dim]
        ]
        if len(cuts) <= 1:
            return cuts[0] if cuts else _WHOLE
    raise InvalidError(
        f"tensor '{name}': a DTensor can be filled only on the ranks of its mesh, and if it is "
        "sharded in at most one dimension"
    )


def choose(
    out: Mapping[str, Tensor] | None, slices: object, only: Iterable[str] | None
) -> tuple[dict[str, Tensor] | None, list[tuple[str, int, int, int]]]:
    """From the arguments of `follow`: the outputs that are wanted, and the library's slices."""
    given = _by_name("slices", {} if slices is None else slices)
    cuts = {name: _slice(name, one) for name, one in given.items()}
    outputs = None if out is None else _by_name("out", out)
    if isinstance(only, str):
        raise InvalidError(f"`only` is a list of names: write [{only!r}]")
    listed = cuts if outputs is None else outputs
    names = [_ops.name(one) for one in (listed if only is None else only)]
    if strays := cuts.keys() - names:
        lacking = "out" if only is None else "only"
        raise InvalidError(f"`slices` has the tensor '{min(strays)}', which `{lacking}` lacks")

    if outputs is not None:
        if strays := names - outputs.keys():
            raise InvalidError(f"`out` lacks the tensor '{min(strays)}'")
        outputs = {name: outputs[name] for name in names}
        for name, value in outputs.items():
            _named.dtype_of(_named.checked(_shards.local(value), name, writes=True), name)
            if _shards.is_dtensor(value):
                cuts.setdefault(name, _slice_of_shard(name, value))
    return outputs, [(name, *cuts.get(name, _WHOLE)) for name in dict.fromkeys(names)]


def _layout(value: Tensor, name: str) -> tuple[str, _named.Shape]:
    return _named.dtype_of(value, name), tuple(value.shape)


def _spell(dtype: str, shape: _named.Shape) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"


class Filling:
    """A place for each tensor of a version, all checked. Only `write` touches them."""

    def __init__(self, handle: _core.Follower, what: str, fetched: list[Any]) -> None:
        self._handle, self._what = handle, what
        self._names = [name for name, *_ in fetched]
        self._layouts = [_named.held_as(dtype, shape) for _, dtype, shape, _ in fetched]
        self._ties: list[int] = [same_as for *_, same_as in fetched]
        self._places: dict[int, tuple[Tensor, Tensor]] = {}  # the output, and its plain memory
        self._outputs: list[Tensor] = []
        self._staged = False

    def own(self, last: Mapping[str, Tensor], torch: bool) -> dict[str, Tensor]:
        """Tensors for a follower without `out`. Those of the last version are kept if they fit."""
        tensors: dict[str, Tensor] = {}
        spare = {id(tensor) for tensor in last.values()}
        for name, layout, tie in zip(self._names, self._layouts, self._ties, strict=True):
            if self._is_file(name, layout):
                continue
            if self._names[tie] in tensors:
                tensors[name] = tensors[self._names[tie]]
            elif name in last and id(last[name]) in spare and _layout(last[name], name) == layout:
                spare.remove(id(last[name]))
                tensors[name] = last[name]
            else:
                tensors[name] = _named.empty(*layout, torch)
        return tensors

    @staticmethod
    def _is_file(name: str, layout: tuple[str, _named.Shape]) -> bool:
        return name.startswith(FILE_PREFIX) and layout[0] == "U8"

    def files(self) -> dict[str, bytes]:
        return {
            name.removeprefix(FILE_PREFIX): self._read(index, _named.empty(*layout, False))
            for index, (name, layout) in enumerate(zip(self._names, self._layouts, strict=True))
            if self._is_file(name, layout)
        }

    def _read(self, index: int, like: Tensor) -> bytes:
        data = np.empty(like.nbytes, np.uint8)
        self._handle.apply(index, [_named.address(data)])
        return data.tobytes()

    def place(self, outputs: Mapping[str, Tensor]) -> None:
        firsts: dict[Hashable, int] = {}
        for index, name in enumerate(self._names):
            if name not in outputs:
                continue
            output = _named.checked(_shards.local(outputs[name]), name, writes=True)
            if _layout(output, name) != self._layouts[index]:
                raise MismatchError(
                    f"{self._what}: tensor '{name}' is {_spell(*self._layouts[index])}, but `out` "
                    f"has {_spell(*_layout(output, name))}"
                )
            self._outputs += outputs[name], output
            first = firsts.setdefault(_named.identity(output), index)
            if first == index:
                memory = output if _named.is_plain(output) else _named.plain_like(output)
                self._places[index] = output, memory
            elif self._ties[first] != self._ties[index]:
                self._check_equal(first, index, output)

    def _check_equal(self, first: int, second: int, output: Tensor) -> None:
        """A cast unties tensors, and leaves them equal."""
        if self._read(first, output) != self._read(second, output):
            raise MismatchError(
                f"{self._what}: '{self._names[first]}' and '{self._names[second]}' differ, but "
                "are tied in `out`"
            )

    def write(self) -> None:
        """If it is interrupted it may be repeated, even though the follower has closed since."""
        if not self._staged:
            addresses = [0] * len(self._names)
            for index, (_, memory) in self._places.items():
                addresses[index] = _named.address(memory)
            self._handle.apply(0, addresses)
            self._staged = True
        for output, memory in self._places.values():
            if memory is not output:
                _named.copy(output, memory)
        for output in filter(_tensors.is_torch, self._outputs):
            _tensors.mark_written(output)
