"""What autograd keeps in place of a saved tensor, and what is known about the storage behind it."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gradsurgery._autograd.saved.codecs import Codec, Packed
from gradsurgery._autograd.saved.geometry import Footprint, Geometry
from gradsurgery._autograd.saved.roles import Role
from gradsurgery._torch import internals
from gradsurgery._torch.internals import Hooks

INPUT, OUTPUT, MODULE = range(3)  # Where rules overlap, the lowest wins.


class Claimant(Protocol):
    """One rule at one site."""

    label: str
    codec: Codec
    order: int  # The rule's position in its file.

    def replaced(self) -> None:
        """Backward used a replacement."""

    def account(self, record: "Record") -> None:
        """Backward is reading the first of the tensors that the rule was handed from this storage."""

    def warn(self, topic: str, message: str) -> None: ...


class Claim(NamedTuple):
    """A rule's right to a saved tensor. `geometry` is that of the site's tensor, if it has the same memory."""

    rank: int
    claimant: Claimant
    geometry: Geometry | None = None

    @property
    def precedence(self) -> tuple[int, int]:
        return self.rank, self.claimant.order


class Piece:
    """Some elements of a storage in a packed form, from which every view of them can be restored."""

    __slots__ = ("__weakref__", "_layout", "footprint", "packed")

    def __init__(self, tensor: Tensor, geometry: Geometry, pack: Callable[[Tensor], Packed], *, flat: bool) -> None:
        self.footprint = Footprint.of(geometry)
        geometry = self.footprint.once_each(geometry)
        self._layout = None if flat else self.footprint.compacted(geometry)
        elements = geometry.on(tensor)
        self.packed = pack(in_memory_order(elements) if flat else elements)

    def restore(self, geometry: Geometry) -> Tensor:
        values, layout = self.packed.restore(), self._layout
        if layout is not None and values.stride() != layout.strides:
            values = values.new_empty_strided(layout.shape, layout.strides).copy_(values)
        shape, strides, offset = self.footprint.compacted(geometry)
        return values.as_strided(shape, strides, offset + int(values.storage_offset()))


def in_memory_order(tensor: Tensor) -> Tensor:
    """A contiguous tensor. No copy for one that is only permuted, such as `channels_last`."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).contiguous()


class Record:
    """One storage at one version: who saved it, and which rules marked it as their output."""

    __slots__ = ("__weakref__", "accounted", "dtype", "holders", "nbytes", "outputs", "storage", "version")

    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.storage = weakref.ref(storage)
        self.nbytes = storage.nbytes()
        self.version = internals.version(tensor)
        self.dtype = tensor.dtype
        self.holders: weakref.WeakSet[Holder] = weakref.WeakSet()
        self.outputs: list[Claim] = []
        self.accounted: set[int] = set()

    def held_for(self, order: int) -> list["Holder"]:
        return [one for one in self.holders if one.claim is not None and one.claim.claimant.order == order]

    def bytes_of(self, order: int) -> tuple[int, int]:
        """What the rule at position `order` was handed of this storage, and what it holds."""
        holders = self.held_for(order)
        kept = self._size([holder for holder in holders if holder.is_exact])
        return self._size(holders), kept + self.packed_bytes(holders)

    @staticmethod
    def packed_bytes(holders: list["Holder"]) -> int:
        pieces = {piece for holder in holders for piece in (holder.values, holder.mask) if piece is not None}
        return sum(piece.packed.nbytes for piece in pieces)

    def _size(self, holders: list["Holder"]) -> int:
        prints = {holder.footprint for holder in holders}
        widest = [one for one in prints if not any(other != one and other.covers(one) for other in prints)]
        return min(self.nbytes, sum(one.count for one in widest) * self.dtype.itemsize)


class Holder:
    """Stands for one saved tensor. It starts with the original, which it may later trade for pieces."""

    __slots__ = (
        "__weakref__", "claim", "detail", "footprint", "foreign", "geometry", "mask", "original", "outer", "record",
        "role", "tracked", "values", "version", "watcher",
    )  # fmt: skip

    def __init__(self, tensor: Tensor, outer: Hooks | None) -> None:
        # Detached, or a saved output would keep its own node alive for ever.
        self.original: Tensor | None = tensor.detach()
        self.watcher = self.original
        self.version = internals.version(tensor)
        self.tracked = tensor.requires_grad
        self.outer = outer
        self.foreign: tuple[Any] | None = None
        self.record: Record | None = None
        self.claim: Claim | None = None
        self.role: Role | None = None
        self.detail: Any = None  # The bounds of a RANGE, or the count of INDICES.
        self.values: Piece | None = None
        self.mask: Piece | None = None

    def describe(self, record: Record, tensor: Tensor) -> None:
        self.record = record
        self.geometry = Geometry.of(tensor)
        self.footprint = Footprint.of(self.geometry)
        record.holders.add(self)

    @property
    def is_exact(self) -> bool:
        return self.original is not None or self.foreign is not None

    def keep(self, tensor: Tensor) -> None:
        """Hold it exactly, through the hooks that the user had on, such as `save_on_cpu`."""
        self.values = self.mask = None
        if self.outer is None:
            self.original = tensor
        elif self.foreign is None:
            self.foreign = (self.outer[0](tensor),)
            self._drop_original()

    def trade(self, values: Piece | None, mask: Piece | None) -> None:
        self.values, self.mask, self.foreign = values, mask, None
        self._drop_original()

    def restore(self) -> Tensor:
        # Hooks switch off autograd's own check, so this repeats it, in its words.
        if internals.version(self.watcher) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {self.watcher.dtype} tensor is at version {internals.version(self.watcher)}; expected version "
                f"{self.version} instead. Hint: enable anomaly detection to find the operation that failed to "
                "compute its gradient, with torch.autograd.set_detect_anomaly(True)."
            )
        if self.original is not None:
            return self.original
        if self.foreign is not None and self.outer is not None:
            return self.outer[1](self.foreign[0])
        values, mask = (None if piece is None else piece.restore(self.geometry) for piece in (self.values, self.mask))
        if values is None:
            return self.watcher.new_zeros(()).expand(self.geometry.shape) if mask is None else mask
        if mask is None:
            return values
        return torch.where(mask > 0, values.clamp(min=torch.finfo(values.dtype).tiny), values.clamp(max=0))

    def _drop_original(self) -> None:
        if self.watcher.numel():
            self.watcher = internals.version_watcher(self.watcher)
        self.original = None
