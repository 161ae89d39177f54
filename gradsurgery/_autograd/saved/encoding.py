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
from gradsurgery._autograd.saved.records import Candidate, Claim, Share
from gradsurgery._autograd.saved.roles import Role

_SCORE_ERROR, _ROUGH_SCORE_ERROR = 0.1, 1.0  # The most that rounding may move the worst of attention's scores.


def choose_encoding(saved: Candidate, tensor: Tensor, claim: Claim, share: Share) -> None:
    """Have `saved` keep `tensor`, its original, or trade it. A rule packs a storage once, however many save it."""
    codec = claim.claimant.codec
    if not codec.built_in:
        if tensor.is_floating_point() and saved.role is not Role.RECOMPUTED:
            saved.trade(_packed_values(saved, tensor, claim, codec, share))
        else:
            saved.keep(tensor)
    elif saved.role is Role.UNREAD:
        saved.trade(None)
    elif share.keeps_exactly(saved.footprint):
        saved.keep(tensor)  # Its memory stays anyway.
    elif (piece := _lossless(saved, tensor, codec, share) or _rounded(saved, tensor, claim, share)) is not None:
        saved.trade(piece)
        share.traded.add(saved)
    else:
        saved.keep(tensor)
        share.add_exact(saved)
        for other in share.traded.take_within(saved.footprint):
            if other.share is share:
                other.keep(other.geometry.on(tensor))


def _lossless(saved: Candidate, tensor: Tensor, codec: Codec, share: Share) -> Piece | None:
    """A small form that gives backward exactly what it needs, where there is one."""
    if saved.footprint.count < TINY:
        return None
    form = None if tensor.dtype is torch.bool else (saved.role, saved.detail)
    piece = share.find(form, saved.footprint)
    if piece is None and (pack := _lossless_packer(saved, tensor, codec)) is not None:
        piece = Piece(tensor, saved.geometry, pack, flat=True)
        share.add_piece(form, piece)
    return piece


def _lossless_packer(saved: Candidate, tensor: Tensor, codec: Codec) -> Callable[[Tensor], Packed] | None:
    role, detail = saved.role, saved.detail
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
        mask = Mask.of_two_values(in_memory_order(saved.footprint.once_each(saved.geometry).on(tensor)))
        return None if mask is None else lambda _: mask
    return None


def _rounded(saved: Candidate, tensor: Tensor, claim: Claim, share: Share) -> Piece | None:
    """The values in the rule's codec, or a finer one, unless their role forbids rounding."""
    codec, role = claim.claimant.codec, saved.role
    if not tensor.is_floating_point() or role in (Role.FRAGILE, Role.RECOMPUTED, Role.RANGE):
        return None
    if codec.coarse and role in (Role.SENSITIVE, Role.SIGN):
        return None
    if role is Role.SCORED:
        # With the scores of a trained model, 4 bits can turn a probability into thousands.
        allowed = _ROUGH_SCORE_ERROR if codec.steps < Integers(8).steps else _SCORE_ERROR
        finer = [choice for choice in (codec, Integers(4), Integers(8)) if choice.steps >= codec.steps]
        enough = [choice for choice in finer if saved.detail / choice.steps < allowed]
        if not enough:
            return None
        codec = enough[0]
    if codec.shrinks(Footprint.of(claim.geometry or saved.geometry).count, tensor.dtype):
        return _packed_values(saved, tensor, claim, codec, share)
    return share.find(codec, saved.footprint)  # Kept exact, a tiny view would hold all of its storage.


def _packed_values(saved: Candidate, tensor: Tensor, claim: Claim, codec: Codec, share: Share) -> Piece:
    geometry = claim.geometry or saved.geometry
    pack = functools.partial(codec.pack, draw=saved.draw)
    count = Footprint.of(geometry).count
    if (piece := share.find(codec, saved.footprint)) is not None:
        return piece
    if not codec.built_in and geometry == saved.geometry and math.prod(geometry.shape) != count:
        return Verbatim(tensor, pack)
    capacity = share.record.nbytes // tensor.element_size()
    share.stored += count
    if codec.built_in and count < capacity < share.stored:
        geometry = Geometry((capacity,), (1,), 0)  # Overlapping views would together take more than the storage.
    piece = Piece(tensor, geometry, pack, flat=codec.built_in)
    share.add_piece(codec, piece)
    if share.stored > count:  # Narrower pieces of this form are no longer needed.
        for other in share.traded.within(piece.footprint):
            if other.share is share and other.piece is not None and other.piece.form == piece.form:
                other.trade(piece)
    return piece
