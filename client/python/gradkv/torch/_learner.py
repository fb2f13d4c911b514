"""A table that modules train: its gradient until the next round, and that round's push."""

import threading
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch

from gradkv import _ops
from gradkv._ops import Op
from gradkv.errors import InvalidError
from gradkv.info import KeyInfo
from gradkv.store import Store
from gradkv.table import Table
from gradkv.torch import _groups

# Held while gradients are added or taken, since threads may run backward passes at once.
_gradients = threading.Lock()


def _scheduled(options: dict[str, Any]) -> dict[str, float]:
    options = _ops.expand(options)
    return {name: float(options[name]) for name in _groups.NUMBERS if name in options}


class Learner:
    """Stands where an nn.Embedding has its weight.

    Only those that the store lists in `_learners` may get gradients.
    """

    def __init__(self, table: Table, stat: KeyInfo, auto_step: bool) -> None:
        self.table = table
        self.auto_step = auto_step
        self.is_sync = stat.options.get("consistency", "sync") == "sync"
        self.frozen = True
        self.is_copy = False
        self.rounds = 0
        self.thread = threading.current_thread()  # that trains it
        self._stat = stat

        # `rows.grad` is the gradient of the rows `_ids`, so that what PyTorch does to the gradients
        # of an optimizer's parameters, such as unscaling and clipping, is done to it.
        self.rows = torch.nn.Parameter(torch.empty(0, table.dim, dtype=torch.float32, device="cpu"))
        self._ids = torch.empty(0, dtype=torch.int64, device="cpu")

        group = _groups.for_torch(_scheduled(stat.declared_options), {})
        self.group = {"params": [self.rows], "name": table.name, **group}
        self.is_scheduled = False  # until then `Table.configure` has the only say
        self._configured, self._restores = _scheduled(stat.options), table._kv._restores

    def __deepcopy__(self, memo: dict[int, Any]) -> "Learner":
        copy = Learner(self.table, self._stat, self.auto_step)
        copy.frozen, copy.is_copy = self.frozen, True
        return copy

    # ---- Who trains the table

    def is_registered(self) -> bool:
        return self in self.table._kv._learners.get(self.table.name, ())

    def thaw(self) -> None:
        kv = self.table._kv
        if kv.rank < 0:
            raise InvalidError(f"table '{self.table.name}': role=observer cannot train it")
        if not self.is_registered():
            if self.is_copy and self.table.name in kv._learners:
                raise InvalidError(
                    f"table '{self.table.name}' is already trained by the original of this copy: "
                    "make a new module, with a table of its own or with share=True"
                )
            kv._learners.setdefault(self.table.name, []).append(self)
        self.frozen = False

    def check_trainable(self) -> None:
        if not self.is_registered():
            raise InvalidError(
                f"table '{self.table.name}' cannot be trained through this module, which is a copy "
                "or has outlived its table: call it under torch.no_grad() or set its `freeze`, or "
                "make a new module with a table of its own"
            )

    # ---- The gradient

    def has_gradient(self) -> bool:
        return self.rows.grad is not None

    def add(self, ids: torch.Tensor, gradient: torch.Tensor) -> None:
        """Takes both over. `ids` are on the CPU."""
        with _gradients:
            if self.rows.grad is not None:
                ids, gradient = torch.cat([self._ids, ids]), torch.cat([self.rows.grad, gradient])
            if not self.auto_step:  # for a norm, which needs each row once
                ids, positions = torch.unique(ids, return_inverse=True)
                merged = gradient.new_zeros(len(ids), self.table.dim)
                gradient = merged.index_add_(0, positions.to(gradient.device), gradient)
            self._ids, self.rows.grad = ids, None
            self.rows.data = gradient.new_zeros(()).expand_as(gradient)
            self.rows.grad = gradient

    def drop(self) -> None:
        self.rows.grad = None

    # ---- The round

    def configure_ops(self) -> list[Op]:
        """Passes on what has changed in the parameter group."""
        if not self.is_scheduled:
            return []
        if self._restores != self.table._kv._restores:  # a restore rewinds hyperparameters too
            self._restores, self._configured = self.table._kv._restores, {}
        wanted = _scheduled(self.group)
        changes = {n: v for n, v in wanted.items() if self._configured.get(n) != v}
        ops = [(_ops.CONFIGURE, self.table.name, None, None, _ops.spell(changes))]
        return ops if changes else []

    def push_op(self, flags: int, weight: float | None, scale: Any) -> Op:
        """Uses the gradient up."""
        with _gradients:
            ids, gradient, self.rows.grad = self._ids, self.rows.grad, None
        if gradient is None:
            return self.table._op(_ops.PUSH_ROWS, (), flags=flags, weight=weight)
        if scale is not None:
            gradient = gradient / torch.as_tensor(scale).to(gradient.device)
        flags &= ~_ops.UNUSED
        return self.table._op(_ops.PUSH_ROWS, ids, gradient, flags=flags, weight=weight)

    def note_round(self) -> None:
        self.rounds += 1
        if self.is_scheduled:
            self._configured = _scheduled(self.group)


