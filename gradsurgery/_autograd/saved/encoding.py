"""Chooses the form in which a saved tensor is held, once its rule and its role are known."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from gradsurgery._autograd.saved.bits import pack_mask
from gradsurgery._autograd.saved.codecs import TINY, Codec, Integers, Mask, Packed, narrowed
from gradsurgery._autograd.saved.geometry import Footprint, Geometry
from gradsurgery._autograd.saved.pieces import Piece, Verbatim, in_memory_order
from gradsurgery._autograd.saved.records import Share
from gradsurgery._autograd.saved.roles import Role
from gradsurgery._autograd.saved.saved_tensor import Claim, SavedTensor

_SCORE_ERROR, _ROUGH_SCORE_ERROR = 0.1, 1.0  # The most that rounding may move the worst of attention's scores.


def choose_encoding(holder: SavedTensor, tensor: Tensor, claim: Claim, share: Share) -> None:
    """`tensor` is the original. A storage is packed once for a rule, however many save it."""
    codec = claim.claimant.codec
    if not codec.built_in:
        if tensor.is_floating_point():
            holder.trade(_values(holder, tensor, claim, codec, share))
        else:
            holder.keep(tensor)
    elif holder.role is Role.UNREAD:
        holder.trade(None)
    elif share.keeps_exactly(holder.footprint):
        holder.keep(tensor)  # Its memory stays anyway.
    elif (piece := _lossless(holder, tensor, codec, share) or _rounded(holder, tensor, claim, share)) is not None:
        holder.trade(piece)
        share.traded.add(holder)
    else:
        holder.keep(tensor)
        share.add_exact(holder)
        for other in share.traded.take_within(holder.footprint):
            if other.share is share:
                other.keep(other.geometry.on(tensor))


def _lossless(holder: SavedTensor, tensor: Tensor, codec: Codec, share: Share) -> Piece | None:
    """A small form that gives backward exactly what it needs, where there is one."""
    if holder.footprint.count < TINY:
        return None
    form = None if tensor.dtype is torch.bool else (holder.role, holder.detail)
    piece = share.find(form, holder.footprint)
    if piece is None and (pack := _lossless_packer(holder, tensor, codec)) is not None:
        piece = Piece(tensor, holder.geometry, pack, flat=True)
        share.add_piece(form, piece)
    return piece


def _lossless_packer(holder: SavedTensor, tensor: Tensor, codec: Codec) -> Callable[[Tensor], Packed] | None:
    role, detail = holder.role, holder.detail
    if tensor.dtype is torch.bool:
        return lambda flags: Mask(pack_mask(flags), flags.shape, torch.bool)
    if role is Role.INDICES and detail is not None:
        return lambda indices: narrowed(indices, detail)
    if not tensor.is_floating_point():
        return None
    if role is Role.SIGN and codec.coarse:  # A cast keeps the sign, and the next layer shares it.
        return Mask.of_signs
    if role is Role.RANGE and abs(detail[0]) + abs(detail[1]) < torch.finfo(tensor.dtype).max:
        return lambda values: Mask.of_range(values, *detail)
    if role is Role.MAYBE_MASK and tensor.is_cpu:
        mask = Mask.of_two_values(in_memory_order(holder.footprint.once_each(holder.geometry).on(tensor)))
        return None if mask is None else lambda _: mask
    return None


def _rounded(holder: SavedTensor, tensor: Tensor, claim: Claim, share: Share) -> Piece | None:
    codec, role = claim.claimant.codec, holder.role
    if not tensor.is_floating_point() or role in (Role.FRAGILE, Role.RANGE):
        return None
    if codec.coarse and role in (Role.SENSITIVE, Role.SIGN):
        return None
    if role is Role.SCORED:
        # With the scores of a trained model, 4 bits can turn a probability into thousands.
        allowed = _ROUGH_SCORE_ERROR if codec.steps < Integers(8).steps else _SCORE_ERROR
        finer = [one for one in (codec, Integers(4), Integers(8)) if one.steps >= codec.steps]
        enough = [one for one in finer if holder.detail / one.steps < allowed]
        if not enough:
            return None
        codec = enough[0]
    if codec.shrinks(Footprint.of(claim.geometry or holder.geometry).count, tensor.dtype):
        return _values(holder, tensor, claim, codec, share)
    return share.find(codec, holder.footprint)  # Kept exact, a tiny view would hold all of its storage.


def _values(holder: SavedTensor, tensor: Tensor, claim: Claim, codec: Codec, share: Share) -> Piece:
    geometry = claim.geometry or holder.geometry
    pack = functools.partial(codec.pack, draw=holder.draw)
    count = Footprint.of(geometry).count
    if (piece := share.find(codec, holder.footprint)) is not None:
        return piece
    if not codec.built_in and geometry == holder.geometry and math.prod(geometry.shape) != count:
        return Verbatim(tensor, pack)
    capacity = share.record.nbytes // tensor.element_size()
    share.stored += count
    if codec.built_in and count < capacity < share.stored:
        geometry = Geometry((capacity,), (1,), 0)  # Overlapping views would together take more than the storage.
    piece = Piece(tensor, geometry, pack, flat=codec.built_in)
    share.add_piece(codec, piece)
    if share.stored > count:
        _replace_narrower(piece, share)
    return piece


def _replace_narrower(piece: Piece, share: Share) -> None:
    for other in share.traded.within(piece.footprint):
        if other.share is share and other.piece is not None and other.piece.form == piece.form:
            other.trade(piece)
