"""What the tests of torch's private names share."""

import contextlib

import torch


def activation():
    return torch.ones(3, requires_grad=True) * 2


@contextlib.contextmanager
def as_rank(rank, *, of):
    """Be one rank of a group whose collectives do nothing, so no other process is needed."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=rank, world_size=of, store=FakeStore())
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()
