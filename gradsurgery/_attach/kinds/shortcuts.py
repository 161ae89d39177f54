"""Short ways for the commonest call: one tensor in, one out, in eager mode, at a site that has acted before.

On a small tensor a few Python frames cost as much as the arithmetic, so this code is flat on purpose. A shortcut gives
what the wrapper behind it would, and leaves every other call to that wrapper.
"""

import weakref
from typing import Any, TypeGuard

from torch import Tensor, float32, strided
from torch.compiler import is_dynamo_compiling

from gradsurgery._attach.kinds.gradients import Backward, InputRules, OutputRules
from gradsurgery._attach.kinds.transfers import ModuleTransfer, Source
from gradsurgery._attach.live import Progress
from gradsurgery._attach.taps.passing import written_back
from gradsurgery._attach.taps.tap import Call, Wrapper
from gradsurgery._autograd.cut import eager_cut, eager_history, graft
from gradsurgery._calls.arguments import Args, Kwargs
from gradsurgery._rules.scale import Scale, as_float32
from gradsurgery._torch.modes import records_plainly
from gradsurgery._torch.nodes import next_sequence_number
from gradsurgery._torch.versions import base_of, version

_ACTED = Progress.ACTED


def shortened(wrapper: Wrapper) -> Wrapper:
    """The wrapper behind its shortcut, if it has one."""
    if isinstance(wrapper, ModuleTransfer) and not wrapper.reads_source and wrapper.at.planned.picks is None:
        return _StraightThrough(wrapper).run
    if isinstance(wrapper, (InputRules, OutputRules)) and len(wrapper.effects) == 1:
        only = wrapper.effects[0]
        if isinstance(only.rule, Scale) and not (only.changes_values or only.part or only.at.planned.picks):
            return (_ScaledInput if isinstance(wrapper, InputRules) else _ScaledOutput)(wrapper).run
    return wrapper


class _Scaled:
    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._aliases, self._at = wrapper, wrapper.aliases, wrapper.effects[0].at
        self._context, self._numbers = self._at.live.context, self._at.live.numbers

    def _backward(self, grad: Tensor) -> Tensor:
        if is_dynamo_compiling() or self._context.measuring or not (factor := self._numbers["factor"]):
            return Backward(self._wrapper, self._wrapper.effects, ())(grad)
        self._aliases.check()
        return grad.mul(as_float32(factor) if grad.dtype is float32 else factor)


class _ScaledInput(_Scaled):
    def run(self, call: Call, args: Args, kwargs: Kwargs) -> Any:
        old = args[0] if records_plainly() and len(args) == 1 and not kwargs else None
        if type(old) is not Tensor or not old.requires_grad or self._at.progress is not _ACTED:
            return self._wrapper(call, args, kwargs)
        new = eager_cut(old, self._backward)
        self._aliases.link(old, new, self._at.label)
        history, since = new.grad_fn, next_sequence_number()
        output = call((new,), kwargs)
        return output if new.grad_fn is history else written_back(self._aliases, old, new, output, since)


class _ScaledOutput(_Scaled):
    def run(self, call: Call, args: Args, kwargs: Kwargs) -> Any:
        x = args[0] if records_plainly() and len(args) == 1 and not kwargs else None
        if type(x) is not Tensor or self._at.progress is not _ACTED:
            return self._wrapper(call, args, kwargs)
        output = call(args, kwargs)
        if type(output) is not Tensor or not output.requires_grad:
            return self._wrapper.on_output(output, [])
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
    def __init__(self, wrapper: ModuleTransfer) -> None:
        self._wrapper, self._aliases, self._at, self._unreached = (
            wrapper,
            wrapper.aliases,
            wrapper.at,
            wrapper.unreached,
        )
        self._context = wrapper.at.live.context

    def run(self, call: Call, args: Args, kwargs: Kwargs) -> Any:
        x = args[0] if records_plainly() and len(args) == 1 and not kwargs else None
        if not _is_dense(x) or not x.requires_grad or self._at.progress is not _ACTED:
            return self._wrapper(call, args, kwargs)
        # Not a view op, though that is quicker: its backward would let two parameters share one `.grad`.
        source, before = eager_history(x, self._wrapper.after), version(x)
        output = call(args, kwargs)
        is_alike = _is_dense(output) and output.shape == source.shape and output.dtype is source.dtype
        if not is_alike or output.device != source.device or id(base := base_of(output)) in self._aliases.members:
            return self._wrapper.onto(Source(source), output, [])
        value, attributes, survivor = output.detach(), output.__dict__, weakref.ref(base)
        del output, base
        if version(x) == before:  # Then `x` still has the history, and one node will do.
            new = graft(x, value, self._backward)
        else:
            new = graft(source, value, self._wrapper.on_backward)
        if attributes:
            new.__dict__ = attributes
        if (old := survivor()) is not None:
            self._aliases.link(old, new, self._at.label)
        return new

    def _backward(self, grad: Tensor) -> Tensor:
        if is_dynamo_compiling() or self._context.measuring or self._unreached.is_pending:
            return self._wrapper.after(self._wrapper.on_backward(grad))
        self._aliases.check()
        return grad


def _is_dense(x: Any) -> TypeGuard[Tensor]:
    return type(x) is Tensor and x.layout is strided and not (x.is_nested or x.is_inference())
