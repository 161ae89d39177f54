"""Chooses the form in which a saved tensor is held, once its rule and its role are known."""

from collections.abc import Callable

import torch
from torch import Tensor

from gradsurgery._autograd.saved.bits import pack_mask
from gradsurgery._autograd.saved.codecs import TINY, Codec, Mask, Packed, narrowed
from gradsurgery._autograd.saved.geometry import Footprint, Geometry
from gradsurgery._autograd.saved.holders import Claim, Holder, Piece, Record, in_memory_order
from gradsurgery._autograd.saved.roles import Role


def settle(holder: Holder, tensor: Tensor, record: Record, claim: Claim, draw: int) -> None:
    """`tensor` is the original. A storage is packed once for a rule, however many save it."""
    codec, role = claim.claimant.codec, holder.role
    mates = [other for other in record.held_for(claim.claimant.order) if other is not holder]
    if not codec.built_in:
        if tensor.is_floating_point():
            holder.trade(_values(holder, tensor, record, claim, mates, draw), None)
        else:
            holder.keep(tensor)
        return
    if role is Role.UNREAD:
        holder.trade(None, None)
    elif any(_keeps_exactly(other, holder) for other in mates):
        holder.keep(tensor)  # Its memory stays anyway.
    elif (mask := _lossless(holder, tensor, codec, mates)) is not None:
        holder.trade(None, mask)
    elif not _may_round(role, tensor, codec):
        holder.keep(tensor)
        for other in mates:
            if not other.is_exact and holder.footprint.covers(other.footprint):
                other.keep(other.geometry.on(tensor))
    else:
        signed = role is Role.SIGNED_VALUE and codec.coarse
        signs = Piece(tensor, holder.geometry, Mask.of_signs, flat=True) if signed else None
        holder.trade(_values(holder, tensor, record, claim, mates, draw), signs)


def _keeps_exactly(other: Holder, holder: Holder) -> bool:
    return other.role is not None and other.is_exact and other.footprint.covers(holder.footprint)


def _may_round(role: Role | None, tensor: Tensor, codec: Codec) -> bool:
    if not tensor.is_floating_point() or not codec.shrinks(tensor) or role in (Role.FRAGILE, Role.RANGE):
        return False
    return not (codec.coarse and role in (Role.SENSITIVE, Role.SIGN))


def _lossless(holder: Holder, tensor: Tensor, codec: Codec, mates: list[Holder]) -> Piece | None:
    """A small form that gives backward exactly what it needs, where there is one."""
    if holder.footprint.count < TINY:
        return None
    pack: Callable[[Tensor], Packed]
    role, detail = holder.role, holder.detail
    for other in mates:
        same_need = other.role is role and other.detail == detail and other.values is None
        if same_need and other.mask is not None and other.mask.footprint.covers(holder.footprint):
            return other.mask
    if tensor.dtype is torch.bool:
        pack = lambda flags: Mask(pack_mask(flags), flags.shape, torch.bool)  # noqa: E731
    elif role is Role.SIGN and codec.coarse:  # A cast keeps the sign, and the next layer shares it.
        pack = Mask.of_signs
    elif role is Role.RANGE and abs(detail[0]) + abs(detail[1]) < torch.finfo(tensor.dtype).max:
        pack = lambda values: Mask.of_range(values, *detail)  # noqa: E731
    elif role is Role.INDICES and detail is not None:
        pack = lambda indices: narrowed(indices, detail)  # noqa: E731
    elif role is Role.MAYBE_MASK and tensor.is_floating_point():
        mask = Mask.of_two_values(in_memory_order(holder.footprint.once_each(holder.geometry).on(tensor)))
        if mask is None:
            return None
        pack = lambda _: mask  # noqa: E731
    else:
        return None
    return Piece(tensor, holder.geometry, pack, flat=True)


def _values(holder: Holder, tensor: Tensor, record: Record, claim: Claim, mates: list[Holder], draw: int) -> Piece:
    pieces = {other.values for other in mates if other.values is not None}
    for piece in pieces:
        if piece.footprint.covers(holder.footprint):
            return piece
    codec = claim.claimant.codec
    geometry = claim.geometry or holder.geometry
    wanted = Footprint.of(geometry)
    stored = wanted.count + sum(piece.footprint.count for piece in pieces if not wanted.covers(piece.footprint))
    if claim.geometry is None and stored * record.dtype.itemsize > record.nbytes:
        # Overlapping views would together take more than the storage itself.
        geometry = Geometry((record.nbytes // record.dtype.itemsize,), (1,), 0)
    piece = Piece(tensor, geometry, lambda elements: codec.pack(elements, draw), flat=codec.built_in)
    for other in mates:
        if other.values is not None and piece.footprint.covers(other.footprint):
            other.values = piece
    return piece
