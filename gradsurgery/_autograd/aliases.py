"""Finds the wrong gradients that an in-place op can cause next to a cut.

A cut leaves two tensors with one memory and two histories. An in-place op on one enters only its own
history, so the other goes stale: its value moved and autograd does not know. That is harmless until
something reads the stale tensor. Tensors that share memory form a family, which is reviewed when a member
joins or dies and when forward ends. Only if the memory changed while several were alive is the graph
searched for a reader, so ordinary models pay for no search and meet no false alarm.
"""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gradsurgery._autograd.cut import rebase
from gradsurgery._autograd.graph import nodes_behind, nodes_of_running_backward
from gradsurgery._calls.containers import tensors_in
from gradsurgery._errors import RuleError
from gradsurgery._torch.backward import NO_BACKWARD, backward_id
from gradsurgery._torch.nodes import Node, next_sequence_number, sequence_number
from gradsurgery._torch.versions import base_of, version

_STALE = "gradsurgery.stale"


class _Staleness(NamedTuple):
    """The note on a node, one of whose outputs has gone stale."""

    output: int
    since: int  # Nodes from this sequence number on read a value that the history does not explain.
    label: str


class _Family:
    """Tensors that share one memory, as they were at the last review."""

    __slots__ = ("label", "members", "reviewed_at", "version")

    def __init__(self, tensor: Tensor, label: str) -> None:
        self.members: list[_Member] = []
        self.label = label
        self.version = version(tensor)
        self.reviewed_at = next_sequence_number()


class _Member(weakref.ref[Tensor]):
    """One tensor of a family, with its history at the last review."""

    __slots__ = ("family", "key", "node", "output", "stale")
    family: _Family
    key: int
    node: Node
    output: int
    stale: list[tuple[Node, RemovableHandle]]


