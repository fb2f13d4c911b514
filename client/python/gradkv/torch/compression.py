"""Lossy gradients for a model on the gradkv process group, which is itself always exact."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradkv.errors import InvalidError, UnsupportedError
from gradkv.store import Store
from gradkv.torch._codecs import PULL_OPTIONS, Advisor
from gradkv.torch._connection import FIXED
from gradkv.torch._work import Work
from gradkv.torch.backend import ProcessGroup, _reduction
from gradkv.torch.ddp import HookState, ddp_hook

_models = itertools.count()


def _connection_of(group: object) -> Store:
    if not isinstance(group, ProcessGroup):
        raise UnsupportedError(
            'compress needs a model on init_process_group("gradkv"); beside another backend, '
            "use gradkv.torch.ddp_hook"
        )
    return group.kv


class _ReduceScatter:
    """FSDP2's reduce-scatter for one group of parameters. A codec keeps its residual by name."""

    def __init__(self, name: str, options: dict[str, Any], advisor: Advisor) -> None:
        self._name, self._advisor = name, advisor
        self._options = {key: options[key] for key in options if key not in PULL_OPTIONS}

    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> Work | None:
        name = f"{self._name}/{input_tensor.numel()}"
        how = self._advisor.fit(name, input_tensor, self._options) | _reduction(op, input_tensor)
        with group._errors("reduce_scatter"):
            started = group.kv.reduce_scatter(
                name, input_tensor, output_tensor, wait=not async_op, **how
            )
        return Work([started], [output_tensor]) if async_op else None


class _Replicas(dist.ProcessGroup):
    """Stands in for the group over which hybrid sharding averages one group of parameters."""

    def __init__(
        self, group: ProcessGroup, name: str, options: dict[str, Any], advisor: Advisor
    ) -> None:
        super().__init__(group.rank(), group.size())  # type: ignore[call-arg]
        self._group, self._name, self._options, self._advisor = group, name, options, advisor

    def allreduce(self, tensors: list[torch.Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        (tensor,) = tensors
        name = f"{self._name}/{tensor.numel()}"
        how = self._advisor.fit(name, tensor, self._options) | _reduction(opts, tensor)
        with self._group._errors("all_reduce"):
            self._group.kv.allreduce(name, tensor, **how)
        return Work([], tensors)


def _parameter_groups(model: torch.nn.Module) -> list[Any]:
    """FSDP2 has public hooks for only one of its two reductions."""
    found: dict[int, Any] = {}
    for module in model.modules():
        if hasattr(module, "_get_fsdp_state"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            found |= {id(group): group for group in groups if group is not None}
    return list(found.values())


def _compress_shards(group: Any, *how: Any) -> None:
    mesh = group.mesh_info = copy.copy(group.mesh_info)
    if hasattr(mesh, "shard_process_group"):
        _connection_of(mesh.shard_process_group)
        if not hasattr(group, "_reduce_scatter_comm"):
            raise UnsupportedError("compress needs PyTorch 2.9 or later for FSDP2")
        group._reduce_scatter_comm = _ReduceScatter(*how)
    if hasattr(mesh, "replicate_process_group"):
        _connection_of(mesh.replicate_process_group)
        mesh.replicate_process_group = _Replicas(mesh.replicate_process_group, *how)


def _check(options: dict[str, Any]) -> None:
    """So that a mistake is raised here, and not in the middle of a backward pass."""
    if "reduce" in options:
        raise InvalidError("compress takes no reduce: the model decides that")
    with Store(**FIXED, mode="allreduce", rank=0, size=1, trace="", log="off") as kv:
        kv.allreduce("compress", torch.zeros(1, dtype=torch.float32, device="cpu"), **options)


def compress(model: torch.nn.Module, codec: str, **options: Any) -> None:
    """Compresses the gradients of a DistributedDataParallel or FSDP2 model, and nothing else.

    All ranks call it once, after wrapping the model and before the first step. The options are
    those of `Store.allreduce`. `pull_codec`, for the averages that come back, defaults to `codec`.
    """
    options = {"codec": codec, "pull_codec": codec, **options}
    _check(options)
    name = f"compressed {next(_models)}"
    wrappers = [one for one in model.modules() if isinstance(one, DistributedDataParallel)]
    groups = _parameter_groups(model)
    if not wrappers and not groups:
        raise InvalidError(
            f"compress takes a model in DistributedDataParallel or after fully_shard, and this "
            f"{type(model).__name__} is neither"
        )
    for index, wrapper in enumerate(wrappers):
        group = wrapper.process_group
        state = HookState(_connection_of(group), f"{name}.{index}", process_group=group, **options)
        wrapper.register_comm_hook(state, ddp_hook)
    advisor = Advisor("compress")
    for index, group in enumerate(groups):
        _compress_shards(group, f"{name}/{index}", options, advisor)
