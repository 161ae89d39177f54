"""`op`: each call of a torch function inside a module stands in for the module's call."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradsurgery._attach.live import LiveSite
from gradsurgery._attach.taps import Call, Layer, chain
from gradsurgery._autograd.arguments import Args, Kwargs
from gradsurgery._torch import internals
from gradsurgery._torch.ops import OPAQUE, Spelling, spelling


class _Cloak(threading.local):
    is_on = False  # The running code is a rule's, so its ops are not the model's.


_cloak = _Cloak()


def _cloaked(on: bool, call: Call, args: Args, kwargs: Kwargs) -> Any:
    before, _cloak.is_on = _cloak.is_on, on
    try:
        return call(args, kwargs)
    finally:
        _cloak.is_on = before


def hide(call: Call, args: Args, kwargs: Kwargs) -> Any:
    """The outermost layer of every tap, in a model that has op rules."""
    return _cloaked(True, call, args, kwargs)


def reveal(call: Call, args: Args, kwargs: Kwargs) -> Any:
    """The innermost."""
    return _cloaked(False, call, args, kwargs)


class OpTap:
    def __init__(self, layers: Sequence[Layer], sites: Sequence[LiveSite], *, replaces_tensors: bool) -> None:
        self.layers, self.sites, self._replaces_tensors = layers, sites, replaces_tensors

    def run(self, function: Callable[..., Any], form: Spelling, args: Args, kwargs: Kwargs) -> Any:
        if not args and "input" in kwargs:
            args, kwargs = (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"}
        if form.reflected:
            return chain(self.layers, lambda args, kwargs: function(*args[::-1], **kwargs))(args[::-1], kwargs)
        in_place = form.in_place or kwargs.get("inplace") is True
        written = kwargs.get("out") if not in_place else args[0]
        if not self._replaces_tensors or not isinstance(written, Tensor):
            plain = {key: value for key, value in kwargs.items() if key != "inplace" or value is not False}
            return chain(self.layers, lambda args, kwargs: function(*args, **kwargs))(args, plain)
        # The model may go on with its own name for the tensor, so the rules' result must end up in that one.
        # They see the op's out-of-place form, on a copy that they may save.
        options = {key: value for key, value in kwargs.items() if key not in ("inplace", "out")}
        if form.in_place:
            call: Call = lambda args, kwargs: function(args[0].clone(), *args[1:], **kwargs)  # noqa: E731
        else:
            call = lambda args, kwargs: function(*args, **kwargs)  # noqa: E731
        inputs = tuple(one.clone() if one is written else one for one in args)
        return written.copy_(chain(self.layers, call)(inputs, options))


class OpScope:
    """The layer that watches torch functions during one module's call."""

    def __init__(self, taps: dict[str, OpTap]) -> None:
        self.taps = taps

    def __call__(self, call: Call, args: Args, kwargs: Kwargs) -> Any:
        return internals.eagerly(self._watch, call, args, kwargs)

    def _watch(self, call: Call, args: Args, kwargs: Kwargs) -> Any:
        with _Watch(self):
            return call(args, kwargs)

    def again(self, recompute: Callable[..., Any]) -> Callable[..., Any]:
        """A checkpoint inside the module recomputes after the module's call has ended, and needs the watch too."""
        return lambda *args: self(lambda args, kwargs: recompute(*args), args, {})


class _Watch(TorchFunctionMode):
    def __init__(self, scope: OpScope) -> None:
        self._scope = scope
        self._tracking = torch.is_grad_enabled()
        self._regions = weakref.WeakSet(region.owner for region in internals.open_regions())

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        form = spelling(getattr(func, "__name__", ""))
        tap = self._scope.taps.get(form.op)
        if form.op in OPAQUE:
            for op in OPAQUE[form.op].intersection(self._scope.taps):
                self._unseen(
                    self._scope.taps[op],
                    f"inside `{form.op}`",
                    "Put the rule on the attention module's input or output.",
                )
        if tap is None or _cloak.is_on:
            return func(*args, **kwargs)
        regions = internals.open_regions()
        for region in regions:
            if region.owner not in self._regions:
                self._regions.add(region.owner)
                region.around_recomputation(self._scope.again)
        if self._tracking and internals.inside_function_forward() and not any(one.reentrant for one in regions):
            self._unseen(
                tap,
                "inside the forward of an `autograd.Function`",
                "Replace that Function with `kind: function`.",
            )
            return func(*args, **kwargs)
        return tap.run(func, form, args, kwargs)

    def _unseen(self, tap: OpTap, where: str, fix: str) -> None:
        for at in tap.sites:
            at.warn(
                where,
                f"calls of {at.site.op!r} {where} cannot be seen, and the rule does not act on them. {fix}",
            )
