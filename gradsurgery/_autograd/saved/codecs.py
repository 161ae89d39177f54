"""The forms in which a saved tensor can be held."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from gradsurgery._autograd.saved.bits import pack_mask, pack_positive, unpack_mask
from gradsurgery._autograd.saved.quantize import quantize
from gradsurgery._errors import Misfit
from gradsurgery._torch.internals import version

TINY = 64  # Fewer elements than this are not worth a group's bounds or a mask's bookkeeping.
_FP16_LARGEST_POWER, _FP16_SMALLEST = 15, 2.0**-24


class Packed(Protocol):
    @property
    def nbytes(self) -> int: ...

    def restore(self) -> Tensor:
        """A tensor of the shape and dtype that was packed."""


class Codec:
    """How one rule replaces values. The built-ins are handed contiguous tensors."""

    built_in = True
    coarse = False  # Rounds to a grid, so that small values lose their sign and their relative precision.

    def shrinks(self, tensor: Tensor) -> bool:
        return True

    def pack(self, tensor: Tensor, draw: int) -> Packed:
        """`draw` selects the noise, where rounding is random."""
        raise NotImplementedError


@dataclass(frozen=True)
class Converted:
    data: Tensor
    dtype: torch.dtype
    scale: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return self.data.untyped_storage().nbytes()

    def restore(self) -> Tensor:
        restored = self.data.to(self.dtype)
        return restored if self.scale is None else restored.mul_(self.scale)


class Cast(Codec):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def shrinks(self, tensor: Tensor) -> bool:
        return tensor.element_size() > self.dtype.itemsize

    def pack(self, tensor: Tensor, draw: int) -> Packed:
        if self.dtype is not torch.float16:
            return Converted(tensor.to(self.dtype), tensor.dtype)
        # fp16's range is short. A power of two keeps large values finite, and a floor keeps a ReLU's sign.
        largest = tensor.nan_to_num(0, 0, 0).abs_().amax()
        power = (largest.log2().ceil() - _FP16_LARGEST_POWER).exp2()
        scale = torch.where(largest > torch.finfo(torch.float16).max, power, 1)
        half = (tensor / scale).half()
        return Converted(torch.where(tensor > 0, half.clamp(min=_FP16_SMALLEST), half), tensor.dtype, scale)


class Integers(Codec):
    coarse = True

    def __init__(self, bits: int) -> None:
        self.bits = bits

    def shrinks(self, tensor: Tensor) -> bool:
        return tensor.numel() >= TINY and tensor.element_size() > 1

    def pack(self, tensor: Tensor, draw: int) -> Packed:
        return quantize(tensor, self.bits, draw)


@dataclass(frozen=True)
class Mask:
    """One bit for each element, which comes back as `off` or `on`."""

    bits: Tensor
    shape: torch.Size
    dtype: torch.dtype
    on: float = 1
    off: float = 0

    @classmethod
    def of_signs(cls, tensor: Tensor) -> "Mask":
        return cls(pack_positive(tensor), tensor.shape, tensor.dtype)

    @classmethod
    def of_range(cls, tensor: Tensor, low: float, high: float) -> "Mask":
        outside = (tensor <= low).logical_or_(tensor >= high)
        return cls(pack_mask(outside), tensor.shape, tensor.dtype, on=-torch.inf, off=low / 2 + high / 2)

    @classmethod
    def of_two_values(cls, tensor: Tensor) -> "Mask | None":
        """A mask if each element is either zero or one positive number. Reads values, so only for a CPU."""
        flat = tensor.view(-1)
        if flat[:TINY].unique().numel() > 2:
            return None
        low, high = (float(bound) for bound in flat.aminmax())
        if not 0 <= low <= high < torch.inf or flat.count_nonzero() != (flat == high).count_nonzero():
            return None
        return cls(pack_positive(tensor), tensor.shape, tensor.dtype, on=high)

    @property
    def nbytes(self) -> int:
        return self.bits.nbytes

    def restore(self) -> Tensor:
        if self.off != 0 or self.on < 0:
            mask = unpack_mask(self.bits, self.shape)
            return torch.full_like(mask, self.off, dtype=self.dtype).masked_fill_(mask, self.on)
        restored = unpack_mask(self.bits, self.shape, self.dtype)
        return restored if self.on == 1 else restored.mul_(self.on)


def narrowed(indices: Tensor, count: int) -> Packed:
    """Indices below `count`, in the narrowest type that holds them."""
    types = (torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64)
    return Converted(indices.to(next(t for t in types if count - 1 <= torch.iinfo(t).max), copy=True), indices.dtype)


class UsersOwn(Codec):
    """A function that gives the replacement itself, or an object with `pack` and `unpack`."""

    built_in = False

    def __init__(self, name: str, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor] | None) -> None:
        self.name, self._pack, self._unpack = name, pack, unpack

    def pack(self, tensor: Tensor, draw: int) -> Packed:
        before = version(tensor)
        payload = self._call(self._pack, tensor, "packing")
        if version(tensor) != before:
            raise Misfit(f"{self.name} changed the tensor in place, while the model still uses it. Return a new one.")
        if self._unpack is None:
            self._check(payload, tensor.shape)
        return _Payload(self, payload, tensor.shape, tensor.dtype, tensor.device)

    def unpack(self, payload: Any, shape: torch.Size) -> Tensor:
        return self._check(payload if self._unpack is None else self._call(self._unpack, payload, "unpacking"), shape)

    def _call(self, function: Callable[[Any], Any], argument: Any, doing: str) -> Any:
        try:
            return function(argument)
        except Exception as error:
            raise Misfit(f"{self.name} raised {type(error).__name__} while {doing}: {error}") from error

    def _check(self, result: Any, shape: torch.Size) -> Tensor:
        if not isinstance(result, Tensor) or result.shape != shape:
            got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise Misfit(
                f"{self.name} gave {got} for a saved tensor of shape {tuple(shape)}. Return a tensor of the same "
                "shape. To store another form, write a class with `pack` and `unpack`."
            )
        return result


@dataclass(frozen=True)
class _Payload:
    codec: UsersOwn
    payload: Any
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @property
    def nbytes(self) -> int:
        return sum(dict(_blocks(self.payload, 4)).values())

    def restore(self) -> Tensor:
        return self.codec.unpack(self.payload, self.shape).to(self.device, self.dtype)


def _blocks(value: Any, depth: int) -> list[tuple[int, int]]:
    """The identity and size of each block of memory in a user's payload."""
    if isinstance(value, Tensor):
        if value.is_sparse:
            return _blocks((value.coalesce().indices(), value.coalesce().values()), 1)
        storage = (value if value.layout is torch.strided else value.values()).untyped_storage()
        return [(storage.data_ptr(), storage.nbytes())]
    if isinstance(value, bytes) or hasattr(value, "__array_interface__"):
        return [(id(value), memoryview(value).nbytes)]
    if not isinstance(value, (tuple, list)):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return [block for item in value for block in _blocks(item, depth - 1)] if depth else []
