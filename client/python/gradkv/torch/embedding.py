"""Embedding modules whose rows live in a table."""

from typing import Any

import torch
from torch._compile import _disable_dynamo  # torch.compiler.disable, without its slow import

from gradkv import _ops
from gradkv.store import Store
from gradkv.table import Table
from gradkv.torch._bags import Bags, check_mode
from gradkv.torch._lookup import Lookup
from gradkv.torch._module import _TableModule


class _OneTable(_TableModule):
    def __init__(
        self,
        kv: Store,
        name: _ops.Key,
        dim: int,
        *,
        padding_idx: int | None = None,
        auto_step: bool = True,
        freeze: bool = False,
        share: bool = False,
        **options: Any,
    ) -> None:
        options.update(dim=dim, freeze=freeze, share=share)
        super().__init__(kv, {_ops.name(name): options}, auto_step)
        self.embedding_dim = self.table.dim
        self.padding_idx = padding_idx

    @property
    def table(self) -> Table:
        return self._learners[0].table

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"


class Embedding(_OneTable):
    """torch.nn.Embedding for any 64-bit ids, with the rows and their optimizer in a table.

    The options are those of `Store.table`, and `table` is the table. The module has no parameters.
    A backward pass that reaches it ends by pushing one round, however often it was called, and the
    next forward pass sees the update. With `auto_step=False` only `step` pushes. `padding_idx`
    reads as zeros and is never pushed, and with `freeze` nothing is. With `share` it trains its
    table together with another module, as tied weights do.
    """

    @_disable_dynamo
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        lookup = Lookup.of(self._learners[0], ids, self.padding_idx, ids.device)
        return self._pull([lookup])[0].to(self._dtype)


class EmbeddingBag(_OneTable):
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
        check_mode(mode)
        super().__init__(kv, name, dim, **options)
        self.mode = mode
        self.include_last_offset = include_last_offset

    @_disable_dynamo
    def forward(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        bags = Bags.of(self._learners[0], ids, self.padding_idx, ids.device)
        rows = self._pull([bags.lookup])[0].to(self._dtype)
        return bags.pool(rows, self.mode, self.include_last_offset, offsets, per_sample_weights)
