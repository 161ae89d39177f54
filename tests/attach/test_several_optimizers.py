"""Several optimizers on one model: their order, their joint norm, and those that step seldom or during backward."""

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD

from gradsurgery import GradSurgery, RuleError, SurgeryWarning, attach, explain
from tests.lightning.kit import TwoOptimizers
from tests.support.by_hand import norm_of
from tests.support.checks import assert_identical, assert_same, differ, gradients, one_rule
from tests.support.fits import Net, fit, weights
from tests.support.loops import LOGGED, loss_on, train
from tests.support.optimizers import Failing

RAMP = {"from": 1, "to": 5, "over": 4}
TIMED = {
    "rules": {
        "before": {"kind": "scale", "input": "head", "factor": RAMP, "until_step": 3},
        "each": {"kind": "scale", "parameter": ".", "factor": RAMP},
        "slow": {"kind": "scale_update", "parameter": ".", "factor": 0.5, "from_step": 1},
    },
    "log": {"every_n_steps": 2, "activations": "act", "updates": "**", "peaks": True},
}


def two(model):
    return [SGD(part.parameters(), 0.05) for part in (model.encoder, model.head)]


def run(rules, order, *, scaler=None, reads=True):
    """The weights, and the metrics after each step. `order(step)` gives the positions of the optimizers that step."""
    model, metrics = Net(), []
    optimizers = two(model)
    with attach(model, rules, optimizer=optimizers, scaler=scaler) as surgery:
        scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
        for step in range(4):
            model.zero_grad()
            scaler.scale(loss_on(model, step)).backward()
            for position in order(step):
                scaler.step(optimizers[position])
            scaler.update()
            metrics += [surgery.metrics] if reads else []
    return weights(model), metrics or [surgery.metrics]


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("order", [lambda step: (0, 1), lambda step: (1, 0), lambda step: (step % 2, 1 - step % 2)])
def test_in_any_order_two_optimizers_train_and_log_as_one(order, reads):
    expected, metrics = train(Net(), TIMED)
    found, logged = run(TIMED, order, reads=reads)
    assert_same(found, expected[-1])
    assert logged == [pytest.approx(step, rel=1e-4) for step in (metrics if reads else metrics[-1:])]


@pytest.mark.parametrize("reads", [False, True])
def test_the_last_one_ends_a_step_that_the_other_sits_out(reads):
    twin = Net()
    optimizers = two(twin)
    for step in range(4):
        twin.zero_grad()
        loss_on(twin, step).backward()
        for weight in twin.encoder.parameters():
            weight.grad *= 1 + step
        for optimizer in optimizers[step % 2 :]:
            optimizer.step()
    rules = one_rule(kind="scale", input="head", factor=RAMP) | LOGGED
    found, logged = run(rules, lambda step: (0, 1)[step % 2 :], reads=reads)
    assert_same(found, weights(twin))
    assert (logged[-1]["rules/r/factor"], "module_grad_norm/encoder" in logged[-1]) == (4, False)
    assert logged[-1]["rules/r/after"] == pytest.approx(4 * logged[-1]["rules/r/before"])


