"""An optimizer that wraps another, and passes for it with schedulers, scalers and checkpoints."""

from collections.abc import Callable
from typing import Any

import torch

from gradkv.errors import InvalidError

# In the first parameter group, as torch.distributed.checkpoint keeps nothing beside the groups.
_PROGRESS = "progress"


def _is_finite(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_finite, value))
    return not isinstance(value, torch.Tensor | float) or bool(
        torch.as_tensor(value).to_dense().isfinite().all()
    )


def _of_inner(name: str) -> Any:
    return property(
        lambda self: getattr(self.inner, name), lambda self, value: setattr(self.inner, name, value)
    )


class _Wrapper(torch.optim.Optimizer):
    # Makes GradScaler call step() even after an overflow, so that all ranks count the same steps.
    _step_supports_amp_scaling = True

    param_groups = _of_inner("param_groups")
    defaults = _of_inner("defaults")
    state = _of_inner("state")

    def __init__(self, inner: torch.optim.Optimizer) -> None:
        self.inner = inner
        self.__setstate__({})  # the base class's hooks, without the groups that its __init__ makes

    def _gradients(self) -> list[torch.Tensor]:
        return [p.grad for g in self.param_groups for p in g["params"] if p.grad is not None]

    def _is_probed(self) -> bool:
        """Whether this is the step by which torch.distributed.checkpoint has the state made."""
        if self.state or any(group.get("lr") != 0 for group in self.param_groups):
            return False
        gradients = self._gradients()
        return bool(gradients) and not any(gradient.any() for gradient in gradients)

    def _inner_step(self, closure: Callable[[], Any] | None) -> Any:
        """GradScaler leaves skipping and unscaling to an optimizer that it always calls."""
        if getattr(self, "found_inf", False):
            return None
        if (scale := getattr(self, "grad_scale", None)) is not None:
            for gradient in self._gradients():
                gradient.div_(scale.to(gradient.device))
        return self.inner.step() if closure is None else self.inner.step(closure)

    def _forget_spoilt_state(self) -> None:
        """One NaN among the moments would spoil every later step."""
        for parameter in [p for p, own in self.state.items() if not _is_finite([*own.values()])]:
            del self.state[parameter]

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner.zero_grad(set_to_none)

    def _progress(self) -> dict[str, Any]:
        raise NotImplementedError

    def _resume(self, progress: dict[str, Any]) -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        saved, progress = self.inner.state_dict(), self._progress()
        first, *others = saved["param_groups"]
        groups = [{**first, _PROGRESS: progress}, *others]
        saved = {**saved, "param_groups": groups, "local_steps": progress["local_steps"]}
        for after in self._optimizer_state_dict_post_hooks.values():
            saved = after(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            saved = before(self, saved) or saved
        first, *others = map(dict, saved["param_groups"])
        progress = first.pop(_PROGRESS, {})
        if "local_steps" in saved:
            progress = {**progress, "local_steps": saved.pop("local_steps")}
        self.inner.load_state_dict({**saved, "param_groups": [first, *others]})
        if progress:
            self._resume(progress)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> dict[str, Any]:
        raise InvalidError(
            f"{type(self).__name__} cannot be copied or pickled, as both would push the same keys: "
            "copy its state_dict()"
        )
