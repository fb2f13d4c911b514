"""gradkv as a backend of torch.distributed. Importing this registers it."""

# PyTorch's stubs have overloads that it never calls on a group written in Python.
# mypy: disable-error-code="override, assignment"

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradkv.errors import Error, InvalidError, UnsupportedError
from gradkv.request import Request
from gradkv.store import Store
from gradkv.torch import _entry
from gradkv.torch._connection import Closer, connect
from gradkv.torch._work import Work, as_backend_error

NAME = "gradkv"

_Op: Any = dist.ReduceOp.RedOpType
_REDUCTIONS = {
    _Op.SUM: "sum",
    _Op.AVG: "mean",
    _Op.PREMUL_SUM: "sum",
    _Op.PRODUCT: "product",
    _Op.MIN: "min",
    _Op.MAX: "max",
    _Op.BAND: "and",
    _Op.BOR: "or",
    _Op.BXOR: "xor",
}
_INTEGERS = {torch.int8, torch.uint8, torch.int32, torch.int64}
_DTYPES = set(_entry.DTYPES.values())
# What is only moved may travel as any dtype of its width.
_OF_WIDTH = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64}

# Starts one or more requests, given a name for them and whether to wait.
Start = Callable[[str, bool], Any]


def _summable(tensor: Tensor) -> Tensor:
    """As with any backend, autograd does not count a collective's write as a change."""
    return torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data


def _movable(tensor: Tensor) -> Tensor:
    tensor = _summable(tensor)
    if tensor.dtype in _DTYPES or tensor.is_quantized:
        return tensor
    return tensor.view(_OF_WIDTH[tensor.element_size()])


def _operation(opts: Any) -> tuple[Any, Any]:
    """The operation and its kind. `opts` may also be the operation itself, or None."""
    op = getattr(opts, "reduceOp", opts) if opts is not None else _Op.SUM
    return op, getattr(op, "op", op)


def _averages_integers(opts: Any, tensors: Sequence[Tensor]) -> bool:
    return all(one.dtype in _INTEGERS for one in tensors) and _operation(opts)[1] == _Op.AVG


def _reduction(opts: Any, *tensors: Tensor) -> dict[str, Any]:
    """The options of a gradkv reduction. An average of integers is their sum, yet to be divided."""
    op, kind = _operation(opts)
    sample = next(filter(Tensor.is_complex, tensors), None)
    if kind not in _REDUCTIONS:
        raise UnsupportedError(f"it has no reduction {kind}")
    if sample is not None and _REDUCTIONS[kind] not in ("sum", "mean"):
        raise UnsupportedError(f"it cannot take the {kind.name} of {sample.dtype}")
    if kind == _Op.SUM or _averages_integers(opts, tensors):
        return {}
    if kind != _Op.PREMUL_SUM:
        return {"reduce": _REDUCTIONS[kind]}
    return {"weight": float(op.__getstate__()[1])}


def _only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise UnsupportedError(f"it takes one tensor for each rank, and not {len(tensors)}")
    return tensors[0]


