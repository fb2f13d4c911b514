"""Whatever is not a plain contiguous buffer: PyTorch tensors, strided arrays, and mistakes."""

import functools
import importlib
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradkv.errors import InvalidError, UnsupportedError

Tensor: TypeAlias = Any
"""A NumPy array, a PyTorch tensor, or anything with the buffer protocol."""

# address, length, gkv_dtype, the object that keeps the memory, and what copies an output back
Adapted: TypeAlias = tuple[int, int, int, object, Callable[[], object] | None]

# In the order of gkv_dtype: gradkv's names, and those of NumPy and PyTorch.
DTYPES = {
    "f32": "float32",
    "f64": "float64",
    "f16": "float16",
    "bf16": "bfloat16",
    "i8": "int8",
    "u8": "uint8",
    "i32": "int32",
    "i64": "int64",
    "bool": "bool",
}
_NUMBERS = {name: number for number, name in enumerate(DTYPES.values(), 1)}
_NAMES = dict(enumerate(DTYPES.values(), 1))


def is_torch(value: Tensor) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def dtype_name(dtype: object) -> str:
    """Of a dtype of NumPy or PyTorch, which spell them alike."""
    return getattr(dtype, "name", str(dtype).removeprefix("torch."))


@functools.cache
def _number(dtype: object) -> int:
    """The gkv_dtype of a dtype of NumPy or PyTorch, or 0."""
    return _NUMBERS.get(dtype_name(dtype), 0)


def _unknown_dtype(key: str, dtype: object) -> InvalidError:
    return InvalidError(f"key '{key}': the dtype {dtype} is not one of {', '.join(_NUMBERS)}")


class OnGpuError(InvalidError):
    """A batch has a tensor that `gradkv._staging` has to stand in for. Nothing was started."""


def on_gpu(value: Tensor) -> bool:
    return is_torch(value) and value.is_cuda


def mark_written(value: Any) -> None:
    """Autograd does not see a write through a pointer."""
    if not value.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(value)


def is_expanded(tensor: Any) -> bool:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return bool(tensor.numel()) and any(n > 1 and not step for n, step in steps)


def check_dense(tensor: Any, what: str, writes: bool) -> None:
    """Refuses a tensor of PyTorch that cannot be copied element by element."""
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_meta or tensor.is_nested:
        raise InvalidError(
            f"{what}: a {tensor.layout} tensor on {tensor.device} has no dense data to pass"
        )
    if writes and is_expanded(tensor):
        raise InvalidError(f"{what}: the output is expanded, so its elements share memory")


def borrow_torch(value: Any, key: str, writes: bool) -> Any:
    """Checks a tensor that goes through a copy, and gives an alias that keeps its memory."""
    if not _number(value.dtype):
        raise _unknown_dtype(key, value.dtype)
    check_dense(value, f"key '{key}'", writes)
    plain = value.is_cuda or (value.is_cpu and value.is_contiguous())
    if plain and value.numel() and not value.data_ptr():
        raise InvalidError(f"key '{key}': this {type(value).__name__} has no memory of its own")
    if writes:
        mark_written(value)
    return value.detach()


def _adapt_torch(value: Any, key: str, reads: bool, writes: bool, in_batch: bool) -> Adapted:
    torch = sys.modules["torch"]
    number = _number(value.dtype)
    if number and value.is_cpu and value.layout is torch.strided and value.is_contiguous():
        value = value.detach()  # keeps the memory, even if the caller assigns to .data
        address = value.data_ptr()
        if address and address % value.element_size() == 0 and not value.is_neg():
            if writes:
                mark_written(value)
            return address, value.numel(), number, value, None
    value = borrow_torch(value, key, writes)
    if in_batch and value.is_cuda:
        raise OnGpuError(f"key '{key}': this tensor has to be on the CPU")

    # Both copies are synchronous, and so come after the work queued on a device's current stream.
    stage = torch.empty(value.shape, dtype=value.dtype, device="cpu")
    if reads:
        stage.copy_(value)

    def copy_back() -> None:
        with torch.inference_mode(value.is_inference()):
            value.copy_(stage)

    return stage.data_ptr(), stage.numel(), number, stage, copy_back if writes else None


