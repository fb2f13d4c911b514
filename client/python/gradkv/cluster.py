"""The servers of a job that has replicas or spare slots.

These functions take an observer's options, as `gradkv.open` does, but need no store: they work
while some slots cannot be reached.
"""

import dataclasses
from typing import Any

from gradkv import _core, _ops


@dataclasses.dataclass(frozen=True)
class ServerInfo:
    """A server of a job. `problem` is "", or why it cannot be asked or cannot get on."""

    address: str
    leaving: bool
    answers: bool
    reaches_etcd: bool
    problem: str


@dataclasses.dataclass(frozen=True)
class SlotInfo:
    """A slot's servers, with "" for none.

    `state` is "ok", "misplaced", "no backup", "copying" or "unreachable".
    """

    primary: str
    backup: str
    wanted_primary: str
    wanted_backup: str
    state: str


@dataclasses.dataclass(frozen=True)
class JobMap:
    """Which server has each of a job's slots."""

    job: str
    replicas: int
    redundant: bool
    """It has replicas, and every slot has its backup."""
    settled: bool
    """Every slot is "ok"."""
    etcd_reached: bool
    """By all the servers that answer. Without etcd, no slot can fail over or move."""
    servers: list[ServerInfo]
    slots: list[SlotInfo]


def _map(fields: tuple[Any, ...]) -> JobMap:
    *_, servers, slots = fields
    return dataclasses.replace(
        JobMap(*fields),
        servers=[ServerInfo(*server) for server in servers],
        slots=[SlotInfo(*slot) for slot in slots],
    )


def read_map(**options: Any) -> JobMap:
    """The map of `job`, or with none named, of the only job that has one."""
    return _map(_core.read_map(_ops.spell(options)))


def add_server(address: str, **options: Any) -> JobMap:
    """Gives a server its share of the slots. They are moving until `read_map` says `settled`."""
    return _map(_core.add_server(_ops.spell(options), str(address)))


def remove_server(
    address: str, *, gone: bool = False, accept_loss: bool = False, **options: Any
) -> JobMap:
    """Has a server's slots move to the others. It may be stopped once it has left the map.

    `gone` says that it will never come back, and raises `BusyError` while it answers. If it has the
    only copy of a slot, a `DataError` says what would be lost, unless `accept_loss` is set.
    """
    return _map(_core.remove_server(_ops.spell(options), str(address), gone, accept_loss))
