"""This thread's stack of saved-tensor hooks."""

import sys
import threading
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


class _Editing(threading.local):
    """Whether this thread's stack is being taken apart."""

    now = False


_editing = _Editing()


def code_that_saves() -> CodeType | None:
    """The Python function whose op is saving, for a pack hook to ask. Torch passes the hook only the tensor."""
    frame = sys._getframe(1).f_back
    return None if frame is None else frame.f_code


def innermost_hooks() -> Hooks | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def edit_hook_stack(edit: Callable[[list[Hooks]], list[Hooks]]) -> None:
    """Replace this thread's saved-tensor hooks, outermost first, by `edit` of them.

    Does nothing within another edit, which a finalizer may interrupt.
    """
    if _editing.now:
        return
    stack: list[Hooks] = []
    try:
        _editing.now = True
        while (hooks := innermost_hooks()) is not None:
            stack.insert(0, hooks)
            torch._C._autograd._pop_saved_tensors_default_hooks()
        for hooks in edit(stack):
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)
    finally:
        _editing.now = False
