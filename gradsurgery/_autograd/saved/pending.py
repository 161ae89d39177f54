"""Saved tensors whose role is not known yet.

A pack hook is not told which op is saving, and some ops fill a tensor only after saving it. So a holder keeps
the original until its node turns up in the graph behind a later tensor, usually one op on.
"""

import enum
import math
import weakref
from collections.abc import Iterable, Iterator

import torch

from gradsurgery._autograd.saved.roles import Role, amplifies, role_of
from gradsurgery._autograd.saved.saved_tensor import MODULE, SavedTensor
from gradsurgery._torch.nodes import Node, next_sequence_number, saved_number, saved_slots, sequence_number


class Next(enum.Enum):
    """The nearest op that saved something on the way on from a node."""

    UNFINISHED = enum.auto()  # It is the one that is saving now, and will be seen later.
    UNSEEN = enum.auto()  # It lies beyond the rule's reach.
    SMOOTH = enum.auto()
    AMPLIFYING = enum.auto()


class Pending:
    def __init__(self) -> None:
        self.holders: weakref.WeakSet[SavedTensor] = weakref.WeakSet()
        self._since = 0
        self._walked: set[int] = set()

    def start_afresh(self) -> None:
        """Called where no op is under way."""
        self._walked.clear()
        if not self.holders:
            self._since = next_sequence_number()

    def identify(self, starts: Iterable[Node], after: Next) -> Iterator[SavedTensor]:
        """Give their roles to the holders in these nodes and behind them."""
        stack = [(node, after) for node in starts]
        provisional: list[int] = []  # The nodes that were reached from the unfinished op, before any other saver.
        deferred = False
        while stack and self.holders:
            node, after = stack.pop()
            number = -1 if node is None else sequence_number(node)
            if number < self._since or number in self._walked:
                continue
            self._walked.add(number)
            if after is Next.UNFINISHED:
                provisional.append(number)
            slots = [(slot, one) for slot, one in saved_slots(node) if isinstance(one, SavedTensor)]
            found = []
            for slot, holder in slots:
                if holder.role is None and holder in self.holders:
                    holder.role = _role(node, slot, holder, after)
                    deferred = deferred or holder.role is None
                    if holder.role is not None:
                        holder.detail = _detail(node, holder.role, dict(slots))
                        self.holders.discard(holder)
                        found.append(holder)
            yield from found  # Only now, since a detail may need the other originals.
            if slots:
                after = Next.AMPLIFYING if amplifies(node) else Next.SMOOTH
            stack += [(before, after) for before, _ in node.next_functions]
        # The op that is saving may yet add to the first node, which is then its own.
        self._walked.difference_update(provisional if deferred else provisional[:1])


def _role(node: Node, slot: str, holder: SavedTensor, after: Next) -> Role | None:
    assert holder.original is not None
    role = role_of(node, slot, holder.original, tracked=holder.tracked)
    if role is not Role.PROBABILITY:
        return role
    if after is Next.UNFINISHED:
        return None
    if after is Next.AMPLIFYING:
        return Role.FRAGILE
    # What a module returns may well go into a logarithm, but a rule on this very tensor is taken at its word.
    by_module = holder.claim is not None and holder.claim.rank == MODULE
    return Role.SENSITIVE if after is Next.UNSEEN and by_module else Role.VALUE


def _detail(node: Node, role: Role, slots: dict[str, SavedTensor]) -> object:
    if role is Role.RANGE:
        return saved_number(node, "min_val"), saved_number(node, "max_val")
    if role is Role.SCORED:
        return _score_error(node, slots)
    pooled = slots.get("self")
    if role is Role.INDICES and pooled is not None and pooled.record is not None:
        return math.prod(pooled.geometry.shape[-3 if "3D" in type(node).__name__ else -2 :])
    return None


def _score_error(node: Node, slots: dict[str, SavedTensor]) -> float:
    """How far the worst attention scores would be off on a grid of one step. Only a CPU can look for free."""
    pair = [slots[name] for name in ("query", "key") if name in slots]
    if known := [holder.detail for holder in pair if holder.detail is not None]:
        return known[0]
    tensors = [holder.original for holder in pair if holder.original is not None and holder.original.is_cpu]
    if len(tensors) < 2:
        return math.inf
    query_span, key_span = (float(one.amax() - one.amin()) for one in tensors)
    query_norm, key_norm = (float(torch.linalg.vector_norm(one, dim=-1).amax()) for one in tensors)
    scale = saved_number(node, "scale") or tensors[0].shape[-1] ** -0.5
    # Random rounding has a variance of a sixth of a step squared.
    return abs(scale) * math.hypot(query_span * key_norm, key_span * query_norm) / math.sqrt(6)
