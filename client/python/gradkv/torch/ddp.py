"""A communication hook for DistributedDataParallel.

DDP inspects the hook's annotations and rejects strings, so they must not be postponed here.
"""

import weakref
import zlib
from typing import Any, Self

import torch
from torch.distributed import GradBucket

from gradkv.errors import InvalidError
from gradkv.request import Request
from gradkv.store import Store
from gradkv.torch import _codecs, _ranks


class _Notes:
    """What the hook knows of a store. A HookState may be made anew for each bucket."""

    def __init__(self) -> None:
        self.advisor = _codecs.Advisor("ddp_hook")
        # The parameters, by id, of the models whose ranks have been checked.
        self.checked = weakref.WeakValueDictionary[int, torch.Tensor]()


_notes = weakref.WeakKeyDictionary[Store, _Notes]()


class HookState:
    """Stands in for the store in `register_comm_hook`, to give one model options of its own.

    The options are those of `Store.allreduce`, and default to the store's. Models that share a
    store need a `name` each. The store's ranks must be those of the model's `process_group`, which
    the hook finds by itself if it is not given.
    """

    def __init__(
        self, kv: Store, name: str = "ddp", *, process_group: Any = None, **options: Any
    ) -> None:
        self.kv = kv
        self.name = name
        self.process_group = process_group
        self.options = {
            "reduce": "mean",
            **kv._given(*_codecs.OPTIONS, "zstd", "priority"),
            **options,
        }
        self._notes = _notes.get(kv) or _notes.setdefault(kv, _Notes())

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of the model shares it, as it would the store."""
        return self

    def _check_ranks(self, parameters: list[torch.Tensor], registered: object) -> None:
        if self.process_group is not None:
            _ranks.check_group(self.kv, self.name, self.process_group)
        elif (model := _ranks.find_model(parameters[0], registered)) is not None:
            _ranks.check_group(self.kv, self.name, model.process_group)
            parameters = list(model.parameters())
        else:
            _ranks.check_default_group(self.kv, self.name)
        self._notes.checked.update((id(p), p) for p in parameters)

    def _start(self, bucket: GradBucket, registered: object) -> Request:
        gradients, parameters = bucket.buffer(), bucket.parameters()
        if gradients.is_sparse:
            raise InvalidError("ddp_hook needs dense gradients: make the embedding sparse=False")
        if bucket.index() == 0 and parameters and id(parameters[0]) not in self._notes.checked:
            self._check_ranks(parameters, registered)

        # A codec keeps its residual by name, and DDP rearranges its buckets after the first step.
        layout = zlib.crc32(str([p.numel() for p in parameters]).encode())
        name = f"{self.name}/{bucket.index()}-{layout:08x}"
        options = self._notes.advisor.fit(name, gradients, self.options)
        request: Request = self.kv.allreduce(name, gradients, wait=False, **options)
        return request


def ddp_hook(state: Store | HookState, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket of gradients over the ranks, while the backward pass goes on.

    model.register_comm_hook(kv, gradkv.torch.ddp_hook)

    It raises `MismatchError` unless the store's ranks are those of the model's process group.
    """
    request = (state if isinstance(state, HookState) else HookState(state))._start(bucket, state)
    device = bucket.buffer().device
    future: torch.futures.Future[Any] = torch.futures.Future(
        devices=[device] if device.type == "cuda" else None
    )
    if bucket.is_last():
        # Nothing is left to overlap with, and unlike DDP's own wait, this one hears Ctrl-C.
        future.set_result(request.wait())
        return future

    # Only an exception that is raised in then() reaches the caller of backward() with its text.
    result = future.then(lambda _: request.wait())
    request.add_done_callback(lambda _: future.set_result(None))
    return result
