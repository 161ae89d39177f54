"""Recognises the tensor of an `input` or `output` site in what is saved: itself, a view, or a copy."""

import collections
import weakref
from collections.abc import Iterator, Sequence

from torch import Tensor

from gradsurgery._autograd.saved.geometry import Footprint, Geometry
from gradsurgery._autograd.saved.origins import in_shape, is_copy, keeps_order, lineage
from gradsurgery._autograd.saved.records import StorageRecord
from gradsurgery._autograd.saved.saved_tensor import Claim, Claimant, SavedTensor
from gradsurgery._torch.nodes import Node, sequence_number
from gradsurgery._torch.versions import base_of, version

_REMEMBERED = 64


class SiteTensor:
    """A site's tensor. It holds neither its memory nor its history."""

    def __init__(self, rank: int, claimant: Claimant, tensor: Tensor, record: StorageRecord) -> None:
        self.geometry = Geometry.of(tensor)
        self.claim = Claim(rank, claimant, self.geometry)
        self.footprint = Footprint.of(self.geometry)
        self.record = record
        self._tensor = weakref.ref(tensor)
        self._edge = None if tensor.grad_fn is None else (sequence_number(tensor.grad_fn), tensor.output_nr)

    def is_made_by(self, node: Node, output: int) -> bool:
        if self._edge is None:
            return getattr(node, "variable", False) is self._tensor()
        return self._edge == (sequence_number(node), output)

    def claim_on_descendant(self, tensor: Tensor) -> Claim:
        """For a tensor that has this one in its lineage."""
        base = base_of(tensor)
        for node, output in lineage(base):
            if self.is_made_by(node, output):
                whole = in_shape(base, self.geometry.shape)
                return self.claim._replace(geometry=None if whole is None else Geometry.of(whole))
            if not keeps_order(node):
                break
        return self.claim._replace(geometry=None)

    def claim_on_copy(self, tensor: Tensor) -> Claim | None:
        """For a tensor without a history."""
        original = self._tensor()
        if original is None or original.requires_grad or version(original) != self.record.version:
            return None
        whole = in_shape(base_of(tensor), self.geometry.shape)
        if whole is None or not is_copy(whole, original):
            return None
        return self.claim._replace(geometry=Geometry.of(whole))


class Outputs:
    """The marks of one batch's outputs. Each lies on its storage's record and on its node, and goes with them."""

    def __init__(self) -> None:
        self.any = False
        self._without_history: collections.deque[SiteTensor] = collections.deque(maxlen=_REMEMBERED)

    def add(self, mark: SiteTensor, tensor: Tensor) -> None:
        self.any = True
        earlier = mark.record.outputs.get(mark.footprint)
        if earlier is None or mark.claim.precedence < earlier.precedence:
            mark.record.outputs.put(mark.footprint, mark.claim)
        if tensor.grad_fn is None:
            self._without_history.append(mark)
        else:
            tensor.grad_fn.metadata.setdefault(self, []).append(mark)  # type: ignore[attr-defined]

    def claims(self, holder: SavedTensor, tensor: Tensor, inputs: Sequence[SiteTensor]) -> Iterator[Claim]:
        """All claims of these outputs and of `inputs`. Those on the very memory come first."""
        record, footprint = holder.record, holder.footprint
        assert record is not None
        yield from (mark.claim for mark in inputs if mark.record is record and mark.footprint.covers(footprint))
        yield from record.outputs.covering(footprint)
        for node, output in lineage(tensor):
            marks = [*inputs, *node.metadata.get(self, ())] if self.any else inputs
            yield from (mark.claim_on_descendant(tensor) for mark in marks if mark.is_made_by(node, output))
        if not tensor.requires_grad:
            others = (mark for mark in (*inputs, *self._without_history) if mark.record is not record)
            yield from filter(None, (mark.claim_on_copy(tensor) for mark in others))
