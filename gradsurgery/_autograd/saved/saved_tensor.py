"""What autograd keeps in place of a saved tensor, and which rule may replace it."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor

from gradsurgery._autograd.saved.codecs import Codec
from gradsurgery._autograd.saved.geometry import Footprint, Geometry
from gradsurgery._autograd.saved.origins import is_plain
from gradsurgery._autograd.saved.pieces import Piece
from gradsurgery._autograd.saved.roles import Role
from gradsurgery._torch.saved_hooks import Hooks
from gradsurgery._torch.versions import version, version_watcher

if TYPE_CHECKING:
    from gradsurgery._autograd.saved.records import Share, StorageRecord

INPUT, OUTPUT, MODULE = range(3)  # Where rules overlap, the lowest wins.


class Claimant(Protocol):
    """One rule at one site."""

    label: str
    codec: Codec
    order: int  # The rule's position in its file.

    def replaced(self) -> None:
        """Backward used a replacement."""

    def account(self, share: "Share") -> None:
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


class SavedTensor:
    """Stands for one saved tensor. It starts with the original, which it may later trade for a piece."""

    __slots__ = (
        "__weakref__", "_foreign", "_outer", "_watcher", "claim", "detail", "draw", "footprint", "geometry",
        "original", "piece", "record", "role", "share", "tracked", "version",
    )  # fmt: skip

    def __init__(self, tensor: Tensor, outer: Hooks | None) -> None:
        # Detached, or a saved output would keep its own node alive for ever.
        self.original: Tensor | None = tensor.detach()
        self._watcher = self.original
        self.version = version(tensor)
        self.tracked = tensor.requires_grad
        self._outer = outer
        self._foreign: tuple[Any] | None = None
        self.record: StorageRecord | None = None
        self.share: Share | None = None
        self.claim: Claim | None = None
        self.role: Role | None = None
        self.detail: Any = None  # The bounds of a RANGE, the count of INDICES, or the error of what is SCORED.
        self.piece: Piece | None = None

    def describe(self, record: "StorageRecord", tensor: Tensor, draw: int) -> None:
        """`draw` selects its rounding noise, which must not depend on when it is settled."""
        self.record, self.draw = record, draw
        self.geometry = Geometry.of(tensor)
        self.footprint = Footprint.of(self.geometry)

    @property
    def is_exact(self) -> bool:
        return self.original is not None or self._foreign is not None

    @property
    def is_stale(self) -> bool:
        return version(self._watcher) != self.version

    def keep(self, tensor: Tensor) -> None:
        """Hold it exactly, through the hooks that the user had on, such as `save_on_cpu`."""
        self._use(None)
        if self._outer is None:
            self.original = tensor
        elif self._foreign is None:
            self._foreign = (self._outer[0](tensor),)
            self._drop_original()

    def trade(self, piece: Piece | None) -> None:
        """Without a piece, backward gets only the shape."""
        self._use(piece)
        self._foreign = None
        self._drop_original()

    def restore(self) -> Tensor:
        # Hooks switch off autograd's own check, so this repeats it, in its words.
        if self.is_stale:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {self._watcher.dtype} tensor is at version {version(self._watcher)}; expected version "
                f"{self.version} instead. Hint: enable anomaly detection to find the operation that failed to "
                "compute its gradient, with torch.autograd.set_detect_anomaly(True)."
            )
        if self.original is not None:
            return self.original
        if self._foreign is not None and self._outer is not None:
            return self._outer[1](self._foreign[0])
        if self.piece is None:
            return self._watcher.new_zeros(()).expand(self.geometry.shape)
        return self.piece.restore(self.geometry)

    def _use(self, piece: Piece | None) -> None:
        if self.piece is not None:
            self.piece.readers -= 1
        if piece is not None:
            piece.readers += 1
        self.piece = piece

    def _drop_original(self) -> None:
        # A sparse tensor or a subclass cannot be emptied, so it stays for the in-place check.
        if is_plain(self._watcher):
            self._watcher = version_watcher(self._watcher)
        self.original = None
