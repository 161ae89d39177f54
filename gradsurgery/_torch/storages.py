"""Which tensors share their memory."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

has_storage: Callable[[Tensor], bool] = torch._C._has_storage
_storage_address, _storage_users = torch._C._storage_address, torch._C._storage_Use_Count  # type: ignore[attr-defined]
shares_storage: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]


def with_unknown_sharers(tensors: Sequence[Tensor]) -> list[int]:
    """The positions of those whose storage others use too, though they are no views. A DDP bucket's parts are."""
    try:
        if sum(map(_storage_users, map(_storage_address, tensors))) == len(tensors):
            return []
    except (RuntimeError, NotImplementedError):  # A sparse tensor has no storage.
        pass
    dense = ((index, tensor) for index, tensor in enumerate(tensors) if type(tensor) is Tensor and not tensor.is_sparse)
    bases = ((index, tensor) for index, tensor in dense if not tensor._is_view())
    # The storage's Python object counts as a user once it exists, so here it is made for all.
    return [index for index, tensor in bases if _storage_users(tensor.untyped_storage()._cdata) > 2]
