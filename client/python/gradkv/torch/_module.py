"""What the embedding modules share: nn.Module's controls, for weights that are not parameters."""

import functools
import logging
import threading
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch

from gradkv.errors import InvalidError, MismatchError
from gradkv.store import Store
from gradkv.torch import _lookup, _table_optimizer
from gradkv.torch._learner import Learner
from gradkv.torch._lookup import Lookup
from gradkv.torch._table_optimizer import TableOptimizer

_log = logging.getLogger("gradkv")


def _declare(
    kv: Store, name: str, auto_step: bool, *, dim: int, freeze: bool, share: bool, **options: Any
) -> Learner:
    others = [] if freeze else kv._learners.get(name, [])
    shared = others[-1] if others and share else None
    if others and not share:
        _log.warning(
            "another module already trains table '%s', and this one has the same rows: give it "
            "another name to keep them apart, or share=True if that is meant",
            name,
        )
    if shared and shared.auto_step != auto_step:
        raise MismatchError(f"table '{name}': modules that share it need the same auto_step")
    # Unless their seeds differ, two tables start with the same row for an id.
    seed = zlib.crc32(name.encode())
    options = {"optimizer": "sgd", "seed": seed, **kv._given("optimizer", "seed"), **options}
    table = kv.table(name) if kv.rank < 0 else kv.table(name, dim, **options)
    return shared or Learner(table, kv.stat(name), auto_step)


def _autocasts_to_float16(device: torch.device) -> bool:
    if not torch._C._is_any_autocast_enabled():
        return False
    nothing = torch.empty(0, 0, dtype=torch.float32, device=device)
    return (nothing @ nothing).dtype == torch.float16


class _TableModule(torch.nn.Module):
    def __init__(self, kv: Store, tables: Mapping[str, dict[str, Any]], auto_step: bool) -> None:
        """`tables` has the options of each, with `dim`, `freeze` and `share`."""
        super().__init__()
        self._learners = [_declare(kv, name, auto_step, **own) for name, own in tables.items()]
        self._dtype = torch.float32
        self._has_warned = False
        # Only now, so that a module that could not be made holds on to no table.
        for learner, own in zip(self._learners, tables.values(), strict=True):
            if not own["freeze"] and kv.rank >= 0:
                learner.thaw()

    def _pull(self, lookups: Sequence[Lookup]) -> Sequence[torch.Tensor]:
        """For a forward pass. One that checkpointing repeats may run on a thread of autograd's."""
        if lookups and torch.is_grad_enabled() and torch._C._current_autograd_node() is None:
            for learner in self._learners:
                learner.thread = threading.current_thread()
            if self.auto_step and _autocasts_to_float16(lookups[0].rows.device):
                self._warn_of_loss_scaler()
        return _lookup.pull(lookups)

    def _warn_of_loss_scaler(self) -> None:
        """A scaler cannot be seen from here, but float16 seldom goes without one."""
        if not (self._has_warned or self.freeze):
            self._has_warned = True
            _log.warning(
                "table '%s' steps after each backward pass, and so would take a loss scaler's "
                "gradients as they are: with a scaler, make the module with auto_step=False",
                self._learners[0].table.name,
            )

    @functools.cached_property
    def optimizer(self) -> TableOptimizer:
        """A torch.optim.Optimizer for the module's tables, to give to a scheduler or a scaler."""
        return TableOptimizer(self._learners)

    @property
    def auto_step(self) -> bool:
        """Whether each backward pass ends with a round."""
        return self._learners[0].auto_step

    @auto_step.setter
    def auto_step(self, auto_step: bool) -> None:
        for learner in self._learners:
            learner.auto_step = auto_step

    @property
    def freeze(self) -> bool:
        """Whether no table is trained. To set it is the opposite of `requires_grad_`."""
        return all(learner.frozen for learner in self._learners)

    @freeze.setter
    def freeze(self, freeze: bool) -> None:
        self.requires_grad_(not freeze)

    def step(self, *, weight: float | None = None, scale: float = 1) -> None:
        """With `auto_step=False`: pushes the gradients since the last step, as one round.

        A rank that has none still takes part. `weight` is its sample count, and `scale` what the
        loss was multiplied by.
        """
        if self.auto_step:
            raise InvalidError(
                f"table '{self._learners[0].table.name}' steps after each backward pass: to call "
                "step(), make the module with auto_step=False"
            )
        _table_optimizer.step(self._learners, weight, None if scale == 1 else scale)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forgets the gradients since the last step."""
        super().zero_grad(set_to_none)
        for learner in self._learners:
            learner.drop()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Has the tables trained, or frozen. All ranks must do alike."""
        for learner in self._learners:
            if requires_grad:
                learner.thaw()
            else:
                learner.frozen = True
        return super().requires_grad_(requires_grad)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """All of to(), half() and the like come here. The rows stay float32 in the table."""
        self._dtype = fn(torch.empty(0, dtype=self._dtype)).dtype
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Completes a copy. A table may be larger than any worker, so it is not copied along."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if not all(learner.frozen or learner.is_registered() for learner in self._learners):
            _log.warning(
                "a copy of %s reads the rows that the original goes on training: they are not "
                "copied or averaged",
                self,
            )

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                f"{type(self).__name__} has no weight, since its rows are in a table: read and "
                "write them with the table's pull and set"
            )
        return super().__getattr__(name)
