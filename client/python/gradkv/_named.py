"""A publication's tensors: safetensors' dtypes, and the plain memory that the library works on."""

import functools
import math
import sys
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradkv import _tensors
from gradkv._tensors import Tensor
from gradkv.errors import InvalidError, UnsupportedError

Shape: TypeAlias = tuple[int, ...]

# name, dtype, shape, its box's start and extent if it has one, and address
Named: TypeAlias = tuple[str, str, Shape, Shape | None, Shape | None, int]

# safetensors' names, and those of NumPy, PyTorch and ml_dtypes.
_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}
_SPELLINGS = {name: dtype for dtype, name in _DTYPES.items()}


def checked(value: Tensor, name: str, *, writes: bool = False) -> Tensor:
    """As an array or a tensor of PyTorch, which keeps the memory even if `.data` is assigned to."""
    if not _tensors.is_torch(value):
        array = _tensors.as_array(value, name, writes)
        if writes and not array.flags.writeable:
            raise InvalidError(f"tensor '{name}': the output is read-only")
        return array
    _tensors.check_dense(value, f"tensor '{name}'", writes)
    if value.numel() and not _has_memory(value):
        raise InvalidError(f"tensor '{name}': this {type(value).__name__} has no memory of its own")
    return value.detach()


def _has_memory(tensor: Any) -> bool:
    try:
        return bool(tensor.untyped_storage().data_ptr())
    except RuntimeError:  # as from a subclass that wraps other tensors
        return False


@functools.cache
def _spelling(dtype: object) -> str | None:
    return _SPELLINGS.get(_tensors.dtype_name(dtype))


def dtype_of(tensor: Tensor, name: str) -> str:
    if dtype := _spelling(tensor.dtype):
        return dtype
    raise InvalidError(
        f"tensor '{name}': the dtype {tensor.dtype} is not one of {', '.join(_SPELLINGS)}"
    )


def published_shape(dtype: str, shape: Sequence[int]) -> Shape:
    """PyTorch counts the elements of F4 in pairs, and safetensors one by one."""
    return (*shape[:-1], 2 * math.prod(shape[-1:])) if dtype == "F4" else tuple(shape)


def held_as(dtype: str, shape: Sequence[int]) -> tuple[str, Shape]:
    """The dtype and shape of what holds such a tensor: plain bytes, where no library has it."""
    if dtype == "F4" and shape and shape[-1] % 2 == 0:
        return dtype, (*shape[:-1], shape[-1] // 2)
    if bits := {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}.get(dtype):
        return "U8", ((math.prod(shape) * bits + 7) // 8,)
    return dtype, tuple(shape)


def empty(dtype: str, shape: Shape, torch: bool) -> Tensor:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"no library that gradkv knows can hold a tensor of {dtype}")
    return _tensors.empty(_DTYPES[dtype], shape, torch)


def address(tensor: Tensor) -> int:
    return int(tensor.ctypes.data if isinstance(tensor, np.ndarray) else tensor.data_ptr())


def identity(tensor: Tensor) -> Hashable:
    """Equal for tensors that are tied."""
    if not math.prod(tensor.shape):
        return object()
    if isinstance(tensor, np.ndarray):
        return address(tensor), tensor.dtype, tensor.shape, tensor.strides
    where = tensor.device, address(tensor), tensor.is_neg(), tensor.is_conj()
    return *where, tensor.dtype, tensor.shape, tensor.stride()


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory has the elements themselves, in row-major order."""
    if isinstance(tensor, np.ndarray):
        return tensor.flags.c_contiguous and tensor.dtype.isnative
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj())


def plain_like(tensor: Tensor) -> Tensor:
    if isinstance(tensor, np.ndarray):
        return np.empty(tensor.shape, tensor.dtype.newbyteorder("="))
    return sys.modules["torch"].empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def copy(target: Tensor, source: Tensor) -> None:
    """It is synchronous, and so comes after the work queued on a GPU's current stream."""
    if isinstance(target, np.ndarray):
        np.copyto(target, source)
        return
    torch = sys.modules["torch"]
    with torch.inference_mode(target.is_inference()):
        if _spelling(target.dtype) == "F4":  # which PyTorch cannot copy by strides
            target, source = target.view(torch.uint8), source.view(torch.uint8)
        target.copy_(source)


def plain(tensor: Tensor) -> Tensor:
    """The tensor itself, if it is plain, and otherwise a copy that is."""
    if is_plain(tensor):
        return tensor
    stage = plain_like(tensor)
    copy(stage, tensor)
    return stage
