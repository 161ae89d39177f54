"""A model's modules and parameters under the names that patterns match."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from gradsurgery._errors import RuleError
from gradsurgery._torch import internals


@dataclass(eq=False, slots=True)
class Entry:
    """One name of a module or a parameter. A shared one has several entries."""

    name: str
    thing: Any
    parent: "Entry | None"
    position: int
    children: dict[str, "Entry"] = field(default_factory=dict)

    @property
    def is_module(self) -> bool:
        return isinstance(self.thing, nn.Module)

    def ancestors(self) -> Iterator["Entry"]:
        entry = self.parent
        while entry is not None:
            yield entry
            entry = entry.parent


def unwrapped(module: nn.Module) -> nn.Module:
    while (inner := internals.wrapped_module(module)) is not None:
        module = inner
    return module


def with_all_below(entries: Iterable[Entry]) -> set[Entry]:
    found: set[Entry] = set()
    waiting = list(entries)
    while waiting:
        entry = waiting.pop()
        if entry not in found:
            found.add(entry)
            waiting += entry.children.values()
    return found


def once_each(entries: Iterable[Entry]) -> list[Entry]:
    """In model order, with a shared module or parameter under the first of these names."""
    first: dict[int, Entry] = {}
    for entry in sorted(entries, key=lambda entry: entry.position):
        first.setdefault(id(entry.thing), entry)
    return list(first.values())


def parameters_below(entries: Iterable[Entry]) -> list[Entry]:
    return once_each(entry for entry in with_all_below(entries) if not entry.is_module)


class ModelIndex:
    """Made once for a run: under FSDP2 a module shows other parameters while it is unsharded."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise RuleError(f"the model is a {type(model).__name__}. Pass an instance of `torch.nn.Module`.")
        self.entries: list[Entry] = []
        self.names_of: dict[int, list[Entry]] = {}
        self.root = self._add(".", unwrapped(model), None)
        self.model: nn.Module = self.root.thing
        self.parameters = parameters_below([self.root])

    def _add(self, name: str, thing: Any, parent: Entry | None) -> Entry:
        entry = Entry(name, thing, parent, len(self.entries))
        self.entries.append(entry)
        names = self.names_of.setdefault(id(thing), [])
        names.append(entry)
        if isinstance(thing, nn.Module) and not (len(names) > 1 and any(up.thing is thing for up in entry.ancestors())):
            prefix = "" if parent is None else f"{name}."
            for key, parameter in thing.named_parameters(recurse=False, remove_duplicate=False):
                entry.children[key] = self._add(prefix + key, parameter, entry)
            for key, child in internals.children(thing):
                entry.children[key] = self._add(prefix + key, unwrapped(child), entry)
        return entry
