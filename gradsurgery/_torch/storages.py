"""Which tensors share their memory."""

from collections.abc import Callable, Sequence

import torch
import torch.utils.checkpoint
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
    dense = ((at, one) for at, one in enumerate(tensors) if type(one) is Tensor and not one.is_sparse)
    # The storage's Python object counts as a user once it exists, so here it is made for all.
    return [at for at, one in dense if not one._is_view() and _storage_users(one.untyped_storage()._cdata) > 2]
