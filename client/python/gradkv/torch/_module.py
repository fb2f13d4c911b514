"""What the embedding modules share: nn.Module's controls, for weights that are not parameters."""

import functools
import logging
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch

from gradkv.errors import InvalidError, MismatchError
from gradkv.store import Store
from gradkv.torch import _learner, _table_optimizer
from gradkv.torch._learner import Learner
from gradkv.torch._table_optimizer import TableOptimizer

_log = logging.getLogger("gradkv")


def _declare(
    kv: Store, name: str, auto_step: bool, *, dim: int, freeze: bool, share: bool, **options: Any
) -> Learner:
    shared = kv._learners.get(name) if share and not freeze else None
    if not freeze and not share:
        _learner.refuse_if_trained(kv, name)
    if shared and shared.auto_step != auto_step:
        raise MismatchError(f"table '{name}': modules that share it need the same auto_step")
    # Unless their seeds differ, two tables start with the same row for an id.
    seed = zlib.crc32(name.encode())
    options = {"optimizer": "sgd", "seed": seed, **kv._given("optimizer", "seed"), **options}
    table = kv.table(name) if kv.rank < 0 else kv.table(name, dim, **options)
    return shared or Learner(table, kv.stat(name), auto_step)


class _TableModule(torch.nn.Module):
    def __init__(self, kv: Store, tables: Mapping[str, dict[str, Any]], auto_step: bool) -> None:
        """`tables` has the options of each, with `dim`, `freeze` and `share`."""
        super().__init__()
        self._learners = [_declare(kv, name, auto_step, **own) for name, own in tables.items()]
        self._dtype = torch.float32
        # Only now, so that a module that could not be made holds on to no table.
        for learner, own in zip(self._learners, tables.values(), strict=True):
            if not own["freeze"] and kv.rank >= 0:
                learner.thaw()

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
