"""The node that a `custom_gradient` leaves in the graph. It checks all that the user's backward returns."""

import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_compiling

from gradsurgery._autograd.custom.arrays import NUMERIC, apart, from_array, to_array
from gradsurgery._autograd.custom.stash import has_intermediates, stash, unstash
from gradsurgery._errors import RuleError
from gradsurgery._torch.compiler import frame_compiler, never_compiled
from gradsurgery._torch.modes import set_grad_mode, under_autocast
from gradsurgery._torch.versions import version

if TYPE_CHECKING:
    from gradsurgery._autograd.custom.function import CustomGradient

ONLY_BACKWARD = (
    "it has only a backward, and cannot run under `torch.func` or forward-mode AD. "
    "Use `backward()` or `torch.autograd.grad`."
)
_SEVERAL = (tuple, list)
_Like = tuple[torch.Size, torch.dtype, torch.device | None] | None  # What is kept of an input that is a tensor.


class CustomNode(Function):
    """Its first input is (the function, its keyword options, how many inputs its caller gave by position)."""

    @staticmethod
    def forward(ctx: Any, call: tuple["CustomGradient", dict[str, Any], int], *inputs: Any) -> Any:
        owner, options, given = call
        likes: list[_Like] = []
        tracked, changes = [], 0
        for one in inputs:
            if not isinstance(one, Tensor):
                likes.append(None)
                continue
            likes.append((one.shape, one.dtype, None if one.is_cpu else one.device))
            if one.requires_grad:
                tracked.append(one)
                changes -= version(one)
        value, saved, arrays = owner.run_forward(inputs, options)
        for one in tracked:
            changes += version(one)
        if changes:
            raise owner.error("its forward changed an input in place, unseen by autograd. Work on `x.clone()`.")
        # In a double backward, a value computed in forward is a constant whose true derivative is unknown.
        only_once = arrays is not None
        if saved is not None:
            tensors: list[Tensor] = []
            ends = inputs + value if type(value) is tuple else (*inputs, value)
            saved = stash(saved, tensors, ends, arrays)
            ctx.save_for_backward(*tensors)
            only_once = only_once or has_intermediates(saved, tensors, ends)
        autocast = _autocast(tracked[0]) if under_autocast() else None
        ctx.call = owner, likes, given, saved, _anchors(tracked) if only_once else None, autocast
        return value

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        if is_compiling() or frame_compiler() is not None:  # Compiled code has called `backward()`.
            return _uncompiled_backward(ctx, *grads)
        owner, likes, given, skeleton, anchors, autocast = ctx.call
        saved = None if skeleton is None else unstash(skeleton, iter(ctx.saved_tensors))
        try:
            if owner.numpy:
                results = owner.registered_backward(saved, *map(to_array, grads))
            elif autocast is None:
                results = owner.registered_backward(saved, *grads)
            else:
                with torch.autocast(*autocast):
                    results = owner.registered_backward(saved, *grads)
        except TypeError:
            _check_parameters(owner, len(grads))
            raise
        except ValueError as error:
            check_read_only(owner, error)
            raise
        if len(likes) > 1 or isinstance(results, _SEVERAL):
            checked = _gradients(owner, results, likes, given, ctx.needs_input_grad[1:])
        else:
            checked = [_gradient(owner, results, likes[0], 0)]
        if anchors is not None and torch.is_grad_enabled():
            refusal = _no_second_derivative(owner)
            checked = [grad if grad is None else _Refusal.apply(grad, refusal, *grads, *anchors) for grad in checked]
        return None, *checked

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise ctx.call[0].error(ONLY_BACKWARD)


_uncompiled_backward = never_compiled(CustomNode.backward)


def form_of(value: Any) -> str:
    if isinstance(value, tuple):
        return f"a tuple of ({', '.join(type(one).__name__ for one in value)})"
    return "None" if value is None else f"a {type(value).__name__}"


def check_read_only(owner: "CustomGradient", error: ValueError) -> None:
    if owner.numpy and "read-only" in str(error):
        raise owner.error(
            "it wrote to a NumPy array that shares its memory with a tensor. Such arrays are read-only: "
            "work on a copy, as in `x = x.copy()`."
        ) from error


def _autocast(tensor: Tensor) -> tuple[str, torch.dtype] | None:
    """Backward runs as forward did, so that it can mix the precisions that forward mixed."""
    kind = tensor.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return (kind, torch.get_autocast_dtype(kind)) if is_on else None


def _check_parameters(owner: "CustomGradient", outputs: int) -> None:
    assert owner.registered_backward is not None
    signature = inspect.signature(owner.registered_backward)
    try:
        signature.bind(*[None] * (1 + outputs))
    except TypeError:
        raise owner.error(
            f"its backward takes ({', '.join(signature.parameters)}), but forward had {outputs} output(s). "
            "Take the saved dict, and then one gradient per output."
        ) from None


def _gradients(
    owner: "CustomGradient", results: Any, likes: list[_Like], given: int, needed: tuple[bool, ...]
) -> list[Tensor | None]:
    results = results if isinstance(results, _SEVERAL) else (results,)
    count = len(likes)
    if len(results) != count:
        # Backward may answer for inputs that this call left out, and skip trailing options and keyword constants.
        is_short = any(needed[at] or (at < given and likes[at] is not None) for at in range(len(results), count))
        if is_short or len(results) > max(count, owner.signature.positional):
            raise owner.error(
                f"its backward returned {len(results)} gradient(s) for {count} input(s). "
                "Return one per positional input, with None for those that have none."
            )
    checked: list[Tensor | None] = [None] * count
    for at, grad in enumerate(apart(results) if owner.numpy else results):
        if at < count and needed[at]:
            checked[at] = _gradient(owner, grad, likes[at], at)
    return checked


def _gradient(owner: "CustomGradient", grad: Any, like: Any, position: int) -> Tensor | None:
    shape, dtype, device = like
    if owner.numpy and isinstance(grad, NUMERIC):
        grad = from_array(grad)
        if grad.dtype is not dtype or device is not None:
            grad = grad.to(device, dtype)
    elif grad is None:
        return None
    elif not isinstance(grad, Tensor):
        raise owner.error(f"its backward returned {form_of(grad)} for input {position}. Return a gradient or None.")
    if grad.shape != shape:
        raise owner.error(
            f"its backward returned a gradient of shape {tuple(grad.shape)} for input {position}, whose shape is "
            f"{tuple(shape)}. Return the input's shape, summing over dimensions that forward broadcast."
        )
    return grad


def _anchors(tracked: list[Tensor]) -> list[Tensor]:
    """Tensors with the histories of the inputs and without their memory.

    A refusal hangs on all that the gradient truly depends on, so that no choice of `inputs` can skip it.
    """
    anchors = []
    for one in tracked:
        if not one.is_leaf and type(one) is Tensor and one.layout is torch.strided and not one.is_nested:
            set_grad_mode(True)
            try:
                one = torch.as_strided_copy(one, (0,), (1,))
            finally:
                set_grad_mode(False)
        anchors.append(one)
    return anchors


def _no_second_derivative(owner: "CustomGradient") -> str:
    cause = "NumPy" if owner.numpy else "values that its forward computed and saved"
    fix = "Write it on tensors, save only inputs and outputs, and compute the rest in backward."
    return str(owner.error(f"a second derivative cannot pass through {cause}. {fix}"))


class _Refusal(Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, message: str, *anchors: Tensor) -> Tensor:
        ctx.message = message
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuleError(ctx.message)
