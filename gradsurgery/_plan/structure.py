"""Which of a model's modules can be called, and which are its main parts."""

import inspect

from torch import Tensor, nn

from gradsurgery._plan.index import Entry, ModelIndex, once_each, parameters_below


def is_callable(module: nn.Module) -> bool:
    """Whether it has a forward. A ModuleList and its like only hold other modules."""
    forward = getattr(module, "forward", None)  # A scripted one has none at all, and a tap may stand in for it.
    innermost = None if forward is None else inspect.unwrap(forward)
    return getattr(innermost, "__func__", innermost) not in (None, nn.Module.forward)


def first_level_with_several(index: ModelIndex) -> list[Entry]:
    """The model's main parts: the first level that has several modules with parameters, or else the last."""
    level = [index.root]
    while True:
        children = (child for entry in level for child in entry.children.values() if child.is_module)
        below = once_each(child for child in children if parameters_below([child]))
        if len(below) != 1:
            return below or level
        level = below


def outermost_called(entry: Entry) -> list[Entry]:
    """The entry itself or, for one that is never called such as a ModuleList, the members that stand for it."""
    return [entry] if is_callable(entry.member) else called_below(entry)


def called_below(entry: Entry) -> list[Entry]:
    """The modules below `entry` that it can call without going through another one."""
    return [called for child in entry.children.values() if child.is_module for called in outermost_called(child)]


def layers_of(index: ModelIndex) -> dict[Entry, list[Tensor]]:
    """The modules that own parameters, in model order."""
    layers: dict[Entry, list[Tensor]] = {}
    for entry in index.parameters:
        layers.setdefault(entry.parent or index.root, []).append(entry.member)
    return layers
