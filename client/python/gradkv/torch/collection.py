"""Many EmbeddingBags as one module, which takes one request to pull and one to push."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch._compile import _disable_dynamo  # torch.compiler.disable, without its slow import

from gradkv.errors import InvalidError
from gradkv.store import Store
from gradkv.table import Table
from gradkv.torch._bags import Bags, check_mode
from gradkv.torch._learner import Learner
from gradkv.torch._module import _TableModule
from gradkv.torch._prefetch import Prefetcher

Batch: TypeAlias = Mapping[str, torch.Tensor | Sequence[torch.Tensor | None]]

_POOLING = {"mode": "mean", "include_last_offset": False, "padding_idx": None}


class _Feature(NamedTuple):
    learner: Learner
    mode: str
    include_last_offset: bool
    padding_idx: int | None


class EmbeddingBagCollection(_TableModule):
    """An `EmbeddingBag` for each feature, with all their rows pulled and pushed together.

    `features` maps each name to the arguments of its bag, such as `dict(dim=16, mode="sum")`, and
    `options` are those that they have in common. A table is named `prefix` and its feature's name.

    A batch maps names to what `EmbeddingBag` takes: ids of two dimensions, `(ids, offsets)` or
    `(ids, offsets, per_sample_weights)`. It may leave names out, and other ones on each rank.
    """

    def __init__(
        self,
        kv: Store,
        features: Mapping[str, Mapping[str, Any]],
        *,
        prefix: str = "",
        auto_step: bool = True,
        **options: Any,
    ) -> None:
        if not features:
            raise InvalidError('a collection needs a feature, such as {"user": dict(dim=64)}')
        tables, poolings = {}, []
        for name, own in features.items():
            given = {**_POOLING, "freeze": False, "share": False, **options, **own}
            if "dim" not in given:
                raise InvalidError(f"feature '{name}' needs dim, the length of its rows")
            if "auto_step" in given:
                raise InvalidError(f"feature '{name}': give auto_step to the whole collection")
            check_mode(given["mode"])
            poolings.append([given.pop(option) for option in _POOLING])
            tables[prefix + name] = given
        super().__init__(kv, tables, auto_step)
        self._features = {
            name: _Feature(learner, *pooling)
            for name, learner, pooling in zip(features, self._learners, poolings, strict=True)
        }
        self._prefetcher = Prefetcher(kv)

    @property
    def tables(self) -> dict[str, Table]:
        """Each feature's table."""
        return {name: feature.learner.table for name, feature in self._features.items()}

    def _arguments(self, batch: Batch) -> dict[str, Sequence[Any]]:
        """For each feature: its ids, and then any offsets and weights."""
        arguments: dict[str, Sequence[Any]] = {}
        for name, given in batch.items():
            if name not in self._features:
                raise InvalidError(f"feature {name!r} is not one of {', '.join(self._features)}")
            own = arguments[name] = given if isinstance(given, tuple | list) else (given,)
            if not 1 <= len(own) <= 3 or not isinstance(own[0], torch.Tensor):
                raise InvalidError(
                    f"feature '{name}' takes tensors: ids, (ids, offsets) or (ids, offsets, "
                    "per_sample_weights)"
                )
        return arguments

    def _bags(self, name: str, ids: torch.Tensor, device: torch.device) -> Bags:
        feature = self._features[name]
        return Bags.of(feature.learner, ids, feature.padding_idx, device)

    @_disable_dynamo
    def prefetch(self, batch: Batch) -> None:
        """Starts to pull a coming batch's rows, before or after the present one's forward pass.

        Its own forward pass then waits only for the rows that have changed meanwhile. No result
        depends on this call, and it need not be made on every rank.
        """
        cpu = torch.device("cpu")
        with torch.inference_mode(False):  # or autograd could not use these tensors
            self._prefetcher.announce(
                {
                    name: self._bags(name, ids, cpu)
                    for name, (ids, *_) in self._arguments(batch).items()
                }
            )

    @_disable_dynamo
    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        """The pooled rows of each feature that the batch has."""
        if not batch:
            self._refuse_if_others_would_wait()
        arguments = self._arguments(batch)
        ids = {name: own[0] for name, own in arguments.items()}
        fetched = self._prefetcher.take(ids)
        bags = {n: fetched.get(n) or self._bags(n, own, own.device) for n, own in ids.items()}
        pulled = self._pull([each.lookup for each in bags.values()])
        self._prefetcher.advance()

        pooled = {}
        for (name, (own, *rest)), rows in zip(arguments.items(), pulled, strict=True):
            feature, rows_here = self._features[name], rows.to(own.device, self._dtype)
            pooled[name] = bags[name].pool(
                rows_here, feature.mode, feature.include_last_offset, *rest
            )
        return pooled

    def _refuse_if_others_would_wait(self) -> None:
        alone = self._learners[0].table._kv.size <= 1
        if torch.is_grad_enabled() and self.auto_step and not self.freeze and not alone:
            raise InvalidError(
                "no backward pass would reach the tables from a batch with no feature, and the "
                "other ranks need this one's round: give it a feature with no ids, or make the "
                "collection with auto_step=False"
            )

    def extra_repr(self) -> str:
        return ", ".join(f"{name}: {table.dim}" for name, table in self.tables.items())
