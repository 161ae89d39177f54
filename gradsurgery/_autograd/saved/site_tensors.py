"""Recognises the tensor of an `input` or `output` site in what is saved: itself, a view, or a copy."""

import collections
import weakref
from collections.abc import Iterator, Sequence

from torch import Tensor

from gradsurgery._autograd.graph import history, identity
from gradsurgery._autograd.saved.geometry import Footprint, Geometry
from gradsurgery._autograd.saved.origins import in_shape, is_copy, keeps_order, lineage
from gradsurgery._autograd.saved.records import Candidate, Claim, Claimant, StorageRecord
from gradsurgery._torch.nodes import Node
from gradsurgery._torch.versions import base_of, version

_REMEMBERED = 64


class SiteTensor:
    """The tensor of an `input` or `output` site, known without holding its memory or its history."""

    def __init__(self, rank: int, claimant: Claimant, tensor: Tensor, record: StorageRecord) -> None:
        self.geometry = Geometry.of(tensor)
        self.claim = Claim(rank, claimant, self.geometry)
        self.footprint = Footprint.of(self.geometry)
        self.record = record
        self._tensor = weakref.ref(tensor)
        self._edge = None if tensor.is_leaf else (identity(history(tensor)), tensor.output_nr)

    def is_made_by(self, node: Node, output: int) -> bool:
        if self._edge is None:
            return getattr(node, "variable", False) is self._tensor()
        return self._edge == (identity(node), output)

    def claim_on_descendant(self, tensor: Tensor) -> Claim:
        """The claim on a tensor that has this one in its lineage."""
        base = base_of(tensor)
        for node, output in lineage(base):
            if self.is_made_by(node, output):
                whole = in_shape(base, self.geometry.shape)
                return self.claim._replace(geometry=None if whole is None else Geometry.of(whole))
            if not keeps_order(node):
                break
        return self.claim._replace(geometry=None)

    def claim_on_copy(self, tensor: Tensor) -> Claim | None:
        """The claim on a tensor without a history, if that is a copy of this one."""
        original = self._tensor()
        if original is None or original.requires_grad or version(original) != self.record.version:
            return None
        whole = in_shape(base_of(tensor), self.geometry.shape)
        if whole is None or not is_copy(whole, original):
            return None
        return self.claim._replace(geometry=Geometry.of(whole))


class Outputs:
    """One batch's claimed outputs. Each lies on its storage's record and on its node, and goes with them."""

    def __init__(self) -> None:
        self.any = False
        self._without_history: collections.deque[SiteTensor] = collections.deque(maxlen=_REMEMBERED)

    def add(self, site_tensor: SiteTensor, tensor: Tensor) -> SiteTensor | None:
        """Returns what lies on the tensor's node, and so lives as long as a copy of it may be recognised."""
        self.any = True
        if tensor.is_leaf:
            self._without_history.append(site_tensor)
            return None
        by_claimant = history(tensor).metadata.setdefault((self, tensor.output_nr), {})
        return by_claimant.setdefault(site_tensor.claim.claimant, site_tensor)

    def claims(self, saved: Candidate, tensor: Tensor, inputs: Sequence[SiteTensor]) -> Iterator[Claim]:
        """All claims of these outputs and of `inputs`. Those on the very memory come first."""
        record, footprint = saved.record, saved.footprint
        for site_tensor in inputs:
            if site_tensor.record is record and site_tensor.footprint.covers(footprint):
                yield site_tensor.claim
        yield from record.outputs.covering(footprint)
        for node, output in lineage(tensor):
            for site_tensor in [*inputs, *node.metadata.get((self, output), {}).values()] if self.any else inputs:
                if site_tensor.is_made_by(node, output):
                    yield site_tensor.claim_on_descendant(tensor)
        if not tensor.requires_grad:
            others = (
                site_tensor for site_tensor in (*inputs, *self._without_history) if site_tensor.record is not record
            )
            yield from filter(None, (site_tensor.claim_on_copy(tensor) for site_tensor in others))
