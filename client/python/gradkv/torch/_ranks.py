"""Whether a store's ranks are those that PyTorch trains with."""

import gc
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradkv.errors import MismatchError
from gradkv.store import Store

_log = logging.getLogger("gradkv")

_REMEDY = (
    'Use init_process_group("gradkv") in place of the hook, or give the group a store of its own: '
    "gradkv.open(rank=group.rank(), size=group.size(), ...), with root= or with servers= and a "
    "job= for each group"
)


def world_size() -> int:
    """0 if there is no process group."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def _subclasses(kind: type[object]) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _subclasses(subclass)


def find_model(parameter: torch.Tensor, state: object) -> DistributedDataParallel | None:
    """DDP tells a hook nothing of its model, but the garbage collector knows every instance."""
    models = [
        one
        for one in gc.get_referrers(*_subclasses(DistributedDataParallel))
        if issubclass(type(one), DistributedDataParallel)
        and "reducer" in vars(one)  # so it is fully made
        and any(own is parameter for own in one.parameters())
    ]

    def has_state(model: Any) -> bool:
        return any(own is state for _, own in getattr(model, "_comm_hooks", ()))

    return max(reversed(models), key=has_state, default=None)


def check_default_group(kv: Store, name: str) -> None:
    """For a model that cannot be found, as after gc.freeze()."""
    if not world_size():
        return
    if dist.get_pg_count() > 1:
        _log.warning(
            "ddp_hook cannot find its model's process group, and assumes the default one: "
            "pass gradkv.torch.HookState(kv, process_group=model.process_group)"
        )
    check_group(kv, name, dist.group.WORLD)


def check_group(kv: Store, name: str, group: Any) -> None:
    """Raises unless the store's ranks are the group's, in any order. All have to call it."""
    if kv.size != group.size():
        raise MismatchError(
            f"gradkv's store has {kv.size} rank{'s' * (kv.size != 1)}, but the model's process "
            f"group has {group.size()}, so ddp_hook would average the wrong gradients. {_REMEDY}"
        )
    if not 1 < kv.size < world_size():
        return
    members = sorted(dist.get_process_group_ranks(group))
    own = np.array([dist.get_rank(), *members], np.int64)
    rows = kv.allgather(f"{name}/ranks", own, np.empty((kv.size, own.size), np.int64))
    joined = sorted(rows[:, 0].tolist())
    if joined != members or (rows[:, 1:] != members).any():
        raise MismatchError(
            f"gradkv's store joins PyTorch's ranks {joined}, which are not in one process group "
            f"(this model's has {members}), so ddp_hook would average the wrong gradients. "
            + _REMEDY
        )


def warn_if_alone(kv: Store) -> None:
    """A launcher such as torch.multiprocessing sets no variables for `gradkv.open` to read."""
    if kv.size == 1 < world_size() and not kv._given("size"):
        _log.warning(
            "this store has 1 rank and trains alone, though PyTorch has %d: give gradkv.open() "
            "rank=, size= and either root= or servers=, or size=1 if that is meant",
            world_size(),
        )
