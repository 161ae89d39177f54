"""`op`: each call of a torch function inside a module stands in for the module's call.

During the module's call a `TorchFunctionMode` sees every torch function, and runs the rules' wrappers around those
that are asked for. The ops that the rules themselves call are hidden from it.
"""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from gradsurgery._attach.live import AnySite
from gradsurgery._attach.taps.op_calls import OpCall
from gradsurgery._attach.taps.tap import Call, Wrapper
from gradsurgery._calls.arguments import Args, Kwargs
from gradsurgery._torch.checkpoints import Region, open_regions
from gradsurgery._torch.compiler import eagerly
from gradsurgery._torch.functions import inside_function_forward
from gradsurgery._torch.modes import function_modes, under_torch_func
from gradsurgery._torch.ops import OPAQUE, RESHAPING, spelling_of
from gradsurgery._torch.scripts import scripted_ops


class _Cloak(threading.local):
    """Whether the running code is a rule's, so that its ops are not the model's."""

    is_on = False


_cloak = _Cloak()


def _cloaked(on: bool, call: Callable[..., Any], *args: Any) -> Any:
    before, _cloak.is_on = _cloak.is_on, on
    try:
        return call(*args)
    finally:
        _cloak.is_on = before


def hide(call: Call, args: Args, kwargs: Kwargs) -> Any:
    """The outermost wrapper of every tap, in a model that has op rules."""
    return _cloaked(True, call, args, kwargs)


def reveal(call: Call, args: Args, kwargs: Kwargs) -> Any:
    """The innermost wrapper of those taps."""
    return _cloaked(False, call, args, kwargs)


class Asked(Protocol):
    """What rules ask of one op in one module. The sum of two is what both ask."""

    @property
    def sites(self) -> list[AnySite]: ...

    def __add__(self, other: Any) -> Any: ...


class OpScopes:
    """The modules and methods whose ops are watched.

    Where they nest, an op is still one call: the rules of all share one set of wrappers, in the usual order.
    """

    def __init__(self, wrappers_for: Callable[[Any], Sequence[Wrapper]]) -> None:
        self._wrappers_for = wrappers_for
        self._calls: dict[tuple[str, frozenset[_Scope]], OpCall] = {}

    def wrapper(self, asked: Mapping[str, Asked]) -> Wrapper:
        """Watches one module's call for the ops that are the keys of `asked`."""
        return _Scope(self, asked)

    def call(self, op: str, scopes: Sequence["_Scope"]) -> OpCall:
        key = op, frozenset(scopes)
        if key not in self._calls:
            asked = functools.reduce(operator.add, (scope.asked[op] for scope in scopes))
            self._calls[key] = OpCall(self._wrappers_for(asked), asked.sites)
        return self._calls[key]


class _Scope:
    """The wrapper that watches the ops inside one module's call."""

    def __init__(self, family: OpScopes, asked: Mapping[str, Asked]) -> None:
        self.family, self.asked = family, asked
        sites = [site for wanted in asked.values() for site in wanted.sites]
        self._changes_values = any(site.rule.changes_values for site in sites)
        module = sites[0].planned.module
        self._attentions = [inner for inner in module.modules() if isinstance(inner, nn.MultiheadAttention)]
        for op, script in scripted_ops(module).items():
            if op in asked:
                self.report_unseen(op, f"inside the TorchScript function `{script}`", "Use the plain function.")

    def __call__(self, call: Call, args: Args, kwargs: Kwargs) -> Any:
        return eagerly(self._watch, call, args, kwargs)

    def _watch(self, call: Call, args: Args, kwargs: Kwargs) -> Any:
        modes = function_modes()
        outer = [mode for mode in modes if isinstance(mode, _Watch) and mode.scope.family is self.family]
        if any(watch.scope is self for watch in outer) or self._would_only_disturb():
            return call(args, kwargs)
        acting = [watch for watch in outer if watch.is_innermost]
        try:
            for watch in acting:
                watch.is_innermost = False
            with _Watch(self, outer):
                return call(args, kwargs)
        finally:
            for watch in acting:
                watch.is_innermost = True

    def _would_only_disturb(self) -> bool:
        """In evaluation any mode takes attention off its fused kernel, whose values differ slightly."""
        if self._changes_values or torch.is_grad_enabled() or inside_function_forward():
            return False
        return any(not attention.training for attention in self._attentions)

    def again(self, recompute: Callable[..., Any]) -> Callable[..., Any]:
        """A checkpoint inside the module recomputes after the module's call has ended, and needs the watch too."""
        return lambda *args: self(lambda args, kwargs: _cloaked(False, recompute, *args), args, {})

    def report_unseen(self, op: str, where: str, fix: str) -> None:
        for site in self.asked[op].sites:
            site.warn(where, f"it cannot reach the gradient of {op!r} {where}. {fix}")


class _Watch(TorchFunctionMode):
    """One call of a scope. Of nested ones the innermost acts for all."""

    def __init__(self, scope: _Scope, outer: Sequence["_Watch"]) -> None:
        self.scope, self.is_innermost = scope, True
        self._outer = outer
        self._ops = {op for watch in (*outer, self) for op in watch.scope.asked}
        self._tracking = torch.is_grad_enabled()
        self._regions = weakref.WeakSet(region.owner for region in open_regions())

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_innermost or _cloak.is_on:
            return func(*args, **kwargs)
        form = spelling_of(func)
        op = form.op
        if op in OPAQUE:
            for inner in OPAQUE[op] & self._ops:
                self._report_unseen(inner, f"inside `{op}`", "Put the rule on the attention module's input or output.")
        if op not in self._ops:
            return func(*args, **kwargs)
        if form.in_place and op in RESHAPING:
            self._report_unseen(op, f"where it is written `{op}_`", f"Use the out-of-place `{op}`.")
            return func(*args, **kwargs)
        watches, regions = self._watching(op), open_regions()
        for watch in watches:
            watch._follow(op, regions)
        call = _cloaked(True, self.scope.family.call, op, [watch.scope for watch in watches])
        return _cloaked(True, call, func, form, args, kwargs)

    def _watching(self, op: str) -> list["_Watch"]:
        return [watch for watch in (*self._outer, self) if op in watch.scope.asked]

    def _report_unseen(self, op: str, where: str, fix: str) -> None:
        for watch in self._watching(op):
            watch.scope.report_unseen(op, where, fix)

    def _follow(self, op: str, regions: Sequence[Region]) -> None:
        """See to it that the rules reach the call of `op` from which the gradient will come."""
        opened = [region for region in regions if region.owner not in self._regions]
        for region in opened:
            self._regions.add(region.owner)
            region.around_recomputation(self.scope.again)
        if under_torch_func() and torch.is_grad_enabled():
            self.scope.report_unseen(op, "under `torch.func`", "Put the rule on a module around that call.")
        has_no_graph = not torch.is_grad_enabled() and inside_function_forward()
        if self._tracking and has_no_graph and not any(region.reentrant for region in regions):
            where = "inside the forward of an `autograd.Function`, whose own backward decides"
            self.scope.report_unseen(op, where, "Replace the call of that Function with `kind: function`.")
