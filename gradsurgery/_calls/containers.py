"""Finds the tensors and the containers in what modules receive and return."""

import dataclasses
from collections.abc import Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Generator, Tensor, nn
from torch.compiler import is_compiling

from gradsurgery._calls.stores import PLAIN, attributes_of, is_open, parts_of

Path = tuple[Any, ...]  # Below an object it leads through that object's own stores.
Found = list[tuple[Path, Tensor]]

_DEEPEST = 16  # Containers may refer to themselves.


def is_floating(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def tensors_in(value: Any, path: Path = (), *, and_objects: bool = False) -> Found:
    """Every floating tensor in containers. With `and_objects`, also whatever may hold more besides."""
    if isinstance(value, Tensor):
        return [(path, value)] if is_floating(value) else []
    if isinstance(value, PLAIN) or len(path) > _DEEPEST:
        return []
    if not _is_container(value):
        return [(path, value)] if and_objects and is_open(value) else []
    found: Found = []
    for key, item in entries_of(value):
        found += tensors_in(item, (*path, key), and_objects=and_objects)
    return [*found, (path, value)] if and_objects and extras_of(value) else found


def extras_of(container: Any) -> dict[str, Any]:
    """The attributes of a container that are not its entries, such as what a dataclass sets in `__post_init__`."""
    if type(container) in (tuple, list, dict, SimpleNamespace) or not is_open(container):
        return {}
    is_plain_dataclass = is_dataclass(container) and not isinstance(container, Mapping)
    if is_compiling() and not is_plain_dataclass:  # The compiler does not model these attributes.
        return {}
    entries, keeps_entries = dict(entries_of(container)), has_own_stores(container)
    return {
        name: part
        for name, part in attributes_of(container).items()
        if not (isinstance(part, PLAIN) or name in entries or (keeps_entries and name.startswith("_")))
    }


def mutables_in(value: Any, path: Path = ()) -> list[tuple[Path, Any]]:
    """Every container whose entries can be assigned, outer ones first, and every object."""
    if isinstance(value, (Tensor, *PLAIN)) or len(path) > _DEEPEST:
        return []
    if not _is_container(value):
        return [(path, value)] if is_open(value) else []
    is_frozen = is_dataclass(value) and type(value).__dataclass_params__.frozen
    is_fixed = (
        is_frozen or isinstance(value, tuple) or (isinstance(value, Mapping) and not isinstance(value, MutableMapping))
    )
    below = [found for key, item in entries_of(value) for found in mutables_in(item, (*path, key))]
    return below if is_fixed else [(path, value), *below]


def contents(container: Any) -> dict[Any, Any]:
    """What it holds itself. An object's stores have their own contents."""
    return parts_of(container) if has_own_stores(container) else dict(entries_of(container))


def is_object(value: Any) -> bool:
    """Whether it may hold tensors, and is no container whose entries say which."""
    return not _is_container(value) and is_open(value)


def has_own_stores(value: Any) -> bool:
    """Whether it is an object, or a container that keeps its entries elsewhere, as a `UserDict` does."""
    if isinstance(value, (tuple, list, dict, SimpleNamespace)) or not is_open(value):
        return False
    return not is_dataclass(value) or hasattr(type(value), "__getattr__")


def _is_container(value: Any) -> bool:
    if isinstance(value, (tuple, list, dict, SimpleNamespace)) or is_dataclass(value):
        return True
    return isinstance(value, Mapping) and not (is_open(value) and _computes_activations(value))


def _computes_activations(mapping: Mapping[Any, Any]) -> bool:
    """Whether each read gives a new tensor, as in a lazy stack. Only what it keeps can then be replaced."""
    for key, item in mapping.items():
        if isinstance(item, Tensor) and item.requires_grad:
            return mapping[key] is not item
    return False


def is_dataclass(value: Any) -> bool:
    # The compiler cannot ask an array's or a generator's class for an attribute.
    return not isinstance(value, (nn.Module, np.ndarray, Generator)) and hasattr(type(value), "__dataclass_fields__")


def entries_of(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, (tuple, list)):
        return list(enumerate(value))
    if isinstance(value, Mapping) and _is_container(value):
        return list(value.items())
    if is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return list(parts_of(value).items()) if is_open(value) else []


def item_of(value: Any, key: Any) -> Any:
    return value[key] if isinstance(value, (tuple, list, Mapping)) else getattr(value, key)
