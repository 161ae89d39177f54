"""`custom_gradient`: a forward and a backward of your own, without the rules of `autograd.Function`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, overload

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling

from gradsurgery._autograd.custom.definition import Definition
from gradsurgery._autograd.custom.node import ONLY_BACKWARD, CustomNode
from gradsurgery._calls.arguments import Args, Kwargs
from gradsurgery._calls.containers import tensors_in
from gradsurgery._errors import Problem
from gradsurgery._torch.compiler import frame_compiler, never_compiled
from gradsurgery._torch.functions import call_backward_directly, unchecked_apply
from gradsurgery._torch.modes import under_torch_func

_NEEDS_GRAD = "needs_grad"


class CustomGradient(Definition):
    """What `custom_gradient` makes of a function. Call it like the function; it returns only the value."""

    def __init__(self, forward: Callable[..., Any], *, numpy: bool) -> None:
        if not callable(forward) or inspect.isclass(forward):
            raise TypeError("custom_gradient decorates a function: `@custom_gradient`, `@custom_gradient(numpy=True)`.")
        functools.update_wrapper(self, forward)
        super().__init__(forward, numpy=numpy)
        self._wants_needs_grad = _NEEDS_GRAD in self.signature.names
        # A class of its own, so that autograd's messages and profiles carry the function's name.
        node = type(self.name, (CustomNode,), {})
        call_backward_directly(node)
        self._apply = unchecked_apply(node)

    def backward(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        """Register `backward(saved, *grads)`, which returns one gradient or None per positional input."""
        self.registered_backward = backward
        return backward

    def __call__(self, /, *inputs: Any, **options: Any) -> Any:
        if is_compiling() or frame_compiler() is not None:
            return _uncompiled_call(self, *inputs, **options)
        if under_torch_func():  # There `requires_grad` does not tell whether a gradient is needed.
            raise self.error(ONLY_BACKWARD)
        tracking, given = torch.is_grad_enabled(), len(inputs)
        if options:
            inputs, options = self._inputs_by_position(inputs, options)
        needs_grad: tuple[bool, ...] = ()
        for value in inputs:
            if isinstance(value, Tensor):
                needs_grad += (tracking and value.requires_grad,)
            else:
                self._refuse_untracked(value, "inside the input at position", len(needs_grad))
                needs_grad += (False,)
        if self._wants_needs_grad:
            options[_NEEDS_GRAD] = needs_grad
        if True not in needs_grad:
            return self._without_gradient(inputs, options)
        if self.registered_backward is None:
            raise self.error(f"it has no backward. Define one under `@{self.name}.backward`.")
        return self._apply((self, options, given), *inputs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> str:
        return self.forward.__qualname__  # Pickled and copied by name, like a function.

    def _without_gradient(self, inputs: Args, options: Kwargs) -> Any:
        if any(isinstance(value, Tensor) and unpack_dual(value).tangent is not None for value in inputs):
            raise self.error(ONLY_BACKWARD)
        with torch.no_grad():
            return self.run_forward(inputs, options)[0]

    def _inputs_by_position(self, inputs: Args, options: Kwargs) -> tuple[Args, Kwargs]:
        """The arguments with tensors moved from keyword to position, where alone autograd sees them."""
        waiting = self.signature.names[len(inputs) : self.signature.positional]
        while waiting and not isinstance(options.get(waiting[-1]), Tensor):
            waiting = waiting[:-1]
        if waiting:
            moved = {key: options.pop(key) for key in waiting if key in options}
            try:
                inputs, _ = self.signature.positioned(inputs, moved)
            except Problem as problem:
                raise self.error(str(problem)) from None
        for name, option in options.items():
            self._refuse_untracked(option, "in the keyword option", name)
        return inputs, options

    def _refuse_untracked(self, value: Any, where: str, key: int | str) -> None:
        for _, tensor in tensors_in(value):
            if tensor.requires_grad and torch.is_grad_enabled():
                raise self.error(
                    f"a tensor {where} {key!r} needs a gradient, and would get none. "
                    "Make it a positional input of its own."
                )


_uncompiled_call = never_compiled(CustomGradient.__call__)


@overload
def custom_gradient(forward: Callable[..., Any], /, *, numpy: bool = False) -> CustomGradient: ...
@overload
def custom_gradient(*, numpy: bool = False) -> Callable[[Callable[..., Any]], CustomGradient]: ...
def custom_gradient(forward: Callable[..., Any] | None = None, /, *, numpy: bool = False) -> Any:
    """Give a function a backward of your own.

    The function returns its value (a tuple for several) and a dict for backward, or None. If it declares
    `needs_grad`, it gets one bool per positional input. With `numpy=True` it and its backward work on
    read-only arrays. Register the backward with `@function.backward`.
    """
    if forward is None:
        return functools.partial(CustomGradient, numpy=numpy)
    return CustomGradient(forward, numpy=numpy)
