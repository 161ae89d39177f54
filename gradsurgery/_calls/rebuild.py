"""Rebuilds containers with other tensors in them, each as its own type."""

import copy
from collections import UserDict, deque
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from gradsurgery._calls.containers import Found, contents, has_own_stores, is_dataclass, is_object, item_of, tensors_in
from gradsurgery._calls.store_copies import StoreCopier, change_in_place, put, tuple_like
from gradsurgery._calls.stores import held_by, places_of


class _Entries(UserDict[Any, Any]):
    """The entries of a mapping whose stores are out of sight, so that writes to its copy can be passed back."""

    def __init__(self, mapping: Any) -> None:
        self.data = mapping


def replaced(value: Any, changes: Found, copies: list[tuple[Any, Any]] | None = None, keep: Sequence[Any] = ()) -> Any:
    """`value` with other things at some paths.

    Containers on the way are copied, and `copies` collects (original, copy) pairs. Those in `keep` change in place.
    """
    if not changes[0][0]:  # An outer change comes first, and covers those below it.
        return changes[0][1]
    if has_own_stores(value) and (stored := _in_own_stores(value, changes)):
        return _with_stored(value, stored, copies, keep)
    below: dict[Any, Found] = {}
    for path, tensor in changes:
        below.setdefault(path[0], []).append((path[1:], tensor))
    items = {key: replaced(item_of(value, key), rest, copies, keep) for key, rest in below.items()}
    if any(value is kept for kept in keep):
        if isinstance(value, MutableMapping) and has_own_stores(value):
            value.update(items)
        else:
            refill(value, contents(value) | items)
        return value
    rebuilt = _with_items(value, items)
    if copies is not None:
        copies.append((value, rebuilt))
        if has_own_stores(value) and isinstance(value, MutableMapping):
            copies.append((_Entries(value), _Entries(rebuilt)))
    return rebuilt


def refill(container: Any, items: dict[Any, Any]) -> None:
    """Make a mutable container hold `items`."""
    if isinstance(container, (list, deque)):
        container.clear()
        container.extend(items.values())
        return
    mapping = isinstance(container, MutableMapping) and not has_own_stores(container)
    for key in [key for key in contents(container) if key not in items]:
        container.__delitem__(key) if mapping else object.__delattr__(container, key)
    for key, item in items.items():
        if mapping:
            container[key] = item
        else:
            (put if has_own_stores(container) else object.__setattr__)(container, key, item)


def _in_own_stores(value: Any, changes: Found) -> Found:
    """The changes by where `value` keeps each entry. Empty if it computes one, and must be asked to set it."""
    if is_object(value):
        return changes
    held, entries, stored = held_by(value), tensors_in(value), []
    for path, new in changes:
        old, steps = value, 0
        while steps < len(path) and not is_object(old):
            old, steps = item_of(old, path[steps]), steps + 1
        # Further places of a tensor that is only one entry are the container's own notes of that entry.
        is_shared = sum(tensor is old for _, tensor in entries) != 1
        places = places_of(old, path[:steps] if is_shared else (), held)
        if not places:
            return []
        stored += [((*place, *path[steps:]), new) for place in places]
    return stored


def _with_stored(value: Any, changes: Found, copies: list[tuple[Any, Any]] | None, keep: Sequence[Any]) -> Any:
    if any(value is kept for kept in keep):
        for path, tensor in changes:
            change_in_place(value, path, tensor)
        return value
    copier = StoreCopier(value, changes)
    rebuilt = copier.copy()
    if copies is not None:
        copies += copier.copies
    return rebuilt


def _with_items(value: Any, items: dict[Any, Any]) -> Any:
    kind = type(value)
    if kind is dict:
        return {**value, **items}
    if isinstance(value, tuple) or kind is list:
        return tuple_like(value, [items.get(position, item) for position, item in enumerate(value)])
    if isinstance(value, Mapping) and is_dataclass(value):
        return kind(**{**value, **items})
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return kind({**value, **items})
    rebuilt = copy.copy(value)
    for key, item in items.items():
        before = item_of(value, key)
        if isinstance(value, (list, Mapping)):
            rebuilt[key] = item
            if value[key] is item:  # Its copies share their entries.
                value[key] = before  # type: ignore[index]
                return kind({**value, **items})  # type: ignore[dict-item]
        else:
            object.__setattr__(rebuilt, key, item)
    return rebuilt
