"""One tap for each call that rules act on: it runs their wrappers around the call, in a fixed order.

Taps wrap `forward` and do not use module hooks. A wrapper sees keyword inputs, cleans up after Ctrl-C, and
sits inside the user's own hooks, so that a hook which reads the output counts as one of its users.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from torch import nn

from gradsurgery._attach.taps.patches import Patches, StandIn
from gradsurgery._calls.arguments import Args, Kwargs
from gradsurgery._torch.compiler import as_compilable
from gradsurgery._torch.modules import CALL_ATTRIBUTES

Call = Callable[[Args, Kwargs], Any]
Wrapper = Callable[[Call, Args, Kwargs], Any]

# Lightning and Fabric call a model through DDP by putting a function of this name in place of its forward.
REDIRECTED_FORWARD = "wrapped_forward"


class Plain:
    """A function as a `Call`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, args: Args, kwargs: Kwargs) -> Any:
        return self.function(*args, **kwargs)


def chain(wrappers: Sequence[Wrapper], call: Call) -> Call:
    """The first wrapper is the outermost."""
    for wrapper in reversed(wrappers):
        call = functools.partial(wrapper, call)
    return call


class _Gate(threading.local):
    """Open from the start of a module's call until its `forward` begins."""

    is_open = False


class _Opener(StandIn):
    """Tells `module(x)` from a direct `module.forward(x)`, which only rules with `method: forward` catch."""

    def __init__(self, original: Any, gate: _Gate, root: nn.Module | None) -> None:
        super().__init__(original)
        self._gate, self._root = gate, root

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = None if self._root is None else self._root.forward
        self._gate.is_open = not (isinstance(forward, FunctionType) and forward.__name__ == REDIRECTED_FORWARD)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            self._gate.is_open = False


class Tap(StandIn):
    """Stands in for a method. It runs the wrappers `called` under the module's own call, and else `direct`."""

    def __init__(self, original: Any, called: Sequence[Wrapper], direct: Sequence[Wrapper], *, is_root: bool) -> None:
        super().__init__(original)
        self._gate = _Gate()
        self._is_root = is_root
        plain = Plain(as_compilable(original) if is_root else original)  # `torch.compile` cannot see it behind a tap.
        self._called, self._direct = chain(called, plain), chain(direct, plain)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._gate.is_open:
            self._gate.is_open = False
            return self._called(args, kwargs)
        return self._direct(args, kwargs)

    def install(self, patches: Patches, module: nn.Module, name: str) -> None:
        patches.set(module, name, self)
        for attribute in CALL_ATTRIBUTES if name == "forward" else ():
            if (call := getattr(module, attribute)) is not None:
                patches.set(module, attribute, _Opener(call, self._gate, module if self._is_root else None))

    def switch_off(self) -> None:
        """Others may have kept a reference to this tap, such as a bound method or a compiled function."""
        self._called = self._direct = Plain(self.__wrapped__)
