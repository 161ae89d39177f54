"""Walks over autograd's graph."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from gradsurgery._torch.backward import roots_of_running_backward
from gradsurgery._torch.nodes import Node, sequence_number


def nodes_behind(tensors: Iterable[Tensor], since: int = 0) -> Iterator[Node]:
    """Each node that gradient from `tensors` would pass, if its sequence number is at least `since`."""
    return _walk([tensor.grad_fn for tensor in tensors], since)


def nodes_of_running_backward() -> Iterator[Node]:
    return _walk([root.grad_fn if isinstance(root, Tensor) else root.node for root in roots_of_running_backward()], 0)


def _walk(waiting: list[Node], since: int) -> Iterator[Node]:
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and sequence_number(node) >= since:
            seen.add(node)
            yield node
            waiting += [before for before, _ in node.next_functions]


def leaves_behind(start: Tensor | Node, walked: set[int]) -> Iterator[Tensor]:
    """The leaves, such as parameters, that gradient from a tensor or a node would reach.

    Nodes whose sequence number is in `walked` are skipped, and the others are added. Numbers keep no graph alive.
    """
    if isinstance(start, Tensor) and start.is_leaf:
        yield start
    waiting: list[Node] = [start.grad_fn if isinstance(start, Tensor) else start]
    while waiting:
        node = waiting.pop()
        if type(node).__name__ == "AccumulateGrad":
            yield node.variable
        elif node is not None and sequence_number(node) not in walked:
            walked.add(sequence_number(node))
            waiting += [before for before, _ in node.next_functions]
