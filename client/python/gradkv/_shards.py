"""Which part of a DTensor this rank has."""

import sys
from typing import Any, NamedTuple

import numpy as np

from gradkv._named import Shape
from gradkv._tensors import Tensor
from gradkv.errors import InvalidError


class Box(NamedTuple):
    """In each dimension, `extent` indices from `start` on."""

    start: Shape
    extent: Shape


def is_dtensor(value: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(value: Tensor) -> Tensor:
    return value.detach().to_local() if is_dtensor(value) else value


def _chunk(indices: Any, count: int, which: int) -> Any:
    """As torch.chunk cuts: the last chunks may be short, or empty."""
    size = -(-len(indices) // count)
    return indices[which * size : (which + 1) * size]


def box_of(dtensor: Any, name: str) -> Box | None:
    """None if this rank is not in its mesh."""
    mesh = dtensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    held = [np.arange(length) for length in dtensor.shape]
    for placement, ranks, rank in zip(dtensor.placements, mesh.shape, coordinate, strict=True):
        if placement.is_partial():
            raise InvalidError(
                f"tensor '{name}': a DTensor that is {placement} has yet to be reduced: "
                "redistribute it first"
            )
        if not placement.is_replicate():
            # FSDP2 shards each of the pieces that tensor parallelism has cut.
            count = int(getattr(placement, "split_factor", 1))
            pieces = (_chunk(held[placement.dim], count, piece) for piece in range(count))
            held[placement.dim] = np.concatenate([_chunk(piece, ranks, rank) for piece in pieces])

    start = tuple(int(indices[0]) if len(indices) else 0 for indices in held)
    box = Box(start, tuple(map(len, held)))
    has_gaps = any(len(indices) and indices[-1] - indices[0] >= len(indices) for indices in held)
    shard = local(dtensor)
    if has_gaps or (tuple(shard.shape) != box.extent and (shard.numel() or 0 not in box.extent)):
        raise InvalidError(
            f"tensor '{name}': this rank's shard of shape {tuple(shard.shape)} is not one box of "
            f"{tuple(dtensor.shape)} under {dtensor.placements}: redistribute it first"
        )
    return box