def push(
    learners: Iterable[Learner],
    *,
    counts: bool,
    weight: float | None = None,
    scale: Any = None,
    skip: bool = False,
) -> None:
    """Takes part in a round of each table, with one request.

    With `counts`, this rank counts in the mean even of a table for which it has no gradient.
    """
    learners = list(learners)
    if not learners:
        return
    flags = _ops.push_flags(weight, skip) | _ops.DETACH | (_ops.UNUSED if counts else 0)
    pushes = [learner.push_op(flags, weight, scale) for learner in learners]
    changes = [op for learner in learners for op in learner.configure_ops()]
    learners[0].table._kv._run(changes + pushes, True)
    for learner in learners:
        learner.note_round()


def _automatic(kv: Store, threads: Container[threading.Thread]) -> list[Learner]:
    """Those that these threads train in their backward passes."""
    learners = (each for of_table in list(kv._learners.values()) for each in of_table)
    return [each for each in learners if each.auto_step and each.thread in threads]


def _in_step(learners: Iterable[Learner]) -> list[Learner]:
    """Those that have their rounds together, since one rank cannot know which another has used."""
    return [each for each in learners if each.is_sync and not each.frozen]


def push_after_backward(used: Sequence[Learner]) -> None:
    """One round of these, and of the other tables of their thread."""
    beside = _automatic(used[0].table._kv, {each.thread for each in used})
    reached = [each for each in (*used, *beside) if each.auto_step and each.has_gradient()]
    together = _in_step(beside) if any(each.is_sync for each in reached) else []
    push(dict.fromkeys(reached + together), counts=True)


def refuse_loss_scaler(kv: Store) -> None:
    """For an optimizer that a scaler steps: a table has then taken gradients that were scaled."""
    for each in _automatic(kv, [threading.current_thread()]):
        if each.rounds and not each.frozen:
            raise InvalidError(
                f"table '{each.table.name}' steps after each backward pass, which cannot know a "
                "loss scaler's scale: make the module with auto_step=False"
            )


class Pace:
    """Sees to it that the tables have a round in each step of an optimizer."""

    def __init__(self, kv: Store) -> None:
        self._kv = kv
        self._seen = self._rounds()

    def _rounds(self) -> dict[Learner, int]:
        learners = _in_step(_automatic(self._kv, [threading.current_thread()]))
        return {each: each.rounds for each in learners}

    def keep_up(self) -> None:
        """Takes part in the other ranks' round, if no backward pass has since the last call."""
        rounds = self._rounds()
        if all(count == self._seen.get(each, 0) for each, count in rounds.items()):
            push(rounds, counts=True)
        self._seen.update(self._rounds())
