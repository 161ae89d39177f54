"""Follows a `pick` into what a module receives or returns."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from gradsurgery._calls.containers import (
    Found,
    Path,
    entries_of,
    extras_of,
    has_own_stores,
    is_dataclass,
    is_floating,
    is_object,
    item_of,
    tensors_in,
)
from gradsurgery._calls.store_copies import StoreCopier
from gradsurgery._calls.stores import held_by, is_open, parts_of, places_of
from gradsurgery._errors import Problem, listed, suggest

Steps = tuple[str, ...]  # One `pick`, split at its dots.
_ABSENT = object()


def picked(value: Any, steps: Steps, path: Path = (), *, in_object: bool = False) -> Found:
    """The floating tensors and the objects at and below `steps`. A None on the way is an absent optional value."""
    if not steps:
        if isinstance(value, Tensor) and not is_floating(value):
            raise Problem(f"`pick` names a {value.dtype} tensor, which has no gradient. Pick a floating one.")
        return tensors_in(value, path, and_objects=True)
    if value is None:
        return []
    if is_object(value) and not in_object:
        return _where_stored(value, steps, path)
    if steps[0] == "*":
        entries = entries_of(value) if not isinstance(value, Tensor) else []
        return picked_in_any(entries, steps[1:], path, value, in_object=in_object)
    if isinstance(value, Mapping) and len(steps) > 1 and ".".join(steps) in _names(value):
        steps = (".".join(steps),)
    if in_object and (item := _forwarded(value, steps[0])) is not _ABSENT:
        return picked(item, steps[1:], (*path, steps[0]), in_object=True)
    key = _key(value, steps[0])
    if key is None:
        return []
    item = parts_of(value)[key] if is_object(value) else item_of(value, key)
    return picked(item, steps[1:], (*path, key), in_object=in_object)


def picked_in_any(
    entries: Sequence[tuple[Any, Any]], steps: Steps, path: Path = (), value: Any = None, *, in_object: bool = False
) -> Found:
    """What `*` picks: `steps` in each of the entries that has them."""
    if isinstance(value, Tensor) and not steps:
        return tensors_in(value, path)
    found: Found = []
    for key, item in entries:
        if not steps:
            found += tensors_in(item, (*path, key), and_objects=True)
        elif steps[0] == "*" or _has(item, steps[0]):
            found += picked(item, steps, (*path, key), in_object=in_object)
    return found


def _has(value: Any, step: str) -> bool:
    if step in _names(value) or _position(value, step) is not None:
        return True
    return is_object(value) and _forwarded(value, step) is not _ABSENT


def _forwarded(value: Any, step: str) -> Any:
    """What an object has under a name that is none of its entries: by a property, `__getattr__` or a store's key."""
    if not has_own_stores(value) or step in _names(value):
        return _ABSENT
    try:
        item = getattr(value, step)
    except (AttributeError, KeyError):
        pass
    else:
        if item is None or isinstance(item, Tensor) or is_open(item):
            return item
    # Not `value[step]`, with which some graphs add what they lack.
    named = [(path, part) for path, part in held_by(value) if step in _spellings(path[-1])]
    nearest = [part for path, part in named if len(path) == len(named[0][0])]
    if len(nearest) > 1 and isinstance(value, Mapping):  # One entry, kept in pieces.
        return nearest
    return nearest[0] if len(nearest) == 1 else _ABSENT


def _spellings(key: Any) -> tuple[str, ...]:
    return (str(key), "__".join(map(str, key))) if isinstance(key, tuple) else (str(key),)


def _where_stored(value: Any, steps: Steps, path: Path) -> Found:
    """What `steps` pick in an object, by its place there. So two names of one tensor give one path."""
    held = held_by(value)
    stored: Found = []
    for names, item in picked(value, steps, in_object=True):
        places = places_of(item, names, held)
        if len(places) > 1 and isinstance(item, Tensor):
            places = [place for place in places if _is_read(value, steps, place, item)] or places
        if not places:
            known = [".".join(map(str, place)) for place, part in held if is_floating(part)]
            raise Problem(
                f"`pick` asks for {'.'.join(map(str, names))!r}, which this {type(value).__name__} computes each time "
                f"and does not keep. Pick what it is computed from. It keeps {listed(known) or 'no floating tensor'}."
            )
        stored += [((*path, *place), item) for place in places]
    return stored


def _is_read(value: Any, steps: Steps, place: Path, tensor: Tensor) -> bool:
    """Whether `steps` read this place. Where a tensor is kept twice, only a trial tells which one a property means."""
    marker = tensor.detach()
    trial = StoreCopier(value, [(place, marker)]).copy()
    return any(item is marker for _, item in picked(trial, steps, in_object=True))


def _names(value: Any) -> dict[str, Any]:
    """The key behind each name that `pick` may use."""
    if isinstance(value, (tuple, list)):
        return {name: position for position, name in enumerate(getattr(value, "__match_args__", ()))}
    extras = extras_of(value) if is_dataclass(value) and not isinstance(value, Mapping) else {}
    return {name: key for key, _ in (*entries_of(value), *extras.items()) for name in _spellings(key)}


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
    if is_object(value):
        known = list(dict.fromkeys([str(path[-1]) for path, part in held_by(value) if is_floating(part)] + known))
    raise Problem(f"`pick` asks for {step!r}, which this {type(value).__name__} lacks. {suggest(step, known)}")
