import pytest
import torch
from schedulefree import AdamWScheduleFree, ScheduleFreeWrapper

from gradsurgery import SurgeryWarning
from tests.stacks.kit import RULES, STEPS, ByHand, Ruled, compare, compare_fit, plain_steps
from tests.support.checks import assert_identical, assert_same
from tests.support.fits import Net, weights

CASES = [case for case in RULES if case != "scale_update"]
FORMS = pytest.mark.parametrize("form", ["adamw", "wrapper"])


def made(form, groups):
    if form == "adamw":  # With a small eps it would cancel a scale.
        return AdamWScheduleFree(groups, lr=0.05, weight_decay=0.1, eps=0.01)
    return ScheduleFreeWrapper(torch.optim.SGD(groups, lr=0.05), weight_decay_at_y=0.1)


class HoldingBoth(ByHand):
    """`z` is the optimizer's copy of the weights. A parameter without a gradient needs no holding."""

    def start(self, model, optimizer, inner=None):
        super().start(model, optimizer, inner)
        self.state = optimizer.state
        if inner:  # The wrapper moves what has a gradient before it calls `inner`.
            self.encoder.weight.register_post_accumulate_grad_hook(self.drop)

    def drop(self, weight):
        if self.frozen_rows == 16:
            weight.grad = None

    def stepped(self):
        if self.case == "freeze_slice":
            self.state[self.encoder.weight]["z"][:4] = self.held[:4]
        else:
            self.held = self.encoder.weight.detach().clone()
        super().stepped()


def loop_with(form, evaluates=True):
    def loop(side):
        model, evaluated = Net(), []
        optimizer = made(form, side.groups(model))
        side.start(model, optimizer, getattr(optimizer, "base", None))
        for steps in (range(5), range(5, STEPS)):
            optimizer.train()
            plain_steps(side, model, optimizer, steps)
            if evaluates:
                optimizer.eval()
                evaluated.append(weights(model))
        return evaluated

    return loop


@FORMS
@pytest.mark.parametrize("case", CASES)
def test_training_and_the_weights_for_evaluation(form, case):
    ruled, hand = compare(loop_with(form), case, HoldingBoth)
    (assert_identical if case == "logging" else assert_same)(ruled.result, hand.result)
    if case in ("freeze", "freeze_slice"):
        rows = slice(hand.frozen_rows)
        for evaluated in ruled.result:
            assert_identical(evaluated["encoder.weight"][rows], Net().encoder.weight.detach()[rows])


@pytest.mark.parametrize("case", CASES)
def test_under_lightning(case):
    """Lightning does not take the wrapper."""

    class Free(Net):
        def configure_optimizers(self):
            return made("adamw", self.parameters())

        def on_train_start(self):
            self.trainer.optimizers[0].train()

    compare_fit(Free(), loop_with("adamw", evaluates=False), case, HoldingBoth)


@FORMS
def test_a_scale_update_of_zero_holds_the_copy_too(form):
    for evaluated in Ruled("scale_update", factor=0).run(loop_with(form)).result:
        assert_identical(evaluated["encoder.weight"], Net().encoder.weight.detach())


def test_another_scale_update_warns():
    with pytest.warns(SurgeryWarning, match="learning rate"):
        Ruled("scale_update").run(loop_with("adamw"))


def test_inside_the_wrapper_scale_update_is_a_learning_rate():
    """The wrapper's own decay uses the group's rate, which the rule does not change. So there is none here."""

    def loop(side):
        model = Net()
        optimizer = ScheduleFreeWrapper(torch.optim.SGD(side.groups(model)))
        side.start(model, optimizer, optimizer.base)
        optimizer.train()
        plain_steps(side, model, optimizer)

    compare(loop, "scale_update")
