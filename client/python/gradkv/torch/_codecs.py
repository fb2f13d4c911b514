"""Whether the codecs that were asked for suit the gradients."""

import collections
import logging
from collections.abc import Mapping
from typing import Any

import torch

from gradkv import info

_log = logging.getLogger("gradkv")

DIRECTIONS = ("codec", "pull_codec")
PULL_OPTIONS = ("pull_codec", "pull_threshold", "pull_ratio")
OPTIONS = ("codec", "threshold", "ratio", *PULL_OPTIONS)
_CASTS = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_THRESHOLD = next(float(one.default) for one in info.options() if one.name == "threshold")
_SAMPLE_ELEMS = 1 << 16


def lossy_ways(options: Mapping[str, Any]) -> dict[str, str]:
    named = {way: str(options.get(way) or "none").lower() for way in DIRECTIONS}
    return {way: codec for way, codec in named.items() if codec != "none"}


def own_casts(options: Mapping[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """What to use in place of a cast from one 16-bit float to the other, which saves nothing.

    The dtype's own cast loses nothing, and still halves the f32 sum of a host's ranks.
    """
    own = _CASTS.get(dtype)
    casts = {way: codec for way, codec in lossy_ways(options).items() if codec in _CASTS.values()}
    return {way: own for way, codec in casts.items() if own and codec != own}


def _takes_codecs(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 or dtype in _CASTS


def warn_if_unused(who: str, options: Mapping[str, Any], dtype: torch.dtype) -> None:
    if not _takes_codecs(dtype) and (lossy := lossy_ways(options)):
        _log.warning(
            "%s sends %s uncompressed, despite %s: codecs are for float32, float16 and bfloat16",
            who,
            dtype,
            " ".join(f"{way}={codec}" for way, codec in lossy.items()),
        )


class Advisor:
    """Gives the options for each reduction of gradients, and warns once of a codec that fails."""

    def __init__(self, who: str) -> None:
        self._who = who
        self._dtypes: set[torch.dtype] = set()
        self._rounds: collections.Counter[str] | None = collections.Counter()  # until it has warned

    def fit(self, name: str, gradients: torch.Tensor, options: dict[str, Any]) -> dict[str, Any]:
        if not (lossy := lossy_ways(options)):
            return options
        if gradients.dtype not in self._dtypes:
            self._dtypes.add(gradients.dtype)
            warn_if_unused(self._who, options, gradients.dtype)
        if not _takes_codecs(gradients.dtype):
            return options | dict.fromkeys(lossy, "none")
        if self._rounds is not None and "2bit" in lossy.values():
            self._rounds[name] += 1
            if self._rounds[name].bit_count() == 1:  # ever more rarely, as it waits for a GPU
                self._check_threshold(gradients, options, lossy)
        return options | own_casts(options, gradients.dtype)

    def _check_threshold(
        self, gradients: torch.Tensor, options: dict[str, Any], lossy: dict[str, str]
    ) -> None:
        """A loss scaler cannot be seen from here, but what it does to the gradients can."""
        pushed = float(options.get("threshold") or _THRESHOLD)
        thresholds = {"codec": pushed, "pull_codec": float(options.get("pull_threshold") or pushed)}
        threshold = min(thresholds[way] for way, codec in lossy.items() if codec == "2bit")
        sizes = gradients.reshape(-1)[:: gradients.numel() // _SAMPLE_ELEMS | 1].float().abs()
        mean, carried = sizes.mean().item(), sizes.clamp(max=threshold).mean().item()
        if 4 * carried < mean < torch.inf:
            self._rounds = None
            _log.warning(
                "%s: 2bit sends at most %g of an element in a step, but the gradients average "
                "%.3g, so training will all but stop. A loss scaler such as GradScaler does that: "
                "use int8, 1bit or topk, which follow the scale. Without one, raise the threshold",
                self._who,
                threshold,
                mean,
            )
