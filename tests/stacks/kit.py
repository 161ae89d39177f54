"""One loop, run twice: with a rule attached, and with the same edit made by hand.

A loop takes a `side`. It builds its optimizer on `side.groups(...)`, calls `side.start(...)` where one would call
`attach`, and `side.stepped()` after each update.
"""

import contextlib

import pytest
import torch
from torch import nn

from gradsurgery import GradSurgery, attach
from tests.support.by_hand import edited, norm_of
from tests.support.checks import assert_identical, assert_same, differ
from tests.support.fits import fit, weights
from tests.support.loops import loss_on

STEPS = 8
LOG = {"every_n_steps": 1, "activations": ["encoder", "act", "head"]}
RULES = {
    "logging": None,
    "scale_output": {"kind": "scale", "output": "act", "factor": 0.25},
    "clip_input": {"kind": "clip", "input": "act", "value": 2**-7},
    "transform_output": {"kind": "transform", "output": "act", "with": "centralize"},
    "scale": {"kind": "scale", "parameter": "encoder", "factor": -0.5},
    "clip": {"kind": "clip", "parameter": ".", "norm": 0.1},
    "transform": {"kind": "transform", "parameter": "encoder", "with": "grokfast", "args": {"alpha": 0.5}},
    "freeze": {"kind": "freeze", "parameter": "encoder.weight"},
    "freeze_slice": {"kind": "freeze", "parameter": "encoder.weight", "slice": {"dim": 0, "stop": 4}},
    "freeze_later": {"kind": "freeze", "parameter": "encoder.weight", "from_step": 3},
    "scale_update": {"kind": "scale_update", "parameter": "encoder", "factor": 0.25},
}
# The module whose input is edited, and the edit.
ON_ACTIVATIONS = {
    "scale_output": ("head", lambda grad: grad * 0.25),
    "clip_input": ("act", lambda grad: grad.clamp(-(2**-7), 2**-7)),
    "transform_output": ("head", lambda grad: grad - grad.mean(1, keepdim=True)),
}
EVERY_CASE = pytest.mark.parametrize("case", RULES)


def config(case, **keys):
    return {"rules": {"r": RULES[case] | keys} if RULES[case] else {}, "log": LOG}


def sgd(groups, **options):
    return torch.optim.SGD(groups, **{"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1} | options)


class Side:
    encoder_rate = 1

    def __init__(self, case, **keys):
        self.case, self.keys, self.history, self.norms = case, keys, [], []
        self.cleanup = contextlib.ExitStack()

    def groups(self, model, lr=0.05):
        return [
            {"params": list(model.encoder.parameters()), "lr": lr * self.encoder_rate},
            {"params": list(model.head.parameters()), "lr": lr},
        ]

    def run(self, loop):
        torch.manual_seed(0)
        with self.cleanup:
            self.result = loop(self)
        return self


class Ruled(Side):
    def start(self, model, optimizer, inner=None):
        self.model, self.metrics = model, []
        self.surgery = self.cleanup.enter_context(attach(model, config(self.case, **self.keys), optimizer=optimizer))

    def stepped(self):
        self.history.append(list(weights(self.model).values()))
        self.metrics.append(self.surgery.metrics)
        self.norms.append(self.surgery.metrics["grad_norm/total"])


class ByHand(Side):
    """Edits gradients right before the step of `inner`, and puts frozen values back after the whole update."""

    @property
    def encoder_rate(self):
        return 0.25 if self.case == "scale_update" else 1

    @property
    def frozen_rows(self):
        return {"freeze": 16, "freeze_slice": 4, "freeze_later": 16 * (len(self.history) >= 3)}.get(self.case, 0)

    def start(self, model, optimizer, inner=None):
        self.model, self.averages = model, {}
        parts = {name.rpartition(".")[2]: module for name, module in model.named_modules()}
        self.encoder, self.held = parts["encoder"], parts["encoder"].weight.detach().clone()
        if self.case in ON_ACTIVATIONS:
            name, change = ON_ACTIVATIONS[self.case]
            parts[name].register_forward_pre_hook(lambda _, args: edited(args[0], change))
        (inner or optimizer).register_step_pre_hook(lambda *_: self.edit())

    def grads(self):
        return [one.grad for one in self.model.parameters() if one.grad is not None]

    def edit(self):
        for one in self.encoder.parameters():
            if self.case == "scale":
                one.grad *= -0.5
            if self.case == "transform":
                self.averages[one] = (self.averages.get(one, one.grad) + one.grad) / 2
                one.grad += 2 * self.averages[one]
        if self.case == "clip":
            factor = min(1, 0.1 / norm_of(self.grads()))
            for grad in self.grads():
                grad *= factor
        if self.frozen_rows == 16:
            self.encoder.weight.grad = None
        elif self.frozen_rows:
            self.encoder.weight.grad[: self.frozen_rows] = 0
        self.norms.append(norm_of(self.grads()))

    def stepped(self):
        self.encoder.weight.data[: self.frozen_rows] = self.held[: self.frozen_rows]
        self.held = self.encoder.weight.detach().clone()
        self.history.append(list(weights(self.model).values()))


def assert_history(history, hand):
    """Logging changes no bit. Frozen values are those of the edit by hand, as they were when they froze."""
    assert history
    (assert_identical if hand.case == "logging" else assert_same)(history, hand.history)
    if hand.case.startswith("freeze"):
        held = [step[0][: hand.frozen_rows] for step in history[2 if hand.case == "freeze_later" else 0 :]]
        assert_identical(held, [step[0][: hand.frozen_rows] for step in hand.history[-len(held) :]])


def by_hand(loop, case, hand=ByHand):
    """Also makes sure that the edit shows in the weights."""
    done = hand(case).run(loop)
    if case != "logging":
        assert differ(dict(enumerate(done.history[-1])), dict(enumerate(hand("logging").run(loop).history[-1])))
    return done


def compare(loop, case, hand=ByHand, **keys):
    expected, ruled = by_hand(loop, case, hand), Ruled(case, **keys).run(loop)
    assert_history(ruled.history, expected)
    assert ruled.norms == pytest.approx(expected.norms, rel=1e-4)
    return ruled, expected


def compare_fit(model, loop, case, hand=ByHand, **options):
    """A fit of `model` against the plain loop that does the same."""
    expected = by_hand(loop, case, hand)
    torch.manual_seed(0)
    curves = fit(model, GradSurgery(config(case)), **options).logger.curves
    final = list(weights(model).values())
    (assert_identical if case == "logging" else assert_same)(final, expected.history[-1])
    assert list(curves["grad_norm/total"].values()) == pytest.approx(expected.norms, rel=1e-4)


def plain_steps(side, model, optimizer, steps=range(STEPS)):
    for step in steps:
        optimizer.zero_grad()
        loss_on(model, step).backward()
        optimizer.step()
        side.stepped()


def mse(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])
