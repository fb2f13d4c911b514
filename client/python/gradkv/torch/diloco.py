"""DiLoCo: many local steps, then one outer step in gradkv (Douillard et al., 2023)."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

import torch

from gradkv import _ops
from gradkv.errors import InvalidError
from gradkv.store import Store
from gradkv.torch import _codecs, _learner
from gradkv.torch._fragment import Fragment, Weight
from gradkv.torch._inner import _Wrapper
from gradkv.torch._model import ModelKeys
from gradkv.torch._tally import Tally

_log = logging.getLogger("gradkv")

_EVERY = 100
_MOST_FAILURES = 10  # outer steps in a row that one rank may undo


def _check_schedule(every: int, fragments: int, overlap: int, every_seconds: float | None) -> None:
    counts = {"every": (every, 1), "fragments": (fragments, 1), "overlap": (overlap, 0)}
    for name, (value, least) in counts.items():
        if value < least:
            raise InvalidError(f"{name}={value}: must be at least {least}")
    if every_seconds is None:
        if overlap >= every:
            raise InvalidError(f"overlap={overlap}: must be less than every={every}")
    elif not 0 < every_seconds < math.inf:
        raise InvalidError(f"every_seconds={every_seconds}: must be above 0, and finite")
    elif every != _EVERY:
        raise InvalidError(f"every={every} and every_seconds={every_seconds}: give only one")


class DiLoCo(_Wrapper):
    """Wraps an optimizer, and joins the ranks' work after every `every` of its steps.

    How far a rank's parameters have moved since the last time is its gradient for the outer
    optimizer: SGD with Nesterov momentum, or what the options of `Store.init` say. Give `codec` and
    `pull_codec` to compress both ways. `prefix` and `sync_buffers` are those of `Optimizer`.

    The parameters may be exchanged as several `fragments` in turn, and each exchange may `overlap`
    that many inner steps. With `every_seconds` in place of `every`, each rank takes as many inner
    steps as it can. Ranks count in proportion to their steps.

    Under on_loss="continue", workers may die or leave at any time, and newcomers join after each
    regular outer step, which may change the store's `rank` and `size`.

    Its parameter groups and state are the inner optimizer's, so a scheduler may drive either.
    """

    skipped: list[int]
    """The ranks whose parameters were not finite in the last outer step, which all then undid."""

    def __init__(
        self,
        kv: Store,
        model: torch.nn.Module,
        inner_optimizer: torch.optim.Optimizer,
        *,
        every: int = _EVERY,
        lr: float = 0.7,
        momentum: float = 0.9,
        prefix: str = "",
        sync_buffers: bool = True,
        fragments: int = 1,
        overlap: int = 0,
        every_seconds: float | None = None,
        **options: Any,
    ) -> None:
        _check_schedule(every, fragments, overlap, every_seconds)
        super().__init__(inner_optimizer)
        self.every, self.overlap, self.every_seconds = every, overlap, every_seconds
        self.skipped = []
        self._kv = kv
        self._keys = ModelKeys(kv, model, prefix, sync_buffers)
        self._options = {"optimizer": "sgd", "lr": lr, **options}
        if str(self._options["optimizer"]).lower() == "sgd":
            self._options = {"momentum": momentum, "nesterov": momentum > 0, **self._options}
        self._fragments = [Fragment(kv, self._keys) for _ in range(fragments)]
        self._weights: dict[torch.Tensor, Weight] = {}
        self._declare_new()
        self._keys.share_untrained()
        self._tally = Tally(kv, self._fragments[-1].weights[0].key)
        self._must_greet = self._must_rewind = self._tally.is_newcomer
        self._has_stepped = False
        self._failures = 0
        self._begin_outer_step()

    @property
    def outer_step(self) -> int:
        """How many outer steps the job has taken: the same on all ranks, newcomers too.

        When it changes no exchange is under way, so all ranks may then checkpoint or stop.
        """
        return self._tally.outer_step

    # ---- The parameters

    def _declare_new(self) -> None:
        """Also finds the groups that were added to the inner optimizer itself."""
        for group in self.param_groups:
            if new := [p for p in group["params"] if p not in self._weights]:
                self._declare(new)

    def _declare(self, parameters: list[torch.nn.Parameter]) -> None:
        with self._keys.claim(parameters):
            weights = [Weight(p, self._keys.name(p)) for p in parameters]
            self._kv.init([w.key for w in weights], [w.anchor for w in weights], **self._options)
        codecs = self._kv._given(*_codecs.DIRECTIONS) | _ops.expand(self._options)
        for dtype in {weight.anchor.dtype for weight in weights}:
            _codecs.warn_if_unused("DiLoCo", codecs, dtype)
        for weight in sorted(weights, key=lambda weight: -weight.anchor.numel()):
            min(reversed(self._fragments), key=Fragment.size).weights.append(weight)
            self._weights[weight.parameter] = weight
            weight.adopt()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch.optim. Every rank has to call it, as it declares the group's keys."""
        self.inner.add_param_group(param_group)
        self._declare_new()

    def _rewind(self) -> None:
        for fragment in self._fragments:
            fragment.rewind()
        self._keys.pull_untrained()

    def _catch_up(self) -> None:
        """With what the user has done since the last call, and with those that a regroup let in."""
        self._declare_new()
        if self._must_rewind:  # what a newcomer's program loads is older than the job
            self._rewind()
        self._must_rewind = self._tally.is_newcomer = False
        for fragment in self._fragments:
            fragment.store_loaded()
        self._greet()

    def _greet(self) -> None:
        """After a regroup, a newcomer drains from its first step until the members' next.

        So whatever they do in between, such as a checkpoint, goes on without it.
        """
        if self._must_greet:
            self._kv.drain()
            self._must_greet = False
            self._since = time.monotonic()

    def _refuse_ddp(self) -> None:
        """One over other ranks than the store's is an island that trains as one."""
        ddp = self._keys.later_ddp() if self._kv.size > 1 else None
        if ddp and ddp.require_backward_grad_sync and ddp.process_group.size() == self._kv.size:
            raise InvalidError(
                "DistributedDataParallel has been put around DiLoCo's model, and exchanges the "
                "gradients in every step: leave it out, or train within its no_sync()"
            )

    # ---- Steps

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A step of the inner optimizer, followed by the exchanges that are due."""
        if closure is None and self._is_probed():
            return self.inner.step()
        if not self._has_stepped:
            self._refuse_ddp()
            self._has_stepped = True
        if hasattr(self, "found_inf"):
            _learner.refuse_loss_scaler(self._kv)
        self._catch_up()
        loss = self._inner_step(closure)
        self.local_steps += 1
        for fragment in self._fragments:
            fragment.count_step()
        while self._received < len(self._fragments):
            if self._received < self._sent and self._must_receive():
                self._receive_next()
            elif self._sent < len(self._fragments) and self._must_send():
                self._send_next()
            else:
                break
        else:
            self._end_outer_step()
        for weight in self._weights.values():
            weight.mark()
        return loss

    def _turn_ends_at(self, index: int) -> int:
        return math.ceil((index + 1) * self.every / len(self._fragments))

    def _must_send(self) -> bool:
        if self.every_seconds is None:
            return self.local_steps >= self._turn_ends_at(self._sent) - self.overlap
        # One at a time, so that all ranks have made the same pushes when an outer step ends.
        turn_s = self.every_seconds / len(self._fragments)
        return self._sent == self._received and time.monotonic() - self._since >= turn_s

    def _must_receive(self) -> bool:
        if self.every_seconds is None:
            return self.local_steps >= self._turn_ends_at(self._received)
        fragment = self._fragments[self._received]
        return fragment.steps >= self.overlap or fragment.is_answered()

    def _send_next(self) -> None:
        self._sent += 1
        is_last = self._sent == len(self._fragments)
        self._fragments[self._sent - 1].send(overlaps=self.overlap > 0, with_buffers=is_last)

    def _receive_next(self) -> None:
        fragment = self._fragments[self._received]
        self._receive(fragment)
        self._received += 1
        self._since = fragment.answered_at

    def _receive(self, fragment: Fragment) -> None:
        skipped = fragment.receive()
        self._skipping.update(skipped)
        if self._kv.rank in skipped:
            _log.warning(
                "rank %d's parameters are not finite, or too large for the codec: it goes back to "
                "the last outer step",
                self._kv.rank,
            )
            self._rewind()
            self._forget_spoilt_state()

    def _begin_outer_step(self) -> None:
        self.local_steps = 0  # since the last outer step
        self._sent = self._received = 0  # fragments
        self._skipping: set[int] = set()
        self._since = time.monotonic()

    def _take_stock(self) -> None:
        self.skipped = sorted(self._skipping)
        self._begin_outer_step()
        self._failures = self._failures + 1 if self._kv.rank in self.skipped else 0
        if self._failures >= _MOST_FAILURES:
            raise InvalidError(
                f"rank {self._kv.rank} has undone {self._failures} outer steps in a row, with "
                "parameters that are not finite: check its data, or lower the inner rate"
            )

    def _end_outer_step(self) -> None:
        self._tally.outer_step += 1
        self._take_stock()
        self._since = self._fragments[-1].answered_at
        if self._keys.elastic:
            self._tally.meet(trains_on=True)
            self._regroup()

    def _regroup(self) -> None:
        self._kv.regroup()
        self._must_greet = True

    # ---- Outer steps on demand

    def _receive_sent(self) -> bool:
        """Tells whether that completes an outer step."""
        self._catch_up()
        while self._received < self._sent:
            self._receive_next()
        return self._received == len(self._fragments)

    def _send_all(self) -> None:
        for fragment in self._fragments:
            fragment.send(overlaps=False, with_buffers=fragment is self._fragments[-1])

    def _receive_all(self) -> None:
        for fragment in self._fragments:
            self._receive(fragment)
        self._take_stock()

    def sync(self) -> None:
        """An outer step, after which all ranks have the same model. Call it when training ends.

        Ranks count in proportion to their local steps since the last one. With `every_seconds`
        it is `drain`, as they are not in step.
        """
        if self.every_seconds is not None:
            self.drain()
            return
        self._tally.outer_step += self._receive_sent()
        before = self._tally.updates()
        self._send_all()
        self._receive_all()
        self._tally.outer_step += bool(self.skipped) or self._tally.updates() > before

    def drain(self) -> None:
        """In place of the last `sync`, when ranks have different numbers of batches.

        Lets the others go on without this rank, and when all have called it, reads the result.
        """
        if self._receive_sent():
            self._end_outer_step()
            self._catch_up()
        self._tally.outer_step += self._fragments[-1].steps > 0
        self._send_all()
        # It drains before the results come, as the others may checkpoint before they send theirs.
        while self._tally.meet(trains_on=False):
            self._regroup()
            self._greet()
        self._receive_all()
        self.pull()

    def pull(self) -> None:
        """Goes back to the job's parameters and buffers, as is needed after `Store.restore`.

        All ranks call it, as it begins an outer step.
        """
        for fragment in self._fragments:
            fragment.receive()
        weights = self._weights.values()
        self._kv.pull([w.key for w in weights], [w.anchor for w in weights])
        self._rewind()
        self._tally.follow_restore()
        self._begin_outer_step()

    # ---- What a checkpoint needs beside the inner optimizer's state

    def _progress(self) -> dict[str, Any]:
        return {
            "outer_step": self.outer_step,
            "local_steps": self.local_steps,
            "must_rewind": self._must_rewind,
            "turns": (self._sent, self._received),
            "fragments": tuple(fragment.state() for fragment in self._fragments),
        }

    def _resume(self, progress: dict[str, Any]) -> None:
        if self._tally.is_newcomer:
            return
        self._begin_outer_step()
        self.local_steps = progress["local_steps"]
        if "fragments" not in progress:  # version 0.1.0 saved no more
            self._tally.follow_restore()
            for fragment in self._fragments:
                fragment.resume(self.local_steps)
            return
        self._tally.set(progress["outer_step"])
        self._must_rewind = progress["must_rewind"]
        states = progress["fragments"]
        alike = len(states) == len(self._fragments)
        if alike:
            self._sent, self._received = progress["turns"]
        for index, fragment in enumerate(self._fragments):
            if alike and fragment.fits(states[index]):
                steps, _, sent = states[index]
                fragment.resume(steps, sent)
            else:  # the model that goes with this state was not trained from the job's weights
                fragment.resume(0)
