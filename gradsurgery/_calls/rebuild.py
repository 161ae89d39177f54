"""Rebuilds containers with other tensors in them, each as its own type."""

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from gradsurgery._calls.containers import Found, contents, is_dataclass, item_of


def replaced(value: Any, changes: Found, copies: list[tuple[Any, Any]] | None = None, keep: Sequence[Any] = ()) -> Any:
    """`value` with other things at some paths.

    Containers on the way are copied, and `copies` collects (original, copy) pairs. Those in `keep` change in place.
    """
    if not changes[0][0]:  # An outer change comes first, and covers those below it.
        return changes[0][1]
    below: dict[Any, Found] = {}
    for path, tensor in changes:
        below.setdefault(path[0], []).append((path[1:], tensor))
    items = {key: replaced(item_of(value, key), rest, copies, keep) for key, rest in below.items()}
    if any(value is kept for kept in keep):
        refill(value, contents(value) | items)
        return value
    rebuilt = _with_items(value, items)
    if copies is not None and not isinstance(value, tuple):
        copies.append((value, rebuilt))
    return rebuilt


def refill(container: Any, items: dict[Any, Any]) -> None:
    """Make a mutable container hold `items`."""
    if isinstance(container, list):
        container[:] = items.values()
        return
    mapping = isinstance(container, MutableMapping)
    for key in [key for key in contents(container) if key not in items]:
        container.__delitem__(key) if mapping else delattr(container, key)
    for key, item in items.items():
        container.__setitem__(key, item) if mapping else object.__setattr__(container, key, item)


def _with_items(value: Any, items: dict[Any, Any]) -> Any:
    kind = type(value)
    if kind is dict:
        return {**value, **items}
    if isinstance(value, tuple) or kind is list:
        merged = [items.get(position, item) for position, item in enumerate(value)]
        return kind._make(merged) if hasattr(kind, "_make") else kind(merged)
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
