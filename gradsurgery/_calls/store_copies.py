"""Gives an object other tensors, in a copy that shares all but the stores which lead to them."""

import copy
import weakref
from collections import deque
from typing import Any

from gradsurgery._calls.stores import Held, Identities, Path, held_by, is_open, part_of, parts_of

Copies = list[tuple[Any, Any]]  # Each original with its copy.


def stores_on(root: Any, path: Path) -> list[Any]:
    """`root` and the stores below it that `path` leads through."""
    stores = [root]
    for key in path[:-1]:
        stores.append(part_of(stores[-1], key))
    return stores


def can_be_copied(store: Any) -> bool:
    """False if a copy would close what the original needs, or if part of it is not written in Python."""
    kind = type(store)
    if isinstance(store, (dict, list, tuple, deque)) or kind.__name__ == "SimpleNamespace":
        return True
    return not hasattr(kind, "__del__") and not _is_native(kind)


def _is_native(kind: type) -> bool:
    return type(kind).__name__ == "pybind11_type"


def put(store: Any, key: Any, item: Any) -> None:
    if isinstance(store, (dict, list, deque)):
        store[key] = item
    elif type(store).__dictoffset__ != 0 and type(getattr(type(store), key, None)).__name__ != "member_descriptor":
        store.__dict__[key] = item  # Past any property of that name.
    else:
        object.__setattr__(store, key, item)


def tuple_like(original: Any, items: list[Any]) -> Any:
    kind = type(original)
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def change_in_place(store: Any, path: Path, item: Any) -> Any:
    """The store with `item` at `path`. Only a tuple is made anew."""
    if len(path) > 1:
        item = change_in_place(part_of(store, path[0]), path[1:], item)
    if isinstance(store, tuple):
        return tuple_like(store, [item if position == path[0] else part for position, part in enumerate(store)])
    put(store, path[0], item)
    return store


class StoreCopier:
    """Copies the stores on the way to some changes, and those that refer to a copied one, as to their parent."""

    def __init__(self, root: Any, changes: Held) -> None:
        self._root = root
        self._stores = Identities()
        self._changes: dict[int, dict[Any, Any]] = {}  # By the number of the store, as are the next.
        self._made: dict[int, Any] = {}
        self.copies: Copies = []
        for path, item in changes:
            stores = stores_on(root, path)
            for store in stores:
                self._stores.add(store)
            self._changes.setdefault(self._stores.number_of(stores[-1]), {})[path[-1]] = item
        others = [part for _, part in held_by(root) if is_open(part) and self._stores.number_of(part) < 0]
        while any([self._stores.add(store) for store in others if self._refers_to_a_copy(store)]):  # noqa: C419
            pass

    def copy(self) -> Any:
        return self._copy_of(self._root)

    def _refers_to_a_copy(self, store: Any) -> bool:
        return any(self._is_copied(part) for part in parts_of(store).values()) and can_be_copied(store)

    def _is_copied(self, part: Any) -> bool:
        return self._stores.number_of(part() if type(part) is weakref.ref else part) >= 0

    def _copy_of(self, store: Any) -> Any:
        if isinstance(store, weakref.ref):
            return self._noted(store, weakref.ref(self._copy_of(store())))
        number = self._stores.number_of(store)
        if number in self._made:
            return self._made[number]
        if not isinstance(store, tuple):  # Before its parts, which may lead back to it.
            self._made[number] = self._noted(store, _shallow_copy(store))
        parts, changes = parts_of(store), self._changes.get(number, {})
        new = {key: self._copy_of(part) for key, part in parts.items() if key not in changes and self._is_copied(part)}
        if isinstance(store, tuple):
            self._made[number] = self._noted(store, tuple_like(store, list({**parts, **new, **changes}.values())))
        else:
            for key, item in {**new, **changes}.items():
                put(self._made[number], key, item)
        return self._made[number]

    def _noted(self, original: Any, made: Any) -> Any:
        self.copies.append((original, made))
        return made


def _shallow_copy(store: Any) -> Any:
    kind = type(store)
    if kind in (dict, list):
        return kind(store)
    if isinstance(store, (dict, list, deque)) or _is_native(kind):
        return copy.copy(store)
    # Not `copy.copy`: a `__copy__` may copy too much or too little, and a `__getattr__` may recurse without end.
    made = kind() if kind.__name__ == "SimpleNamespace" else object.__new__(kind)
    for name, part in parts_of(store).items():
        put(made, name, part)
    return made
