"""Between tensors and NumPy arrays, without a copy where that is safe."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def to_array(value: Any) -> Any:
    """A tensor as a read-only array, with bfloat16 widened to float32. Other values pass."""
    if not isinstance(value, Tensor):
        return value
    array = (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    array.flags.writeable = False
    return array


def from_array(value: Any) -> Tensor:
    """A read-only array may be an input's memory, and torch has no negative strides: both are copied."""
    array = np.asarray(value)
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    return torch.from_numpy(array)


def to_tensor(value: Any, inputs: Sequence[Tensor]) -> Tensor:
    """An array on the inputs' device and, if it is floating, in their precision: NumPy widens freely."""
    tensor = from_array(value)
    if not inputs:
        return tensor
    dtypes = [one.dtype.to_real() for one in inputs if one.is_floating_point() or one.is_complex()]
    dtype = tensor.dtype
    if dtypes and (tensor.is_floating_point() or tensor.is_complex()):
        dtype = functools.reduce(torch.promote_types, dtypes)
        dtype = torch.promote_types(dtype, torch.complex64) if tensor.is_complex() else dtype
    return tensor.to(inputs[0].device, dtype)
