"""Walks over autograd's graph, and the way to look at a node without endangering a long graph.

Torch frees a graph in a loop, but only those nodes that Python has never seen. A node keeps its Python wrapper for
life, and is then freed by a call from the node after it, so some 50,000 of them on one path overflow the stack.
Python frees nested containers without deep calls. So now and then a look makes each node behind it hold its
inputs in a container too, which lives exactly as long as the node's own edges do.

Use `history` for `tensor.grad_fn` and `edges` for `node.next_functions`. `is_leaf` makes no wrapper.
"""

import itertools
from collections.abc import Iterable, Iterator

from torch import Tensor

from gradsurgery._torch.backward import roots_of_running_backward
from gradsurgery._torch.nodes import Node, next_sequence_number, sequence_number

Edge = tuple[Node, int]  # A node, or None, and which of its outputs.

_EDGES, _IDENTITY = "gradsurgery.edges", "gradsurgery.identity"
# Counts looks, and is 0 when one is due to secure its graph. A prime, so that each place in a loop has its turn.
_looks = itertools.cycle(range(4093))


def history(tensor: Tensor) -> Node:
    """`tensor.grad_fn`."""
    node = tensor.grad_fn
    if not next(_looks):
        _secure(node)
    return node


def edges(node: Node) -> tuple[Edge, ...]:
    """`node.next_functions`."""
    if not next(_looks):
        _secure(node)
    return node.next_functions


def _secure(start: Node) -> None:
    """Let `start` and all behind it be freed without deep calls. Each node is treated once in its life."""
    waiting = [start]
    while waiting:
        node = waiting.pop()
        if node is not None and (inputs := node.next_functions) and _EDGES not in node.metadata:
            node.metadata[_EDGES] = inputs
            waiting += [before for before, _ in inputs]


def identity(node: Node) -> object:
    """Stands for `node` without keeping it alive. A sequence number would not do, since each thread has its own."""
    return node.metadata.get(_IDENTITY) or node.metadata.setdefault(_IDENTITY, object())


def nodes_behind(tensors: Iterable[Tensor], since: int | None = None) -> Iterator[Node]:
    """Each node that gradient from `tensors` would pass; or only as far as this thread made them, from `since` on."""
    return _walk(list(map(history, tensors)), None if since is None else range(since, next_sequence_number()))


def nodes_of_backward(roots: Iterable[Tensor | Node]) -> Iterator[Node]:
    """Each node of a backward pass that starts from these tensors or gradient edges."""
    return _walk([history(root) if isinstance(root, Tensor) else root.node for root in roots], None)


def nodes_of_running_backward() -> Iterator[Node]:
    return nodes_of_backward(roots_of_running_backward())


def _walk(waiting: list[Node], numbers: range | None) -> Iterator[Node]:
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and (numbers is None or sequence_number(node) in numbers):
            seen.add(node)
            yield node
            waiting += [before for before, _ in edges(node)]


def leaves_behind(tensor: Tensor, walked: set[object]) -> Iterator[Tensor]:
    """The leaves, such as parameters, that gradient from `tensor` would reach.

    Nodes whose `identity` is in `walked` are skipped, and the others are added.
    """
    if tensor.is_leaf:
        yield tensor
    waiting = [history(tensor)]
    while waiting:
        node = waiting.pop()
        if type(node).__name__ == "AccumulateGrad":
            yield node.variable
        elif node is not None and (name := identity(node)) not in walked:
            walked.add(name)
            waiting += [before for before, _ in edges(node)]
