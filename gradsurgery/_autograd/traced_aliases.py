"""What `aliases` does in eager mode, done once while the compiler traces.

In a compiled graph a cut is a clone, so an in-place op on one side would not reach the other at all. These
functions are put into the graph whole. They run on the compiler's stand-in tensors, which have real
histories and versions, and leave nothing behind at run time but a needed copy.
"""

import functools
import re
from dataclasses import dataclass, field

from torch import Tensor

from gradsurgery._autograd.aliases import edits_since
from gradsurgery._autograd.graph import edges, history, nodes_of_running_backward
from gradsurgery._autograd.stale_reads import stale_read
from gradsurgery._torch.backward import NO_BACKWARD, backward_id
from gradsurgery._torch.compiler import is_traced
from gradsurgery._torch.nodes import Node, sequence_number
from gradsurgery._torch.versions import base_of, version

_FAMILY = "_gradsurgery_family"
_VIEW = re.compile(
    r"(View|ReshapeAlias|T|Transpose|Permute|Expand|(Uns|S)queeze|Alias|AsStrided|Slice|Select|Split(WithSizes)?"
    r"|Unbind|Unfold|Diagonal)Backward\d$"
)


@dataclass
class _Member:
    """One of the tensors that would share a memory in eager mode, with its history at the last review."""

    tensor: Tensor
    node: Node = None
    output: int = 0
    version: int = 0
    stale: list[tuple[Node, int, int]] = field(default_factory=list)
    checked_in: int = NO_BACKWARD  # The first member's tells for the family.

    def __post_init__(self) -> None:
        self.catch_up()

    def catch_up(self) -> None:
        self.node, self.output, self.version = history(self.tensor), self.tensor.output_nr, version(self.tensor)


def link(old: Tensor, new: Tensor, label: str) -> None:
    if not is_traced(new):  # A debugging backend runs this on real tensors, which must not be held.
        return
    base = base_of(old)
    family = getattr(base, _FAMILY, None) or [_Member(base)]
    _review(family)
    family.append(_Member(new))
    for tensor in (base, new):
        setattr(tensor, _FAMILY, family)
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(functools.partial(_check, family, label))


def write_back(old: Tensor, new: Tensor) -> None:
    if version(new) == 0:
        return
    family = getattr(new, _FAMILY, [])
    _review(family)
    old.copy_(new)
    for member in family:
        if member.tensor is base_of(old):
            member.stale.clear()
            member.catch_up()


def _review(family: list[_Member]) -> None:
    changed = [member for member in family if version(member.tensor) != member.version]
    for member in changed:
        edits = edits_since(member.node, member.tensor, version(member.tensor) - member.version)
        for other in family if edits else ():
            if other is not member and other.node is not None:
                other.stale.append((other.node, other.output, sequence_number(edits[-1]) + 1))
    for member in changed:
        member.catch_up()


def _check(family: list[_Member], label: str, grads: object) -> None:
    if family[0].checked_in == backward_id():
        return
    family[0].checked_in = backward_id()
    _review(family)
    stale_since: dict[tuple[Node, int], int] = {}
    for member in family:
        for node, output, since in member.stale:
            stale_since[node, output] = min(since, stale_since.get((node, output), since))
    for reader in nodes_of_running_backward() if stale_since else ():
        read = (viewed for edge in edges(reader) for viewed in _viewed(*edge))
        if any(edge in stale_since and sequence_number(reader) >= stale_since[edge] for edge in read):
            raise stale_read(label, reader.name())


def _viewed(node: Node, output: int) -> list[tuple[Node, int]]:
    """The edge, and those that it is a view of. A clone's edits give old views no new history, as an alias's do."""
    viewed = [(node, output)]
    while _VIEW.match(type(viewed[-1][0]).__name__):
        viewed.append(edges(viewed[-1][0])[0])
    return viewed
