"""One tensor of a model as a key: the form in which it travels, and whether it has changed."""

import dataclasses
import weakref
from typing import TypeAlias

import torch

from gradkv import _core, _tensors

Layout: TypeAlias = tuple[torch.dtype, tuple[int, ...]]
Digest: TypeAlias = tuple[torch.dtype, torch.Size, int]

DTYPES = {short: getattr(torch, name) for short, name in _tensors.DTYPES.items()}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# A prime, so that moving whole rows or channels of a tensor moves them to other columns.
_COLUMNS = 4093


def fits_a_key(tensor: torch.Tensor) -> bool:
    has_own_memory = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return has_own_memory and tensor.layout is torch.strided and not tensor.is_quantized


def _real(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd does not see writes to the result."""
    return torch.view_as_real(tensor.data.resolve_conj()) if tensor.is_complex() else tensor.data


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's own memory if a key can have that form, and otherwise a copy that loses nothing.

    A complex number becomes two real ones, in a last dimension.
    """
    real = _real(tensor)
    if real.dtype not in DTYPES.values():
        return real.to(torch.float32 if real.is_floating_point() else torch.int64).contiguous()
    return real.contiguous() if _tensors.is_expanded(real) else real


def restored(value: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Undoes `stand_in`."""
    return (torch.view_as_complex(value) if like.is_complex() else value).to(like)


def layout_of(value: torch.Tensor) -> Layout:
    return value.dtype, tuple(value.shape)


def _column_sums(values: torch.Tensor) -> torch.Tensor:
    """Of their bits. It stands for a tensor that would take too long to copy from its device."""
    bits = values.reshape(-1).view(_INTEGERS[values.element_size()])
    rows, rest = divmod(bits.numel(), _COLUMNS)
    sums = bits[: rows * _COLUMNS].view(rows, _COLUMNS).sum(0, dtype=bits.dtype)
    sums[:rest] += bits[rows * _COLUMNS :]
    return sums.cpu()


def digest(tensor: torch.Tensor) -> Digest:
    """Changes when the tensor does. It costs one read, and no copy is kept.

    Autograd's version would cost nothing, but misses all that is done through `.data`.
    """
    values = tensor.contiguous() if tensor.is_cpu else _column_sums(_real(tensor))
    return tensor.dtype, tensor.shape, _core.hash(values.data_ptr(), values.nbytes)


@dataclasses.dataclass(eq=False)
class Entry:
    """What this process knows of a key. All optimizers of the store share it.

    The store forgets it at a restore or a delete, after which any model may take the key.
    """

    key: str
    model: weakref.ref[torch.nn.Module]
    tensor: weakref.ref[torch.Tensor]
    trainer: object = None
    """Stands for the optimizer that updates the key, if one does."""
    was_trained: bool = False
    layout: Layout | None = None
    """Of the key, if that holds the tensor as it was last marked."""
    _digest: Digest | None = None

    def has_changed(self, tensor: torch.Tensor) -> bool:
        return digest(tensor) != self._digest

    def mark(self, tensor: torch.Tensor) -> bool:
        """Takes the tensor as unchanged from here on. Tells whether it had changed."""
        before, self._digest = self._digest, digest(tensor)
        self.tensor = weakref.ref(tensor)
        return self._digest != before

    def orphan(self, layout: Layout) -> None:
        """For when the trained tensor has been replaced. The key may hold any value by now."""
        self.trainer, self.layout, self._digest = None, layout, None

    def take(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        """Gives the tensor what was read into its `stand_in`.

        Autograd hears only of a real change, so graphs that use a constant stay valid.
        """
        if value.data_ptr() != tensor.data_ptr():
            if not _tensors.is_expanded(tensor):
                tensor.data.copy_(restored(value, tensor))
            elif not torch.equal(value, stand_in(tensor)):
                tensor.data = restored(value, tensor)
        if self.mark(tensor):
            _tensors.mark_written(tensor)
