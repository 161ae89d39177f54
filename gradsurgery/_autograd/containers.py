"""Finds tensors in what modules receive and return, and rebuilds those containers with other tensors."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from gradsurgery._errors import Misfit, listed, suggest

Path = tuple[Any, ...]
Found = list[tuple[Path, Tensor]]
Steps = tuple[str, ...]  # One `pick`, split at its dots.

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
            raise Misfit(
                f"a {type(value).__name__} holds tensors that need a gradient, and rules do not look into such "
                f"objects unasked. Name the tensors that you mean with `pick`, such as {listed(names)}."
            )
        return []
    found: Found = []
    for key, item in _entries(value):
        found += tensors_in(item, (*path, key), strict=strict)
    return found


def picked(value: Any, steps: Steps, path: Path = ()) -> Found:
    """The floating tensors at and below `steps`. A None on the way is an optional value that is absent."""
    if not steps:
        if isinstance(value, Tensor) and not is_floating(value):
            raise Misfit(f"`pick` names a {value.dtype} tensor, which has no gradient. Pick a floating one.")
        return tensors_in(value, path, strict=True)
    if value is None:
        return []
    if steps[0] == "*":
        return picked_in_any(_entries(value) if not isinstance(value, Tensor) else [], steps[1:], path, value)
    if isinstance(value, Mapping) and len(steps) > 1 and ".".join(steps) in value:
        steps = (".".join(steps),)
    key = _key(value, steps[0])
    return [] if key is None else picked(_get(value, key), steps[1:], (*path, key))


def picked_in_any(entries: Sequence[tuple[Any, Any]], steps: Steps, path: Path = (), value: Any = None) -> Found:
    """What `*` picks: `steps` in each of the entries that has them."""
    if isinstance(value, Tensor) and not steps:
        return tensors_in(value, path)
    found: Found = []
    for key, item in entries:
        if not steps:
            found += tensors_in(item, (*path, key), strict=True)
        elif steps[0] == "*" or steps[0] in _names(item) or _position(item, steps[0]) is not None:
            found += picked(item, steps, (*path, key))
    return found


def replaced(value: Any, changes: Found, copies: list[tuple[Any, Any]] | None = None, keep: Sequence[Any] = ()) -> Any:
    """`value` with other things at some paths.

    Containers on the way are copied, and `copies` collects (original, copy) pairs. Those in `keep` change in place.
    """
    if not changes[0][0]:  # An outer change comes first, and covers those below it.
        return changes[0][1]
    below: dict[Any, Found] = {}
    for path, tensor in changes:
        below.setdefault(path[0], []).append((path[1:], tensor))
    items = {key: replaced(_get(value, key), rest, copies, keep) for key, rest in below.items()}
    if any(value is one for one in keep):
        refill(value, contents(value) | items)
        return value
    rebuilt = _with_items(value, items)
    if copies is not None and not isinstance(value, tuple):
        copies.append((value, rebuilt))
    return rebuilt


def mutables_in(value: Any, path: Path = ()) -> list[tuple[Path, Any]]:
    """Every container whose entries can be assigned, outer ones first."""
    if isinstance(value, Tensor) or not _is_container(value) or len(path) > _DEEPEST:
        return []
    is_frozen = _is_dataclass(value) and type(value).__dataclass_params__.frozen
    is_fixed = (
        is_frozen or isinstance(value, tuple) or (isinstance(value, Mapping) and not isinstance(value, MutableMapping))
    )
    below = [one for key, item in _entries(value) for one in mutables_in(item, (*path, key))]
    return below if is_fixed else [(path, value), *below]


def contents(container: Any) -> dict[Any, Any]:
    return dict(_entries(container))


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


def _is_container(value: Any) -> bool:
    return isinstance(value, (tuple, list, Mapping, SimpleNamespace)) or _is_dataclass(value)


def _is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__") and not isinstance(value, nn.Module)


def _entries(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, (tuple, list)):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if _is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return [] if isinstance(value, (Tensor, nn.Module)) else list(getattr(value, "__dict__", {}).items())


def _hidden_fields(value: Any, depth: int) -> list[str]:
    fields = []
    for name, item in _entries(value):
        if isinstance(item, Tensor):
            fields += [name] if item.grad_fn is not None else []
        elif depth > 1 and not isinstance(item, _PLAIN) and not _is_container(item):
            fields += [f"{name}.{field}" for field in _hidden_fields(item, depth - 1)]
    return fields


def _names(value: Any) -> dict[str, Any]:
    """The key behind each name that `pick` may use."""
    if isinstance(value, (tuple, list)):
        return {name: position for position, name in enumerate(getattr(value, "__match_args__", ()))}
    return {str(key): key for key, _ in _entries(value)}


def _position(value: Any, step: str) -> Any:
    # A dataclass is ordered too, and transformers' outputs are commonly indexed.
    if not step.lstrip("-").isdigit() or not (isinstance(value, (tuple, list)) or _is_dataclass(value)):
        return None
    keys = [key for key, _ in _entries(value)]
    return keys[int(step)] if -len(keys) <= int(step) < len(keys) else None


def _key(value: Any, step: str) -> Any:
    names = _names(value)
    key = names[step] if step in names else _position(value, step)
    if key is not None or (_is_dataclass(value) and getattr(value, step, True) is None):
        return key
    if isinstance(value, Tensor):
        raise Misfit(f"`pick` asks for {step!r} of a single tensor. Leave it out; `slice` takes part of a tensor.")
    known = list(names) or [str(key) for key, _ in _entries(value)]
    raise Misfit(f"`pick` asks for {step!r}, which this {type(value).__name__} lacks. {suggest(step, known)}")


def _get(value: Any, key: Any) -> Any:
    return value[key] if isinstance(value, (tuple, list, Mapping)) else getattr(value, key)


def _with_items(value: Any, items: dict[Any, Any]) -> Any:
    kind = type(value)
    if kind is dict:
        return {**value, **items}
    if isinstance(value, tuple) or kind is list:
        merged = [items.get(position, item) for position, item in enumerate(value)]
        return kind._make(merged) if hasattr(kind, "_make") else kind(merged)
    if isinstance(value, Mapping) and _is_dataclass(value):
        return kind(**{**value, **items})
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return kind({**value, **items})
    rebuilt = copy.copy(value)
    for key, item in items.items():
        before = _get(value, key)
        if isinstance(value, (list, Mapping)):
            rebuilt[key] = item
            if value[key] is item:  # Its copies share their entries.
                value[key] = before  # type: ignore[index]
                return kind({**value, **items})  # type: ignore[dict-item]
        else:
            object.__setattr__(rebuilt, key, item)
    return rebuilt
