"""One tap for each call that rules act on: it runs their wrappers around the call, in a fixed order.

Taps wrap `forward` and do not use module hooks. A wrapper sees keyword inputs, cleans up after Ctrl-C, and
sits inside the user's own hooks, so that a hook which reads the output counts as one of its users.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.jit import is_tracing  # type: ignore[attr-defined]

from gradsurgery._attach.patches import Patch, Patches, StandIn, patch, stand_in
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


class _OfClass(Plain):
    """A method of a module's class. The tap hides that from lookup, so a change of the class is followed here."""

    def __init__(self, function: Callable[..., Any], module: nn.Module, name: str) -> None:
        self.function, self._module, self._name, self._known = function, module, name, getattr(type(module), name)

    def __call__(self, args: Args, kwargs: Kwargs) -> Any:
        present = getattr(type(self._module), self._name)
        if present is self._known or not isinstance(present, FunctionType):
            return self.function(*args, **kwargs)
        return present(self._module, *args, **kwargs)


def chain(wrappers: Sequence[Wrapper], call: Call) -> Call:
    """The first wrapper is the outermost."""
    for wrapper in reversed(wrappers):
        call = functools.partial(wrapper, call)
    return call


class _Gate(threading.local):
    """What this thread is doing at one tap."""

    def __init__(self) -> None:
        self.is_open = False  # The module is being called, and its `forward` has not begun.
        self.entrance: object = None  # The one through which the running call of the method came.


class Tap:
    """Stands in for one method. Under the module's own call it runs the wrappers `called`, and else `direct`.

    Others wrap, unwrap and replace methods too. Whenever the attribute is no longer ours, the tap gets a new entrance
    on top. A call acts at the first entrance that it meets, and passes through any older one further in.
    """

    def __init__(
        self, module: nn.Module, name: str, called: Sequence[Wrapper], direct: Sequence[Wrapper], *, is_root: bool
    ) -> None:
        self.module, self.name, self.is_root = module, name, is_root
        self.holds_in_traces = self.was_bypassed = False
        self.gate = _Gate()
        self._called, self._direct = called, direct
        self._is_off = self._has_been_entered = self._was_entered = False
        self._first = self.latest = self._add_entrance()
        self._openers = Patches()
        for attribute in CALL_ATTRIBUTES if name == "forward" else ():
            if (call := getattr(module, attribute)) is not None:
                self._openers.set(module, attribute, _Opener(call, self))

    def repair(self) -> bool:
        """Get back on top, if someone else is there now. Says whether that was needed."""
        if self._is_off or self.latest.is_in_place or self._first.is_in_place or _is_redirected(self):
            return False
        earlier, self.latest = self.latest, self._add_entrance()
        if earlier is not self._first:
            earlier.undo()
        return True

    def audit(self) -> bool:
        """Repair the tap between two batches. Says whether calls have gone past it since the last audit."""
        seems_idle = self.was_bypassed or (self._has_been_entered and not self._was_entered)
        self.was_bypassed = self._was_entered = False
        return self.repair() and seems_idle

    def remove(self) -> None:
        """Others may have kept a reference to an entrance, so it is also switched off."""
        self._is_off = True
        self._openers.undo()
        self.latest.undo()
        self._first.undo()

    def _add_entrance(self) -> Patch:
        original = getattr(self.module, self.name)
        function = as_compilable(original) if self.is_root else original  # The compiler cannot see it behind a tap.
        is_of_class = self.name not in vars(self.module) and isinstance(
            getattr(type(self.module), self.name, None), FunctionType
        )
        plain = _OfClass(function, self.module, self.name) if is_of_class else Plain(function)
        once = [functools.partial(self._once, plain)] if self._direct else []
        ways = plain, chain([*once, *self._called], plain), chain([*once, *self._direct], plain)
        return patch(self.module, self.name, stand_in(self.module, original, functools.partial(self._enter, *ways)))

    def _enter(self, plain: Call, called: Call, direct: Call, args: Args, kwargs: Kwargs) -> Any:
        is_called = self.gate.is_open
        if is_called:
            self.gate.is_open = False
        if self._is_off:
            return plain(args, kwargs)
        if is_tracing():
            return self._trace(self._called if is_called else self._direct, plain, args, kwargs)
        return (called if is_called else direct)(args, kwargs)

    def _once(self, plain: Call, call: Call, args: Args, kwargs: Kwargs) -> Any:
        """Keeps the `direct` wrappers from acting again at an older entrance. The gate does that for the others."""
        gate, outer = self.gate, self.gate.entrance
        if not is_compiling():
            self._has_been_entered = self._was_entered = True
        if outer is not None and outer is not plain:
            return plain(args, kwargs)
        gate.entrance = plain
        try:
            return call(args, kwargs)
        finally:
            gate.entrance = outer

    def _trace(self, wrappers: Sequence[Wrapper], plain: Call, args: Args, kwargs: Kwargs) -> Any:
        """A TorchScript trace is a copy, and takes only what changes values: what the wrappers do under `no_grad`."""
        if not self.holds_in_traces:
            return plain(args, kwargs)
        inner = torch.enable_grad()(plain.__call__) if torch.is_grad_enabled() else plain  # type: ignore[operator]
        with torch.no_grad():
            return chain(wrappers, inner)(args, kwargs)


def _is_redirected(tap: Tap) -> bool:
    forward = tap.module.forward if tap.is_root and tap.name == "forward" else None
    return isinstance(forward, FunctionType) and forward.__name__ == REDIRECTED_FORWARD


class _Opener(StandIn):
    """Sees `module(x)` begin. That tells it from a direct `module.forward(x)`, and is the moment to repair the tap."""

    def __init__(self, original: Any, tap: Tap) -> None:
        super().__init__(original)
        self._tap = tap

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tap, gate = self._tap, self._tap.gate
        if not is_compiling() and tap.latest.attributes.get("forward") is not tap.latest.value:
            tap.repair()
        gate.is_open = not (tap.is_root and _is_redirected(tap))
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            if gate.is_open:
                gate.is_open, tap.was_bypassed = False, True
