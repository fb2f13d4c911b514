"""The face that an embedding module shows to schedulers and loss scalers."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradkv.errors import InvalidError
from gradkv.torch import _learner
from gradkv.torch._learner import Learner


def step(learners: Sequence[Learner], weight: float | None, scale: Any, skip: bool = False) -> None:
    """A rank with no gradient at all has had no batch, and so does not count in the means."""
    counts = any(learner.has_gradient() for learner in learners)
    _learner.push(learners, counts=counts, weight=weight, scale=scale, skip=skip)


class TableOptimizer(torch.optim.Optimizer):
    """The `optimizer` of an embedding module, which makes it. Its state is in the job.

    It has a parameter group for each table, with the table's `name` and hyperparameters. A change
    to one holds from this rank's next round. The group's one parameter has no values, but its
    `grad` is the gradient of the rows that this rank has used since the last step.
    """

    # Makes GradScaler call step() even after an overflow, which the other ranks wait for.
    _step_supports_amp_scaling = True
    # Or a scheduler would warn that it was stepped first, where the backward pass makes the step.
    _opt_called = True

    def __init__(self, learners: Sequence[Learner]) -> None:
        self._learners = learners
        self._pace = _learner.Pace(learners[0].table._kv)
        super().__init__([learner.group for learner in learners], {})
        # Schedulers look here for what kind of momentum there is to cycle.
        first = learners[0].group
        self.defaults = {
            name: value
            for name, value in first.items()
            if name not in ("params", "name") and all(name in each.group for each in learners)
        }
        for learner in learners:
            learner.is_scheduled = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not any(param_group is learner.group for learner in self._learners):
            raise InvalidError(
                "an embedding module's optimizer has only its tables: give other parameters an "
                "optimizer of their own"
            )
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None, *, weight: float | None = None) -> Any:
        """With `auto_step=False` it is the module's `step`.

        Otherwise the backward pass has made the round. If none has reached a table since the last
        call, this takes part in the other ranks' round.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        first = self._learners[0]
        if not first.auto_step:
            scale, overflowed = getattr(self, "grad_scale", None), getattr(self, "found_inf", False)
            step(self._learners, weight, scale, bool(overflowed))
        elif weight is not None or hasattr(self, "found_inf"):
            raise InvalidError(
                f"table '{first.table.name}' steps after each backward pass: for a weight or a "
                "loss scaler, make the module with auto_step=False"
            )
        else:
            self._pace.keep_up()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for learner in self._learners:
            learner.drop()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["state"]:
            raise InvalidError(
                "a table's optimizer state is in the job: load it with table.set(ids, rows, "
                'array="state_0"), and pass only the parameter groups here'
            )
        super().load_state_dict(state_dict)
        for learner, loaded in zip(self._learners, self.param_groups, strict=True):
            learner.group.update(loaded, name=learner.table.name)
        self.param_groups = [learner.group for learner in self._learners]

    def __deepcopy__(self, memo: dict[int, Any]) -> "TableOptimizer":
        return TableOptimizer(copy.deepcopy(self._learners, memo))
