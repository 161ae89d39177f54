"""A call in the model on which a rule acts."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from gradsurgery._calls.arguments import Signature
from gradsurgery._calls.picks import Steps
from gradsurgery._errors import Problem, suggest
from gradsurgery._plan.index import Entry
from gradsurgery._rules.base import Place
from gradsurgery._torch import ops


@dataclass(frozen=True, eq=False)
class Site:
    """The input, the output or the whole of a call: of a module, of one of its methods, or of an op in it."""

    entry: Entry
    side: str  # input, output or module.
    method: str | None = None
    op: str | None = None
    picks: tuple[Steps, ...] | None = None
    signature: Signature = Signature()  # noqa: RUF009

    @property
    def module(self) -> nn.Module:
        return self.entry.member

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def is_whole_module(self) -> bool:
        """Whether all that the module computes leads to this site."""
        return self.side != "input" and self.method in (None, "forward") and self.op is None

    @property
    def call(self) -> str:
        where = repr(self.name) if self.method is None else f"{self.method}() of {self.name!r}"
        return where if self.op is None else f"{self.op}() in {where}"

    def __str__(self) -> str:
        return f"the {'call' if self.side == 'module' else self.side} of {self.call}"


class SiteMaker:
    """Makes the sites of one place. Reading a signature is slow, so that is done once for a class."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._picks = tuple(tuple(pick.split(".")) for pick in place.pick or ())
        self._signatures: dict[Any, Signature] = {}
        self._op: str | None = None
        if place.op is not None:
            function = ops.op_named(place.op)
            if function is None:
                hint = suggest(place.op, ops.known_ops(), otherwise="Name one such as `round` or `relu`.")
                raise Problem(f"{place.op!r} is no torch function that a rule can see. {hint}", "op")
            self._op = ops.spelling_of(function).op
            self._op_signature = _signature_of_op(function)

    def site(self, entry: Entry) -> Site:
        place = self._place
        function = _callable(entry, place.method or "forward")
        if self._op is not None:
            signature = self._op_signature
        elif inspect.ismethod(function):
            key = function.__func__
            signature = self._signatures.get(key) or self._signatures.setdefault(key, Signature.of(function))
        else:
            signature = Signature.of(function)
        if place.site == "input" and self._op is None:
            for steps in self._picks:
                try:
                    signature.check(steps)
                except Problem as problem:
                    raise Problem(f"at {entry.name!r}, {problem}", "pick") from None
        return Site(entry, str(place.site), place.method, self._op, self._picks or None, signature)


def _callable(entry: Entry, name: str) -> Callable[..., Any]:
    module = entry.member
    # A property is not read: that could move state, and no attribute can stand in for it.
    found = None if isinstance(getattr(type(module), name, None), property) else getattr(module, name, None)
    if isinstance(found, nn.Module):
        raise Problem(f"{name!r} of {entry.name!r} is a module. Put it in the pattern, and remove 'method'.", "method")
    if not callable(found) or name.startswith("__"):
        own = [key for key in dir(module) if not hasattr(nn.Module, key) and key not in entry.children]
        known = ["forward", *(key for key in own if callable(vars(module).get(key, getattr(type(module), key, None))))]
        raise Problem(f"{entry.name!r} has no method or callable attribute {name!r}. {suggest(name, known)}", "method")
    return found


def _signature_of_op(function: Callable[..., Any]) -> Signature:
    """An op's signature, left open-ended since its spellings differ in their options."""
    signature = Signature.of(ops.model_of(function))
    return Signature(signature.names or ("input",), signature.positional or 1, True, signature.defaults)
