"""Notes on nodes whose output has gone stale, and the search of a graph for a node that read one."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gradsurgery._autograd.graph import edges, history, nodes_of_backward
from gradsurgery._errors import RuleError
from gradsurgery._torch.backward import after_this_backward, backward_id, roots_of_running_backward, running_node
from gradsurgery._torch.checkpoints import roots_of_innermost_backward
from gradsurgery._torch.nodes import Node, sequence_number

_STALE = "gradsurgery.stale"


class _Staleness(NamedTuple):
    """The note on one output of a node."""

    born: int  # The sequence number of the node itself.
    since: int  # Nodes from this sequence number on read a value that the history does not explain.
    label: str
    hook: RemovableHandle

    def misleads(self, reader: Node) -> bool:
        number = sequence_number(reader)
        # A reader that seems older than what it read was made by another thread, and nothing tells when.
        return number >= self.since or number < self.born < self.since


class StaleReads:
    """The notes of one attachment. A backward pass that reaches a noted node is searched."""

    def __init__(self) -> None:
        self.count = 0  # Of all notes so far.
        self._searched: dict[int, int] = {}  # For each running backward, the `count` when it was last searched.

    def mark(self, node: Node, output: int, since: int, label: str) -> bool:
        """Note that this output is stale, unless that is known. Returns whether it is news."""
        notes = node.metadata.setdefault(_STALE, {})
        if output in notes:
            return False
        self.count += 1
        hook = node.register_prehook(functools.partial(self.search_backward, self.count))
        notes[output] = _Staleness(sequence_number(node), since, label, hook)
        return True

    def unmark(self, node: Node, output: int) -> None:
        node.metadata[_STALE].pop(output).hook.remove()

    def search_backward(self, count: int, grads: object = None) -> None:
        """Search the running backward, unless that was done after the first `count` notes were made."""
        backward = backward_id()
        if self._searched.get(backward, 0) >= count:
            return
        self._searched[backward] = self.count
        after_this_backward(functools.partial(self._forget, backward))
        # Passes around this one and on other threads search for themselves. But a device's thread starts none.
        if running_node() not in _search_from(roots_of_innermost_backward()):
            _search_from(roots_of_running_backward())

    def _forget(self, backward: int) -> None:
        self._searched.pop(backward, None)


def search(nodes: Iterable[Node]) -> None:
    """Raise if one of `nodes` read a stale tensor."""
    for node in nodes:
        for before, output in edges(node):
            if (note := _note_on(before, output)) is not None and note.misleads(node):
                raise stale_read(note.label, node.name())


def _search_from(roots: list[Any]) -> list[Node]:
    """Search the backward pass that has these roots, and return its nodes."""
    for root in roots:
        if isinstance(root, Tensor) and (note := _note_on(history(root), root.output_nr)) is not None:
            raise stale_read(note.label, "the call of backward")
    nodes = list(nodes_of_backward(roots))
    search(nodes)
    return nodes


def _note_on(node: Node, output: int) -> _Staleness | None:
    notes = None if node is None else node.metadata.get(_STALE)
    return notes.get(output) if notes else None


def stale_read(label: str, reader: str) -> RuleError:
    return RuleError(
        f"{label}: this tensor shares its memory with an alias. One of the two was changed in place and the "
        f"other was read afterwards (by {reader}), so the gradient would be wrong. Use the out-of-place "
        "form of that in-place op, or move the rule to a module that returns a new tensor."
    )
