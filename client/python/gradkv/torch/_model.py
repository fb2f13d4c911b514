"""A model's whole state_dict as keys of a job, for the optimizers that train some of it."""

import contextlib
import logging
import weakref
from collections.abc import Container, Iterable, Iterator, Mapping

import torch
from torch.nn.parallel import DistributedDataParallel

from gradkv import _ops, info
from gradkv._ops import Op
from gradkv.errors import InvalidError, MismatchError, NotFoundError
from gradkv.store import Store
from gradkv.torch import _entry, _names, _ranks
from gradkv.torch._entry import Entry
from gradkv.torch._names import VERBATIM

_log = logging.getLogger("gradkv")


def _holds_verbatim(key: info.KeyInfo) -> bool:
    """An imported key has no optimizer either, but takes the options of its first `init`."""
    return "optimizer" not in key.options and key.options.get("reduce") == "max"


class ModelKeys:
    """Names a model's tensors, and looks after those that its owner does not train.

    The owner declares a parameter's key within `claim`, and calls `share_untrained` once it has
    declared its first groups. An exchange is `refresh`, a request that ends with `buffer_ops`, and
    `take_buffers`. To notice the user's changes to the weights, it calls `mark` after its own, and
    `changed` before the next.
    """

    def __init__(self, kv: Store, model: torch.nn.Module, prefix: str, sync_buffers: bool) -> None:
        model = getattr(model, "_orig_mod", model)  # torch.compile() wraps the model
        if isinstance(model, DistributedDataParallel):
            raise InvalidError(
                "gradkv already exchanges the gradients: pass the model without "
                "DistributedDataParallel, or keep that and use gradkv.torch.ddp_hook"
            )
        _ranks.warn_if_alone(kv)
        self.kv = kv
        self.elastic = kv._given("on_loss").get("on_loss", "").lower() == "continue"
        self.model = model
        self.prefix = prefix
        self._sync_buffers = sync_buffers
        self._trainer = object()
        self._tensors: dict[str, torch.Tensor] = {}  # by path
        self._parameters: dict[torch.Tensor, Entry] = {}
        self._buffers: dict[str, Entry] = {}  # by path, as a module may replace one while it runs
        self._left_out: list[str] = []
        self._arriving: list[tuple[Entry, torch.Tensor, torch.Tensor]] = []
        self._survey()
        kv._savers.add(self)

    # ---- Names

    def _stored(self) -> dict[str, info.KeyInfo]:
        return {key.name: key for key in self.kv.stats()}

    def _survey(self) -> None:
        tensors = _names.tensors_of(self.model)
        for path, tensor in tensors.items():
            if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise InvalidError(
                    f"'{path}' has no values yet: run a lazy module once, or move a module off "
                    "the meta device, before making its optimizer"
                )
        found, left_out = _names.survey(self.model)
        stored = self._stored()
        renames = _names.Renames(self.kv, self.prefix, stored)

        # A parameter keeps its key when it is renamed, as by pruning.
        kept = {p: self._parameters[p].key for p in tensors.values() if p in self._parameters}
        keys: dict[str, tuple[_names.Named, torch.Tensor]] = {}
        taken = set(kept.values())
        for named in found:
            tensor = tensors[named.path]
            key = kept.get(tensor) or renames.choose(named, taken)
            self._refuse_twin(key, tensor)
            keys[key] = named, tensor
            taken.add(key)
        gone = [entry.key for entry, _ in self._all() if entry.key not in keys]
        renames.save(keys, gone)

        parameters = set(self.model.parameters())
        entered = [(self._enter(key, t, stored), n.path, t) for key, (n, t) in keys.items()]
        self._tensors = tensors
        self._parameters = {tensor: entry for entry, _, tensor in entered if tensor in parameters}
        self._buffers = {path: entry for entry, path, tensor in entered if tensor not in parameters}
        if left_out and left_out != self._left_out:
            _log.warning(
                "no key can hold %s of the state_dict, so each rank keeps its own, and checkpoints "
                "and exports lack it",
                ", ".join(map(repr, left_out)),
            )
        self._left_out = left_out

    def _refuse_twin(self, key: str, tensor: torch.Tensor) -> None:
        entry = self.kv._entries.get(key)
        if entry and entry.model() is not self.model and entry.tensor() is not tensor:
            raise InvalidError(
                f"key '{key}' holds another model's tensor: give each model of a store a prefix "
                'of its own, such as prefix="second."'
            )

    def _enter(self, key: str, tensor: torch.Tensor, stored: Mapping[str, info.KeyInfo]) -> Entry:
        entry: Entry | None = self._parameters.get(tensor) or self.kv._entries.get(key)
        if entry is None:
            return Entry(key, weakref.ref(self.model), weakref.ref(tensor))
        if entry.trainer and entry.tensor() is not tensor:
            entry.orphan(self._layout(stored[key]))
        return entry

    def _is_current(self, entry: Entry) -> bool:
        return self.kv._entries.get(entry.key) is entry

    @staticmethod
    def _layout(key: info.KeyInfo) -> _entry.Layout:
        return _entry.DTYPES[key.dtype], key.shape

    def _all(self) -> list[tuple[Entry, torch.Tensor]]:
        buffers = [(entry, self._tensors[path]) for path, entry in self._buffers.items()]
        return [(entry, p) for p, entry in self._parameters.items()] + buffers

    def name(self, parameter: torch.Tensor) -> str:
        if parameter not in self._parameters:
            shape = tuple(parameter.shape)
            if not _entry.fits_a_key(parameter):
                raise InvalidError(
                    f"a {type(parameter).__name__} of shape {shape} is not a plain dense tensor, "
                    "which a key needs: leave it to torch.optim"
                )
            raise InvalidError(f"a parameter of shape {shape} is not one of the model's")
        return self._parameters[parameter].key

    def later_ddp(self) -> DistributedDataParallel | None:
        """A wrapper that was put around the model afterwards, as Trainer does. This is slow."""
        trained = (p for p in self._parameters if self.trains(p) and p.requires_grad)
        first = next(trained, None)
        return _ranks.find_model(first, None) if first is not None and _ranks.world_size() else None

    # ---- The parameters that the owner trains

    @contextlib.contextmanager
    def claim(self, parameters: list[torch.nn.Parameter]) -> Iterator[None]:
        """Goes around the owner's `init` of these parameters' keys. All ranks call it.

        The key of one that was frozen, or that an earlier optimizer trained, is removed. Its value
        is then in the parameter, and the optimizer's state starts afresh, as in torch.optim.
        """
        self._follow_model()
        names = [self.name(p) for p in parameters]
        stored = self._stored()
        old = []
        for name, parameter in zip(names, parameters, strict=True):
            entry = self._parameters[parameter]
            if name in stored and _holds_verbatim(stored[name]):
                if not self._is_current(entry):
                    self._read([(entry, parameter)], stored)
                old.append(name)
            elif self._is_current(entry) and entry.was_trained:
                old.append(name)
        self._remove(old)
        for parameter in parameters:
            entry = self.kv._entries[self.name(parameter)] = self._parameters[parameter]
            entry.trainer, entry.layout = self._trainer, None
            entry.mark(parameter)
        try:
            yield
        except BaseException:
            for entry in map(self._parameters.__getitem__, parameters):
                entry.trainer = entry.layout = None
                self.kv._entries.pop(entry.key, None)
            raise

    def mirror(self, parameters: list[torch.nn.Parameter]) -> None:
        """Says that these equal their keys between steps, and marks them.

        The model's other optimizers then pass on changes to them, even when the owner has gone.
        """
        for parameter in parameters:
            self._parameters[parameter].layout = _entry.layout_of(parameter)
        self.mark(parameters)

    def _remove(self, keys: list[str]) -> None:
        """Once all ranks have finished with them, and before any declares them again."""
        if keys:
            self.kv.barrier()
            for key in keys:
                with contextlib.suppress(NotFoundError):
                    self.kv.delete(key)
            self.kv.barrier()

    def holds(self, parameter: torch.Tensor) -> bool:
        """Whether it is still one of the model's."""
        return parameter in self._parameters

    def trains(self, parameter: torch.Tensor) -> bool:
        """Whether the owner has claimed it, and no later optimizer has."""
        return self.holds(parameter) and self._parameters[parameter].trainer is self._trainer

    def mark(self, parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Takes them as unchanged from here on, and returns those that had changed."""
        return [p for p in parameters if self._parameters[p].mark(p)]

    def changed(self, parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Those whose values are not as marked. Like `mark`, it reads each once."""
        return [p for p in parameters if self._parameters[p].has_changed(p)]

    # ---- The rest of the state_dict

    def _untrained(self) -> list[tuple[Entry, torch.Tensor]]:
        return [(entry, tensor) for entry, tensor in self._all() if not entry.trainer]

    def _synced(self) -> list[tuple[Entry, torch.Tensor]]:
        buffers = self._buffers.items() if self._sync_buffers else ()
        return [(entry, self._tensors[path]) for path, entry in buffers]

    def _resized(self) -> list[tuple[Entry, torch.Tensor]]:
        synced = self._synced()
        return [(e, t) for e, t in synced if e.layout != _entry.layout_of(_entry.stand_in(t))]

    def share_untrained(self) -> None:
        """Gives the job's values, or else rank 0's, to the buffers and the unclaimed parameters."""
        for entry in self._parameters.values():  # only now are their inits known to have worked
            entry.was_trained |= entry.trainer is self._trainer
        unread = [(entry, tensor) for entry, tensor in self._untrained() if not entry.layout]
        if unread:
            self._read(unread, self._stored())

    def _read(
        self, pairs: list[tuple[Entry, torch.Tensor]], stored: Mapping[str, info.KeyInfo]
    ) -> None:
        values, reshaped = {}, {}
        for entry, tensor in pairs:
            value = _entry.stand_in(tensor)
            entry.layout, self.kv._entries[entry.key] = _entry.layout_of(value), entry
            if entry.key in stored and self._layout(stored[entry.key]) != entry.layout:
                dtype, shape = entry.layout = self._layout(stored[entry.key])
                if shape != value.shape:
                    reshaped[entry] = tensor
                value = torch.empty(shape, dtype=dtype)
            values[entry.key] = value

        # The key of a frozen parameter may have an optimizer, from when it was trained.
        pulled = {entry.key for entry, t in pairs if t in self._parameters and entry.key in stored}
        declared = [key for key in values if key not in pulled]
        self.kv.init(declared, [values[key] for key in declared], **VERBATIM)
        self.kv.pull(list(pulled), [values[key] for key in pulled])
        for entry, tensor in pairs:
            if entry not in reshaped:
                entry.take(tensor, values[entry.key])
        if reshaped:
            self._load_reshaped({tensor: values[entry.key] for entry, tensor in reshaped.items()})
            for entry, tensor in self._all():
                if entry in reshaped:
                    entry.mark(tensor)

    def _load_reshaped(self, values: dict[torch.Tensor, torch.Tensor]) -> None:
        """Only a module knows whether its tensor may have another shape, as an observer's may."""
        state = self.model.state_dict(keep_vars=True)
        for name, tensor in state.items():
            if isinstance(tensor, torch.Tensor) and tensor in values:
                state[name] = _entry.restored(values[tensor], tensor)
        try:
            self.model.load_state_dict(state)
        except RuntimeError as error:
            why = " ".join(str(error).split())
            raise MismatchError(f"job '{self.kv.job}' holds another model: {why}") from None
        self._tensors = _names.tensors_of(self.model)

    def _follow_model(self) -> None:
        """Surveys the model again if it has gained, lost or replaced something."""
        old, new = self._tensors, _names.tensors_of(self.model)
        replaced = (path for path in old if old[path] is not new.get(path))
        if old.keys() != new.keys() or any(old[path] in self._parameters for path in replaced):
            self._survey()
        else:
            self._tensors = new

    def refresh(self) -> None:
        """Follows the model's changes, but for those of trained parameters. All ranks call it."""
        self._follow_model()
        self.share_untrained()
        if resized := self._resized():
            self._remove([entry.key for entry, _ in resized])
            self._read(resized, {})
        self._write_changes(but={entry for entry, _ in self._synced()})

    def _save(self) -> None:
        """The store calls this before a checkpoint."""
        tensors = _names.tensors_of(self.model)
        self._tensors |= {path: tensors[path] for path in self._buffers if path in tensors}
        self._write_changes(but={entry for entry, _ in self._resized()})

    def _write_changes(self, but: Container[Entry] = ()) -> None:
        """Rank 0 alone keeps the job up to date with what no round carries."""
        if self.kv.rank != 0:
            return
        values = {}
        for entry, tensor in self._all():
            if entry.trainer is self._trainer or entry in but or not self._is_current(entry):
                continue
            is_mirrored = entry.layout == _entry.layout_of(tensor)
            if (is_mirrored or not entry.trainer) and entry.mark(tensor):
                values[entry.key] = value = _entry.stand_in(tensor)
                if _entry.layout_of(value) != entry.layout:
                    self.kv.delete(entry.key)
                    entry.layout, self.kv._entries[entry.key] = _entry.layout_of(value), entry
        if values:
            self.kv.set(list(values), list(values.values()), **VERBATIM)

    def buffer_ops(self) -> list[Op]:
        """Copies rank 0's buffers to the store and the other ranks, as DDP does."""
        self._arriving = [(entry, t, _entry.stand_in(t)) for entry, t in self._synced()]
        for entry, tensor, _ in self._arriving:
            entry.mark(tensor)
        return [
            (_ops.PUSHPULL, entry.key, value if self.kv.rank == 0 else None, value)
            for entry, _, value in self._arriving
        ]

    def take_buffers(self) -> None:
        """For when the request with the `buffer_ops` has completed."""
        for entry, tensor, value in self._arriving:
            entry.take(tensor, value)
        self._arriving = []

    def pull_untrained(self) -> None:
        """Reads the buffers that are kept alike, and after a restore all that is untrained."""
        self._follow_model()
        rewound = [(entry, t) for entry, t in self._untrained() if not self._is_current(entry)]
        if pairs := list(dict(self._synced() + rewound).items()):
            self._read(pairs, self._stored())
        own = (entry for entry in self._parameters.values() if entry.trainer is self._trainer)
        self.kv._entries.update((entry.key, entry) for entry in own)
