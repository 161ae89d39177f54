"""Finds the wrong gradients that an in-place op can cause next to a cut.

A cut leaves two tensors with one memory and two histories. An in-place op on one enters only its own
history, so the other goes stale: its value moved and autograd does not know. That is harmless until
something reads the stale tensor. Tensors that share memory form a family, which is reviewed when a member
joins or dies, when forward ends, and when backward reaches a member. Only if the memory changed while several
were alive is the graph searched for a reader, so ordinary models pay for no search and meet no false alarm.
"""

import heapq
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from threading import get_ident

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradsurgery._autograd.cut import rebase
from gradsurgery._autograd.graph import Edge, edges, history, nodes_behind
from gradsurgery._autograd.stale_reads import StaleReads, search
from gradsurgery._calls.containers import tensors_in
from gradsurgery._errors import RuleError
from gradsurgery._torch.backward import NO_BACKWARD, backward_id, running_node
from gradsurgery._torch.nodes import Node, next_sequence_number, sequence_number, shared_prehook
from gradsurgery._torch.versions import base_of, version

_FEW = 32  # So many members are simply all reviewed, at each forward's end and each backward's start.


class _Family(OrderedDict[int, "_Member"]):
    """Tensors that share one memory, by their ids. Unlike a dict, it finds its first at once however many left."""

    __slots__ = ("label", "reviewed_at", "thread", "version")
    label: str
    version: int
    reviewed_at: int  # A sequence number of `thread`, which made the last cut.
    thread: int


class _Member(weakref.ref[Tensor]):
    """One tensor of a family, with its history at the last review."""

    __slots__ = ("family", "key", "node", "output", "stale")
    family: _Family
    key: int
    node: Node
    output: int
    stale: tuple[Edge, ...]  # Unset until it has some.


class _Progress(threading.local):
    """How far one thread's forward has been searched."""

    searched_to = 0
    notes = 0  # How many notes call for no search: those from before the last backward, and those taken back.


