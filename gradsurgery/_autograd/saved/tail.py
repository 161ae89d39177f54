"""Saved-tensor hooks that stay on after a call, for code outside the model that saves a marked output.

Each thread has its own stack of hooks, which no other thread can edit. So a tail comes off as soon as its thread drops
the last marked output and its graph. If another thread ends it, it lets go of everything and changes nothing, and
comes off when its thread next saves a tensor or calls a site.
"""

import weakref
from collections.abc import Callable
from threading import get_ident
from types import CodeType
from typing import Any

from torch import Tensor

from gradsurgery._autograd.saved.saved_tensor import SavedTensor
from gradsurgery._torch.backward import NO_BACKWARD, backward_id
from gradsurgery._torch.modes import unseen_by_modes
from gradsurgery._torch.saved_hooks import Hooks, code_that_saves, edit_hook_stack


class Tail:
    """The hooks below all others on the thread that makes it."""

    def __init__(self, pack: Callable[[Tensor, CodeType | None], SavedTensor]) -> None:
        self._pack: Callable[[Tensor, CodeType | None], SavedTensor] | None = pack
        self._thread = get_ident()
        self._anchors: dict[int, weakref.ref[Any]] = {}

    @property
    def has_ended(self) -> bool:
        return self._pack is None

    def put_on(self, unpack: Callable[[Any], Tensor]) -> list[Hooks]:
        """Returns the hooks that lie above it, and so hide it."""
        above: list[Hooks] = []

        def below(stack: list[Hooks]) -> list[Hooks]:
            above.extend(_without_ended(stack))
            return [(self.pack, unpack), *above]

        edit_hook_stack(below)
        return above

    def stay_for(self, anchor: object) -> None:
        """Stay on while `anchor` or an earlier one lives."""
        key = id(anchor)
        self._anchors[key] = weakref.ref(anchor, lambda _: self._release(key))

    def _release(self, key: int) -> None:
        if self._anchors.pop(key, None) is not None and not self._anchors:
            self.end()

    def end(self) -> None:
        self._pack = None
        self._anchors.clear()
        if get_ident() == self._thread:
            take_off_ended_tails()

    def pack(self, tensor: Tensor) -> SavedTensor:
        caller, pack = code_that_saves(), self._pack
        with unseen_by_modes():
            if pack is not None:
                return pack(tensor, caller)
            take_off_ended_tails()
            return SavedTensor(tensor, None)


def is_ended_tail(hooks: Hooks | None) -> bool:
    owner = None if hooks is None else getattr(hooks[0], "__self__", None)
    return isinstance(owner, Tail) and owner.has_ended


def take_off_ended_tails() -> None:
    if backward_id() == NO_BACKWARD:  # Backward works on a copy of the stack.
        edit_hook_stack(_without_ended)


def _without_ended(stack: list[Hooks]) -> list[Hooks]:
    return [hooks for hooks in stack if not is_ended_tail(hooks)]
