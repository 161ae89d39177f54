import random

import torch

from gradsurgery._autograd.saved.codecs import Converted
from gradsurgery._autograd.saved.geometry import Footprint, Geometry
from gradsurgery._autograd.saved.pieces import Piece


def random_view(tensor, chance):
    for _ in range(chance.randrange(4)):
        dim = chance.randrange(tensor.dim())
        size = tensor.shape[dim]
        start = chance.randrange(size)
        tensor = chance.choice(
            [
                tensor.transpose(0, dim),
                tensor.narrow(dim, start, chance.randint(1, size - start)),
                tensor[(slice(None),) * dim + (slice(start % 2, None, 2),)],
                tensor.expand(2, *tensor.shape),
                tensor.unfold(dim, min(size, 2), 1),
                tensor.unflatten(dim, (2, -1)) if size % 2 == 0 else tensor,
            ]
        )
    return tensor


def test_a_piece_restores_every_view_that_it_claims_to_cover():
    chance, storage = random.Random(0), torch.arange(192.0).view(4, 6, 8)
    with_gaps = 0
    for _ in range(3000):
        packed = random_view(storage, chance)
        piece = Piece(packed, Geometry.of(packed), lambda x: Converted(x.clone(), x.dtype), flat=chance.random() < 0.5)
        assert torch.equal(piece.restore(Geometry.of(packed)), packed)
        other = random_view(chance.choice([storage, packed]), chance)
        footprint = Footprint.of(Geometry.of(other))
        if piece.footprint.covers(footprint):
            assert torch.equal(piece.restore(Geometry.of(other)), other)
            with_gaps += not piece.footprint.is_dense and footprint != piece.footprint
    assert with_gaps > 50