def _split(tensor: Tensor, sizes: Sequence[int] | None, ranks: int) -> Sequence[Tensor]:
    if sizes:
        return torch.split(tensor, list(sizes))
    if tensor.dim() == 0 or len(tensor) % ranks:
        raise InvalidError(f"a tensor of shape {tuple(tensor.shape)} does not divide by {ranks}")
    return torch.split(tensor, [len(tensor) // ranks] * ranks)


def _numbered(name: str, count: int) -> list[str]:
    return [f"{name}.{index}" for index in range(count)]


class ProcessGroup(dist.ProcessGroup):
    """What `init_process_group("gradkv")` and `new_group` make. `kv` is its own connection."""

    def __init__(self, kv: Store, store: dist.Store, options: Mapping[str, Any]) -> None:
        super().__init__(kv.rank, kv.size)  # type: ignore[call-arg]
        self.kv = kv
        self.options = options
        self._store = store
        self._closer = Closer(kv)
        self._calls = itertools.count(1)
        self._unfinished: list[Request] = []  # for a barrier to wait for
        self._name = self._description = ""

    # ---- Running a call

    @staticmethod
    @contextlib.contextmanager
    def _errors(call: str) -> Iterator[None]:
        try:
            yield
        except (InvalidError, UnsupportedError) as error:
            raise dist.DistBackendError(f"gradkv refuses this {call}: {error}") from error
        except Error as error:
            raise as_backend_error(error) from error

    def _collective(self, call: str, opts: Any, outputs: Sequence[Tensor], start: Start) -> Work:
        """Ranks match their collectives by number. One that is waited for at once blocks here,
        which is quicker. Where `start` makes several requests, it returns them and never waits."""
        wait = getattr(opts, "asyncOp", True) is False
        with self._errors(call):
            started = start(f"#{next(self._calls)}", wait)
        made = started if isinstance(started, tuple) else (started,)
        requests = [one for one in made if isinstance(one, Request)]
        while self._unfinished and self._unfinished[0].done():
            del self._unfinished[0]
        self._unfinished += requests
        return Work(requests, list(outputs))

    # ---- Reductions

    def _reducing(self, call: str, opts: Any, outputs: Sequence[Tensor], start: Start) -> Work:
        """Lightning averages its counts of samples. The library has no mean of integers, so that
        one is waited for here, and rounded toward zero."""
        work = self._collective(call, opts, outputs, start)
        if _averages_integers(opts, outputs):
            work.wait()
            has_sums = call != "reduce" or opts.rootRank == self.kv.rank
            for output in outputs if has_sums else ():
                with torch.inference_mode(output.is_inference()):
                    output.div_(self.kv.size, rounding_mode="trunc")
        return work

    def allreduce(self, tensors: list[Tensor] | Tensor, opts: Any = None) -> Work:
        listed = [tensors] if isinstance(tensors, Tensor) else tensors

        def start(name: str, wait: bool) -> Any:
            tensor = _only(listed)
            return self.kv.allreduce(name, _summable(tensor), wait=wait, **_reduction(opts, tensor))

        return self._reducing("all_reduce", opts, listed, start)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        def start(name: str, wait: bool) -> Any:
            how = _reduction(opts, *tensors)
            names = _numbered(name, len(tensors))
            return self.kv.allreduce(names, list(map(_summable, tensors)), wait=wait, **how)

        return self._reducing("all_reduce", opts, tensors, start)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        def start(name: str, wait: bool) -> Any:
            tensor = _only(tensors)
            how = _reduction(opts, tensor)
            return self.kv.reduce(name, _summable(tensor), opts.rootRank, wait=wait, **how)

        return self._reducing("reduce", opts, tensors, start)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Work:
        def start(name: str, wait: bool) -> Any:
            output, blocks = _only(outputs), list(map(_summable, self._of_each(_only(inputs))))
            outs = [_summable(output) if rank == self.kv.rank else None for rank in self._ranks()]
            how = _reduction(opts, output)
            return self.kv.allreduce(_numbered(name, len(blocks)), blocks, outs, wait=wait, **how)

        return self._reducing("reduce_scatter", opts, outputs, start)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        def start(name: str, wait: bool) -> Any:
            how = _reduction(opts, *inputs)
            given, taken = list(map(_summable, inputs)), list(map(_summable, outputs))
            names = _numbered(name, len(inputs))
            return self.kv.reduce_scatter(names, given, taken, wait=wait, **how)

        return self._reducing("reduce_scatter", opts, outputs, start)

    def reduce_scatter_single(self, output: Tensor, given: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [given], opts)

    # ---- Moving values

    def broadcast(self, tensors: list[Tensor] | Tensor, opts: Any = None) -> Work:
        listed = [tensors] if isinstance(tensors, Tensor) else tensors
        root = getattr(opts, "rootRank", opts or 0)

        def start(name: str, wait: bool) -> Any:
            return self.kv.broadcast(name, _movable(_only(listed)), root, wait=wait)

        return self._collective("broadcast", opts, listed, start)

    def _allgather_into_lists(
        self, name: str, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]
    ) -> tuple[Request, ...]:
        """`outputs` has a list for each rank. Each broadcasts its own, so sizes may differ."""
        names = _numbered(name, len(inputs))
        given = list(map(_movable, inputs))
        requests = []
        for rank, listed in enumerate(self._of_each(outputs)):
            taken = list(map(_movable, listed))
            keys = [f"{key} of rank {rank}" for key in names]
            sends = rank == self.kv.rank
            requests.append(self.kv.broadcast(keys, given if sends else taken, rank, wait=False))
            for key, one, own in zip(keys, given, taken, strict=True) if sends else ():
                copy = self._for_rank(rank, one), self._for_rank(rank, own)
                requests.append(self.kv.all_to_all(key, *copy, wait=False))
        return tuple(requests)

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        def start(name: str, _: bool) -> Any:
            listed = [[output] for output in _only(outputs)]
            return self._allgather_into_lists(name, listed, [_only(inputs)])

        return self._collective("all_gather", opts, list(itertools.chain(*outputs)), start)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        def start(name: str, _: bool) -> Any:
            return self._allgather_into_lists(name, outputs, inputs)

        return self._collective("all_gather", opts, list(itertools.chain(*outputs)), start)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        def start(name: str, wait: bool) -> Any:
            given, taken = list(map(_movable, inputs)), list(map(_movable, outputs))
            return self.kv.allgather(_numbered(name, len(inputs)), given, taken, wait=wait)

        return self._collective("all_gather", opts, outputs, start)

    def all_gather_single(self, output: Tensor, given: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [given], opts)

    def _ranks(self) -> range:
        return range(self.kv.size)

    def _of_each(self, listed: Sequence[Any]) -> Sequence[Any]:
        if len(listed) != self.kv.size:
            raise InvalidError(f"it needs a list of {self.kv.size}, and not of {len(listed)}")
        return listed

    def _for_rank(self, rank: int, tensor: Tensor) -> list[Tensor | None]:
        if not 0 <= rank < self.kv.size:
            raise InvalidError(f"rank {rank} is not one of the {self.kv.size}")
        return [tensor if other == rank else None for other in self._ranks()]

    def _exchange(
        self, name: str, inputs: Sequence[Any], outputs: Sequence[Any], wait: bool
    ) -> Any:
        given, taken = (
            [None if one is None else _movable(one) for one in listed]
            for listed in (inputs, outputs)
        )
        return self.kv.all_to_all(name, given, taken, wait=wait)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        def start(name: str, wait: bool) -> Any:
            taken = _only(outputs) if opts.rootRank == self.kv.rank else [None] * self.kv.size
            return self._exchange(name, self._for_rank(opts.rootRank, _only(inputs)), taken, wait)

        return self._collective("gather", opts, list(itertools.chain(*outputs)), start)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        def start(name: str, wait: bool) -> Any:
            given = _only(inputs) if opts.rootRank == self.kv.rank else [None] * self.kv.size
            return self._exchange(name, given, self._for_rank(opts.rootRank, _only(outputs)), wait)

        return self._collective("scatter", opts, outputs, start)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        def start(name: str, wait: bool) -> Any:
            return self._exchange(name, inputs, outputs, wait)

        return self._collective("all_to_all", opts, outputs, start)

    def all_to_all_single(
        self,
        output: Tensor,
        given: Tensor,
        output_sizes: Sequence[int] | None,
        input_sizes: Sequence[int] | None,
        opts: Any = None,
    ) -> Work:
        def start(name: str, wait: bool) -> Any:
            inputs = _split(given.detach(), input_sizes, self.kv.size)
            outputs = _split(output.detach(), output_sizes, self.kv.size)
            return self._exchange(name, inputs, outputs, wait)

        return self._collective("all_to_all", opts, [output], start)

    def barrier(self, opts: Any = None) -> Work:
        """As Gloo's, it is complete only when this rank's earlier collectives are."""
        timeout = getattr(opts, "timeout", None)
        limited = timeout is not None and timeout.total_seconds() > 0

        def start(name: str, wait: bool) -> Any:
            earlier = tuple(self._unfinished)
            self._unfinished.clear()
            nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
            return *earlier, self.kv.allreduce(name, nothing, wait=wait and not limited)

        work = self._collective("barrier", opts, [], start)
        work.timeout = timeout if limited else None
        return work

    # ---- Between two ranks

    def send(self, tensors: list[Tensor], to: int, tag: int = 0) -> Work:
        with self._errors("send"):
            request = self.kv.send(f"tag {tag}", _movable(_only(tensors)), to, wait=False)
        return Work([request], tensors)

    def recv(self, tensors: list[Tensor], sender: int, tag: int = 0) -> Work:
        with self._errors("recv"):
            request = self.kv.receive(f"tag {tag}", _movable(_only(tensors)), sender, wait=False)
        work = Work([request], tensors)
        work.sender = sender
        return work

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        raise dist.DistBackendError("gradkv refuses a recv from any rank: give src")

    # ---- The group itself

    def shutdown(self) -> None:
        self._closer.close()

    def abort(self) -> None:
        with contextlib.suppress(Error):
            self.kv.abort("its process group was aborted")
        self._closer.close()

    def getBackendName(self) -> str:
        return NAME

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    @property
    def group_name(self) -> Any:
        return self._name

    @property
    def group_desc(self) -> str:
        return self._description

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        """The group is its own backend, which can neither split nor coalesce."""
        return self

    supports_splitting = supports_coalescing = False

    def __repr__(self) -> str:
        return f"<gradkv process group {self._name!r}, rank {self.kv.rank} of {self.kv.size}>"

    # The names in earlier versions of PyTorch.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


def _create(wanted: Any, pg_options: Mapping[str, Any] | None) -> ProcessGroup:
    """A subgroup has the options of the world, as far as it is given no others."""
    if pg_options is not None and not isinstance(pg_options, Mapping):
        raise TypeError(f"gradkv's pg_options are a dict, and not {type(pg_options).__name__}")
    world = dist.group.WORLD if wanted.global_ranks_in_group else None
    options = {**getattr(world, "options", {}), **(pg_options or {})}
    subgroup = None if world is None else wanted.group_id
    try:
        kv = connect(
            wanted.store, wanted.group_rank, wanted.group_size, wanted.timeout, options, subgroup
        )
    except Error as error:
        raise as_backend_error(error) from error
    return ProcessGroup(kv, wanted.store, options)


dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
