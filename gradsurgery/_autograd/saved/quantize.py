"""Floating-point tensors rounded, without bias, to 8, 4 or 2 bits an element.

Each group of consecutive elements gets evenly spaced levels from its minimum to its maximum. An element goes
to one of the two levels around it, at random, so that it is right on average.

There are two kinds of grid. `_GuardedGrid` is right for any values and never reads one on the host.
`_PlainGrid` needs far fewer passes, but only a look at the values tells whether it applies, and that look is
free only on a CPU.
"""

from dataclasses import dataclass
from math import inf, nan

import torch
from torch import Tensor

from gradsurgery._autograd.saved.bits import pack_codes, split_chunks, unpack_codes
from gradsurgery._autograd.saved.noise import RoundingNoise

# A group's bounds are kept unrounded, so that constants and masks come back exact. Over this many float32
# elements they cost an eighth of a bit each.
GROUP_SIZE = 512

# Scores are masked with -1e4, -1e9, `finfo.min` or -inf. A minimum this far below the rest is taken for that.
_MASK_DEPTH, _MASK_RATIO = 5000, 50
_MASK_SPREAD = 0.998  # A mask that was added leaves values that differ a little.

_HAS_MASK, _HAS_POSITIVE_INF, _HAS_NAN = 1, 2, 4


@dataclass(frozen=True, eq=False, slots=True)
class _PlainGrid:
    """Levels for groups whose values are all finite and unmasked. One row for each group."""

    low: Tensor
    step: Tensor

    @classmethod
    def fit(cls, groups: Tensor, top_code: int) -> "_PlainGrid | None":
        limits = torch.finfo(groups.dtype)
        # Two reductions, because `aminmax` along a dimension is ten times slower than both together.
        low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
        step = high.sub_(low).div_(top_code).clamp_min_(limits.tiny)
        # One test is enough. A non-finite element makes its step inf or NaN, and near overflow floats lie so
        # far apart that only a constant group has a step this small.
        return cls(low, step) if step.max().item() * top_code < _MASK_DEPTH else None

    @property
    def nbytes(self) -> int:
        return self.low.nbytes + self.step.nbytes

    def encode(self, groups: Tensor, noise: Tensor, out: Tensor) -> Tensor:
        """Floats whose whole parts are the codes. `out` may be `groups`."""
        torch.sub(groups, self.low, out=out)
        return torch.addcdiv(noise, out, self.step, out=out)

    def decode_(self, codes: Tensor) -> None:
        """Turn codes, held as floats, into values."""
        # One `addcmul` is four times slower: it is not vectorised when two operands are broadcast.
        codes.mul_(self.step).add_(self.low)


@dataclass(frozen=True, eq=False, slots=True)
class _GuardedGrid:
    """Levels for any values, with the methods of `_PlainGrid`.

    A group with masked elements reserves its first code for them, and one with +inf or NaN its last code. The
    other elements share the rest. Distances are halved, since `high - low` can overflow.
    """

    low: Tensor
    high: Tensor
    mask_value: Tensor
    flags: Tensor
    top_code: int

    @classmethod
    def fit(cls, groups: Tensor, top_code: int) -> "_GuardedGrid":
        high = groups.nan_to_num(-inf, -inf, -inf).amax(1, keepdim=True)
        unmasked = groups.nan_to_num(inf, inf, -inf)
        least = unmasked.amin(1, keepdim=True)
        above = unmasked.masked_fill_(unmasked <= least * _MASK_SPREAD, inf).amin(1, keepdim=True)
        has_mask = least.isneginf() | (least < -_MASK_DEPTH - _MASK_RATIO * torch.maximum(high.abs(), above.abs()))
        low, mask_value = torch.where(has_mask, above, least), least.masked_fill(~has_mask, -inf)
        largest = groups.amax(1, keepdim=True)
        flags = has_mask.to(torch.uint8) * _HAS_MASK
        flags.add_(largest.isposinf(), alpha=_HAS_POSITIVE_INF).add_(largest.isnan(), alpha=_HAS_NAN)
        # The bounds are infinite in a group with no finite element.
        return cls(low.nan_to_num_(0, 0, 0), high.nan_to_num_(0, 0, 0), mask_value, flags, top_code)

    @property
    def nbytes(self) -> int:
        return self.low.nbytes + self.high.nbytes + self.mask_value.nbytes + self.flags.nbytes

    def encode(self, groups: Tensor, noise: Tensor, out: Tensor) -> Tensor:
        first_code, _, half_step = self._finite_levels()
        masked = groups <= self.mask_value * _MASK_SPREAD
        torch.add(self.low * -0.5, groups, alpha=0.5, out=out)
        torch.addcdiv(noise, out, half_step, out=out)
        return out.add_(first_code).masked_fill_(masked, 0).nan_to_num_(self.top_code, self.top_code)

    def decode_(self, codes: Tensor) -> None:
        first_code, steps, half_step = self._finite_levels()
        codes.sub_(first_code)
        below, above = codes < 0, codes > steps
        codes.mul_(half_step)
        torch.minimum((self.low + codes).add_(codes), self.high, out=codes)
        torch.where(below, self.mask_value, codes, out=codes)
        last_value = torch.full_like(self.low, inf).masked_fill_(self.flags >= _HAS_NAN, nan)
        torch.where(above, last_value, codes, out=codes)

    def _finite_levels(self) -> tuple[Tensor, Tensor, Tensor]:
        """The code of `low`, the number of steps from there to `high`, and half a step."""
        dtype = self.low.dtype
        first_code = (self.flags & _HAS_MASK).to(dtype)
        steps = self.top_code - first_code - (self.flags >= _HAS_POSITIVE_INF).to(dtype)
        half_range = torch.sub(self.high * 0.5, self.low, alpha=0.5)
        return first_code, steps, half_range.div_(steps).clamp_min_(torch.finfo(dtype).tiny)