def as_array(value: Tensor, key: str, writes: bool) -> Any:
    if isinstance(value, np.ndarray):
        return value
    try:
        return np.asarray(memoryview(value))
    except (TypeError, ValueError, BufferError):  # the last is JAX's, for bfloat16 or a GPU
        if hasattr(value, "__array__") and not writes:
            return np.asarray(value)
    raise InvalidError(
        f"key '{key}': expected a NumPy array, a PyTorch tensor or a "
        f"{'writable ' if writes else ''}buffer, not {type(value).__name__}"
    )


def adapt(value: Tensor, key: str, reads: bool, writes: bool, in_batch: bool = False) -> Adapted:
    """Finds or makes contiguous memory for `value`. The extension calls this."""
    if is_torch(value):
        return _adapt_torch(value, key, reads, writes, in_batch)
    array = as_array(value, key, writes)
    number = _number(array.dtype)
    if not number:
        raise _unknown_dtype(key, array.dtype)
    if writes and not array.flags.writeable:
        raise InvalidError(
            f"key '{key}': the result cannot be written to a read-only {type(value).__name__}"
        )
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array.ctypes.data, array.size, number, array, None
    stage = np.empty(array.shape, array.dtype.newbyteorder("="))
    if reads:
        np.copyto(stage, array)
    copy_back = functools.partial(np.copyto, array, stage) if writes else None
    return stage.ctypes.data, stage.size, number, stage, copy_back


def shape_of(value: Tensor, key: str) -> tuple[int, ...]:
    shape = getattr(value, "shape", None)
    return tuple(as_array(value, key, False).shape if shape is None else shape)


def empty(dtype: str, shape: Sequence[int], torch: bool = False) -> Tensor:
    """NumPy's, unless `torch` is asked for. A dtype that it lacks is PyTorch's or ml_dtypes'."""
    if not torch and not dtype.startswith(("bfloat", "float8", "float4")):
        return np.empty(shape, dtype)
    for library in ("torch",) if torch else ("torch", "ml_dtypes"):
        try:
            module = importlib.import_module(library)
            kind = getattr(module, dtype)
        except (ImportError, AttributeError):
            continue
        if library == "torch":
            return module.empty(shape, dtype=kind, device="cpu")
        return np.empty(shape, kind)
    if torch:
        raise UnsupportedError(f"to hold the result, install a PyTorch that has {dtype}")
    raise UnsupportedError(f"NumPy has no {dtype}: install PyTorch or ml_dtypes to hold the result")


def block_of(whole: Tensor, key: str, blocks: int) -> Tensor:
    """A new tensor for one of so many blocks: some of the rows, or flat if they do not divide."""
    shape = shape_of(whole, key)
    if math.prod(shape) % blocks:
        raise InvalidError(f"'{key}': {math.prod(shape)} elements do not divide by {blocks} ranks")
    if not shape or shape[0] % blocks:
        shape = (math.prod(shape),)
    shape = (shape[0] // blocks, *shape[1:])
    if is_torch(whole):
        return whole.new_empty(shape)
    return np.empty(shape, as_array(whole, key, False).dtype)


def gathered(number: int, data: bytearray, like: Tensor) -> Tensor:
    """A rank's part of a gather, in the form of this rank's own: only its bytes have travelled."""
    dtype = _NAMES[number]
    if dtype == "uint8" and isinstance(like, bytes | bytearray):
        return bytes(data)
    length = len(data) // (2 if dtype == "bfloat16" else np.dtype(dtype).itemsize)
    own = shape_of(like, "")
    row = math.prod(own[1:])
    if not own and length == 1:
        shape: tuple[int, ...] = ()
    else:
        shape = (length // row, *own[1:]) if row and length % row == 0 else (length,)
    if not is_torch(like) and dtype != "bfloat16":
        return np.frombuffer(data, dtype).reshape(shape)
    part = empty(dtype, shape, is_torch(like))
    if length:
        raw = part.reshape(-1).view(sys.modules["torch"].uint8 if is_torch(part) else np.uint8)
        np.asarray(raw)[:] = np.frombuffer(data, np.uint8)
    return part
