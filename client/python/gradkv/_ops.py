"""Arguments as the C library takes them: names, options and the operations of a batch."""

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from gradkv.errors import InvalidError

Key: TypeAlias = str | int
Keys: TypeAlias = Key | Sequence[Key]

# The members of a gkv_op, of which all but the first two may be left off the end:
# kind, key, in, out, options, flags, weight, priority, root, newer_than, first, ids, array,
# max_grad_norm
Op: TypeAlias = tuple[Any, ...]

INIT, PUSH, PULL, PUSHPULL, SET, DELETE, CONFIGURE, ALLREDUCE, BROADCAST, BARRIER, DRAIN = range(
    1, 12
)
INIT_TABLE, PUSH_ROWS, PULL_ROWS, SET_ROWS, DELETE_ROWS = range(12, 17)
REDUCE_SCATTER, ALLGATHER, SEND, RECEIVE = range(17, 21)
WEIGHTED, SKIP, DETACH, NEWER, RANGE, ALLOW_TORN, CHANGED, UNUSED = (1 << bit for bit in range(8))
# As in gkv_array.
ARRAYS = ("value", "master", "residual", "state_0", "state_1", "state_2", "last_push")

MOST_DIMENSIONS = 16
LISTS = (list, tuple, range)


def name(key: Any) -> str:
    if isinstance(key, str):
        return key
    try:
        return str(operator.index(key))
    except TypeError:
        raise InvalidError(f"a key is a str or an int, not {type(key).__name__}") from None


def names(keys: Any) -> list[str]:
    return [name(key) for key in keys] if isinstance(keys, LISTS) else [name(keys)]


def how_many(things: Any) -> str:
    return str(len(things)) if isinstance(things, LISTS) else f"one {type(things).__name__}"


def pairs(keys: Any, tensors: Any) -> list[tuple[str, Any]]:
    """Matches a key with its tensor, or a list of keys with a list of tensors."""
    if not isinstance(keys, LISTS):
        return [(name(keys), tensors)]
    if tensors is None:
        tensors = [None] * len(keys)
    if not isinstance(tensors, LISTS) or len(tensors) != len(keys):
        raise InvalidError(
            f"{len(keys)} keys need a list of {len(keys)} tensors, not {how_many(tensors)}"
        )
    return list(zip(map(name, keys), tensors, strict=True))


def several(key: str, tensors: Any) -> Sequence[Any]:
    """The tensors of a key that may have one or a list of them."""
    if not isinstance(tensors, LISTS):
        return (tensors,)
    if not tensors:
        raise InvalidError(f"key '{key}' has an empty list of tensors")
    return tensors


def push_flags(weight: float | None, skip: bool) -> int:
    return (0 if weight is None else WEIGHTED) | (SKIP if skip else 0)


def rest(
    options: str | None = None,
    *,
    flags: int = 0,
    weight: float | None = None,
    priority: int = 0,
    root: int = 0,
    newer_than: int | None = None,
    first: int | None = None,
    ids: Any = None,
    array: str = "value",
) -> Op:
    """The members of an operation from `options` to `array`."""
    if array not in ARRAYS:
        raise InvalidError(f"array={array!r}: expected one of {', '.join(ARRAYS)}")
    numbers = flags, weight or 0, priority, root, newer_than or 0, first or 0
    return options, *numbers, ids, ARRAYS.index(array)


def check_max_grad_norm(max_grad_norm: float | None) -> None:
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise InvalidError(f"max_grad_norm={max_grad_norm}: it must be above 0, or None")


def clipped(ops: list[Op], max_grad_norm: float | None) -> list[Op]:
    """The same operations, with their pushes clipped together if there is a limit."""
    if max_grad_norm is None:
        return ops
    check_max_grad_norm(max_grad_norm)
    blank = (0, None, None, None, *rest(), float(max_grad_norm))
    return [op + blank[len(op) :] if op[0] in (PUSH, PUSHPULL) else op for op in ops]


def newer_flag(newer_than: int | None) -> int:
    return NEWER if newer_than is not None and newer_than >= 0 else 0


def with_shape(options: str | None, tensor: Any) -> str | None:
    """Adds a tensor's shape to a collective's options, for the ranks to compare."""
    shape = getattr(tensor, "shape", ())
    if not 1 < len(shape) <= MOST_DIMENSIONS:
        return options
    return f"shape={'x'.join(map(str, shape))} {options or ''}"


def spell_value(value: Any) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, LISTS):
        return ",".join(map(spell_value, value))
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "item"):  # a scalar of NumPy or PyTorch
        return spell_value(value.item())
    return str(value)


def expand(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are not None, with Python's spellings turned into the library's."""
    expanded = {option: value for option, value in options.items() if value is not None}
    if "betas" in expanded:
        expanded["beta1"], expanded["beta2"] = expanded.pop("betas")
    if isinstance(expanded.get("shape"), LISTS):
        expanded["shape"] = "x".join(map(str, expanded["shape"])) or "scalar"
    return expanded


def given(options: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """Those of the named options that have a value, from `options` or else the environment."""
    found = {
        n: os.environ.get(f"GRADKV_{n.upper()}") if options.get(n) is None else options[n]
        for n in names
    }
    return {option: value for option, value in found.items() if value not in (None, "")}


def spell(options: Mapping[str, Any]) -> str:
    """Keyword arguments as `name="value"` pairs."""
    words = []
    for option, value in expand(options).items():
        text = spell_value(value).replace("\\", "\\\\").replace('"', '\\"')
        words.append(f'{option}="{text}"')
    return " ".join(words)
