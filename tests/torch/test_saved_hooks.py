"""Fails when torch changes a private name that `_torch/saved_hooks.py` uses."""

import torch
from torch import nn

from gradsurgery._torch.backward import running_node
from gradsurgery._torch.nodes import result_shape
from gradsurgery._torch.saved_hooks import code_that_saves, edit_hook_stack, innermost_hooks
from tests.torch.support import activation


def test_the_stack_of_hooks_can_be_edited_from_below():
    ours, theirs = (torch.neg, torch.neg), (torch.clone, torch.clone)
    with torch.autograd.graph.saved_tensors_hooks(*theirs):
        edit_hook_stack(lambda stack: [ours, *stack])
        assert innermost_hooks() == theirs
    assert innermost_hooks() == ours
    edit_hook_stack(lambda stack: [])
    assert innermost_hooks() is None


def test_what_a_pack_hook_and_a_node_can_learn():
    seen = []

    def pack(tensor):
        seen.append(code_that_saves())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: seen.append(running_node()) or tensor):
        y = nn.functional.relu(activation())
    y.sum().backward()
    assert seen == [nn.functional.relu.__code__, y.grad_fn]
    assert list(result_shape(y.grad_fn)) == [3]
