"""Who saved each storage, which rule claims it, and in which forms that rule holds it.

A candidate keeps its record and share alive, and these refer back weakly, so all goes with the graph.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from gradsurgery._autograd.saved.codecs import Codec
from gradsurgery._autograd.saved.geometry import ByFootprint, Footprint, Geometry
from gradsurgery._autograd.saved.pieces import Piece
from gradsurgery._autograd.saved.roles import Role
from gradsurgery._autograd.saved.saved_tensor import SavedTensor
from gradsurgery._autograd.saved.users_own import Payload
from gradsurgery._torch.saved_hooks import Hooks
from gradsurgery._torch.versions import version

INPUT, OUTPUT, MODULE = range(3)  # Where rules overlap, the lowest wins.
SharesOf = Callable[[int], list[tuple["Share", bool]]]  # See `ThreadSaver.shares_of`.


class Claimant(Protocol):
    """One rule at one site."""

    label: str
    codec: Codec
    order: int  # The rule's position in its file.

    def replaced(self) -> None:
        """Backward used a replacement."""

    def account(self, share: "Share", shares_of: "SharesOf") -> None:
        """Backward is reading the first of the tensors that the rule was handed from one storage."""

    def warn(self, topic: str, message: str) -> None: ...


class Claim(NamedTuple):
    """A rule's right to a saved tensor. `geometry` is where the site's tensor, or its copy, lies in that storage."""

    rank: int
    claimant: Claimant
    geometry: Geometry | None = None

    @property
    def precedence(self) -> tuple[int, int]:
        return self.rank, self.claimant.order


class Candidate(SavedTensor):
    """A saved tensor that a rule may replace: a plain one, saved in forward, that is no weight."""

    __slots__ = ("claim", "detail", "draw", "footprint", "record", "role", "saver", "share")

    def __init__(self, tensor: Tensor, outer: Hooks | None, record: "StorageRecord", draw: int, saver: Any) -> None:
        super().__init__(tensor, outer)
        self.record = record
        self.saver = saver  # The `ThreadSaver` that packed it. Backward may run on another thread.
        self.draw = draw  # Selects its rounding noise, which must not depend on when it is encoded.
        self.geometry = Geometry.of(tensor)
        self.footprint = Footprint.of(self.geometry)
        self.share: Share | None = None
        self.claim: Claim | None = None
        self.role: Role | None = None
        self.detail: Any = None  # The bounds of a RANGE, the count of INDICES, or the error of what is SCORED.


class Candidates(ByFootprint["weakref.WeakSet[Candidate]"]):
    """The candidates in one storage, filed by the elements that they cover and held weakly."""

    def add(self, saved: Candidate) -> None:
        alike = self.get(saved.footprint)
        (self.put(saved.footprint, weakref.WeakSet()) if alike is None else alike).add(saved)

    def within(self, footprint: Footprint) -> list[Candidate]:
        """Those inside `footprint`, in the order of their saving, so that a run repeats."""
        return sorted((saved for alike in self.covered_by(footprint) for saved in alike), key=lambda saved: saved.draw)

    def take_within(self, footprint: Footprint) -> list[Candidate]:
        taken: list[Candidate] = []
        for alike in self.covered_by(footprint):
            taken += alike
            alike.clear()
        return taken


class StorageRecord:
    """What was saved and claimed of one storage at one version."""

    __slots__ = ("candidates", "dtype", "nbytes", "outputs", "shares", "storage", "version")

    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.storage = weakref.ref(storage)
        self.nbytes = storage.nbytes()
        self.version = version(tensor)
        self.dtype = tensor.dtype
        self.candidates = Candidates()
        self.outputs: ByFootprint[Claim] = ByFootprint()
        self.shares: dict[int, weakref.ref[Share]] = {}  # By the rule's position in its file.


class Share:
    """What one rule was handed of one storage."""

    __slots__ = ("__weakref__", "_exact", "_pieces", "is_read", "members", "order", "record", "stored", "traded")

    def __init__(self, record: StorageRecord, order: int) -> None:
        self.record, self.order = record, order
        self.is_read = False
        self.stored = 0  # Elements packed as values, which overlapping views count twice.
        self.members: weakref.WeakSet[Candidate] = weakref.WeakSet()
        self.traded = Candidates()
        self._exact: ByFootprint[weakref.ref[Candidate]] = ByFootprint()
        self._pieces: dict[Hashable, ByFootprint[weakref.ref[Piece]]] = {}

    def keeps_exactly(self, footprint: Footprint) -> bool:
        return any(reference() in self.members for reference in self._exact.covering(footprint))

    def add_exact(self, saved: Candidate) -> None:
        self._exact.put(saved.footprint, weakref.ref(saved))

    def find(self, form: Hashable, footprint: Footprint) -> Piece | None:
        """A live piece of this form that covers `footprint`."""
        references = self._pieces[form].covering(footprint) if form in self._pieces else ()
        return next(filter(None, (reference() for reference in references)), None)

    def add_piece(self, form: Hashable, piece: Piece) -> None:
        piece.form = form
        self._pieces.setdefault(form, ByFootprint()).put(piece.footprint, weakref.ref(piece))

    def bytes_handed(self) -> int:
        return self._size(self.members)

    def bytes_held(self) -> int:
        exact = self._size(saved for saved in self.members if saved.is_exact)
        return exact + sum(piece.packed.nbytes for piece in self._held())

    def bytes_added(self) -> int:
        """What is held beside the original, as long as that lives."""
        storage, packed = self.record.storage(), [piece.packed for piece in self._held()]
        aliased = (form.bytes_within(storage) for form in packed if storage is not None and isinstance(form, Payload))
        return sum(form.nbytes for form in packed) - sum(aliased)

    def _held(self) -> set[Piece]:
        return {saved.piece for saved in self.members if saved.piece is not None}

    def _size(self, members: Iterable[Candidate]) -> int:
        """The bytes of the storage that these cover. A view within another adds none."""
        counted: ByFootprint[bool] = ByFootprint()
        count = 0
        for footprint in sorted({saved.footprint for saved in members}, key=lambda part: (-part.count, part)):
            if not any(counted.covering(footprint)):
                counted.put(footprint, True)
                count += footprint.count
        return min(self.record.nbytes, count * self.record.dtype.itemsize)
