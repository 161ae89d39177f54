"""Short loops of one's own, with rules attached or with gradients edited by hand."""

import contextlib

import torch
from torch import nn

from gradsurgery import attach
from tests.support.fits import dataset, weights

LOGGED = {"log": {"every_n_steps": 1}}


def loss_on(model, step):
    x, y = (one.to(next(model.parameters()).dtype) for one in dataset()[step % 8 * 8 : step % 8 * 8 + 8])
    return nn.functional.mse_loss(model(x).float(), y.float())


def train(model, rules=None, *, steps=4, optimizer=None, by_hand=None, loss=loss_on, scaler=None):
    """The weights after each step, and each step's metrics. `by_hand(step)` runs between backward and the update."""
    optimizer = optimizer or model.configure_optimizers()
    attached = rules and attach(model, LOGGED | rules, optimizer=optimizer, scaler=scaler, total_steps=steps)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    history, metrics = [], []
    with attached or contextlib.nullcontext():
        for step in range(steps):
            optimizer.zero_grad()
            scaler.scale(loss(model, step)).backward()
            if by_hand is not None:
                with torch.no_grad():
                    by_hand(step)
            scaler.step(optimizer)
            scaler.update()
            history.append(weights(model))
            metrics.append(attached.metrics if attached else {})
    return history, metrics


def overflowing_at(bad_step):
    """A loss whose gradient overflows at one step, and which otherwise sees the batches of a run without that step."""

    def loss(model, step):
        return loss_on(model, step - (step > bad_step)) * (torch.inf if step == bad_step else 1)

    return loss


def after_rules(rules, values, *steps):
    """What an optimizer is handed at each step, for parameters `0`, `1`... with these values and gradients."""
    model = nn.ParameterList(value.clone() for value in values)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    handed, metrics = [], []
    with attach(model, LOGGED | rules, optimizer=optimizer) as surgery:
        for grads in steps:
            for parameter, grad in zip(model, grads, strict=True):
                parameter.grad = None if grad is None else grad.clone()
            optimizer.step()
            handed.append([parameter.grad for parameter in model])
            metrics.append(surgery.metrics)
    return handed, metrics
