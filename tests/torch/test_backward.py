"""Fails when torch changes a private name that `_torch/backward.py` uses."""

import torch
from torch.utils.checkpoint import checkpoint

from gradsurgery._torch.backward import (
    NO_BACKWARD,
    after_this_backward,
    backward_id,
    backward_keeps_graph,
    is_whole_backward,
    roots_of_running_backward,
    running_node,
)
from tests.torch.support import activation


def test_a_running_backward_shows_its_roots_and_calls_back_at_its_end():
    x, seen = activation(), []

    def look(grad):
        seen.extend([backward_id(), backward_keeps_graph(), roots_of_running_backward()])
        after_this_backward(lambda: seen.append("end"))

    x.register_hook(look)
    loss = x.sum()
    loss.backward(retain_graph=True)
    assert seen[0] != NO_BACKWARD == backward_id()
    assert seen[1:] == [True, [loss], "end"]


def test_a_plain_backward_frees_its_graph_and_shows_the_running_node():
    x, seen = activation(), []
    x.grad_fn.register_prehook(lambda grads: seen.extend([backward_keeps_graph(), running_node()]))
    x.sum().backward()
    assert (seen, running_node()) == ([False, x.grad_fn], None)


def test_a_backward_is_whole_without_inputs_and_outside_a_reentrant_checkpoint():
    leaf, seen = torch.ones(3, requires_grad=True), []

    def watched(x):
        y = x.sin()
        if y.requires_grad:
            y.register_hook(lambda grad: seen.append(is_whole_backward()))
        return y.sum()

    watched(leaf).backward()
    watched(leaf).backward(inputs=[leaf])
    torch.autograd.grad(watched(leaf), leaf)
    checkpoint(watched, leaf, use_reentrant=True).backward()
    assert seen == [True, False, False, False]
