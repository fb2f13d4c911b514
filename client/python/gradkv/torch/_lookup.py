"""Pulling rows in the forward pass, and handing their gradients on when the backward pass ends."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradkv.errors import UnsupportedError
from gradkv.table import as_ids
from gradkv.torch import _learner
from gradkv.torch._learner import Learner


@dataclasses.dataclass
class Lookup:
    """Some rows of one table."""

    learner: Learner
    ids: torch.Tensor  # of int64, on the CPU, and nobody else's
    rows: torch.Tensor  # where they are pulled to
    padding_idx: int | None
    version: int | None = None  # at which they have been pulled before

    @classmethod
    def of(
        cls, learner: Learner, ids: torch.Tensor, padding_idx: int | None, device: torch.device
    ) -> "Lookup":
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            raise UnsupportedError(
                f"table '{learner.table.name}': a trace cannot hold a table's rows. Export the "
                "table, or use torch.compile"
            )
        own = torch.from_numpy(as_ids(ids, learner.table.name).copy())
        rows = torch.empty((*own.shape, learner.table.dim), dtype=torch.float32, device=device)
        return cls(learner, own, rows, padding_idx)


def _after_backward(then: Callable[[], None]) -> None:
    """Calls it when the outermost backward pass has ended, and never if one raises.

    Reentrant checkpointing runs a pass of its own within a node of the outer one.
    """

    def at_the_end() -> None:
        outer = torch._C._current_autograd_node()
        if outer is None:
            then()
            return

        def after_the_node(*_: Any) -> None:
            hook.remove()
            _after_backward(then)

        hook = outer.register_hook(after_the_node)

    torch.autograd.Variable._execution_engine.queue_callback(at_the_end)


def _hand_over(gradients: list[tuple[Learner, torch.Tensor, torch.Tensor]]) -> None:
    for learner, ids, gradient in gradients:
        learner.add(ids, gradient)
    # This comes after the pass's other lookups have handed over theirs.
    used = [learner for learner, _, _ in gradients]
    _after_backward(functools.partial(_learner.push_after_backward, used))


class _Pull(torch.autograd.Function):
    """`anchor` needs a gradient, so that autograd comes here though no weight is a tensor."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, lookups: Sequence[Lookup]) -> Any:
        tables = [each.learner.table for each in lookups]
        ids, rows = [each.ids for each in lookups], [each.rows for each in lookups]
        versions = [each.version for each in lookups]
        tables[0]._kv.pull_rows(tables, ids, rows, changed_since=versions)
        for each in lookups:
            if each.padding_idx is not None:
                each.rows[each.ids == each.padding_idx] = 0
        ctx.sources = [(each.learner, each.ids, each.padding_idx) for each in lookups]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(each.rows for each in lookups if each.learner.frozen))
        return tuple(rows)

    @staticmethod
    def backward(ctx: Any, *of_rows: torch.Tensor | None) -> Any:
        gradients = []
        for (learner, ids, padding_idx), of_these in zip(ctx.sources, of_rows, strict=True):
            if of_these is None or learner.frozen:
                continue
            learner.check_trainable()
            flat = ids.reshape(-1)
            kept = (flat != padding_idx) if padding_idx is not None else slice(None)
            # A copy, since autograd may go on to add to this gradient in place.
            gradient = of_these.detach().reshape(-1, learner.table.dim)[kept].clone()
            gradients.append((learner, flat[kept], gradient))
        if gradients:
            _after_backward(functools.partial(_hand_over, gradients))
        return None, None


def pull(lookups: Sequence[Lookup]) -> Sequence[torch.Tensor]:
    """The rows of each, by one request."""
    if not lookups:
        return ()
    anchor = torch.empty(0, requires_grad=not all(each.learner.frozen for each in lookups))
    rows: Sequence[torch.Tensor] = _Pull.apply(anchor, lookups)  # type: ignore[no-untyped-call]
    return rows
