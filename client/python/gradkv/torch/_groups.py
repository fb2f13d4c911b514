"""gradkv's optimizers in the terms of torch.optim: their parameter groups and their state."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

from gradkv import _ops, info
from gradkv.errors import InvalidError

Group: TypeAlias = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Kind:
    numbers: tuple[str, ...] = ()
    """What a scheduler may change between steps."""
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What is settled when a key is declared, with the defaults."""
    states: tuple[tuple[str, str | None], ...] = ()
    """For each of a key's arrays: torch.optim's name, and the option that it needs."""
    counts_steps: bool = True


_ADAM = Kind(
    ("lr", "weight_decay", "beta1", "beta2", "eps"),
    {"amsgrad": False, "maximize": False},
    (("exp_avg", None), ("exp_avg_sq", None), ("max_exp_avg_sq", "amsgrad")),
)
_KINDS = {
    "sgd": Kind(
        ("lr", "weight_decay", "momentum", "dampening"),
        {"nesterov": False, "maximize": False},
        (("momentum_buffer", "momentum"),),
        counts_steps=False,
    ),
    "adam": _ADAM,
    "adamw": _ADAM,
    "adagrad": Kind(
        ("lr", "weight_decay", "lr_decay", "eps"),
        {"initial_accumulator_value": 0.0, "maximize": False},
        (("sum", None),),
    ),
    "rmsprop": Kind(
        ("lr", "weight_decay", "momentum", "alpha", "eps"),
        {"centered": False, "maximize": False},
        (("square_avg", None), ("momentum_buffer", "momentum"), ("grad_avg", "centered")),
    ),
    "ftrl": Kind(("lr", "l1", "l2", "beta"), {}, (("z", None), ("n", None))),
}
NUMBERS = tuple(dict.fromkeys(name for kind in _KINDS.values() for name in kind.numbers))
_HYPERPARAMETERS = {name for kind in _KINDS.values() for name in (*kind.numbers, *kind.fixed)}
_KEY_OPTIONS = {option.name for option in info.options() if option.of_key}

# How torch.optim computes, which makes no difference to the result.
IGNORED = ("foreach", "fused")


def kind_of(group: Group) -> Kind:
    return _KINDS.get(str(group["optimizer"]).lower(), Kind(counts_steps=False))


def foreign(group: Group) -> set[str]:
    """The hyperparameters that only other optimizers take, in both spellings."""
    kind = kind_of(group)
    names = _HYPERPARAMETERS.difference(kind.numbers, kind.fixed)
    return names | {"betas"} if "beta1" in names else names


def key_options(group: Group, shared: Group) -> dict[str, Any]:
    """The group's own options, over those of all groups that suit its optimizer."""
    own = {name: value for name, value in _ops.expand(group).items() if name in _KEY_OPTIONS}
    unsuited = foreign(own) - foreign(shared) if "optimizer" in own else ()
    return {name: value for name, value in shared.items() if name not in unsuited} | own


def spelled_out(optimizer: str, stored: Group) -> dict[str, Any]:
    """All the hyperparameters of a key, since `Store.stat` leaves out those that are off."""
    kind = kind_of({"optimizer": optimizer})
    numbers = {name: float(stored.get(name, 0)) for name in kind.numbers}
    return numbers | {name: stored.get(name, off) for name, off in kind.fixed.items()}


def for_torch(stored: Group, given: Group) -> dict[str, Any]:
    """A group's entries. The numbers that were given beat those that a resumed job has."""
    fixed = kind_of(given).fixed if "optimizer" in given else ()
    group = {**stored, **given, **{name: stored[name] for name in fixed if name in stored}}
    if "beta1" in group and "beta2" in group:
        group["betas"] = group.pop("beta1"), group.pop("beta2")
    return group


def numbers_of(group: Group) -> dict[str, float]:
    options = _ops.expand(group)
    return {name: float(options[name]) for name in kind_of(group).numbers if name in options}


def check_fixed(group: Group, declared: Group, whose: str) -> None:
    """Refuses a group that asks for another update than its keys were declared with."""
    wanted = {name: group.get(name) for name in ("optimizer", *kind_of(declared).fixed)}
    if group.get("decoupled_weight_decay") and group.get("weight_decay"):
        wanted["optimizer"] = "adamw"
    if str(wanted["optimizer"]).lower() == str(declared.get("optimizer")).lower():
        del wanted["optimizer"]
    for name, value in wanted.items():
        if value is not None and value != declared[name]:
            raise InvalidError(
                f"{whose} has {name}={value!r}, but its keys were declared with "
                f"{declared[name]!r}, which is fixed: make an Optimizer with {name}={value!r}"
            )


def loaded(saved: Group, present: Group, number: int) -> dict[str, Any]:
    """A group of a state_dict, which may be torch.optim's, as one of ours."""
    whose = f"group {number} of the state_dict"
    check_fixed(saved, present, whose)
    lacking = [name for name in kind_of(present).numbers if name not in _ops.expand(saved)]
    if lacking and "optimizer" not in saved:
        raise InvalidError(
            f"{whose} has no {lacking[0]}, so it is not of optimizer={present['optimizer']!r}: "
            "make the Optimizer with the one that saved it"
        )
    kept = ("optimizer", "betas", *kind_of(present).numbers, *kind_of(present).fixed)
    return {name: present[name] for name in kept if name in present} | dict(saved)
