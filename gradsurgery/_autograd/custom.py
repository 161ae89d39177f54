"""`custom_gradient`: a forward and a backward of your own, without the rules of `autograd.Function`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_compiling

from gradsurgery._autograd.arguments import Signature
from gradsurgery._autograd.arrays import to_array, to_tensor
from gradsurgery._autograd.containers import tensors_in
from gradsurgery._autograd.graph import leaves_behind
from gradsurgery._autograd.stash import stash, unstash
from gradsurgery._errors import RuleError
from gradsurgery._torch import internals

_NEEDS_GRAD = "needs_grad"


class CustomGradient:
    """What `custom_gradient` makes of a function. Call it like the function; it returns only the value."""

    def __init__(self, forward: Callable[..., Any], *, numpy: bool) -> None:
        functools.update_wrapper(self, forward)
        self.name = getattr(forward, "__name__", repr(forward))
        self.numpy = numpy
        self.signature = Signature.of(forward)
        self.forward = forward
        self.registered_backward: Callable[..., Any] | None = None
        self.wants_needs_grad = _NEEDS_GRAD in self.signature.names
        # A class of its own, so that autograd's messages and profiles carry the function's name.
        self._function: Any = type(self.name, (_Custom,), {})
        self._unchecked_apply = internals.unchecked_apply(self._function)

    def backward(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        """Register `backward(saved, *grads)`, which returns one gradient or None per positional input."""
        self.registered_backward = backward
        return backward

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if is_compiling():
            return _uncompiled_call(self, *inputs, **options)
        tracking = torch.is_grad_enabled()
        if options:
            inputs, options = self._inputs_by_position(inputs, options)
        needs_grad = []
        for value in inputs:
            if isinstance(value, Tensor):
                needs_grad.append(tracking and value.requires_grad)
            else:
                needs_grad.append(False)
                self._refuse_untracked(value, f"inside the input at position {len(needs_grad) - 1}")
        if self.wants_needs_grad:
            options[_NEEDS_GRAD] = tuple(needs_grad)
        if True not in needs_grad:
            with torch.no_grad():
                return self.run_forward(inputs, options)[0]
        if self.registered_backward is None:
            raise self.error(f"it has no backward. Define one under `@{self.name}.backward`.")
        apply = self._function.apply if internals.under_torch_func() else self._unchecked_apply
        return apply((self, options), *inputs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> str:
        return self.forward.__qualname__  # Pickled and copied by name, like a function.

    def error(self, message: str) -> RuleError:
        return RuleError(f"custom_gradient {self.name!r}: {message}")

    def run_forward(self, inputs: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, dict[Any, Any] | None]:
        if self.numpy:
            arrays = {name: to_array(option) for name, option in options.items()}
            result = self.run_on_arrays(self.forward, [to_array(value) for value in inputs], arrays)
        else:
            result = self.forward(*inputs, **options)
        if type(result) is not tuple or len(result) != 2 or not (result[1] is None or isinstance(result[1], dict)):
            raise self.error(
                f"its forward returned {_form(result)}. Return the value and then a dict or None, as in "
                "`return y, {'x': x}`, or `return (y, z), None` for several outputs."
            )
        value, saved = result
        if type(value) is Tensor and not self.numpy:
            return _unshared(value, inputs), saved
        if isinstance(value, tuple):
            return tuple(self._output(one, inputs) for one in value), saved
        return self._output(value, inputs), saved

    def run_on_arrays(self, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return function(*args, **kwargs)
        except ValueError as error:
            if "read-only" not in str(error):
                raise
            raise self.error(
                "it wrote to a NumPy array that shares its memory with a tensor. Such arrays are read-only: "
                "work on a copy, as in `x = x.copy()`."
            ) from error

    def _output(self, value: Any, inputs: tuple[Any, ...]) -> Tensor:
        if isinstance(value, Tensor):
            return _unshared(value, inputs)
        if not self.numpy or not isinstance(value, (np.ndarray, np.generic, int, float, complex)):
            wanted = "an array" if self.numpy else "a tensor (for arrays, pass `numpy=True`)"
            raise self.error(f"its forward returned {_form(value)} as an output. Each output must be {wanted}.")
        return to_tensor(value, [one for one in inputs if isinstance(one, Tensor)])

    def _inputs_by_position(
        self, inputs: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Autograd sees only positional tensors, so move those that came by keyword."""
        waiting = self.signature.names[len(inputs) : self.signature.positional]
        last = max((at for at, name in enumerate(waiting) if isinstance(options.get(name), Tensor)), default=-1)
        moved = {name: options.pop(name) for name in waiting[: last + 1] if name in options}
        for name, option in options.items():
            self._refuse_untracked(option, f"in the keyword option {name!r}")
        return self.signature.positioned(inputs, moved)[0] if moved else inputs, options

    def _refuse_untracked(self, value: Any, where: str) -> None:
        if torch.is_grad_enabled() and any(tensor.requires_grad for _, tensor in tensors_in(value)):
            raise self.error(
                f"a tensor {where} needs a gradient, and would get none. Make it a positional input of its own."
            )


