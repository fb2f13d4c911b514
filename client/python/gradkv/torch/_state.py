"""The optimizer's state, which is in the job, as the mapping that torch.optim has."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch

from gradkv.errors import InvalidError
from gradkv.torch import _entry, _groups
from gradkv.torch._groups import Group
from gradkv.torch._model import ModelKeys


def _arrays(group: Group) -> dict[str, str]:
    """The key's array for each of torch.optim's names."""
    return {name: f"state_{i}" for i, (name, _) in enumerate(_groups.kind_of(group).states)}


def _needed(group: Group) -> list[str]:
    states = _groups.kind_of(group).states
    return [name for name, option in states if option is None or group.get(option)]


def _initial(parameter: torch.Tensor, group: Group) -> torch.Tensor:
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    value = group.get("initial_accumulator_value", 0) if "sum" in _arrays(group) else 0
    return torch.full(parameter.shape, value, dtype=dtype, device="cpu")


def _dense(value: Any) -> torch.Tensor:
    """SGD's momentum is sparse if the gradients are, and a step may be a plain number."""
    return torch.as_tensor(value).to_dense()


def _digests(entry: dict[str, Any], group: Group) -> dict[str, _entry.Digest]:
    names = (name for name in ("step", *_arrays(group)) if entry.get(name) is not None)
    return {name: _entry.digest(_dense(entry[name])) for name in names}


def check(entry: dict[str, Any], parameter: torch.Tensor, group: Group, key: str) -> None:
    """Refuses what is not the state of this parameter and optimizer."""
    if entry and _groups.kind_of(group).counts_steps:
        for name in "step", *_needed(group):
            if name not in entry:
                raise InvalidError(
                    f"the state of '{key}' has no {name}, which optimizer={group['optimizer']!r} "
                    "needs: make the Optimizer with the one that saved it"
                )
    for name in _arrays(group):
        if entry.get(name) is not None and entry[name].shape != parameter.shape:
            raise InvalidError(
                f"'{key}' has the shape {tuple(parameter.shape)}, but its {name} has "
                f"{tuple(entry[name].shape)}: list the parameters in the order that was saved"
            )


class State(MutableMapping[Any, Any]):
    """Reads a parameter's state when it is asked for, and keeps that until `forget`.

    `save` writes back what rank 0 has changed meanwhile. A parameter that has not been updated has
    its initial state, where torch.optim has none: torch.distributed.checkpoint would otherwise take
    a step to make one.
    """

    def __init__(self, keys: ModelKeys, groups: Callable[[], list[dict[str, Any]]]) -> None:
        self._keys = keys
        self._groups = groups
        self._entries: dict[Any, Any] = {}  # which may also hold what a wrapper keeps there
        self._lent: dict[Any, dict[str, _entry.Digest] | None] = {}  # None if it was never read

    def _homes(self) -> dict[torch.Tensor, Group]:
        pairs = ((p, group) for group in self._groups() for p in group["params"])
        return {p: group for p, group in pairs if self._keys.trains(p)}

    def _home(self, parameter: Any) -> Group | None:
        homes = (group for group in self._groups() if id(parameter) in map(id, group["params"]))
        return next(homes, None) if self._keys.trains(parameter) else None

    def __iter__(self) -> Iterator[Any]:
        return iter(self._homes() | self._entries)

    def __len__(self) -> int:
        return len(self._homes() | self._entries)

    def __contains__(self, parameter: object) -> bool:
        return parameter in self._entries or self._home(parameter) is not None

    def __getitem__(self, parameter: Any) -> Any:
        entry = self._entries.setdefault(parameter, {})
        if parameter not in self._lent and (group := self._home(parameter)):
            entry.update(self._read(parameter, group))
            self._lent[parameter] = _digests(entry, group)
        return entry

    def __setitem__(self, parameter: Any, entry: Any) -> None:
        self._entries[parameter] = entry
        self._lent.setdefault(parameter, None)

    def __delitem__(self, parameter: Any) -> None:
        self[parameter] = {}

    def clear(self) -> None:
        self._entries.clear()
        for parameter in self._homes():
            del self[parameter]

    def _read(self, parameter: torch.Tensor, group: Group) -> dict[str, Any]:
        kv, key = self._keys.kv, self._keys.name(parameter)
        stored = kv.stat(key)
        entry: dict[str, Any] = {}
        if not (stored.steps or parameter.requires_grad):
            return entry
        if _groups.kind_of(group).counts_steps:
            entry["step"] = torch.tensor(float(stored.steps), device="cpu")
        for name, array in _arrays(group).items():
            if array in stored.arrays:
                entry[name] = kv.pull(key, _initial(parameter, group), array=array)
            elif name in _needed(group):
                entry[name] = _initial(parameter, group)
        return entry

    def _write(self, parameter: torch.Tensor, group: Group, entry: dict[str, Any]) -> None:
        kv, key = self._keys.kv, self._keys.name(parameter)
        check(entry, parameter, group, key)
        stored, initial = kv.stat(key), _initial(parameter, group)
        is_fresh = True
        for name, array in _arrays(group).items():
            value = initial if entry.get(name) is None else _dense(entry[name]).to(initial)
            is_initial = torch.equal(value, initial)
            is_fresh &= is_initial
            if not is_initial or array in stored.arrays:
                kv.set(key, value, array=array)
        if _groups.kind_of(group).counts_steps:
            steps = int(entry.get("step", 0))
        else:  # all that matters to sgd is whether its momentum has begun
            steps = 0 if is_fresh else stored.steps or 1
        if steps != stored.steps:
            kv.set_counts(key, version=stored.version, steps=steps)

    def save(self) -> None:
        if not self._lent or self._keys.kv.rank != 0:
            return
        for parameter, group in self._homes().items():
            if parameter not in self._lent:
                continue
            entry = self._entries[parameter]
            if (digests := _digests(entry, group)) != self._lent[parameter]:
                self._write(parameter, group, entry)
                self._lent[parameter] = digests

    def forget(self) -> None:
        """For when the job's state moves on. Whoever holds an entry keeps it as it was."""
        for parameter, group in self._homes().items() if self._lent else ():
            if parameter in self._lent:
                ours = "step", *_arrays(group)
                entry = self._entries[parameter]
                self._entries[parameter] = {n: v for n, v in entry.items() if n not in ours}
        self._lent.clear()
