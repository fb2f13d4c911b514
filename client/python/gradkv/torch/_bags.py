"""Bags of ids: each distinct id's row travels once, and PyTorch pools them."""

import dataclasses

import torch

from gradkv.errors import InvalidError
from gradkv.torch._learner import Learner
from gradkv.torch._lookup import Lookup


def check_mode(mode: str) -> None:
    if mode not in ("sum", "mean", "max"):
        raise InvalidError(f"mode is sum, mean or max, not {mode!r}")


@dataclasses.dataclass
class Bags:
    lookup: Lookup  # of the distinct ids
    positions: torch.Tensor  # of the bags' ids among those

    @classmethod
    def of(
        cls, learner: Learner, ids: torch.Tensor, padding_idx: int | None, device: torch.device
    ) -> "Bags":
        distinct, positions = torch.unique(ids, return_inverse=True)
        return cls(Lookup.of(learner, distinct, padding_idx, device), positions)

    def are_of(self, ids: torch.Tensor) -> bool:
        if ids.device != self.positions.device or ids.dtype not in (torch.int32, torch.int64):
            return False
        return torch.equal(self.lookup.ids.to(ids.device)[self.positions], ids.long())

    def pool(
        self,
        rows: torch.Tensor,
        mode: str,
        include_last_offset: bool,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        padding_idx, found = self.lookup.padding_idx, []
        if padding_idx is not None:
            found = (self.lookup.ids == padding_idx).nonzero().flatten().tolist()
        return torch.nn.functional.embedding_bag(
            self.positions,
            rows,
            offsets,
            mode=mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=include_last_offset,
            padding_idx=found[0] if found else None,
        )