_uncompiled_call = internals.never_compiled(CustomGradient.__call__)


class _Custom(Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[CustomGradient, dict[str, Any]], *inputs: Any) -> Any:
        owner, options = call
        tracked = [one for one in inputs if isinstance(one, Tensor) and one.requires_grad]
        versions = sum(map(internals.version, tracked))
        value, saved = owner.run_forward(inputs, options)
        if versions != sum(map(internals.version, tracked)):
            raise owner.error("its forward changed an input in place, unseen by autograd. Work on `x.clone()`.")
        ctx.call = (
            owner,
            [(one.shape, one.dtype, one.device) if isinstance(one, Tensor) else None for one in inputs],
            None if saved is None else stash(ctx, saved, inputs, value),
        )
        return value

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        owner, likes, layout = ctx.call
        saved = None if layout is None else unstash(ctx, layout)
        if owner.numpy:
            result = owner.run_on_arrays(owner.registered_backward, [saved, *map(to_array, grads)], {})
        else:
            result = owner.registered_backward(saved, *grads)
        results = result if isinstance(result, (tuple, list)) else (result,)
        if len(results) != len(likes):
            results = _one_per_input(owner, results, likes)
        checked: list[Tensor | None] = [None]
        for position, like in enumerate(likes):
            grad = results[position] if ctx.needs_input_grad[position + 1] else None
            if grad is not None and (type(grad) is not Tensor or grad.shape != like[0]):
                grad = _as_gradient(owner, grad, like, position)
            checked.append(grad)
        # In a double backward, a value computed in forward is a constant whose true derivative is unknown.
        if torch.is_grad_enabled() and (owner.numpy or (layout is not None and layout.has_intermediates)):
            return tuple(grad if grad is None else _first_derivative_only(owner, grad, ctx, grads) for grad in checked)
        return tuple(checked)


def _one_per_input(owner: CustomGradient, results: Any, likes: list[Any]) -> tuple[Any, ...]:
    """Trailing options have no gradient, and optional inputs may be absent: both are fine if None."""
    surplus, unanswered = results[len(likes) :], likes[len(results) :]
    if len(results) > max(len(likes), owner.signature.positional) or any(
        one is not None for one in (*surplus, *unanswered)
    ):
        raise owner.error(
            f"its backward returned {len(results)} gradient(s) for {len(likes)} input(s). "
            "Return one per positional input, with None for those that have none."
        )
    return (*results, *unanswered)[: len(likes)]


def _as_gradient(owner: CustomGradient, grad: Any, like: Any, position: int) -> Tensor:
    shape, dtype, device = like
    if owner.numpy and isinstance(grad, (np.ndarray, np.generic, int, float, complex)):
        grad = to_tensor(grad, []).to(device, dtype)
    if not isinstance(grad, Tensor):
        raise owner.error(f"its backward returned {_form(grad)} for input {position}. Return a gradient or None.")
    if grad.shape != shape:
        raise owner.error(
            f"its backward returned a gradient of shape {tuple(grad.shape)} for input {position}, whose shape is "
            f"{tuple(shape)}. Return the input's shape, summing over dimensions that forward broadcast."
        )
    return grad


class _Refusal(Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, error: RuleError, *anchors: Tensor) -> Tensor:
        ctx.error = error
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise ctx.error


def _first_derivative_only(owner: CustomGradient, grad: Tensor, node: Any, incoming: tuple[Tensor, ...]) -> Tensor:
    cause = "NumPy" if owner.numpy else "values that its forward computed and saved"
    fix = "Write it on tensors, save only inputs and outputs, and compute the rest in backward."
    error = owner.error(f"a second derivative cannot pass through {cause}. {fix}")
    # Tied to all that the gradient truly depends on, so that no choice of `inputs` skips the refusal.
    return _Refusal.apply(grad, error, *incoming, *leaves_behind(node, set()))


def _unshared(value: Tensor, inputs: tuple[Any, ...]) -> Tensor:
    """Autograd forbids in-place ops on a Function's output that is an input or any view."""
    base = internals.base_of(value)
    for one in inputs:
        if isinstance(one, Tensor) and internals.base_of(one) is base:
            return value.clone()
    return value if base is value else value.detach()


def _form(value: Any) -> str:
    if isinstance(value, tuple):
        return f"a tuple of ({', '.join(type(one).__name__ for one in value)})"
    return "None" if value is None else f"a {type(value).__name__}"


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
    if not callable(forward) or inspect.isclass(forward):
        raise TypeError("custom_gradient decorates a function: `@custom_gradient` or `@custom_gradient(numpy=True)`.")
    return CustomGradient(forward, numpy=numpy)