class AliasWatch:
    """All families of one attachment."""

    def __init__(self) -> None:
        self.members: dict[int, _Member] = {}  # By the id of each watched base.
        self._marks = 0  # Nodes that were marked as stale since the last search in backward.
        self._changed_leaf: str | None = None
        self._reviewed_backward = self._searched_backward = NO_BACKWARD

    def link(self, old: Tensor, new: Tensor, label: str) -> None:
        """Note that `new` was just cut from `old`, by the rule and at the site that `label` names."""
        base = base_of(old)
        known = self.members.get(id(base))
        if known is None:
            family, joining = _Family(base, label), [base, new]
        else:
            family, joining = known.family, [new]
            self._review(family)
        for tensor in joining:
            member = self.members[id(tensor)] = _Member(tensor, self._leave)
            member.family, member.key, member.stale = family, id(tensor), []
            member.node, member.output = tensor.grad_fn, tensor.output_nr
            family.members.append(member)

    def write_back(self, old: Tensor, new: Tensor, results: Iterable[Tensor], since: int) -> None:
        """A call changed `new` in place. Let its caller, who holds `old`, see that in the history too."""
        base = base_of(old)
        member = self.members.get(id(base))
        if member is None:
            return
        self._review(member.family)
        self._search(nodes_behind([new, *results], since))
        self._check_leaves()
        rebase(old, new)
        for node, hook in member.stale:
            del node.metadata[_STALE]
            hook.remove()
        self._marks = max(self._marks - len(member.stale), 0)
        member.node, member.output, member.stale = base.grad_fn, base.output_nr, []

    def check_forward(self, output: object) -> None:
        """Raise if the graph behind the tensors in `output` read a stale tensor."""
        if self.members or self._changed_leaf:
            self._review_all()
        if self._marks:
            self._search(nodes_behind(tensor for _, tensor in tensors_in(output)))

    def check(self) -> None:
        """The same for the running backward, whose loss may have been computed outside the model."""
        backward = backward_id()
        if backward != self._reviewed_backward:
            self._reviewed_backward = backward
            if self.members or self._changed_leaf:
                self._review_all()
            if self._marks:
                self._search_backward(())

    def _review_all(self) -> None:
        for member in list(self.members.values()):
            if member.family.members and member.family.members[0] is member:
                self._review(member.family)
        self._check_leaves()

    def _check_leaves(self) -> None:
        if self._changed_leaf is not None:
            label, self._changed_leaf = self._changed_leaf, None
            raise RuleError(
                f"{label}: an in-place op changed this tensor, which is a leaf that requires grad. "
                "Use the out-of-place form of that op."
            )

    def clear(self) -> None:
        for member in list(self.members.values()):
            member.family.members.clear()
        self.members.clear()

    def _leave(self, member: _Member) -> None:
        family = member.family
        if self.members.get(member.key) is not member:
            return
        self._review(family)
        members = family.members = [other for other in family.members if other is not member]
        del self.members[member.key]
        if len(members) == 1:
            self.members.pop(members.pop().key, None)

    def _review(self, family: _Family) -> None:
        for member in family.members:
            tensor = member()
            if tensor is not None:
                changes = version(tensor) - family.version
                if changes:
                    family.version += changes
                    self._blame(family, changes)
                break
        family.reviewed_at = next_sequence_number()

    def _blame(self, family: _Family, changes: int) -> None:
        """Find out through which members the memory changed, and mark the others as stale."""
        tensors = [member() for member in family.members]
        edits = [
            edits_since(member.node, tensor, changes) for member, tensor in zip(family.members, tensors, strict=True)
        ]
        firsts = [sequence_number(nodes[-1]) + 1 if nodes else None for nodes in edits]
        # Changes that no living member explains were made under no_grad, or through a dead one.
        unexplained = sum(map(len, edits)) < changes
        for position, (member, tensor) in enumerate(zip(family.members, tensors, strict=True)):
            others = [other for other in range(len(tensors)) if other != position]
            times = [time for other in others if (time := firsts[other]) is not None]
            if times and member.node is None and tensor is not None and tensor.requires_grad:
                self._changed_leaf = family.label
            # A dead member's own in-place ops are unknown, and so is what read them.
            if unexplained and (any(tensors[other] is None for other in others) or (tensor is None and times)):
                times.append(family.reviewed_at)
            if times:
                self._mark(member, edits[position], min(times))
            if tensor is not None:
                member.node, member.output = tensor.grad_fn, tensor.output_nr

    def _mark(self, member: _Member, edits: list[Node], since: int) -> None:
        edges = [(node, 0) for node in edits] + ([] if member.node is None else [(member.node, member.output)])
        for node, output in edges:
            if _STALE not in node.metadata:
                node.metadata[_STALE] = _Staleness(output, since, member.family.label)
                member.stale.append((node, node.register_prehook(self._search_backward)))
                self._marks += 1

    def _search_backward(self, _: object) -> None:
        if self._searched_backward != backward_id():
            self._searched_backward, self._marks = backward_id(), 0
            self._search(nodes_of_running_backward())

    def _search(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            for before, output in node.next_functions:
                stale = None if before is None else before.metadata.get(_STALE)
                if stale is not None and stale.output == output and sequence_number(node) >= stale.since:
                    raise stale_read(stale.label, node)


def stale_read(label: str, reader: Node) -> RuleError:
    return RuleError(
        f"{label}: this tensor shares its memory with an alias. One of the two was changed in place and the "
        f"other was read afterwards (by {reader.name()}), so the gradient would be wrong. Use the out-of-place "
        "form of that in-place op, or move the rule to a module that returns a new tensor."
    )


def edits_since(known: Node, tensor: Tensor | None, most: int) -> list[Node]:
    """The in-place ops on `tensor` since its history was `known`, newest first. Each edits its first input."""
    edits: list[Node] = []
    node: Node = None if tensor is None else tensor.grad_fn
    while node is not None and node is not known and len(edits) < most:
        edits.append(node)
        node = node.next_functions[0][0] if node.next_functions else None
    return edits
