"""A store's calls for publications, which carry weights to readers that come and go."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from gradkv import _named, _ops, _shards, info
from gradkv._named import Named
from gradkv._session import _Session
from gradkv._tensors import Tensor
from gradkv.errors import InvalidError
from gradkv.follower import Follower
from gradkv.request import Request


class _Publishing(Request):
    """Its value is the version's number, which is not known until it completes."""

    __slots__ = ()

    def wait(self, timeout: float | None = None) -> int:
        super().wait(timeout)
        return self._handle.results()[0][0]


def _lay_out(tensors: Mapping[str, Tensor], collective: bool) -> tuple[list[Named], object]:
    """Also returns what keeps their memory. Tied tensors share a copy, if they need one."""
    if not isinstance(tensors, Mapping):
        raise InvalidError(
            "publish takes a mapping of names to tensors, such as a model's state_dict(), "
            f"not {type(tensors).__name__}"
        )
    named: list[Named] = []
    memory: dict[Hashable, tuple[Tensor, Tensor]] = {}
    for key, value in tensors.items():
        name = _ops.name(key)
        tensor = _named.checked(_shards.local(value), name)
        shape, start, extent = tuple(tensor.shape), None, None
        if _shards.is_dtensor(value):
            shape, box = tuple(value.shape), _shards.box_of(value, name)
            if not collective and (box is None or box.extent != shape):
                raise InvalidError(
                    f"tensor '{name}' is sharded over several ranks: have all of them call "
                    "publish with collective=True"
                )
            if box is None:
                continue
            if box.extent != shape:
                start, extent = box
        dtype = _named.dtype_of(tensor, name)
        if (identity := _named.identity(tensor)) not in memory:
            memory[identity] = tensor, _named.plain(tensor)
        address = _named.address(memory[identity][1])
        named.append((name, dtype, _named.published_shape(dtype, shape), start, extent, address))
    return named, memory


class _Publications(_Session):
    def publish(
        self,
        name: str,
        tensors: Mapping[str, Tensor],
        note: bytes = b"",
        *,
        wait: bool = True,
        collective: bool = False,
    ) -> Any:
        """Makes these tensors the next version of a publication, and returns its number, from 1.

        Only what differs from the last version travels, and tied tensors travel once. `note` is
        for the followers. With `wait=False` it returns a `Request` as soon as it has read the
        tensors, which are then free to change.

        With `collective=True` every rank calls it, and gives its own shards of DTensors. Otherwise
        neither an error nor Ctrl-C harms the run.
        """
        if isinstance(note, str):
            raise InvalidError("a note is bytes, not str: encode it")
        named, memory = _lay_out(tensors, collective)
        result = self._connection.publish(_ops.name(name), named, note, collective, wait)
        del memory
        return result if isinstance(result, int) else _Publishing(result, None)

    def unpublish(self, name: str) -> None:
        """Removes a publication. Its followers keep what they have, and wait for a new one."""
        self._connection.unpublish(_ops.name(name))

    def publications(self) -> list[info.PublicationInfo]:
        """Describes the job's publications and their followers, sorted by name."""
        return [info._publication(fields) for fields in self._connection.publications()]

    def follow(
        self,
        name: str,
        out: Mapping[str, Tensor] | None = None,
        slices: Mapping[str, tuple[int, int, int]] | None = None,
        only: Iterable[str] | None = None,
        *,
        as_torch: bool = False,
    ) -> Follower:
        """Returns a reader of a publication, which need not exist yet. It waits for nothing.

        `out`, such as a model's `state_dict()`, names the tensors that are wanted, and is filled in
        place. Without it the follower makes its own, as `pull` does, or with `as_torch` all in
        PyTorch. `only` lists fewer names. `slices` maps a name to `(dim, start, stop)`.
        """
        return Follower(self._connection, _ops.name(name), out, slices, only, as_torch)
