"""Between tensors and NumPy arrays, without a copy where that is safe."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

NUMERIC = (np.ndarray, np.generic, int, float, complex)


def to_array(value: Any) -> Any:
    """A tensor as a read-only array, with bfloat16 widened to float32. Other values pass."""
    if not isinstance(value, Tensor):
        return value
    array = (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    array.setflags(False)  # type: ignore[call-arg]  # `write`: by keyword it takes four times as long.
    return array


def from_array(value: Any) -> Tensor:
    """An array as a tensor. It is copied if read-only (it may be an input's memory) or if torch lacks its strides."""
    array = value if type(value) is np.ndarray else np.asarray(value)
    if array.flags.writeable:
        try:
            return torch.from_numpy(array)
        except ValueError:
            pass
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def apart(values: Sequence[Any]) -> Sequence[Any]:
    """The values, with copies of arrays that overlap an earlier one: torch would add to both in place."""
    kept: list[Any] = []
    for value in values:
        overlaps = isinstance(value, np.ndarray) and any(
            isinstance(earlier, np.ndarray) and np.may_share_memory(value, earlier) for earlier in kept
        )
        kept.append(value.copy() if overlaps else value)
    return kept


def to_tensor(value: Any, inputs: Sequence[Any]) -> Tensor:
    """An array on the inputs' device and, if it is floating, in their precision: NumPy widens freely."""
    tensor, first = from_array(value), inputs[0] if inputs else None
    if len(inputs) == 1 and type(first) is Tensor and first.dtype is tensor.dtype and first.is_cpu:
        return tensor
    device, precision = None, None
    for given in inputs:
        if isinstance(given, Tensor):
            device, dtype = device or given.device, given.dtype
            if dtype.is_floating_point or dtype.is_complex:
                precision = dtype if precision is None else torch.promote_types(precision, dtype)
    dtype = tensor.dtype
    if precision is not None and dtype.is_floating_point:
        dtype = precision.to_real()
    elif precision is not None and dtype.is_complex:
        dtype = torch.promote_types(precision, torch.complex64)
    return tensor.to(device, dtype)
