"""Follows a `pick` into what a module receives or returns."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from gradsurgery._calls.containers import Found, Path, entries_of, is_dataclass, is_floating, item_of, tensors_in
from gradsurgery._errors import Problem, suggest

Steps = tuple[str, ...]  # One `pick`, split at its dots.


def picked(value: Any, steps: Steps, path: Path = ()) -> Found:
    """The floating tensors at and below `steps`. A None on the way is an optional value that is absent."""
    if not steps:
        if isinstance(value, Tensor) and not is_floating(value):
            raise Problem(f"`pick` names a {value.dtype} tensor, which has no gradient. Pick a floating one.")
        return tensors_in(value, path, strict=True)
    if value is None:
        return []
    if steps[0] == "*":
        return picked_in_any(entries_of(value) if not isinstance(value, Tensor) else [], steps[1:], path, value)
    if isinstance(value, Mapping) and len(steps) > 1 and ".".join(steps) in value:
        steps = (".".join(steps),)
    key = _key(value, steps[0])
    return [] if key is None else picked(item_of(value, key), steps[1:], (*path, key))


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


def _names(value: Any) -> dict[str, Any]:
    """The key behind each name that `pick` may use."""
    if isinstance(value, (tuple, list)):
        return {name: position for position, name in enumerate(getattr(value, "__match_args__", ()))}
    return {str(key): key for key, _ in entries_of(value)}


def _position(value: Any, step: str) -> Any:
    # A dataclass is ordered too, and transformers' outputs are commonly indexed.
    if not step.lstrip("-").isdigit() or not (isinstance(value, (tuple, list)) or is_dataclass(value)):
        return None
    keys = [key for key, _ in entries_of(value)]
    return keys[int(step)] if -len(keys) <= int(step) < len(keys) else None


def _key(value: Any, step: str) -> Any:
    names = _names(value)
    key = names[step] if step in names else _position(value, step)
    if key is not None or (is_dataclass(value) and getattr(value, step, True) is None):
        return key
    if isinstance(value, Tensor):
        raise Problem(f"`pick` asks for {step!r} of a single tensor. Leave it out; `slice` takes part of a tensor.")
    known = list(names) or [str(key) for key, _ in entries_of(value)]
    raise Problem(f"`pick` asks for {step!r}, which this {type(value).__name__} lacks. {suggest(step, known)}")
