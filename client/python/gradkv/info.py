"""What inspection returns. The fields are those of the structs in gradkv.h, and may grow too."""

import dataclasses
from typing import Any

from gradkv import _core, _ops


@dataclasses.dataclass(frozen=True)
class Part:
    """Where a run of a key's elements is stored."""

    server: str
    lane: int
    first: int
    size: int


@dataclasses.dataclass(frozen=True)
class Summary:
    """A key's values. The first four fields and the histogram cover the finite ones."""

    min: float
    max: float
    mean: float
    norm: float
    zeros: int
    nans: int
    infinities: int
    histogram: list[int]


@dataclasses.dataclass(frozen=True)
class KeyInfo:
    """A key. `options` has those that are in effect, with hyperparameters as last configured."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    bytes: int
    version: int
    options: dict[str, Any]
    parts: list[Part] = dataclasses.field(repr=False)
    summary: Summary | None
    steps: int
    """How many its optimizer has taken."""
    is_table: bool
    """If so, its shape is (stored rows, dim)."""
    declared_options: dict[str, Any] = dataclasses.field(repr=False)
    """As they were before any `configure`."""
    arrays: list[str]
    """What the `array` of `pull` may name: "value", and such as its optimizer's state."""


@dataclasses.dataclass(frozen=True)
class RankInfo:
    """A worker. `state` is "joining", "active", "draining", "closed", "lost" or "stopped"."""

    rank: int
    name: str
    host: str
    address: str
    pid: int
    state: str
    last_push_s: float
    kept_waiting_s: float
    group: int = -1
    links: str = ""


@dataclasses.dataclass(frozen=True)
class WaitInfo:
    """A round, collective or declaration that waits for the ranks in `missing`."""

    key: str
    round: int
    waiting_s: float
    missing: list[int]
    text: str


@dataclasses.dataclass(frozen=True)
class JobInfo:
    """A job. `state` is "gathering", "running", "idle", "failed" or only "on disk"."""

    name: str
    state: str
    failure: str
    temporary: bool
    size: int
    keys: int
    bytes: int
    memory_bytes: int
    rounds: int
    bytes_in: int
    bytes_out: int
    ranks: list[RankInfo]
    waits: list[WaitInfo]
    checkpoint_age_s: float = -1
    """Of the newest whole checkpoint, and negative if there is none."""
    failed_checkpoints: int = 0
    checkpoint_failure: str = ""
    """Where and why the last checkpoint failed, if it did."""
    has_map: bool = False
    """If so, `state` may also be "empty" or "unreachable". See `gradkv.read_map`."""


@dataclasses.dataclass(frozen=True)
class CheckpointInfo:
    """A checkpoint. `problem` is "" if it is whole, and `time_s` counts from 1970."""

    id: str
    problem: str
    time_s: int
    bytes: int
    damaged: bool
    """Its problem is not just that it was never finished."""


@dataclasses.dataclass(frozen=True)
class FollowerInfo:
    """A reader of a publication, with the version that it has fetched, or 0."""

    name: str
    address: str
    version: int


@dataclasses.dataclass(frozen=True)
class PublicationInfo:
    """A publication's newest version. `time_s` counts from 1970, and `bytes` tied tensors once."""

    name: str
    version: int
    time_s: int
    tensors: int
    bytes: int
    followers: list[FollowerInfo]


@dataclasses.dataclass(frozen=True)
class OptionInfo:
    """An option of a key, or else of a connection. `default` is "" if it has no fixed one."""

    name: str
    default: str
    help: str
    of_key: bool


def options() -> list[OptionInfo]:
    """Every option that `gradkv.open` or `Store.init` takes."""
    return [OptionInfo(*fields) for fields in _core.options()]


def _value(text: str) -> Any:
    for number in int, float:
        try:
            return number(text)
        except ValueError:
            pass
    return {"true": True, "false": False}.get(text, text)


def _parse(options: str) -> dict[str, Any]:
    pairs = (word.split("=", 1) for word in options.split())
    return {option: _value(text) for option, text in pairs}


def _key(fields: tuple[Any, ...]) -> KeyInfo:
    name, dtype, shape, size, size_bytes, version, words, parts, summary, *rest = fields
    steps, is_table, declared, arrays = rest
    return KeyInfo(
        name,
        dtype,
        tuple(shape),
        size,
        size_bytes,
        version,
        _parse(words),
        [Part(*part) for part in parts],
        summary and Summary(*summary),
        steps,
        is_table,
        _parse(declared),
        [array for bit, array in enumerate(_ops.ARRAYS) if arrays >> bit & 1],
    )


def _job(fields: tuple[Any, ...]) -> JobInfo:
    job = JobInfo(*fields)
    raw: Any = job  # its lists still hold tuples
    return dataclasses.replace(
        job,
        ranks=[RankInfo(*rank) for rank in raw.ranks],
        waits=[WaitInfo(*wait) for wait in raw.waits],
    )


def _publication(fields: tuple[Any, ...]) -> PublicationInfo:
    followers = [FollowerInfo(*follower) for follower in fields[-1]]
    return dataclasses.replace(PublicationInfo(*fields), followers=followers)
