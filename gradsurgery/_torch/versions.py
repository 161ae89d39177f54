"""Version counters and views: how torch knows that a tensor was changed in place."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor

version: Callable[[Tensor], int] = operator.attrgetter("_version")
keeping_version = torch.autograd.grad_mode._unsafe_preserve_version_counter


def base_of(tensor: Tensor) -> Tensor:
    """The tensor whose history an in-place op on `tensor` rewrites."""
    base = tensor._base
    return tensor if base is None else base


def version_watcher(tensor: Tensor) -> Tensor:
    """An empty tensor that shares the version counter of `tensor`, but not its memory."""
    watcher = tensor.detach()
    watcher.data = watcher.new_empty(0)
    return watcher