class AliasWatch:
    """All families of one attachment."""

    def __init__(self) -> None:
        self.members: dict[int, _Member] = {}  # By the id of each watched base.
        self._recent: dict[int, _Member] = {}  # Those that are not filed.
        self._filed: dict[Node, dict[int, _Member]] = {}  # By the node at which backward will review them.
        self._filed_under: dict[int, Node] = {}
        self._stale, self._progress = StaleReads(), _Progress()
        self._changed_leaf: str | None = None
        self._reviewed_backward = NO_BACKWARD
        self._check_at, self._on_death = shared_prehook(self._on_gradient), self._leave

    def link(self, old: Tensor, new: Tensor, label: str) -> None:
        """Note that `new` was just cut from `old`, by the rule and at the site that `label` names."""
        # Flat, like the first part of `_leave`, since both run for each call of a site.
        base, members, recent = base_of(old), self.members, self._recent
        key = id(base)
        if (known := members.get(key)) is not None:
            family = known.family
            self._review(family)
            family.thread = get_ident()
        else:
            family = _Family()
            family.label, family.version, family.thread = label, version(base), get_ident()
            member = _Member(base, self._on_death)
            member.family, member.key, member.output = family, key, base.output_nr
            member.node = node = history(base)
            family[key] = members[key] = recent[key] = member
            if node is not None:  # A backward pass may read the old tensor and meet no cut.
                self._check_at(node)
        family.reviewed_at = next_sequence_number()
        member, key = _Member(new, self._on_death), id(new)
        member.family, member.key, member.output = family, key, new.output_nr
        member.node = new.grad_fn  # Of a Function in Python, which is freed safely.
        family[key] = members[key] = recent[key] = member

    def write_back(self, old: Tensor, new: Tensor, results: Iterable[Tensor], since: int) -> None:
        """A call changed `new` in place. Let its caller, who holds `old`, see that in the history too."""
        base = base_of(old)
        member = self.members.get(id(base))
        if member is None:
            return
        self._review(member.family)
        search(nodes_behind([new, *results], since))
        self._check_leaves()
        rebase(old, new)
        history(old)  # A view has a new node of its own.
        stale = getattr(member, "stale", ())
        for node, output in stale:
            self._stale.unmark(node, output)
        self._progress.notes += len(stale)
        member.node, member.output, member.stale = history(base), base.output_nr, ()

    def check_forward(self, output: object) -> None:
        """Raise if the graph behind the tensors in `output` read a stale tensor. Backward finds what this misses."""
        if self._recent:
            self._review_recent()
        self._check_leaves()
        if self._stale.count and self._stale.count > (progress := self._progress).notes:
            since, progress.searched_to = progress.searched_to, next_sequence_number()
            search(nodes_behind([tensor for _, tensor in tensors_in(output)], since))

    def check(self) -> None:
        """The same for the running backward, whose loss may have been computed outside the model."""
        if backward_id() == self._reviewed_backward and not self._filed:
            return
        notes = self._stale.count
        if backward_id() != self._reviewed_backward:
            self._review_recent()
            self._reviewed_backward, self._progress.notes = backward_id(), self._stale.count
        if self._filed:
            for member in list(self._filed.get(running_node(), {}).values()):
                self._review_filed(member.family)
        self._check_leaves()
        if self._stale.count != notes:  # Too late for the hooks of nodes that have run.
            self._stale.search_backward(self._stale.count)

    def _on_gradient(self, grad: object) -> None:
        if self.members and not is_dynamo_compiling():
            self.check()

    def clear(self) -> None:
        for member in list(self.members.values()):
            member.family.clear()
        for table in (self.members, self._recent, self._filed, self._filed_under):
            table.clear()

    # Members

    def _leave(self, member: _Member) -> None:
        family, key = member.family, member.key
        if family.pop(key, None) is None:
            return
        if len(family) == 1 and not self._filed:  # Usually one of two goes, and nothing has changed.
            for last in family.values():
                if (tensor := last()) is not None and version(tensor) == family.version:
                    members, recent, last_key = self.members, self._recent, last.key
                    members.pop(key, None), members.pop(last_key, None), family.pop(last_key, None)
                    recent.pop(key, None), recent.pop(last_key, None)
                    return
                break
        if key in self._filed_under:
            self._review_filed(family, member)
        else:
            self._review(family, member)
        self._forget(key)
        if len(family) == 1:
            for last_key in list(family):
                family.pop(last_key, None)
                self._forget(last_key)

    def _forget(self, key: int) -> None:
        self.members.pop(key, None)
        if self._recent.pop(key, None) is None and (node := self._filed_under.pop(key, None)) is not None:
            neighbours = self._filed.get(node, {})
            neighbours.pop(key, None)
            if not neighbours:
                self._filed.pop(node, None)

    def _file(self, member: _Member) -> None:
        """Leave it to backward. Later in-place ops lead back to its present node, so that one will do."""
        if self._recent.pop(member.key, None) is not None and member.node is not None:
            self._filed_under[member.key] = member.node
            self._filed.setdefault(member.node, {})[member.key] = member

    # Reviews

    def _review_recent(self) -> None:
        """Review this thread's recent families. Another thread may be in the middle of an op on one of its own."""
        recent, thread = list(self._recent.values()), get_ident()
        for member in recent:
            is_own = member.family.thread == thread
            if is_own:
                self._review(member.family)
            if not is_own or len(recent) > _FEW:
                self._file(member)

    def _review_filed(self, family: _Family, departed: _Member | None = None) -> None:
        """In backward each late find costs a search, so the first one has all of its thread's families reviewed."""
        if self._review(family, departed) and backward_id() != NO_BACKWARD:
            for member in list(self.members.values()):
                if member.family.thread == family.thread:
                    self._review(member.family)

    def _review(self, family: _Family, departed: _Member | None = None) -> bool:
        """Mark what has gone stale since the last review. Returns whether the memory has changed."""
        tensor = None
        for member in family.values():
            tensor = member()
            break
        if tensor is None:  # The garbage collector ends several at once.
            tensor = next((found for member in list(family.values()) if (found := member()) is not None), None)
        changes = 0 if tensor is None else version(tensor) - family.version
        if changes:
            family.version += changes
            self._blame(family, [*family.values(), *([] if departed is None else [departed])], changes)
        if family.thread == get_ident():
            family.reviewed_at = next_sequence_number()
        return changes != 0

    def _blame(self, family: _Family, members: list[_Member], changes: int) -> None:
        """Find out through which members the memory changed, and mark the others as stale."""
        tensors = [member() for member in members]
        edits = [edits_since(member.node, tensor, changes) for member, tensor in zip(members, tensors, strict=True)]
        # Each member goes stale with the first edit through another, which is one of the first two.
        firsts = heapq.nsmallest(2, [(sequence_number(nodes[-1]) + 1, by) for by, nodes in enumerate(edits) if nodes])
        # Changes that no living member explains were made under no_grad, or through a dead one.
        unexplained = sum(map(len, edits)) < changes
        dead = sum(tensor is None for tensor in tensors)
        for position, (member, tensor) in enumerate(zip(members, tensors, strict=True)):
            times = [time for time, by in firsts if by != position]
            if times and member.node is None and tensor is not None and tensor.requires_grad:
                self._changed_leaf = family.label
            # A dead member's own in-place ops are unknown, and so is what read them.
            if unexplained and (dead > (tensor is None) or (tensor is None and times)):
                times.append(family.reviewed_at)
            if times:
                self._mark(member, edits[position], min(times))
            if tensor is not None:
                member.node, member.output = history(tensor), tensor.output_nr

    def _mark(self, member: _Member, edits: list[Node], since: int) -> None:
        outputs = [(node, 0) for node in edits] + ([] if member.node is None else [(member.node, member.output)])
        marked = [edge for edge in outputs if self._stale.mark(*edge, since, member.family.label)]
        member.stale = (*getattr(member, "stale", ()), *marked)

    def _check_leaves(self) -> None:
        if self._changed_leaf is not None:
            label, self._changed_leaf = self._changed_leaf, None
            raise RuleError(
                f"{label}: an in-place op changed this tensor, which is a leaf that requires grad. "
                "Use the out-of-place form of that op."
            )


def edits_since(known: Node, tensor: Tensor | None, most: int) -> list[Node]:
    """The in-place ops on `tensor` since its history was `known`, newest first. Each edits its first input."""
    edits: list[Node] = []
    node: Node = None if tensor is None else history(tensor)
    while node is not None and node is not known and len(edits) < most:
        edits.append(node)
        node = inputs[0][0] if (inputs := edges(node)) else None
    return edits
