"""What is known about one storage: who saved it, and in which forms each rule holds it.

SavedTensors keep their record and share alive, and these refer back weakly, so all goes with the graph.
"""

import weakref
from collections.abc import Hashable, Iterable

from torch import Tensor

from gradsurgery._autograd.saved.geometry import ByFootprint, Footprint
from gradsurgery._autograd.saved.pieces import Piece
from gradsurgery._autograd.saved.saved_tensor import Claim, SavedTensor
from gradsurgery._autograd.saved.users_own import Payload
from gradsurgery._torch.versions import version


class SavedTensors(ByFootprint["weakref.WeakSet[SavedTensor]"]):
    def add(self, holder: SavedTensor) -> None:
        alike = self.get(holder.footprint)
        (self.put(holder.footprint, weakref.WeakSet()) if alike is None else alike).add(holder)

    def within(self, footprint: Footprint) -> list[SavedTensor]:
        """In the order of their saving, so that a run repeats."""
        return sorted((one for alike in self.covered_by(footprint) for one in alike), key=lambda one: one.draw)

    def take_within(self, footprint: Footprint) -> list[SavedTensor]:
        taken: list[SavedTensor] = []
        for alike in self.covered_by(footprint):
            taken += alike
            alike.clear()
        return taken


class StorageRecord:
    """One storage at one version."""

    __slots__ = ("dtype", "holders", "nbytes", "outputs", "shares", "storage", "version")

    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.storage = weakref.ref(storage)
        self.nbytes = storage.nbytes()
        self.version = version(tensor)
        self.dtype = tensor.dtype
        self.holders = SavedTensors()
        self.outputs: ByFootprint[Claim] = ByFootprint()
        self.shares: dict[int, weakref.ref[Share]] = {}


class Share:
    """What one rule was handed of one storage."""

    __slots__ = ("__weakref__", "_exact", "_pieces", "holders", "is_read", "order", "record", "stored", "traded")

    def __init__(self, record: StorageRecord, order: int) -> None:
        self.record, self.order = record, order
        self.is_read = False
        self.stored = 0  # Elements packed as values, which overlapping views count twice.
        self.holders: weakref.WeakSet[SavedTensor] = weakref.WeakSet()
        self.traded = SavedTensors()
        self._exact: ByFootprint[weakref.ref[SavedTensor]] = ByFootprint()
        self._pieces: dict[Hashable, ByFootprint[weakref.ref[Piece]]] = {}

    def keeps_exactly(self, footprint: Footprint) -> bool:
        return any(one() in self.holders for one in self._exact.covering(footprint))

    def add_exact(self, holder: SavedTensor) -> None:
        self._exact.put(holder.footprint, weakref.ref(holder))

    def find(self, form: Hashable, footprint: Footprint) -> Piece | None:
        pieces = self._pieces.get(form)
        return None if pieces is None else next(filter(None, (one() for one in pieces.covering(footprint))), None)

    def add_piece(self, form: Hashable, piece: Piece) -> None:
        piece.form = form
        self._pieces.setdefault(form, ByFootprint()).put(piece.footprint, weakref.ref(piece))

    def bytes_handed(self) -> int:
        return self._size(self.holders)

    def bytes_held(self) -> int:
        return self._size(one for one in self.holders if one.is_exact) + sum(one.packed.nbytes for one in self._held())

    def bytes_added(self) -> int:
        """What is held beside the original, as long as that lives."""
        storage, packed = self.record.storage(), [piece.packed for piece in self._held()]
        aliased = (one.bytes_within(storage) for one in packed if storage is not None and isinstance(one, Payload))
        return sum(one.nbytes for one in packed) - sum(aliased)

    def _held(self) -> set[Piece]:
        return {holder.piece for holder in self.holders if holder.piece is not None}

    def _size(self, holders: Iterable[SavedTensor]) -> int:
        counted: ByFootprint[bool] = ByFootprint()
        count = 0
        for footprint in sorted({one.footprint for one in holders}, key=lambda one: (-one.count, one)):
            if not any(counted.covering(footprint)):
                counted.put(footprint, True)
                count += footprint.count
        return min(self.record.nbytes, count * self.record.dtype.itemsize)
