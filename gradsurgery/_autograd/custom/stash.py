"""Keeps a `custom_gradient`'s dict for backward, with its tensors and arrays in `save_for_backward`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradsurgery._autograd.custom.arrays import from_array, to_array
from gradsurgery._calls.containers import is_floating, tensors_in

# Stand where a tensor or array was. They are saved, and taken out again, in the order of the walk.
_TENSOR, _ARRAY = object(), object()
_PLAIN = frozenset((type(None), bool, int, float, str))
_TORCH_HOLDS = frozenset(map(np.dtype, "?bhilqBHILQefdFD"))


class _Nest(NamedTuple):
    """A container that has tensors or arrays in it. One without is kept as the very object that it was."""

    items: Any


def stash(
    saved: dict[Any, Any], tensors: list[Tensor], ends: Sequence[Any], arrays: Sequence[Any] | None
) -> dict[Any, Any]:
    """The dict without its tensors and arrays, which go to `tensors`.

    `ends` are the call's inputs and outputs, and `arrays` the same as a forward in NumPy knew them.
    """
    skeleton = {}
    for key, item in saved.items():
        kind = type(item)
        if kind in _PLAIN:
            pass
        elif kind is np.ndarray and item.dtype in _TORCH_HOLDS:
            tensors.append(_tensor_for(item, ends, _as_arrays(ends) if arrays is None else arrays))
            item = _ARRAY
        elif isinstance(item, Tensor):
            tensors.append(item)
            item = _TENSOR
        elif kind is dict or kind is list or kind is tuple:
            count = len(tensors)
            inner = stash(item if kind is dict else dict(enumerate(item)), tensors, ends, arrays)
            if len(tensors) > count:
                item = _Nest(inner if kind is dict else kind(inner.values()))
        skeleton[key] = item
    return skeleton


def unstash(skeleton: dict[Any, Any], tensors: Iterator[Tensor]) -> dict[Any, Any]:
    saved = skeleton.copy()
    for key, item in skeleton.items():
        if item is _TENSOR:
            saved[key] = next(tensors)
        elif item is _ARRAY:
            saved[key] = to_array(next(tensors))
        elif type(item) is _Nest:
            kind = type(item.items)
            inner = unstash(item.items if kind is dict else dict(enumerate(item.items)), tensors)
            saved[key] = inner if kind is dict else kind(inner.values())
    return saved


def has_intermediates(skeleton: dict[Any, Any], tensors: list[Tensor], ends: Sequence[Any]) -> bool:
    """Whether backward gets a floating tensor without its history: autograd restores it only for `ends`."""
    for tensor in tensors:
        for end in ends:
            if end is tensor:
                break
        else:
            if is_floating(tensor):
                return True
    for item in skeleton.values():
        if item is _TENSOR or type(item) in _PLAIN:
            continue
        if tensors_in(item):  # In a dataclass, say.
            return True
    return False


def _tensor_for(array: Any, ends: Sequence[Any], arrays: Sequence[Any]) -> Tensor:
    if not array.flags.writeable:
        for end, own in zip(ends, arrays, strict=True):
            if own is array and isinstance(end, Tensor) and end.requires_grad:
                return end  # An input is saved as itself: no copy, and under autograd's in-place check.
    else:
        for own in arrays:
            # In the memory of an input or output it would change with that, unseen by autograd.
            if type(own) is np.ndarray and np.may_share_memory(own, array):
                return from_array(array.copy())
    return from_array(array)


def _as_arrays(ends: Sequence[Any]) -> list[Any]:
    return [
        to_array(end) if isinstance(end, Tensor) and end.is_cpu and end.layout is torch.strided else None
        for end in ends
    ]
