"""A model's tensors as keys, named as in its state_dict so that an export can be loaded back."""

from typing import Any

import torch

from gradkv import _ops
from gradkv._ops import Op
from gradkv.errors import InvalidError
from gradkv.store import Store
from gradkv.torch import _ranks

# Whatever the store's defaults are, such a key holds exactly what one rank pushed.
_VERBATIM: dict[str, Any] = {
    "optimizer": "none",
    "reduce": "max",
    "codec": "none",
    "pull_codec": "none",
}


class ModelKeys:
    def __init__(self, kv: Store, model: torch.nn.Module, prefix: str, sync_buffers: bool) -> None:
        model = getattr(model, "_orig_mod", model)  # torch.compile() wraps the model
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            raise InvalidError(
                "gradkv already exchanges the gradients: pass the model without "
                "DistributedDataParallel, or keep that and use gradkv.torch.ddp_hook"
            )
        _ranks.warn_if_alone(kv)
        self.kv = kv
        self.elastic = kv._given("on_loss").get("on_loss", "").lower() == "continue"
        self.model = model
        self.prefix = prefix
        self.names = {p: prefix + name for name, p in model.named_parameters()}
        saved = model.state_dict().keys()
        self._buffers = [name for name, _ in model.named_buffers() if name in saved]
        self._sync_buffers = sync_buffers
        kv.init(*self._named_buffers(), **_VERBATIM)

    def _named_buffers(self) -> tuple[list[str], list[torch.Tensor]]:
        """Looks them up each time, as a module may replace a buffer while it runs."""
        names = [self.prefix + name for name in self._buffers]
        return names, [self.model.get_buffer(name) for name in self._buffers]

    def name(self, parameter: torch.nn.Parameter) -> str:
        if parameter not in self.names:
            self.names = {p: self.prefix + name for name, p in self.model.named_parameters()}
        if parameter not in self.names:
            shape = tuple(parameter.shape)
            raise InvalidError(f"a parameter of shape {shape} is not one of the model's")
        return self.names[parameter]

    def share_untrained(self, optimizer: torch.optim.Optimizer) -> None:
        """Gives rank 0's values to the parameters that the optimizer leaves alone."""
        trained = {p for group in optimizer.param_groups for p in group["params"]}
        for parameter, name in self.names.items():
            if parameter in trained:
                continue
            if self.elastic:  # a newcomer has nobody to broadcast with
                self.kv.init(f"untrained/{name}", parameter, **_VERBATIM)
            else:
                self.kv.broadcast(name, parameter)

    def pull_buffers(self) -> None:
        if self._sync_buffers:
            self.kv.pull(*self._named_buffers())

    def buffer_ops(self) -> list[Op]:
        """Copies rank 0's buffers to the store and the other ranks, as DDP does."""
        if not self._sync_buffers:
            return []
        return [
            (_ops.PUSHPULL, name, buffer if self.kv.rank == 0 else None, buffer)
            for name, buffer in zip(*self._named_buffers(), strict=True)
        ]
