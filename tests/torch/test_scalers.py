"""Fails when torch changes a private name that `_torch/scalers.py` uses."""

import torch
from torch import nn

from gradsurgery._torch.scalers import backward_seems_scaled, is_unscaled, loss_scale, stepped_by_scaler


def test_the_loss_scalers_state():
    weight, scaler, seen = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", init_scale=4.0), []
    optimizer = torch.optim.SGD([weight], 0.1)
    optimizer.register_step_pre_hook(lambda *args: seen.append(stepped_by_scaler()))
    scaler.scale(weight.sum()).backward()
    assert (loss_scale(scaler), is_unscaled(scaler, optimizer)) == (4, False)
    scaler.unscale_(optimizer)
    assert is_unscaled(scaler, optimizer)
    scaler.step(optimizer)
    assert seen == [True]


def test_a_step_without_an_enabled_scaler_is_not_its():
    optimizer, seen = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1), []
    optimizer.register_step_pre_hook(lambda *args: seen.append(stepped_by_scaler()))
    optimizer.step()
    torch.amp.GradScaler("cpu", enabled=False).step(optimizer)
    assert seen == [False, False]


def test_a_backward_seems_scaled_only_from_a_product_while_a_scaler_is_in_use():
    weight, scaler, seen = nn.Parameter(torch.ones(())), torch.amp.GradScaler("cpu"), []
    weight.register_hook(lambda grad: seen.append(backward_seems_scaled()))
    scaler.scale(weight.sin()).backward()
    weight.sin().backward()
    (weight * weight).backward()
    assert seen == [True, False, False]