def test_an_optimizer_for_each_parameter_that_steps_during_backward():
    model, metrics = Net(), []
    optimizers = {weight: SGD([weight], 0.05) for weight in model.parameters()}

    def step_now(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(step_now)
    with attach(model, TIMED, optimizer=optimizers) as surgery:
        for step in range(4):
            loss_on(model, step).backward()
            metrics.append(surgery.metrics)
    expected, logged = train(Net(), TIMED)
    assert_same(weights(model), expected[-1])
    assert metrics == [pytest.approx(step, rel=1e-4) for step in logged]
    together = one_rule(kind="clip", parameter=".", norm=1, optimizers="together")
    with pytest.raises(RuleError, match="steps during backward"), attach(model, together, optimizer=optimizers):
        loss_on(model, 0).backward()


def limited(optimizers):
    return {
        "rules": {
            "first": {"kind": "scale", "parameter": "head", "factor": 3},
            "limit": {"kind": "clip", "parameter": ".", "norm": 0.05, "optimizers": optimizers},
        }
    }


def limited_by_hand(optimizers, steps=4):
    model = Net()

    def by_hand(step):
        for weight in model.head.parameters():
            weight.grad *= 3
        for part in [model] if optimizers == "together" else [model.encoder, model.head]:
            clip_grad_norm_(part.parameters(), 0.05)

    return train(model, by_hand=by_hand, steps=steps)[0][-1]


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("optimizers", ["together", "apart"])
def test_a_joint_norm_together_or_apart(optimizers, order, scaled):
    scaler = torch.amp.GradScaler("cpu") if scaled else None
    found, metrics = run(limited(optimizers) | LOGGED, lambda step: order, scaler=scaler)
    assert_same(found, limited_by_hand(optimizers))
    assert differ(limited_by_hand("together"), limited_by_hand("apart"))
    expected = 0.05 * (1 if optimizers == "together" else 2**0.5)
    assert [metrics[-1][tag] for tag in ("grad_norm/total", "rules/limit/after")] == pytest.approx([expected] * 2)


@pytest.mark.parametrize("optimizers", ["together", "apart"])
def test_the_same_under_lightning(optimizers):
    model = TwoOptimizers()
    fit(model, GradSurgery(limited(optimizers)))
    assert_same(weights(model), limited_by_hand(optimizers, steps=8))


def test_left_out_it_is_apart_with_one_warning():
    with pytest.warns(SurgeryWarning, match="rule 'limit'.*`optimizers: together`.*`optimizers: apart`") as caught:
        found, _ = run(limited(None), lambda step: (0, 1))
    assert len(caught) == 1
    assert_same(found, limited_by_hand("apart"))


def test_with_a_backward_between_them_there_is_no_warning():
    model = Net()
    optimizers = two(model)
    with attach(model, limited(None), optimizer=optimizers):
        for step in range(4):
            model.zero_grad(), loss_on(model, step).backward(), optimizers[step % 2].step()
    assert norm_of([model.head.weight.grad, model.head.bias.grad]) == pytest.approx(0.05)


def test_the_plan_says_which_it_is_and_the_key_needs_a_joint_norm():
    assert "0.05, over all optimizers together" in explain(Net(), limited("together"))
    assert "0.05, for each optimizer's share" in explain(Net(), limited(None))
    for keys in ({"parameter": ".", "value": 1}, {"output": "act", "norm": 1}):
        with pytest.raises(RuleError, match="'optimizers' belongs to a joint"):
            explain(Net(), one_rule(kind="clip", optimizers="apart", **keys))


def test_one_that_sits_out_a_logged_step_is_logged_on_its_next():
    class Seldom(TwoOptimizers):
        def due(self, index):
            norms[index] = norm_of([self.encoder.weight.grad, self.encoder.bias.grad])
            return self.optimizers()[bool(index % 4) :]

    norms, plain = {}, Seldom()
    fit(plain)
    curves = fit(model := Seldom(), GradSurgery(), log_every_n_steps=2).logger.curves
    assert curves["module_grad_norm/encoder"] == pytest.approx({4: norms[4]})
    assert list(curves["module_grad_norm/head"]) == [1, 3, 5, 7]
    assert list(curves["grad_norm/total"]) == [1, 3, 5, 7]
    assert_identical(gradients(model), gradients(plain))


def test_the_order_changes_nothing_where_the_last_steps_seldom():
    rules = one_rule(kind="scale", parameter=".", factor=RAMP)
    forwards, backwards = (
        run(rules, lambda step, both=both: both if step % 2 else (0,))[0] for both in [(0, 1), (1, 0)]
    )
    assert_identical(forwards, backwards)


def test_together_after_a_step_that_raised_and_with_a_gradient_that_grows_between_the_steps():
    model = Net()
    optimizers = [Failing(model.encoder.parameters(), 0.05), SGD(model.head.parameters(), 0.05)]
    with attach(model, limited("together"), optimizer=optimizers):
        loss_on(model, 0).backward()
        optimizers[0].fails = True
        with pytest.raises(torch.OutOfMemoryError):
            optimizers[0].step()
        optimizers[0].step(), optimizers[1].step()
        assert_same(weights(model), limited_by_hand("together", steps=1))
        model.zero_grad(), loss_on(model, 1).backward(), optimizers[0].step()
        model.head.bias.grad += 100
        with pytest.warns(SurgeryWarning, match="'head.bias' was added to"):
            optimizers[1].step()