_Chunk = tuple[Tensor, _PlainGrid | _GuardedGrid]  # Packed codes, and the levels that they stand for.


@dataclass(frozen=True, eq=False, slots=True)
class Quantized:
    """A compressed tensor. It shares no memory with the original."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    bits: int
    _chunks: tuple[_Chunk, ...]

    @property
    def nbytes(self) -> int:
        """The bytes of all the tensors held."""
        return sum(packed.nbytes + grid.nbytes for packed, grid in self._chunks)

    def restore(self) -> Tensor:
        """A new contiguous tensor of the rounded values."""
        restored = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        working_dtype = _working_dtype(self.dtype)
        for target, (packed, grid) in zip(split_chunks(restored), self._chunks, strict=True):
            codes = unpack_codes(packed, self.bits).view(-1, GROUP_SIZE)
            if self.dtype == working_dtype and target.numel() == codes.numel():
                grid.decode_(target.view(-1, GROUP_SIZE).copy_(codes))
            else:
                values = codes.to(working_dtype)
                grid.decode_(values)
                target.view(-1).copy_(values.view(-1)[: target.numel()])
        return restored


def quantize(tensor: Tensor, bits: int, draw: int) -> Quantized:
    """Compress a contiguous floating-point tensor. The same `draw` gives the same rounding."""
    if bits not in (8, 4, 2):
        raise ValueError(f"bits must be 8, 4 or 2, not {bits!r}")
    if not tensor.is_floating_point():
        raise TypeError(f"only floating-point tensors can be quantized, not {tensor.dtype}")
    noise = RoundingNoise(draw, tensor.device)
    chunks = tuple(_quantize_chunk(values, bits, noise) for values in split_chunks(tensor))
    return Quantized(tensor.shape, tensor.dtype, tensor.device, bits, chunks)


def _quantize_chunk(values: Tensor, bits: int, noise: RoundingNoise) -> _Chunk:
    if missing := -values.numel() % GROUP_SIZE:
        # Repeating an element leaves the last group's bounds as they are.
        flat = values.view(-1)
        values = torch.cat([flat, flat[-1:].expand(missing)])
    groups = values.view(-1, GROUP_SIZE).to(_working_dtype(values.dtype))
    top_code = (1 << bits) - 1
    plain = _PlainGrid.fit(groups, top_code) if groups.is_cpu else None
    grid = plain or _GuardedGrid.fit(groups, top_code)
    # A converted copy is ours to overwrite. A second temporary of that size would make malloc return its
    # pages after every chunk, and faulting them back in costs several times the arithmetic.
    scratch = torch.empty_like(groups) if groups.dtype == values.dtype else groups
    codes = _truncate(grid.encode(groups, noise.like(groups), scratch), bits)
    return pack_codes(codes.view(-1), bits), grid


def _truncate(codes: Tensor, bits: int) -> Tensor:
    # A CPU converts floats to signed integers four times faster than to uint8.
    if bits == 8:
        return codes.to(torch.int16).to(torch.uint8)
    return codes.to(torch.int8).view(torch.uint8)


def _working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
