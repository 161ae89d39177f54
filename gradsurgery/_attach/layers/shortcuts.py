"""Short ways for the commonest call: one tensor in, one out, in eager mode, at a site that has acted before.

On a small tensor a few Python frames cost as much as the arithmetic, so this code is flat on purpose. A shortcut gives
what the layer behind it would, and leaves every other call to that layer.
"""

import weakref
from typing import Any, TypeGuard

from torch import Tensor, float32, strided
from torch.compiler import is_dynamo_compiling

from gradsurgery._attach.layers.gradients import Backward, InputRules, OutputRules
from gradsurgery._attach.layers.passing import written_back
from gradsurgery._attach.layers.transfers import ModuleTransfer, Source
from gradsurgery._attach.live import Progress
from gradsurgery._attach.taps import Call, Layer
from gradsurgery._autograd.arguments import Args, Kwargs
from gradsurgery._autograd.cut import eager_cut, eager_history, graft
from gradsurgery._rules.scale import Scale, as_float32
from gradsurgery._torch.internals import (
    base_of,
    hand_over_memory,
    next_sequence_number,
    records_plainly,
)

_ACTED = Progress.ACTED


def shortened(layer: Layer) -> Layer:
    """The layer behind its shortcut, if it has one."""
    if isinstance(layer, ModuleTransfer) and not layer.reads_source and layer.at.site.picks is None:
        return _StraightThrough(layer).run
    if isinstance(layer, (InputRules, OutputRules)) and len(layer.effects) == 1:
        only = layer.effects[0]
        if isinstance(only.rule, Scale) and not (only.changes_values or only.part or only.at.site.picks):
            return (_ScaledInput if isinstance(layer, InputRules) else _ScaledOutput)(layer).run
    return layer


class _Scaled:
    def __init__(self, layer: Any) -> None:
        self._layer, self._aliases, self._at = layer, layer.aliases, layer.effects[0].at
        self._context, self._numbers = self._at.live.context, self._at.live.numbers

    def _backward(self, grad: Tensor) -> Tensor:
        if is_dynamo_compiling() or self._context.measuring or not (factor := self._numbers["factor"]):
            return Backward(self._layer, self._layer.effects, ())(grad)
        self._aliases.check()
        return grad.mul(as_float32(factor) if grad.dtype is float32 else factor)


class _ScaledInput(_Scaled):
    def run(self, call: Call, args: Args, kwargs: Kwargs) -> Any:
        old = args[0] if records_plainly() and len(args) == 1 and not kwargs else None
        if type(old) is not Tensor or not old.requires_grad or self._at.progress is not _ACTED:
            return self._layer(call, args, kwargs)
        new = eager_cut(old, self._backward)
        self._aliases.link(old, new, self._at.label)
        history, since = new.grad_fn, next_sequence_number()
        output = call((new,), kwargs)
        return output if new.grad_fn is history else written_back(self._aliases, old, new, output, since)


class _ScaledOutput(_Scaled):
    def run(self, call: Call, args: Args, kwargs: Kwargs) -> Any:
        x = args[0] if records_plainly() and len(args) == 1 and not kwargs else None
        if type(x) is not Tensor or self._at.progress is not _ACTED:
            return self._layer(call, args, kwargs)
        output = call(args, kwargs)
        if type(output) is not Tensor or not output.requires_grad:
            return self._layer.on_output(output, [])
        new = eager_cut(output, self._backward)
        base: Tensor | None = base_of(output)
        if id(base) not in self._aliases.members:
            # Usually these are the last references, and then there is nothing to watch.
            survivor = weakref.ref(base)
            del output, base
            base = survivor()
        if base is not None:
            self._aliases.link(base, new, self._at.label)
        return new


class _StraightThrough:
    def __init__(self, layer: ModuleTransfer) -> None:
        self._layer, self._aliases, self._at, self._cut_off = layer, layer.aliases, layer.at, layer.cut_off
        self._context = layer.at.live.context

    def run(self, call: Call, args: Args, kwargs: Kwargs) -> Any:
        x = args[0] if records_plainly() and len(args) == 1 and not kwargs else None
        if not _is_dense(x) or not x.requires_grad or self._at.progress is not _ACTED:
            return self._layer(call, args, kwargs)
        # Not a view op, though that is quicker: its backward would let two parameters share one `.grad`.
        source = eager_history(x, self._layer.after)
        output = call(args, kwargs)
        is_alike = _is_dense(output) and output.shape == source.shape and output.dtype is source.dtype
        if not is_alike or output.device != source.device or id(base := base_of(output)) in self._aliases.members:
            return self._layer.onto(Source(source), output, [])
        value, attributes, survivor = output.detach(), output.__dict__, weakref.ref(base)
        del output, base
        if hand_over_memory(value, source):
            new, source.grad_fn.change = source, self._backward
        else:
            new = graft(source, value, self._layer.on_backward)
        if attributes:
            new.__dict__ = attributes
        if (old := survivor()) is not None:
            self._aliases.link(old, new, self._at.label)
        return new

    def _backward(self, grad: Tensor) -> Tensor:
        if is_dynamo_compiling() or self._context.measuring or self._cut_off.is_pending:
            return self._layer.after(self._layer.on_backward(grad))
        self._aliases.check()
        return grad


def _is_dense(x: Any) -> TypeGuard[Tensor]:
    return type(x) is Tensor and x.layout is strided and not (x.is_nested or x.is_inference())
