"""Attributes that we set on other people's objects for a while, and that no copy of such an object sees.

Libraries copy a module in many ways, but all read its `__dict__` as a whole. So while an object has patches, its
`__dict__` is one that attribute lookup sees as it is, and that lists, copies and pickles itself without them.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any

from gradsurgery._calls.arguments import Args, Kwargs

_ABSENT = object()
_DESCRIBING = ("__name__", "__qualname__", "__code__")  # What `module.compile()` reads of a function.


@dataclass(eq=False)
class Patch:
    """One attribute that we set, and what it was before."""

    attributes: "_Attributes"
    name: str
    value: Any
    previous: Any
    is_wanted: bool = True

    @property
    def is_in_place(self) -> bool:
        """Whether the attribute is still this value, or has only patches of ours over it."""
        return self in self.attributes.patches_on(self.name)

    def undo(self) -> None:
        if self.is_wanted:
            self.is_wanted = False
            self.attributes.tidy()


class _Attributes(dict[str, Any]):
    """The `__dict__` of an object that has patches."""

    def __init__(self, owner: object) -> None:
        self._owner, self._original = owner, vars(owner)
        super().__init__(self._original)
        self.patches: list[Patch] = []
        object.__setattr__(owner, "__dict__", self)

    def patches_on(self, name: str) -> list[Patch]:
        """Those that lie on top of this attribute, from the top down to the first value that is not ours."""
        found, value = [], self.get(name, _ABSENT)
        for patch in reversed(self.patches):
            if patch.name == name and patch.value is value:
                found.append(patch)
                value = patch.previous
        return found

    def tidy(self) -> None:
        """Take off the patches that are no longer wanted. One that a wanted patch wraps has to wait for that."""
        for patch in reversed(self.patches):
            if not patch.is_wanted and not any(
                other.previous is patch.value for other in self.patches if other is not patch
            ):
                self.patches.remove(patch)
                if self.get(patch.name, _ABSENT) is patch.value:  # Else someone has replaced or wrapped it since.
                    _put(self, patch.name, patch.previous)
        if not self.patches and vars(self._owner) is self:
            self._original.clear()
            self._original.update(dict.items(self))
            object.__setattr__(self._owner, "__dict__", self._original)

    def copy(self) -> dict[str, Any]:
        unpatched = dict(dict.items(self))
        for patch in reversed(self.patches):
            if unpatched.get(patch.name, _ABSENT) is patch.value:
                _put(unpatched, patch.name, patch.previous)
        return unpatched

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def keys(self) -> Any:
        return self.copy().keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def __reduce_ex__(self, protocol: object) -> Any:
        return dict, (), None, None, iter(self.items())


def _put(attributes: dict[str, Any], name: str, value: Any) -> None:
    if value is _ABSENT:
        del attributes[name]
    else:
        attributes[name] = value


def patch(owner: object, name: str, value: Any) -> Patch:
    attributes = vars(owner)
    if not isinstance(attributes, _Attributes):
        attributes = _Attributes(owner)
    attributes.patches.append(Patch(attributes, name, value, attributes.get(name, _ABSENT)))
    attributes[name] = value
    return attributes.patches[-1]


class Patches:
    """Patches that are undone together."""

    def __init__(self) -> None:
        self._made: list[Patch] = []

    def set(self, owner: object, name: str, value: Any) -> None:
        if vars(owner).get(name, _ABSENT) is not value:
            self._made.append(patch(owner, name, value))

    def wrap(self, owner: object, name: str, around: Callable[[Callable[..., Any], Args, Kwargs], Any]) -> None:
        """Have `around(original, args, kwargs)` run in place of a method."""
        original = getattr(owner, name)
        self.set(owner, name, stand_in(owner, original, functools.partial(around, original)))

    def undo(self) -> None:
        while self._made:
            self._made.pop().undo()


def stand_in(owner: object, original: Callable[..., Any], run: Callable[[Args, Kwargs], Any]) -> Callable[..., Any]:
    """Something to take the place of `original`, with its form and signature, that calls `run` instead.

    For a method it is a method: wrappers take those apart and bind them again, also to copies of their owner.
    """
    if not (inspect.ismethod(original) and original.__self__ is owner):
        return _Callable(original, run)
    function = original.__func__

    @functools.wraps(function)
    def method(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return run(args, kwargs) if self is owner else function(self, *args, **kwargs)

    return MethodType(method, owner)


class StandIn:
    """Takes the place of a callable attribute. Its signature, its attributes and its copies are the original's."""

    def __init__(self, original: Any) -> None:
        self.__wrapped__ = original

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in _DESCRIBING:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        return next, (iter([self.__wrapped__]),)


class _Callable(StandIn):
    """The stand-in for what is no method of its owner."""

    def __init__(self, original: Any, run: Callable[[Args, Kwargs], Any]) -> None:
        super().__init__(original)
        self._run = run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(args, kwargs)
