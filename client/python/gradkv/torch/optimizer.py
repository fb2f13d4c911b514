"""A torch.optim.Optimizer whose update runs in gradkv."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch

from gradkv import _ops, info
from gradkv._ops import Op
from gradkv.errors import NotFoundError
from gradkv.store import Store
from gradkv.torch import _codecs
from gradkv.torch._model import ModelKeys

_KEY_OPTIONS = frozenset(option.name for option in info.options() if option.of_key)

# What a scheduler may change between steps.
_SCHEDULED = (
    *("lr", "momentum", "dampening", "weight_decay", "beta1", "beta2", "eps"),
    *("lr_decay", "alpha", "l1", "l2", "beta"),
)

# Those of them that Store.stat leaves out while they are 0.
_OFF_BY_DEFAULT = {
    "sgd": ("momentum", "dampening", "weight_decay"),
    "rmsprop": ("momentum", "weight_decay"),
    "adagrad": ("lr_decay", "weight_decay"),
    "adam": ("weight_decay",),
}


def _scheduled(group: dict[str, Any]) -> dict[str, float]:
    options = _ops.expand(group)
    return {name: float(options[name]) for name in _SCHEDULED if name in options}


class Optimizer(torch.optim.Optimizer):
    """Each `step` pushes the gradients and pulls the updated parameters, as one batch.

    Making it gives the model rank 0's parameters and buffers, or those of the job that it resumes.
    `params` is what torch.optim takes, parameter groups included, and defaults to all that need a
    gradient. The options are those of `Store.init`, and a group may have its own. Keys are named
    `prefix` and the name in the state_dict. With `sync_buffers`, each step also copies rank 0's
    buffers to the others.

    The optimizer's state is in the job, so `state_dict` has only the parameter groups.
    """

    skipped: list[int]
    """The ranks whose gradients were not finite in the last step, which then changed nothing."""

    # Makes GradScaler call step() even after an overflow, which the other ranks wait for.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        kv: Store,
        model: torch.nn.Module,
        params: Iterable[Any] | None = None,
        *,
        prefix: str = "",
        sync_buffers: bool = True,
        **options: Any,
    ) -> None:
        self.skipped = []
        self._kv = kv
        self._keys = ModelKeys(kv, model, prefix, sync_buffers)
        self._options = {"optimizer": "sgd", **kv._given("optimizer"), **_ops.expand(options)}
        self._configured: list[dict[str, float]] = []  # for each group
        if params is None:
            params = [p for p in model.parameters() if p.requires_grad]
        super().__init__(params, {})
        self.defaults.update(
            (name, value)
            for name, value in self.param_groups[0].items()
            if name in (*_SCHEDULED, "betas")
        )
        self._keys.share_untrained()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch.optim. Every rank has to call it, as it declares the group's keys."""
        own = {n: v for n, v in _ops.expand(param_group).items() if n in _KEY_OPTIONS}
        options = {**self._options, **own}
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        self._keys.claim(group["params"])
        names = [self._keys.name(p) for p in group["params"]]
        self._declare(group["params"], options)

        # Schedulers expect every hyperparameter in the group, under PyTorch's name.
        stored = _scheduled(self._kv.stat(names[0]).options) if names else {}
        stored = dict.fromkeys(_OFF_BY_DEFAULT.get(options["optimizer"], ()), 0.0) | stored
        group.update(stored | options)
        if "beta1" in group and "beta2" in group:
            group["betas"] = group.pop("beta1"), group.pop("beta2")
        self._configured.append(stored)

    def _declare(self, parameters: list[torch.nn.Parameter], options: dict[str, Any]) -> None:
        codecs = self._kv._given(*_codecs.DIRECTIONS) | options
        for dtype in dict.fromkeys(p.dtype for p in parameters):
            alike = [p for p in parameters if p.dtype == dtype]
            names = [self._keys.name(p) for p in alike]
            casts = _codecs.own_casts(codecs, dtype)
            if casts and self._kv.resumed:  # a key that was declared with the other cast keeps it
                with contextlib.suppress(NotFoundError):
                    stored = self._kv.stat(names[0]).options
                    casts = {way: own for way, own in casts.items() if stored.get(way) == own}
            self._kv.init(names, alike, **{**options, **casts})
            _codecs.warn_if_unused("Optimizer", codecs, dtype)

    def _gradient(self, parameter: torch.nn.Parameter) -> torch.Tensor | None:
        gradient = parameter.grad
        if gradient is None:
            return None
        if gradient.is_sparse:
            gradient = gradient.to_dense()
        scale = getattr(self, "grad_scale", None)
        return gradient if scale is None else gradient / scale.to(gradient.device)

    def step(self, closure: Callable[[], Any] | None = None, *, weight: float | None = None) -> Any:
        """Takes part in one round. `weight` is this rank's sample count, if batches differ.

        A parameter is updated with the mean over the ranks that have a gradient for it, and is left
        alone if none has.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        flags = _ops.push_flags(weight, bool(getattr(self, "found_inf", False)))
        self._keys.refresh()
        ops: list[Op] = []
        for group, configured in zip(self.param_groups, self._configured, strict=True):
            names = [self._keys.name(p) for p in group["params"]]
            changes = {n: v for n, v in _scheduled(group).items() if configured.get(n) != v}
            if changes:
                self._kv.configure(names, **changes)
                configured.update(changes)
            ops += [
                (_ops.PUSHPULL, name, self._gradient(p), p, None, flags, weight or 0)
                for name, p in zip(names, group["params"], strict=True)
            ]
        self.skipped = self._kv._run(ops + self._keys.buffer_ops(), wait=False).skipped
        self._keys.take_buffers()
        return loss

    def drain(self) -> None:
        """For the end of an epoch in which ranks have different numbers of batches.

        Lets the others step on without this rank, and when all have called it, reads the result.
        """
        self._kv.drain()
        self.pull()

    def pull(self) -> None:
        """Reads the job's parameters and buffers, as is needed after `Store.restore`."""
        parameters = [p for group in self.param_groups for p in group["params"]]
        self._kv.pull([self._keys.name(p) for p in parameters], parameters)
        self._keys.pull_untrained()
        for configured in self._configured:  # a restore rewinds the hyperparameters too
            configured.clear()
