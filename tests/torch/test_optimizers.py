"""Fails when torch changes a private name that `_torch/optimizers.py` uses."""

import torch
from torch import nn

from gradsurgery._torch.optimizers import is_inner_step, runs_step_hooks


class Derived(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def test_a_step_through_super_fires_the_hooks_again_as_an_inner_step():
    weight, seen = nn.Parameter(torch.ones(1)), []
    torch.optim.SGD([weight])  # A class's `step` gets its hooks with the first instance.
    optimizer = Derived([weight])
    optimizer.register_step_pre_hook(lambda *args: seen.append(is_inner_step(optimizer)))
    optimizer.step()
    assert seen == [False, True]


def test_only_an_initialised_optimizer_runs_step_hooks():
    assert runs_step_hooks(torch.optim.SGD([nn.Parameter(torch.ones(1))]))
    assert not runs_step_hooks(object.__new__(torch.optim.SGD))
