"""The tensors that `torch.func` and batched gradients wrap around real ones."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

_functorch: Any = torch._C._functorch
outside_transforms = torch._C._DisableFuncTorch
is_batched_gradient: Callable[[Tensor], bool] = _functorch.is_legacy_batchedtensor  # Under `is_grads_batched=True`.


def levels_of(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor as each transform sees it, from the innermost transform down to the real tensor."""
    yield tensor
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
        yield tensor
