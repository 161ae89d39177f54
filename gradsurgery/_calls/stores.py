"""Looks into objects that keep tensors in stores of their own, without running any code of theirs."""

import enum
import functools
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.optim import Optimizer

Path = tuple[Any, ...]
Held = list[tuple[Path, Any]]  # Each value in an object, by the attributes, keys and positions that lead to it.

PLAIN = (type(None), bool, int, float, str, bytes)
_CLOSED = (Tensor, nn.Module, Optimizer, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)
_COLLECTIONS = (dict, list, tuple, deque)
# Their objects run or configure the training. Some lead to the whole program, and none carries activations.
_MACHINERY = (
    *("lightning.", "pytorch_lightning.", "torch.utils.", "torch._C.", "gradsurgery.", "omegaconf.", "numpy."),
    *("functools.", "logging.", "pathlib.", "queue.", "threading."),
)
_DEEPEST, _LONGEST = 12, 1024


class Identities:
    """Numbers objects by their identity. The compiler would compile again for each `id`, so it gets a search."""

    def __init__(self) -> None:
        self._members: list[Any] = []
        self._numbers: dict[int, int] = {}

    def number_of(self, value: Any) -> int:
        """-1 for one that was not added."""
        if not is_compiling():
            return self._numbers.get(id(value), -1)
        for number, member in enumerate(self._members):
            if type(member) is type(value) and member is value:
                return number
        return -1

    def add(self, value: Any) -> bool:
        """Says whether it is new."""
        if self.number_of(value) >= 0:
            return False
        if not is_compiling():
            self._numbers[id(value)] = len(self._members)
        self._members.append(value)
        return True


def is_open(value: Any) -> bool:
    """Whether it may hold activations. Goes by the type, since `isinstance` runs the code of a proxy."""
    return _is_open_type(type(value)) if is_compiling() else _is_known_open_type(type(value))


def _is_open_type(kind: type) -> bool:
    if issubclass(kind, _COLLECTIONS):
        return True
    if issubclass(kind, (*PLAIN, *_CLOSED)) or f"{kind.__module__}.".startswith(_MACHINERY):
        return False
    return kind.__dictoffset__ != 0 or hasattr(kind, "__slots__")


_is_known_open_type: Callable[[Any], bool] = functools.lru_cache(maxsize=512)(_is_open_type)


def is_layer_cache(value: Any) -> bool:
    """Whether it is a cache of transformers, in which each attention module has its own layer."""
    return any(base.__name__ == "Cache" and base.__module__.startswith("transformers") for base in type(value).__mro__)


def attributes_of(value: Any) -> dict[str, Any]:
    """What its `__dict__` and its slots hold."""
    kind = type(value)
    attributes = dict(value.__dict__) if kind.__dictoffset__ != 0 else {}
    for base in kind.__mro__[:-1] if hasattr(kind, "__slots__") else ():
        for name, slot in base.__dict__.items() if getattr(base, "__slots__", ()) else ():
            if isinstance(slot, types.MemberDescriptorType):
                try:  # noqa: SIM105
                    attributes[name] = getattr(value, name) if is_compiling() else slot.__get__(value)
                except AttributeError:  # It was never filled.
                    pass
    return attributes


def parts_of(store: Any) -> dict[Any, Any]:
    """What a store holds in fact, whatever it answers when asked."""
    if isinstance(store, dict):
        return dict(store.items() if is_compiling() or isinstance(store, OrderedDict) else dict.items(store))
    return dict(enumerate(store)) if isinstance(store, (list, tuple, deque)) else attributes_of(store)


def part_of(store: Any, key: Any) -> Any:
    return store[key] if isinstance(store, _COLLECTIONS) else attributes_of(store)[key]


def held_by(root: Any, layers: Collection[int] = (), depth: int = _DEEPEST, most: int | None = None) -> Held:
    """All in `root` but numbers and text, the shallowest first, until there are `most`.

    With `layers`, only those of a layer cache.
    """
    held: Held = []
    level: Held = [((), root)]
    seen = Identities()
    for below in range(depth, 0, -1):
        start = len(held)
        for path, store in level:
            if not (is_open(store) and seen.add(store)) or _is_bulk_data(store, below):
                continue
            if most is not None and len(held) >= most:
                return held
            parts = parts_of(store)
            if layers and path[-1:] == ("layers",):
                parts = {index: parts[index] for index in layers if index in parts}
            held += [((*path, key), part) for key, part in parts.items() if type(part) not in PLAIN]
        level = held[start:]
        if not level:
            break
    return held


def needing_gradients(held: Held) -> list[tuple[Path, Tensor]]:
    return [(path, part) for path, part in held if issubclass(type(part), Tensor) and part.requires_grad]


def _is_bulk_data(store: Any, depth: int) -> bool:
    """Whether it is a vocabulary, a data set or the like, too long to search in each call. Its two ends decide."""
    if not isinstance(store, _COLLECTIONS) or len(store) <= _LONGEST:
        return False
    values: Any = dict.values(store) if isinstance(store, dict) else store
    return not needing_gradients(held_by([next(iter(values)), next(reversed(values))], depth=min(depth - 1, 4)))


def places_of(item: Any, names: Path, held: Held) -> list[Path]:
    """Where `item` is kept. Of several places, those that have most of the `names` under which it was asked for."""
    places = [path for path, part in held if type(part) is type(item) and part is item]
    words = [str(name).lstrip("_") for name in names]
    scores = [sum(str(key).lstrip("_") in words for key in path) for path in places]
    return [path for path, score in zip(places, scores, strict=True) if score == max(scores)]
