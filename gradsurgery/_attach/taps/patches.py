"""Instance attributes that are set for a while, and that copies and pickles of their owner never see."""

import copy
from dataclasses import dataclass
from typing import Any

_ABSENT = object()
# What `module.compile()` reads of a function. `__func__` is left out: callers would bypass the stand-in with it.
_DESCRIBING = ("__name__", "__qualname__", "__code__")


@dataclass(eq=False)
class _Patch:
    """One attribute that we set, and what it was before."""

    name: str
    value: Any
    previous: Any
    wanted: bool = True


class _Ledger:
    """Stands as the owner's `__getstate__`, and gives the state as it would be without any patch."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.patches: list[_Patch] = []

    def __call__(self) -> Any:
        kind: Any = type(self.owner)
        state = kind.__getstate__(self.owner)
        if not isinstance(state, dict):
            return state
        state = {name: value for name, value in state.items() if value is not self}
        for patch in reversed(self.patches):
            _revert(state, patch)
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Reached only where a class copies its `__dict__` itself, as parametrised modules do."""
        owner = copy.deepcopy(self.owner, memo)
        return type(owner).__getstate__.__get__(owner)

    def tidy(self) -> None:
        """Attachments may end in any order, so a patch waits for those that wrap it."""
        attributes = vars(self.owner)
        for patch in reversed(self.patches):
            if not patch.wanted and not any(other.previous is patch.value for other in self.patches):
                _revert(attributes, patch)
                self.patches.remove(patch)
        if not self.patches:
            del attributes["__getstate__"]


def _revert(attributes: dict[str, Any], patch: _Patch) -> None:
    if attributes.get(patch.name, _ABSENT) is not patch.value:
        return  # Someone else has replaced or wrapped it since.
    if patch.previous is _ABSENT:
        del attributes[patch.name]
    else:
        attributes[patch.name] = patch.previous


class Patches:
    """Attributes that are undone together."""

    def __init__(self) -> None:
        self._made: list[tuple[_Ledger, _Patch]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        attributes = vars(owner)
        if attributes.get(name, _ABSENT) is value:
            return
        ledger = attributes.get("__getstate__")
        if not isinstance(ledger, _Ledger):
            ledger = attributes["__getstate__"] = _Ledger(owner)
        patch = _Patch(name, value, attributes.get(name, _ABSENT))
        ledger.patches.append(patch)
        self._made.append((ledger, patch))
        attributes[name] = value

    def undo(self) -> None:
        while self._made:
            ledger, patch = self._made.pop()
            patch.wanted = False
            ledger.tidy()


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
