"""L2 norms that hold for half precision, sparse and sharded tensors, and never wait for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradsurgery._torch import internals, shards

_HALF = (torch.float16, torch.bfloat16)


def elements(tensor: Tensor) -> Tensor:
    """The stored elements on this rank, as a dense tensor."""
    if type(tensor) is Tensor and tensor.layout is torch.strided:
        return tensor
    if type(tensor) is not Tensor:
        tensor = shards.local(tensor)
    if tensor.is_sparse:
        return tensor.coalesce().values()
    return tensor if tensor.layout is torch.strided and not tensor.is_nested else tensor.values()


def norm(tensor: Tensor) -> Tensor:
    """The norm of this rank's elements."""
    dtype = torch.float32 if tensor.dtype in _HALF else None
    return torch.linalg.vector_norm(elements(tensor), dtype=dtype)


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """The norm of this rank's elements of each tensor, in one vector on the first one's device."""
    dense = [elements(tensor) for tensor in tensors]
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for position, tensor in enumerate(dense):
        groups.setdefault((tensor.device, tensor.dtype), []).append(position)
    if len(groups) == 1:
        return torch.stack(list(_group_norms(dense)))
    found: dict[int, Tensor] = {}
    for positions in groups.values():
        found.update(zip(positions, _group_norms([dense[position] for position in positions]), strict=True))
    return torch.stack([found[position].to(dense[0].device) for position in range(len(dense))])


def joint_norm(tensors: Sequence[Tensor]) -> Tensor:
    """The norm of all elements on all ranks. One small collective for each way in which some are sharded."""
    if all(type(tensor) is Tensor for tensor in tensors):
        return torch.linalg.vector_norm(norms(tensors))
    groups: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(shards.layout(tensor), []).append(tensor)
    squares = [shards.summed(norms(group).square().sum(), group[0]) for group in groups.values()]
    return torch.stack(squares).sum().sqrt()


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _group_norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return internals.foreach_norm(tensors, torch.float32 if tensors[0].dtype in _HALF else None)
