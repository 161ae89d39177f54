"""Which elements of a storage a tensor covers, so that all views of one replacement can share it."""

import math
from typing import NamedTuple

from torch import Tensor


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def on(self, tensor: Tensor) -> Tensor:
        """These elements of the storage of `tensor`."""
        return tensor.as_strided(self.shape, self.strides, self.offset)


class Footprint(NamedTuple):
    """A set of elements, in a form that is equal for all views that only reorder, split or repeat them."""

    offset: int
    runs: tuple[tuple[int, int], ...]  # (size, stride), by rising stride.

    @classmethod
    def of(cls, geometry: Geometry) -> "Footprint":
        runs: list[tuple[int, int]] = []
        for stride, size in sorted(zip(geometry.strides, geometry.shape, strict=True)):
            if size == 1 or stride == 0:
                continue
            if runs and runs[-1][0] * runs[-1][1] == stride:
                runs[-1] = (runs[-1][0] * size, runs[-1][1])
            else:
                runs.append((size, stride))
        if _overlaps(runs):  # Windows, as from `unfold`: take the whole stretch once.
            runs = [(_span(runs), 1)]
        return cls(geometry.offset, tuple(runs))

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(size for size, _ in self.runs)

    @property
    def is_dense(self) -> bool:
        return self.count == _span(self.runs)

    def covers(self, other: "Footprint") -> bool:
        if not self.is_dense:
            return self == other
        return self.offset <= other.offset and other.offset + _span(other.runs) <= self.offset + self.count

    def once_each(self, geometry: Geometry) -> Geometry:
        """A view that has each element once, as like `geometry` in shape as it can be."""
        shape = tuple(size if stride else 1 for size, stride in zip(geometry.shape, geometry.strides, strict=True))
        if math.prod(shape) != self.count or _overlaps(sorted(_runs(geometry), key=lambda run: run[1])):
            return Geometry((self.count,), (1,), self.offset)
        return Geometry(shape, geometry.strides, geometry.offset)

    def compacted(self, geometry: Geometry) -> Geometry:
        """Where a covered view lies when these elements are stored in their order, without gaps."""
        if self.is_dense:
            return Geometry(geometry.shape, geometry.strides, geometry.offset - self.offset)
        strides = []
        for stride in geometry.strides:
            compact, before = 0, 1
            for size, run_stride in self.runs:
                if run_stride <= stride:
                    compact = stride // run_stride * before
                before *= size
            strides.append(compact)
        return Geometry(geometry.shape, tuple(strides), 0)


def _runs(geometry: Geometry) -> list[tuple[int, int]]:
    return [run for run in zip(geometry.shape, geometry.strides, strict=True) if run[0] != 1 and run[1]]


def _span(runs: "list[tuple[int, int]] | tuple[tuple[int, int], ...]") -> int:
    return 1 + sum((size - 1) * stride for size, stride in runs)


def _overlaps(runs: list[tuple[int, int]]) -> bool:
    return any(runs[at][1] < _span(runs[:at]) for at in range(1, len(runs)))
