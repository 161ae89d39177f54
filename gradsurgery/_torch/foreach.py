"""Kernels that take many tensors in one launch."""

from collections.abc import Sequence

import torch
import torch.utils.checkpoint
from torch import Tensor


def foreach_norm(tensors: Sequence[Tensor], dtype: torch.dtype | None) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors), 2, dtype=dtype)


def multiply_each(tensors: Sequence[Tensor], factor: float | Tensor) -> None:
    """In place, on dense tensors. The batched kernel rounds the factor to their precision, so half precision waits."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    for (device, dtype), group in groups.items():
        near = factor.to(device) if isinstance(factor, Tensor) else factor
        if dtype.itemsize >= 4:
            torch._foreach_mul_(group, near)
        else:
            for tensor in group:
                tensor.copy_(tensor.float() * near)


def multiply_alike(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """`multiply_each` for tensors that are known to share one device and dtype."""
    if tensors[0].dtype.itemsize >= 4:
        torch._foreach_mul_(list(tensors), factor.to(tensors[0].device))
    else:
        multiply_each(tensors, factor)
