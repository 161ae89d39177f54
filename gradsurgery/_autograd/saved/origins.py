"""Where a saved tensor came from: a weight, a buffer, or a copy of some other tensor."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from gradsurgery._torch import internals
from gradsurgery._torch.internals import Node

Edge = tuple[int, int]  # A node's sequence number, and which of its outputs.

# Nodes whose result has the same values as their input. Autocast and `reshape` make such copies.
_SAME_VALUES = re.compile(
    r"(ToCopy|Clone|(Unsafe)?View|ReshapeAlias|T|Transpose|Permute|Expand|(Uns|S)queeze|Alias|AsStrided"
    r"|Slice|Select|Split(WithSizes)?|Unbind|Cut)Backward\d?$"
)


def is_plain(tensor: Tensor) -> bool:
    """Whether its elements are just what its storage holds."""
    ordinary = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return ordinary and tensor.numel() > 0 and not (tensor.is_complex() or tensor.is_neg() or tensor.is_meta)


def edge_of(tensor: Tensor) -> Edge | None:
    return None if tensor.grad_fn is None else (internals.sequence_number(tensor.grad_fn), tensor.output_nr)


def lineage(tensor: Tensor) -> Iterator[tuple[Node, int]]:
    """The history of `tensor`, back through views and copies to the op or leaf that made its values."""
    node, output = tensor.grad_fn, tensor.output_nr
    while node is not None:
        yield node, output
        if not _SAME_VALUES.match(type(node).__name__):
            return
        node, output = node.next_functions[0]


class Weights:
    """Recognises a model's parameters and buffers, with their views and autocast copies."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules_with_buffers = [one for one in model.modules() if any(True for _ in internals.own_buffers(one))]
        self._known: tuple[set[int], set[torch.Size]] | None = None

    def forget(self) -> None:
        """Parameters may have been moved, frozen or materialised."""
        self._known = None

    def include(self, tensor: Tensor) -> bool:
        base = internals.base_of(tensor)
        if isinstance(base, nn.Parameter):
            return True
        if tensor.requires_grad:
            return any(isinstance(getattr(node, "variable", None), nn.Parameter) for node, _ in lineage(tensor))
        if self._known is None:
            weights = [one for one in self._model.parameters() if type(one) is nn.Parameter and not one.is_sparse]
            self._known = (
                {_address(one) for one in weights},
                {one.shape for one in weights if not one.requires_grad},
            )
        addresses, frozen_shapes = self._known
        # Read afresh, since a forward may assign a new buffer.
        buffers = [one for module in self._modules_with_buffers for one in internals.own_buffers(module)]
        address = _address(tensor)
        if address in addresses or any(is_plain(one) and _address(one) == address for one in buffers):
            return True
        # A cast of a frozen weight has no history. A wrong guess from its shape only leaves a tensor exact.
        device = tensor.device.type
        cast = torch.is_autocast_enabled(device) and tensor.dtype is torch.get_autocast_dtype(device)
        return cast and (base.shape in frozen_shapes or any(one.shape == base.shape for one in buffers))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
