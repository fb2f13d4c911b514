"""Rows that are pulled ahead of their forward pass, which then asks only for what has changed."""

from typing import Any

import torch

from gradkv.errors import Error
from gradkv.request import Request
from gradkv.store import Store
from gradkv.torch._bags import Bags


def _era(kv: Store) -> tuple[int, int]:
    """Versions can be compared only while this stays the same."""
    return kv._restores, kv._replacements


def _matches(batch: dict[str, Bags], ids: dict[str, torch.Tensor]) -> bool:
    """By the ids' values, since a loader may fill the same tensors again."""
    common = batch.keys() & ids.keys()
    return bool(common) and all(batch[name].are_of(ids[name]) for name in common)


class Prefetcher:
    """Has one batch on its way or arrived, and at most one more that waits for its turn.

    A table serves a rank's pulls in order. So a batch that is announced before the forward pass of
    the one before it sets out only after that pass, which it would otherwise hold up.
    """

    def __init__(self, kv: Store) -> None:
        self._kv = kv
        self._fetched: dict[str, Bags] = {}
        self._waiting: dict[str, Bags] = {}
        self._request: Request | None = None
        self._era = _era(kv)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Prefetcher":
        return Prefetcher(self._kv)

    def announce(self, batch: dict[str, Bags]) -> None:
        if self._kv.rank < 0:  # an observer does not hear of restores, so it would pull all again
            return
        self._waiting = batch
        if not self._fetched:
            self.advance()

    def advance(self) -> None:
        """Sends for the batch that waits, if there is one, in place of any that went unused."""
        batch, self._waiting = self._waiting, {}
        if batch:
            lookups = [bags.lookup for bags in batch.values()]
            self._request = self._kv.pull_rows(
                [each.learner.table for each in lookups],
                [each.ids for each in lookups],
                [each.rows for each in lookups],
                wait=False,
            )
            self._fetched, self._era = batch, _era(self._kv)

    def take(self, ids: dict[str, torch.Tensor]) -> dict[str, Bags]:
        """What has been fetched for these ids, if anything. It is given only once."""
        if not _matches(self._fetched, ids):
            if _matches(self._waiting, ids):  # so the batch before it is not going to come
                self._fetched, self._waiting = {}, {}
            return {}
        fetched, self._fetched = self._fetched, {}
        assert self._request
        try:
            versions = self._request.versions
        except Error:  # the whole pull that follows raises it again, if it still holds
            return {}
        if self._era == _era(self._kv):
            for bags, version in zip(fetched.values(), versions, strict=True):
                bags.lookup.version = version
        return fetched
