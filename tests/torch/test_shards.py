"""Fails when torch changes a private name that `_torch/shards.py` uses."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from gradsurgery._torch.shards import assign, local, offset, shard_count, shard_offsets
from tests.torch.support import as_rank


@pytest.mark.parametrize(("rank", "first", "length"), [(0, 0, 3), (1, 3, 2)])
def test_each_rank_knows_where_its_shard_starts(rank, first, length):
    with as_rank(rank, of=2):
        mesh = init_device_mesh("cpu", (2,))
        tensor = DTensor.from_local(torch.zeros(2, length), mesh, [Shard(1)], shape=torch.Size([2, 5]), stride=(5, 1))
        assert (shard_offsets(tensor), offset(tensor, 1), shard_count(tensor)) == ((0, first), first, 2)
        values = torch.arange(10.0).view(2, 5)
        assign(tensor, values)
        assert torch.equal(local(tensor), values[:, first : first + length])
