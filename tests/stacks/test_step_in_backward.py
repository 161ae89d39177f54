"""The recipe of torch's tutorial: an optimizer for each parameter, which steps as soon as its gradient is there."""

import pytest

from gradsurgery import RuleError
from tests.stacks.kit import RULES, STEPS, ByHand, Ruled, compare, plain_steps, sgd
from tests.support.fits import Net
from tests.support.loops import loss_on


def loop(side):
    """The edit by hand has one optimizer, and steps after backward."""
    model = Net()
    if isinstance(side, ByHand):
        optimizer = sgd(side.groups(model))
        side.start(model, optimizer)
        plain_steps(side, model, optimizer)
        return

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    optimizers = {one: sgd([one]) for one in model.parameters()}
    for one in optimizers:
        one.register_post_accumulate_grad_hook(step)
    side.start(model, list(optimizers.values()))
    for at in range(STEPS):
        loss_on(model, at).backward()
        side.stepped()


@pytest.mark.parametrize("case", [case for case in RULES if case != "clip"])
def test_every_rule_that_needs_no_joint_norm(case):
    compare(loop, case)


def test_a_joint_norm_is_refused():
    with pytest.raises(RuleError, match="during backward"):
        Ruled("clip", optimizers="together").run(loop)
