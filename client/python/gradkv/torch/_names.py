"""Which key holds which entry of a model's state_dict.

A key usually has its entry's name. The exceptions, such as tied weights, are listed in a key of
their own, from which `gradkv export` puts the state_dict together: see
client/cli/transfer/renames.h.
"""

import contextlib
import dataclasses
import json
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import torch

from gradkv.errors import NotFoundError
from gradkv.store import Store
from gradkv.torch import _entry

# Whatever the store's defaults are, such a key holds exactly what one rank pushed.
VERBATIM: dict[str, Any] = {
    "optimizer": "none",
    "reduce": "max",
    "consistency": "sync",
    "codec": "none",
    "pull_codec": "none",
}


def tensors_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Every parameter and buffer, by each path of attributes that leads to it."""
    return {
        f"{path}.{name}" if path else name: tensor
        for path, module in model.named_modules(remove_duplicate=False)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None
    }


@dataclasses.dataclass
class Named:
    path: str
    """The first that leads to the tensor."""
    names: list[str]
    """In the state_dict, where wrappers and hooks may differ from the paths."""


def survey(model: torch.nn.Module) -> tuple[list[Named], list[str]]:
    """The tensors that the job should hold, and the entries of the state_dict that it cannot."""
    tensors = tensors_of(model)
    found: dict[int, Named] = {}
    for path, tensor in tensors.items():
        if _entry.fits_a_key(tensor):
            found.setdefault(id(tensor), Named(path, []))
    left_out = []
    for name, value in model.state_dict(keep_vars=True).items():
        if named := found.get(id(value)) or found.get(id(tensors.get(name))):
            named.names.append(name)
        else:
            left_out.append(name)
    parameters = {id(p) for p in model.parameters()}
    return [one for key, one in found.items() if one.names or key in parameters], left_out


class Renames:
    """The job's list for one prefix: {key: {"names": [...], "complex": true}}."""

    def __init__(self, kv: Store, prefix: str, stored: Container[str]) -> None:
        self._kv = kv
        self._prefix = prefix
        self._stored = stored
        self._key = f".names/{prefix}"
        self._old: dict[str, Any] = {}
        if self._key in stored:
            with contextlib.suppress(NotFoundError):  # rank 0 is replacing it
                self._old = json.loads(kv.pull(self._key).tobytes())
        self._keys = {name: key for key, how in self._old.items() for name in how["names"]}

    def choose(self, named: Named, taken: Container[str]) -> str:
        """The key that the job has for a tensor, or else its first name."""
        names = [self._prefix + name for name in named.names]
        path = self._prefix + named.path
        listed = [self._keys[name] for name in names if name in self._keys]
        released = path, f"untrained/{path}"  # as version 0.1.0 named keys
        free = [key for key in (*listed, *names, *released) if key not in taken]
        key = next((key for key in free if key in self._stored), (*names, path)[0])
        while key in taken:  # by a parameter that has since been renamed
            key += "'"
        return key

    def save(self, tensors: Mapping[str, tuple[Named, torch.Tensor]], gone: list[str]) -> None:
        """Lists the keys of `tensors` that need it, and those that are `gone` from the model."""
        new: dict[str, Any] = self._old | {key: {"names": []} for key in gone}
        for key, (named, tensor) in tensors.items():
            new.pop(key, None)
            names = [self._prefix + name for name in named.names]
            if tensor.is_complex():
                new[key] = {"names": names, "complex": True}
            elif names != [key]:
                new[key] = {"names": names}
            # An import brings a key for each name of a tied weight, and only one is kept up.
            new |= {n: {"names": []} for n in names if n in self._stored and n not in tensors}
        if new == self._old or self._kv.rank != 0:
            return
        if self._key in self._stored:
            self._kv.delete(self._key)
        if new:
            self._kv.set(self._key, np.frombuffer(json.dumps(new).encode(), np.uint8), **VERBATIM)
