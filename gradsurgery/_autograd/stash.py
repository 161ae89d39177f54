"""Keeps a `custom_gradient`'s dict for backward, with its tensors and arrays in `save_for_backward`."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradsurgery._autograd.arrays import from_array, to_array


class _Slot:
    """Stands where a tensor or array was. They are saved, and taken out again, in the order of the walk."""


_TENSOR, _ARRAY = _Slot(), _Slot()
_WALKED = (dict, list, tuple)
_TORCH_HOLDS = frozenset(map(np.dtype, "?bhilqBHILQefdFD"))


class Layout(NamedTuple):
    skeleton: dict[Any, Any]
    has_intermediates: bool  # Some floating tensor is neither an input nor an output.


def stash(ctx: Any, saved: dict[Any, Any], inputs: tuple[Any, ...], value: Any) -> Layout:
    tensors: list[Tensor] = []
    ends = (*inputs, *value) if type(value) is tuple else (*inputs, value)
    skeleton = {key: _take(item, ends, tensors) for key, item in saved.items()}
    ctx.save_for_backward(*tensors)
    for tensor in tensors:
        if id(tensor) not in map(id, ends) and (tensor.is_floating_point() or tensor.is_complex()):
            return Layout(skeleton, True)
    return Layout(skeleton, False)


def unstash(ctx: Any, layout: Layout) -> dict[Any, Any]:
    tensors = iter(ctx.saved_tensors)
    return {key: next(tensors) if item is _TENSOR else _give(item, tensors) for key, item in layout.skeleton.items()}


def _take(item: Any, ends: tuple[Any, ...], tensors: list[Tensor]) -> Any:
    if isinstance(item, Tensor):
        tensors.append(item)
        return _TENSOR
    if type(item) is np.ndarray and item.dtype in _TORCH_HOLDS:
        tensors.append(_tensor_for(item, ends))
        return _ARRAY
    if type(item) not in _WALKED:
        return item
    count = len(tensors)
    if type(item) is dict:
        taken: Any = {key: _take(one, ends, tensors) for key, one in item.items()}
    else:
        taken = type(item)(_take(one, ends, tensors) for one in item)
    return _Nest(taken) if len(tensors) > count else item


class _Nest(NamedTuple):
    """A container that has slots in it. One without is kept as the very object that it was."""

    items: Any


def _give(item: Any, tensors: Any) -> Any:
    if isinstance(item, _Slot):
        return next(tensors) if item is _TENSOR else to_array(next(tensors))
    if not isinstance(item, _Nest):
        return item
    if type(item.items) is dict:
        return {key: _give(one, tensors) for key, one in item.items.items()}
    return type(item.items)(_give(one, tensors) for one in item.items)


def _tensor_for(array: Any, ends: tuple[Any, ...]) -> Tensor:
    """An array in the memory of an input or output would change with it, unseen by autograd."""
    for one in ends:
        if not isinstance(one, Tensor) or not one.is_cpu or one.dtype is torch.bfloat16:
            continue
        own = to_array(one)
        if not array.flags.writeable and own.__array_interface__ == array.__array_interface__:
            return one  # Saved as itself: no copy, and under autograd's in-place check.
        if np.may_share_memory(own, array):
            return from_array(array.copy())
    return from_array(array)
