"""Embedding modules whose rows live in a table."""

import zlib
from typing import Any

import torch

from gradkv import _ops
from gradkv.errors import InvalidError
from gradkv.store import Store


class _Lookup(torch.autograd.Function):
    """`anchor` needs a gradient, so that autograd comes here though no weight is a tensor."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, module: "_TableModule", ids: torch.Tensor) -> Any:
        ctx.module = module
        ctx.save_for_backward(ids)
        rows = ids.new_empty((*ids.shape, module.embedding_dim), dtype=torch.float32)
        module.table.pull(ids, out=rows)
        if module.padding_idx is not None:
            rows[ids == module.padding_idx] = 0
        return rows

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        ctx.module._keep(ctx.saved_tensors[0], gradients[0])
        return None, None, None


class _TableModule(torch.nn.Module):
    def __init__(
        self,
        kv: Store,
        name: _ops.Key,
        dim: int,
        *,
        padding_idx: int | None = None,
        auto_step: bool = True,
        freeze: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        # Unless their seeds differ, two tables start with the same row for an id.
        seed = zlib.crc32(_ops.name(name).encode())
        options = {"optimizer": "sgd", "seed": seed, **kv._given("optimizer", "seed"), **options}
        self.table = kv.table(name) if kv.rank < 0 else kv.table(name, dim, **options)
        self.embedding_dim = self.table.dim
        self.padding_idx = padding_idx
        self.auto_step = auto_step
        self.freeze = freeze or kv.rank < 0
        self._pending: list[tuple[torch.Tensor, torch.Tensor]] = []

    def _lookup(self, ids: torch.Tensor) -> torch.Tensor:
        anchor = torch.empty(0, requires_grad=not self.freeze)
        rows: torch.Tensor = _Lookup.apply(anchor, self, ids)  # type: ignore[no-untyped-call]
        return rows

    def _keep(self, ids: torch.Tensor, gradient: torch.Tensor) -> None:
        ids, gradient = ids.reshape(-1), gradient.detach().reshape(-1, self.embedding_dim)
        if self.padding_idx is not None:
            ids, gradient = ids[ids != self.padding_idx], gradient[ids != self.padding_idx]
        # A copy, since autograd may go on to add to this gradient in place.
        self._pending.append((ids.long().cpu(), gradient.to(torch.float32, copy=True)))
        if self.auto_step:
            torch.autograd.Variable._execution_engine.queue_callback(self._step_if_pending)

    def _step_if_pending(self) -> None:
        if self._pending:
            self._push(None, 1)

    def _push(self, weight: float | None, scale: float) -> None:
        pending, self._pending = self._pending, []
        if not pending:
            self.table.push(None, None)
            return
        ids, gradient = map(torch.cat, zip(*pending, strict=True)) if pending[1:] else pending[0]
        self.table.push(ids, gradient if scale == 1 else gradient / scale, weight=weight)

    def step(self, *, weight: float | None = None, scale: float = 1) -> None:
        """With `auto_step=False`: pushes the gradients since the last step, as one round.

        A rank that has none still takes part. `weight` is its sample count, and `scale` what the
        loss was multiplied by.
        """
        if self.auto_step:
            raise InvalidError(
                f"table '{self.table.name}' steps after each backward pass: to call step(), make "
                "the module with auto_step=False"
            )
        self._push(weight, scale)

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"


class Embedding(_TableModule):
    """torch.nn.Embedding for any 64-bit ids, with the rows and their optimizer in a table.

    The options are those of `Store.table`, and `table` is the table. The module has no parameters.
    A backward pass that reaches it ends by pushing one round, however often it was called, and the
    next forward pass sees the update. With `auto_step=False` only `step` pushes. `padding_idx`
    reads as zeros and is never pushed, and with `freeze` nothing is.
    """

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self._lookup(ids)


class EmbeddingBag(_TableModule):
    """torch.nn.EmbeddingBag, backed by a table as `Embedding` is."""

    def __init__(
        self,
        kv: Store,
        name: _ops.Key,
        dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise InvalidError(f"mode is sum, mean or max, not {mode!r}")
        super().__init__(kv, name, dim, **options)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        unique, positions = torch.unique(ids, return_inverse=True)
        padding = [] if self.padding_idx is None else (unique == self.padding_idx).nonzero()
        return torch.nn.functional.embedding_bag(
            positions,
            self._lookup(unique),
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=int(padding[0]) if len(padding) else None,
        )
