"""A torch.optim.Optimizer whose update runs in gradkv."""

import collections
import contextlib
import copy
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch

from gradkv import _ops
from gradkv._ops import Op
from gradkv.errors import InvalidError, NotFoundError
from gradkv.request import Request
from gradkv.store import Store
from gradkv.torch import _codecs, _entry, _groups, _learner, _state
from gradkv.torch._model import ModelKeys

_log = logging.getLogger("gradkv")


@dataclasses.dataclass
class _Key:
    """A parameter's key, as this rank last knew it."""

    name: str
    layout: _entry.Layout
    options: dict[str, Any]  # as declared
    hyperparameters: dict[str, Any]  # all of them, as last configured
    version: int


class Optimizer(torch.optim.Optimizer):
    """Each `step` pushes the gradients and pulls the updated parameters, as one batch.

    Making it gives the model rank 0's parameters and buffers, or those of the job that it resumes.
    `params` is what torch.optim takes, parameter groups included, and defaults to all that need a
    gradient. The options are those of `Store.init`, and a group may have its own. The job holds
    the model's whole state_dict, in keys named `prefix` and the name there. With `sync_buffers`,
    each step also copies rank 0's buffers to the others.

    What rank 0 does to its weights or to `state` between steps reaches the job with the next
    `step`, `drain` or `Store.checkpoint`.
    """

    skipped: list[int]
    """The ranks whose gradients were not finite in the last step, which then changed nothing."""
    max_grad_norm: float | None
    """Clips the reduced gradients of all groups by their joint norm. The same on every rank."""
    grad_norm: float | None
    """Under `max_grad_norm`, that norm in the last step, before clipping; NaN if it was skipped."""

    # Makes GradScaler call step() even after an overflow, which the other ranks wait for.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        kv: Store,
        model: torch.nn.Module,
        params: Iterable[Any] | None = None,
        *,
        prefix: str = "",
        sync_buffers: bool = True,
        max_grad_norm: float | None = None,
        **options: Any,
    ) -> None:
        _ops.check_max_grad_norm(max_grad_norm)  # before any key is declared
        self.skipped = []
        self.max_grad_norm = max_grad_norm
        self.grad_norm = None
        self._kv = kv
        self._keys = ModelKeys(kv, model, prefix, sync_buffers)
        given = {n: v for n, v in _ops.expand(options).items() if n not in _groups.IGNORED}
        self._options = {"optimizer": "sgd", **kv._given("optimizer"), **given}
        self._declared: dict[torch.Tensor, _Key] = {}
        self._has_stepped = self._has_warned = False
        if params is None:
            params = [p for p in model.parameters() if p.requires_grad]
        self._state: MutableMapping[Any, Any] = {}
        super().__init__(params, {})
        self._state = self._job_state = _state.State(self._keys, lambda: self.param_groups)
        first = self.param_groups[0]
        numbers = _groups.numbers_of(first)
        shared = {name: value for name, value in self._options.items() if name in numbers}
        self.defaults.update(_groups.for_torch(numbers, shared))
        self._keys.share_untrained()
        kv._savers.add(self)
        consistency = kv._given("consistency") | _groups.key_options(first, self._options)
        is_sync = str(consistency.get("consistency")).lower() != "async"
        self._pace = _learner.Pace(kv) if is_sync else None

        # Or rank 0 might write a change of its weights before another rank has read the old ones.
        if is_sync and not self._keys.elastic:
            kv.barrier()

    # ---- Groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch.optim. Every rank has to call it, as it declares the group's keys."""
        self._refuse_copy()
        options = _groups.key_options(param_group, self._options)
        inherited = self.defaults.keys() - param_group.keys()
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            stored = self._declare(group["params"], options)
        except BaseException:
            self.param_groups.pop()
            raise

        # Schedulers expect every hyperparameter in the group, under PyTorch's name.
        for name in inherited & _groups.foreign(options):
            del group[name]
        group.update(_groups.for_torch(stored, options))

    def _declare(self, parameters: list[Any], options: dict[str, Any]) -> dict[str, Any]:
        """Returns the hyperparameters that the job has for the keys."""
        if len(set(parameters)) < len(parameters):
            raise InvalidError("a group lists a parameter twice: list tied weights only once")
        hyperparameters: dict[str, Any] = {}
        with self._keys.claim(parameters):
            for dtype in dict.fromkeys(p.dtype for p in parameters):
                alike = [p for p in parameters if p.dtype == dtype]
                names = [self._keys.name(p) for p in alike]
                versions = self._init(names, alike, options).versions
                stored = self._kv.stat(names[0]).options
                hyperparameters = _groups.spelled_out(options["optimizer"], stored)
                for p, name, version in zip(alike, names, versions, strict=True):
                    known = hyperparameters | {"optimizer": options["optimizer"]}
                    self._declared[p] = _Key(name, _entry.layout_of(p), options, known, version)
        self._keys.mirror(parameters)
        return hyperparameters

    def _init(self, names: list[str], alike: list[Any], options: dict[str, Any]) -> Request:
        codecs = self._kv._given(*_codecs.DIRECTIONS) | options
        casts = _codecs.own_casts(codecs, alike[0].dtype)
        if casts and self._kv.resumed:  # a key that was declared with the other cast keeps it
            with contextlib.suppress(NotFoundError):
                stored = self._kv.stat(names[0]).options
                casts = {way: own for way, own in casts.items() if stored.get(way) == own}
        request: Request = self._kv.init(names, alike, wait=False, **{**options, **casts})
        request.wait()
        _codecs.warn_if_unused("Optimizer", codecs, alike[0].dtype)
        return request

    def _follow(self, group: dict[str, Any], number: int) -> list[torch.Tensor]:
        """Brings a group's keys up to date with it, and returns the parameters that have one."""
        if new := [p for p in group["params"] if p not in self._declared]:
            options = _groups.key_options(group, self._options)
            group.update(_groups.for_torch(self._declare(new, options), options))
        parameters = [p for p in group["params"] if self._is_ours(p)]
        wanted = _groups.numbers_of(group)
        changed: dict[tuple[str, ...], list[_Key]] = collections.defaultdict(list)
        checked = None
        for key in map(self._declared.__getitem__, parameters):
            if key.options is not checked:  # the keys of one declaration share them
                _groups.check_fixed(group, key.hyperparameters, f"group {number}")
                checked = key.options
            if names := tuple(n for n in wanted if key.hyperparameters.get(n) != wanted[n]):
                changed[names].append(key)
        for names, keys in changed.items():
            self._kv.configure([key.name for key in keys], **{n: wanted[n] for n in names})
            for key in keys:
                key.hyperparameters.update(wanted)
        return parameters

    def _is_ours(self, parameter: torch.Tensor) -> bool:
        """False for one that has left the model, and so has nothing to learn."""
        key = self._declared[parameter]
        if not self._keys.holds(parameter):
            if parameter.grad is None:
                return False
            raise InvalidError(f"'{key.name}' has a gradient, but is no longer in the model")
        if not self._keys.trains(parameter):
            raise InvalidError(
                f"a later optimizer has taken over '{key.name}': to train it with both, give that "
                "one another prefix"
            )
        if (layout := _entry.layout_of(parameter)) != key.layout:
            raise InvalidError(
                f"'{key.name}' was {key.layout[0]} of shape {key.layout[1]}, and has become "
                f"{layout[0]} of shape {layout[1]}: make a new Optimizer after such a change"
            )
        return True

    # ---- Steps

    def _gradient(self, parameter: torch.Tensor) -> torch.Tensor | None:
        gradient = parameter.grad
        if gradient is None:
            return None
        if gradient.is_sparse:
            gradient = gradient.to_dense()
        scale = getattr(self, "grad_scale", None)
        return gradient if scale is None else gradient / scale.to(gradient.device)

    def step(self, closure: Callable[[], Any] | None = None, *, weight: float | None = None) -> Any:
        """Takes part in one round. `weight` is this rank's sample count, if batches differ.

        A parameter is updated with the mean over the ranks that have a gradient for it, and is left
        alone if none has.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._exchange(weight)
        return loss

    @torch._disable_dynamo  # type: ignore[attr-defined]  # the public one imports the compiler
    def _exchange(self, weight: float | None) -> None:
        self._refuse_copy()
        if not self._has_stepped and self._keys.later_ddp():
            _log.warning(
                "the model has been wrapped in DistributedDataParallel since its Optimizer was "
                "made, so gradients travel twice. The result is the same, but torch.optim with "
                'init_process_group("gradkv") is faster there'
            )
        self._has_stepped = True
        if hasattr(self, "found_inf"):
            _learner.refuse_loss_scaler(self._kv)
        if self._pace:
            self._pace.keep_up()
        self._keys.refresh()
        parameters = [p for n, g in enumerate(self.param_groups) for p in self._follow(g, n)]
        changed = self._save()
        self._job_state.forget()

        # Through .data, so that autograd hears only of the parameters that are updated.
        flags = _ops.push_flags(weight, bool(getattr(self, "found_inf", False)))
        ops: list[Op] = [
            (
                _ops.PUSHPULL,
                self._declared[p].name,
                self._gradient(p),
                p.data,
                None,
                flags,
                weight or 0,
            )
            for p in parameters
        ]
        ops = _ops.clipped(ops, self.max_grad_norm) + self._keys.buffer_ops()
        request = self._kv._run(ops, wait=False)
        self.skipped = request.skipped
        self.grad_norm = None if self.max_grad_norm is None else request.grad_norm
        self._keys.take_buffers()
        for parameter in {
            *self._keys.mark(parameters),
            *(p for p in parameters if p.grad is not None),
        }:
            torch.autograd.graph.increment_version(parameter)

        for parameter, version in zip(parameters, request.versions, strict=False):
            key = self._declared[parameter]
            if parameter in changed and parameter.grad is not None and version == key.version + 1:
                self._warn_of_loss(key)
            key.version = version

    def _warn_of_loss(self, key: _Key) -> None:
        """The key has had a round and no set, so rank 0 has written no change."""
        if not (self._has_warned or self.skipped):
            self._has_warned = True
            _log.warning(
                "rank %d changed '%s' between steps, but rank 0 did not, so the change is lost: "
                "make it on every rank",
                self._kv.rank,
                key.name,
            )

    def _save(self) -> set[torch.Tensor]:
        """Gives the job rank 0's changes. Returns the parameters that this rank has changed.

        It needs no other rank, since no round can begin to close before this one pushes.
        """
        changed = self._keys.changed(p for p in self._declared if self._keys.trains(p))
        if changed and self._kv.rank == 0:
            self._kv.set([self._declared[p].name for p in changed], [p.data for p in changed])
            self._keys.mark(changed)
        self._job_state.save()
        return set(changed)

    def drain(self) -> None:
        """For the end of an epoch in which ranks have different numbers of batches.

        Lets the others step on without this rank, and when all have called it, reads the result.
        """
        self._refuse_copy()
        self._keys._save()
        self._save()
        self._kv.drain()
        self.pull()

    def pull(self) -> None:
        """Reads the job's parameters and buffers, as is needed after `Store.restore`."""
        self._refuse_copy()
        self._job_state.forget()
        keys = {p: key for p, key in self._declared.items() if self._keys.trains(p)}

        # A restore also rewinds the hyperparameters, and keys that were once frozen or absent.
        rewound = [p for p, key in keys.items() if key.name not in self._kv._entries]
        for _, run in itertools.groupby(rewound, lambda p: id(keys[p].options)):
            parameters = list(run)
            self._declare(parameters, keys[parameters[0]].options)
        rest = list(keys.keys() - rewound)
        self._kv.pull([keys[p].name for p in rest], rest)
        self._keys.mark(rest)
        self._keys.pull_untrained()

    # ---- State

    @property
    def state(self) -> Any:
        """As in torch.optim, but read from the job when it is asked for, and on the CPU."""
        return self._state

    @state.setter
    def state(self, state: Mapping[Any, Any]) -> None:
        if state is not self._state:
            self._state.clear()
            self._state.update(state)

    def state_dict(self, *, moments: bool = True) -> dict[str, Any]:
        """In the layout of torch.optim, which can load it. It involves no other rank.

        Without `moments` it has only the groups, which is enough beside `Store.checkpoint`.
        """
        whole = self._state
        self._state = {p: entry for p, entry in whole.items() if entry} if moments else {}
        try:
            return super().state_dict()
        finally:
            self._state = whole

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own or torch.optim's. One of its own without moments leaves the job's alone."""
        self._refuse_copy()
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._load(saved)):
            super().load_state_dict(state_dict)

    def _load(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Takes the state out, since the base class would round it to the parameters' dtype."""
        theirs, ours = saved["param_groups"], self.param_groups
        if [len(group["params"]) for group in theirs] != [len(group["params"]) for group in ours]:
            return saved  # for the base class to refuse
        groups, state = [], dict(saved["state"])
        entries: dict[Any, Any] = {}
        for number, (old, present) in enumerate(zip(theirs, ours, strict=True)):
            groups.append(group := _groups.loaded(old, present, number))
            for index, parameter in zip(old["params"], present["params"], strict=True):
                entries[parameter] = entry = copy.deepcopy(state.pop(index, {}))
                _state.check(entry, parameter, group, self._declared[parameter].name)
        if saved["state"] or not all("optimizer" in group for group in theirs):
            self.state = entries | state
            self._job_state.save()
        return {"state": {}, "param_groups": groups}

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the groups and the state as they are now, and no keys."""
        state = collections.defaultdict(dict, self.state.items())
        return {"defaults": self.defaults, "param_groups": self.param_groups, "_state": state}

    def _refuse_copy(self) -> None:
        if not hasattr(self, "_keys"):
            raise InvalidError(
                "a copy of an Optimizer has no keys to train: make a new one with a prefix of its "
                "own, and give it the copy's state_dict"
            )
