"""Fails when torch changes a private name that `_torch/transforms.py` uses."""

import torch

from gradsurgery._torch.transforms import is_batched_gradient, levels_of, outside_transforms


def test_each_transform_wraps_once_and_the_real_tensor_can_be_used_outside_them():
    x, seen = torch.ones(3, 2), []

    def look(row):
        levels = list(levels_of(row))
        with outside_transforms():
            seen.extend([[tuple(level.shape) for level in levels], levels[-1].sum().item()])
        return row.sum()

    torch.vmap(torch.func.grad(look))(x)
    assert seen == [[(2,), (2,), (3, 2)], 6]


def test_batched_gradients_are_told_from_plain_ones():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda grad: seen.append(is_batched_gradient(grad)))
    torch.autograd.grad(y, x, torch.eye(2), retain_graph=True, is_grads_batched=True)
    torch.autograd.grad(y.sum(), x)
    assert seen == [True, False]
