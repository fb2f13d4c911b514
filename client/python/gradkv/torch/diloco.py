"""DiLoCo: many local steps, then one outer step in gradkv (Douillard et al., 2023)."""

from collections.abc import Callable
from typing import Any

import torch

from gradkv import _ops
from gradkv._ops import Op
from gradkv.errors import InvalidError
from gradkv.store import Store
from gradkv.torch import _codecs
from gradkv.torch._model import ModelKeys


class DiLoCo(torch.optim.Optimizer):
    """Wraps an optimizer, and joins the ranks' work after every `every` of its steps.

    How far a rank's parameters have moved since the last time is its gradient for the outer
    optimizer: SGD with Nesterov momentum, or what the options of `Store.init` say. Give `codec` and
    `pull_codec` to compress both ways. `prefix` and `sync_buffers` are those of `Optimizer`.

    Under on_loss="continue", workers may die or leave at any time, and newcomers join after each
    regular outer step, which may change the store's `rank` and `size`.

    Its parameter groups and state are the inner optimizer's, so a scheduler may drive either.
    """

    skipped: list[int]
    """The ranks whose parameters were not finite in the last outer step, which all then undid."""

    # Makes GradScaler call step() even after an overflow, so that all ranks count the same steps.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        kv: Store,
        model: torch.nn.Module,
        inner_optimizer: torch.optim.Optimizer,
        *,
        every: int = 100,
        lr: float = 0.7,
        momentum: float = 0.9,
        prefix: str = "",
        sync_buffers: bool = True,
        **options: Any,
    ) -> None:
        if every < 1:
            raise InvalidError(f"every={every}: must be at least 1")
        self.inner = inner_optimizer
        self.every = every
        self.local_steps = 0  # since the last outer step
        self.skipped = []
        self._kv = kv
        self._keys = ModelKeys(kv, model, prefix, sync_buffers)
        self._options = {"optimizer": "sgd", "lr": lr, **options}
        if self._options["optimizer"] == "sgd":
            self._options = {"momentum": momentum, "nesterov": momentum > 0, **self._options}
        self._anchors: dict[torch.nn.Parameter, torch.Tensor] = {}  # the last values all agreed on
        for group in self.inner.param_groups:
            self._declare(group["params"])
        self._keys.share_untrained()
        self.__setstate__({})  # the base class's hooks, without the groups that its __init__ makes

    def _declare(self, parameters: list[torch.nn.Parameter]) -> None:
        self._keys.claim(parameters)
        # In f32, as the small difference of two rounded values would be mostly rounding.
        anchors = [
            p.detach().to(
                "cpu",
                torch.promote_types(p.dtype, torch.float32),
                copy=True,
                memory_format=torch.contiguous_format,
            )
            for p in parameters
        ]
        self._kv.init([self._keys.name(p) for p in parameters], anchors, **self._options)
        codecs = self._kv._given(*_codecs.DIRECTIONS) | _ops.expand(self._options)
        for dtype in {anchor.dtype for anchor in anchors}:
            _codecs.warn_if_unused("DiLoCo", codecs, dtype)
        self._anchors.update(zip(parameters, anchors, strict=True))
        self._adopt(parameters)

    @torch.no_grad()
    def _adopt(self, parameters: list[torch.nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.copy_(self._anchors[parameter])

    def _unscale(self) -> None:
        """GradScaler leaves this to an optimizer that it always calls."""
        if (scale := getattr(self, "grad_scale", None)) is not None:
            for parameter in self._anchors:
                if parameter.grad is not None:
                    parameter.grad.div_(scale.to(parameter.device))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A step of the inner optimizer, followed by `sync` if that is due."""
        loss = None
        if not getattr(self, "found_inf", False):
            self._unscale()
            loss = self.inner.step() if closure is None else self.inner.step(closure)
        self.local_steps += 1
        if self.local_steps >= self.every:
            self.sync()
            if self._keys.elastic:
                self._kv.regroup()
        return loss

    @torch.no_grad()
    def sync(self) -> None:
        """An outer step, after which all ranks have the same model. Call it when training ends.

        Ranks count in proportion to their local steps since the last one.
        """
        self._keys.refresh()
        ops: list[Op] = []
        for parameter, anchor in self._anchors.items():
            moved = anchor.to(parameter.dtype).to(anchor.dtype) - parameter.cpu()
            name = self._keys.name(parameter)
            ops.append((_ops.PUSHPULL, name, moved, anchor, None, _ops.WEIGHTED, self.local_steps))
        self.skipped = self._kv._run(ops + self._keys.buffer_ops(), wait=False).skipped
        self._keys.take_buffers()
        self._adopt(list(self._anchors))
        self.local_steps = 0

    def drain(self) -> None:
        """In place of the last `sync`, when ranks have different numbers of batches.

        Lets the others go on without this rank, and when all have called it, reads the result.
        """
        self.sync()
        self._kv.drain()
        self.pull()

    def pull(self) -> None:
        """Goes back to the job's parameters and buffers, as is needed after `Store.restore`."""
        self._kv.pull([self._keys.name(p) for p in self._anchors], list(self._anchors.values()))
        self._adopt(list(self._anchors))
        self._keys.pull_untrained()
        self.local_steps = 0

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.inner.param_groups

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self.inner.defaults

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.inner.state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch.optim. Every rank has to call it, as it declares the group's keys."""
        self.inner.add_param_group(param_group)
        self._declare(self.inner.param_groups[-1]["params"])

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return {**self.inner.state_dict(), "local_steps": self.local_steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        inner = dict(state_dict)
        self.local_steps = inner.pop("local_steps", 0)
        self.inner.load_state_dict(inner)
