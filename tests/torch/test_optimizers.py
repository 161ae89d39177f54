"""Fails when torch changes a private name that `_torch/optimizers.py` uses."""

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradsurgery._torch.optimizers import has_hook_tables, hooked_steps, pre_hooks_after, runs_step_hooks


class Derived(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def test_a_step_through_super_fires_the_hooks_again_as_an_inner_step():
    weight, seen = nn.Parameter(torch.ones(1)), []
    torch.optim.SGD([weight])  # A class's `step` gets its hooks with the first instance.
    optimizer = Derived([weight])
    optimizer.register_step_pre_hook(lambda *args: seen.append(hooked_steps()))
    optimizer.step()
    assert seen == [[optimizer], [optimizer, optimizer]]


def test_only_an_initialised_optimizer_runs_step_hooks():
    assert runs_step_hooks(torch.optim.SGD([nn.Parameter(torch.ones(1))]))
    assert not runs_step_hooks(object.__new__(torch.optim.SGD))


def test_a_class_that_skips_the_constructor_has_no_hooks_in_its_step():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self):
            self._optimizer_step_pre_hooks = {}

        def step(self):
            pass

    assert (has_hook_tables(Wrapper()), runs_step_hooks(Wrapper())) == (True, False)


def test_hooks_run_in_the_order_of_their_handles_also_one_that_a_global_hook_adds():
    optimizer, seen = torch.optim.SGD([nn.Parameter(torch.ones(1))]), []
    first, second = (lambda *args: seen.append(1)), (lambda *args: seen.append(2))
    handle = optimizer.register_step_pre_hook(first)
    with register_optimizer_step_pre_hook(lambda *args: optimizer.register_step_pre_hook(second) and None):
        optimizer.step()
    assert (seen, pre_hooks_after(optimizer, handle)) == ([1, 2], [second])
