"""Finds the tensors and the containers in what modules receive and return."""

import dataclasses
from collections.abc import Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from gradsurgery._errors import Problem, listed

Path = tuple[Any, ...]
Found = list[tuple[Path, Tensor]]

_PLAIN = (type(None), bool, int, float, str, bytes)
_DEEPEST = 16  # Containers may refer to themselves.


def is_floating(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def tensors_in(value: Any, path: Path = (), *, strict: bool = False) -> Found:
    """Every floating tensor. With `strict`, refuse an object that hides one which needs a gradient."""
    if isinstance(value, Tensor):
        return [(path, value)] if is_floating(value) else []
    if isinstance(value, _PLAIN) or len(path) > _DEEPEST:
        return []
    if not _is_container(value):
        hidden = _hidden_fields(value, 3) if strict else []
        if hidden:
            names = [".".join(map(str, (*path, field))) for field in hidden]
            raise Problem(
                f"a {type(value).__name__} holds tensors that need a gradient, and rules do not look into such "
                f"objects unasked. Name the tensors that you mean with `pick`, such as {listed(names)}."
            )
        return []
    found: Found = []
    for key, item in entries_of(value):
        found += tensors_in(item, (*path, key), strict=strict)
    return found


def mutables_in(value: Any, path: Path = ()) -> list[tuple[Path, Any]]:
    """Every container whose entries can be assigned, outer ones first."""
    if isinstance(value, Tensor) or not _is_container(value) or len(path) > _DEEPEST:
        return []
    is_frozen = is_dataclass(value) and type(value).__dataclass_params__.frozen
    is_fixed = (
        is_frozen or isinstance(value, tuple) or (isinstance(value, Mapping) and not isinstance(value, MutableMapping))
    )
    below = [found for key, item in entries_of(value) for found in mutables_in(item, (*path, key))]
    return below if is_fixed else [(path, value), *below]


def contents(container: Any) -> dict[Any, Any]:
    return dict(entries_of(container))


def _is_container(value: Any) -> bool:
    return isinstance(value, (tuple, list, Mapping, SimpleNamespace)) or is_dataclass(value)


def is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__") and not isinstance(value, nn.Module)


def entries_of(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, (tuple, list)):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return [] if isinstance(value, (Tensor, nn.Module)) else list(getattr(value, "__dict__", {}).items())


def _hidden_fields(value: Any, depth: int) -> list[str]:
    fields = []
    for name, item in entries_of(value):
        if isinstance(item, Tensor):
            fields += [name] if item.grad_fn is not None else []
        elif depth > 1 and not isinstance(item, _PLAIN) and not _is_container(item):
            fields += [f"{name}.{field}" for field in _hidden_fields(item, depth - 1)]
    return fields


def item_of(value: Any, key: Any) -> Any:
    return value[key] if isinstance(value, (tuple, list, Mapping)) else getattr(value, key)
