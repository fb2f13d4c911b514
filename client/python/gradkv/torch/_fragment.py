"""The parameters that DiLoCo exchanges together, and what it remembers of each."""

import time
import zlib
from collections.abc import Iterable
from typing import Any

import torch

from gradkv import _ops
from gradkv.request import Request
from gradkv.store import Store
from gradkv.torch._model import ModelKeys

# Samples are taken in runs, as what they cost is a cache miss for each place.
_RUNS, _RUN_ELEMS = 128, 8

# A clamp, like any projection, moves a parameter by less than training has. Samples need a margin.
_LOAD_FACTOR = 2


class Weight:
    """A parameter, and its anchor: the last value that all ranks agreed on."""

    def __init__(self, parameter: torch.nn.Parameter, key: str) -> None:
        self.parameter = parameter
        self.key = key
        self.anchor = self.copy()
        self._at_anchor = True
        self._left: torch.Tensor | None = None  # samples of it as the last step left it
        count = parameter.numel()
        starts = torch.arange(0, count, (count // (_RUNS * _RUN_ELEMS) | 1) * _RUN_ELEMS)
        places = (starts[:, None] + torch.arange(_RUN_ELEMS)).flatten()
        self._places = places[places < count]

    def copy(self) -> torch.Tensor:
        """In f32 at least, as the small difference of two rounded values is mostly rounding."""
        dtype = torch.promote_types(self.parameter.dtype, torch.float32)
        plain = torch.contiguous_format
        return self.parameter.detach().to("cpu", dtype, copy=True, memory_format=plain)

    def moved(self) -> torch.Tensor:
        """Its gradient for the outer step."""
        rounded = self.anchor.to(self.parameter.dtype).to(self.anchor.dtype)
        return (rounded - self.parameter.detach().cpu()).contiguous()

    def adopt(self, sent: torch.Tensor | None = None) -> None:
        """Gives it the anchor's value, plus whatever it has learnt since it was as `sent`."""
        values = self.parameter.detach()
        if sent is None:
            values.copy_(self.anchor)
        elif values.is_cpu and values.dtype == sent.dtype:
            values.sub_(sent).add_(self.anchor)
        else:
            values.copy_(self.copy().sub_(sent).add_(self.anchor))
        self._at_anchor = sent is None

    # ---- Changes that the user makes between steps

    def _sample(self) -> torch.Tensor:
        self._places = self._places.to(self.parameter.device)
        return self.parameter.detach().take(self._places)

    def expect(self, at_anchor: bool) -> None:
        """Whatever value it has at the next step is its own, unless it should be at its anchor."""
        self._at_anchor, self._left = at_anchor, None

    def mark(self) -> None:
        """For the end of a step."""
        self._left = None if self._at_anchor else self._sample()

    def was_loaded(self) -> bool:
        """Whether it has been given another value, which is then no progress of training."""
        if self._at_anchor:
            changed = bool(self.moved().any())
        elif self._left is None or torch.equal(now := self._sample(), self._left.to(now)):
            changed = False
        else:
            left, anchor = self._left.to(self.anchor), self.anchor.take(self._places.cpu())
            changed = bool(left.dist(now.to(left)) > _LOAD_FACTOR * left.dist(anchor))
        return changed and bool(self.parameter.isfinite().all())


class Fragment:
    """An exchange is `send`, any number of inner steps, and `receive`."""

    def __init__(self, kv: Store, keys: ModelKeys) -> None:
        self.weights: list[Weight] = []
        self.steps = 0
        """Inner steps since it was last sent."""
        self.answered_at = 0.0
        """When the last result came, which is at about the same time on all ranks."""
        self._kv = kv
        self._keys = keys
        self._request: Request | None = None
        self._skipped: list[int] = []
        self._results: dict[Weight, torch.Tensor] = {}
        self._sent: dict[Weight, torch.Tensor | None] = {}  # None if no steps come between
        self._buffers: list[tuple[torch.Tensor, torch.Tensor]] = []  # each with its copy

    def size(self) -> int:
        return sum(weight.anchor.numel() for weight in self.weights)

    def count_step(self) -> None:
        self.steps += 1
        for weight in self.weights:
            weight.expect(at_anchor=False)

    # ---- An exchange

    def send(self, *, overlaps: bool, with_buffers: bool) -> None:
        ops: list[_ops.Op] = []
        if with_buffers:
            self._keys.refresh()
            for kind, key, given, buffer in self._keys.buffer_ops():
                copy = buffer.clone()  # as the model goes on writing to its own
                self._buffers.append((buffer, copy))
                ops.append((kind, key, None if given is None else copy, copy))
        self._results = {w: w.moved() for w in self.weights if self._keys.trains(w.parameter)}
        self._sent = {w: w.copy() if overlaps else None for w in self._results}
        ops += [
            (_ops.PUSHPULL, weight.key, moved, moved, None, _ops.WEIGHTED, self.steps)
            for weight, moved in self._results.items()
        ]
        self.steps = 0
        self.answered_at = time.monotonic()
        self._request = self._kv._run(ops, wait=False)
        self._request.add_done_callback(self._note_answer)

    def _note_answer(self, _: object) -> None:
        self.answered_at = time.monotonic()

    def is_answered(self) -> bool:
        return self._request is None or self._request.done()

    def wait(self) -> None:
        """Brings the anchors up to date, and leaves the model alone."""
        if self._request is None:
            return
        had_come = self._request.done()
        self._skipped = self._request.skipped
        if not had_come:  # the callback may be yet to run
            self._note_answer(None)
        for weight, result in self._results.items():
            weight.anchor = result
        self._request, self._results = None, {}

    def receive(self) -> list[int]:
        """Returns the ranks that made the exchange change nothing."""
        self.wait()
        skipped, self._skipped = self._skipped, []
        for weight, sent in self._sent.items():
            weight.adopt(sent)
        if self._buffers:
            if self._kv.rank != 0 or skipped:  # rank 0's own are newer
                for buffer, copy in self._buffers:
                    buffer.copy_(copy)
            self._keys.take_buffers()
        self._sent, self._buffers = {}, []
        return skipped

    def rewind(self) -> None:
        """Gives up what this rank has learnt since the last exchange."""
        self.wait()
        self.steps, self._sent = 0, {}
        for weight in self.weights:
            weight.adopt()

    def store_loaded(self) -> None:
        """Makes the job's values those that the user has loaded.

        A round cannot close before this rank's push, so it starts from them on every rank.
        """
        if loaded := [weight for weight in self.weights if weight.was_loaded()]:
            self.wait()
            for weight in loaded:
                weight.anchor = weight.copy()
                weight.expect(at_anchor=True)
                self._sent.pop(weight, None)
            self._kv.set([w.key for w in loaded], [w.anchor for w in loaded])

    # ---- Checkpoints

    def _checksum(self) -> int:
        checksum = 0
        for weight in self.weights:
            checksum = zlib.crc32(weight.anchor.numpy().data, checksum)
        return checksum

    def state(self) -> tuple[Any, ...]:
        """A checkpoint also waits for the exchange under way, and so holds these anchors."""
        self.wait()
        return self.steps, self._checksum(), tuple(self._sent.get(w) for w in self.weights)

    def fits(self, state: tuple[Any, ...]) -> bool:
        """Whether that progress was made from the present anchors."""
        self.wait()
        return bool(state[1] == self._checksum())

    def resume(self, steps: int, sent: Iterable[torch.Tensor | None] = ()) -> None:
        self.wait()
        self.steps = steps
        self._sent = {w: t.cpu() for w, t in zip(self.weights, sent, strict=False) if t is not None}
        for weight in self.weights:
            weight.expect(at_anchor=steps == 0 and weight not in self._sent)
