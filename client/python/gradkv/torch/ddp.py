"""A communication hook for DistributedDataParallel.

DDP inspects the hook's annotations and rejects strings, so they must not be postponed here.
"""

import zlib
from typing import Any

import torch
from torch.distributed import GradBucket  # type: ignore[attr-defined]

from gradkv.errors import InvalidError
from gradkv.request import Request
from gradkv.store import Store

_CODEC_OPTIONS = ("codec", "pull_codec", "threshold", "ratio", "pull_threshold", "pull_ratio")


class HookState:
    """Stands in for the store in `register_comm_hook`, to give one model options of its own.

    The options are those of `Store.allreduce`, and default to the store's. Models that share a
    store need a `name` each.
    """

    def __init__(self, kv: Store, name: str = "ddp", **options: Any) -> None:
        self.kv = kv
        self.name = name
        self.options = {
            "reduce": "mean",
            **kv._given(*_CODEC_OPTIONS, "zstd", "priority"),
            **options,
        }

    def _start(self, bucket: GradBucket) -> Request:
        gradients = bucket.buffer()
        if gradients.is_sparse:
            raise InvalidError("ddp_hook needs dense gradients: make the embedding sparse=False")
        options = self.options
        if gradients.dtype != torch.float32:  # which is all that codecs take
            options = {name: options[name] for name in options if name not in _CODEC_OPTIONS}

        # A codec keeps its residual by name, and DDP rearranges its buckets after the first step.
        layout = zlib.crc32(str([p.numel() for p in bucket.parameters()]).encode())
        name = f"{self.name}/{bucket.index()}-{layout:08x}"
        request: Request = self.kv.allreduce(name, gradients, wait=False, **options)
        return request


def ddp_hook(state: Store | HookState, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket of gradients over the ranks, while the backward pass goes on.

    model.register_comm_hook(kv, gradkv.torch.ddp_hook)
    """
    request = (state if isinstance(state, HookState) else HookState(state))._start(bucket)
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
