"""A step that is not one plain call which succeeds."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch.optim import SGD

from gradsurgery import GradSurgery, SurgeryWarning, attach
from tests.support.by_hand import norm_of
from tests.support.checks import assert_identical, assert_same, differ, gradients, one_rule, traces
from tests.support.fits import Net, fit, weights
from tests.support.loops import LOGGED, loss_on, train
from tests.support.optimizers import Averaging, Failing, Rewriting, Shifting, Slow

DOUBLE = one_rule(kind="scale", parameter="head", factor=2)
LIMIT = one_rule(kind="clip", parameter="head", norm=0.01)


def with_rates(model, kind, encoder, head):
    groups = [
        {"params": part.parameters(), "lr": rate} for part, rate in ((model.encoder, encoder), (model.head, head))
    ]
    return kind(groups, lr=0)


def backward(model, step=0):
    model.zero_grad()
    loss_on(model, step).backward()


@pytest.mark.parametrize("kind", ["scale", "scale_update"])
def test_inside_a_wrapper_with_slow_weights_a_factor_equals_a_learning_rate(kind):
    model, twin = Net(), Net()
    found, metrics = train(
        model, one_rule(kind=kind, parameter="head", factor=2), optimizer=Slow(SGD(model.parameters(), 0.1))
    )
    assert_same(found, train(twin, optimizer=Slow(with_rates(twin, SGD, 0.1, 0.2)))[0])
    assert metrics[-1]["rules/r/after"] == pytest.approx(2 * metrics[-1]["rules/r/before"], rel=1e-4)


def test_freeze_undoes_what_the_wrapper_adds():
    model = Net()
    optimizer = Slow(SGD(model.parameters(), 0.1))
    found, _ = train(model, one_rule(kind="freeze", parameter="head", from_step=1), optimizer=optimizer)
    assert_identical(found[3]["head.weight"], found[0]["head.weight"])
    assert "step" not in dict.keys(vars(optimizer))


def test_a_scheduler_that_is_made_later_keeps_the_rules_on_a_wrapper():
    model = Net()
    optimizer = Slow(SGD(model.parameters(), 0.1))
    with attach(model, one_rule(kind="freeze", parameter="head", from_step=1), optimizer=optimizer):
        scheduler, found = torch.optim.lr_scheduler.StepLR(optimizer, 1), []
        for step in range(4):
            backward(model, step), optimizer.step(), scheduler.step()
            found.append(weights(model)["head.weight"])
    assert_identical(found[3], found[0])


@pytest.mark.parametrize("host", ["attach", "lightning"])
def test_rules_and_logs_get_the_gradient_that_a_wrapper_hands_on(host):
    model = Net(lambda parameters, lr: Rewriting(SGD(parameters, lr)), lr=1)
    start = weights(model)
    if host == "attach":
        total = train(model, DOUBLE, steps=1)[1][0]["grad_norm/total"]
    else:
        total = fit(model, GradSurgery(DOUBLE), max_steps=1).logger.curves["grad_norm/total"][0]
    moved = {name: start[name] - weight for name, weight in weights(model).items()}
    assert_same(moved, {name: torch.full_like(weight, 8 if "head" in name else 4) for name, weight in start.items()})
    assert total == pytest.approx(norm_of(moved.values()))


def test_a_wrapper_that_rewrites_after_the_trainers_clipping_is_reported():
    model = Net(lambda parameters, lr: Rewriting(SGD(parameters, lr)))
    with pytest.warns(SurgeryWarning, match="rule 'r'.*replaced after this rule had acted, by the optimizer Rewriting"):
        fit(model, GradSurgery(DOUBLE), max_steps=1, gradient_clip_val=1)


@pytest.mark.parametrize("factor", [0, 0.5])
def test_a_closure_at_shifted_weights(factor):
    def run(model, optimizer):
        for step in range(2):
            optimizer.step(lambda step=step: backward(model, step))
        return weights(model)

    model, twin = Net(), Net()
    optimizer = Shifting(model.parameters(), 0.1)
    with attach(model, one_rule(kind="scale_update", parameter="head", factor=factor), optimizer=optimizer):
        assert_same(run(model, optimizer), run(twin, with_rates(twin, Shifting, 0.1, 0.1 * factor)))


@pytest.mark.parametrize(
    "keys", [{"kind": "freeze", "slice": {"stop": 1}}, {"kind": "scale_update", "factor": 0}], ids=str
)
def test_held_values_are_also_held_in_an_optimizers_own_copy(keys):
    model = Net()
    start, optimizer = weights(model), Averaging(model.parameters(), 0.05)
    train(model, one_rule(parameter="head.weight", **keys), optimizer=optimizer)
    optimizer.write_back()
    assert_identical(model.head.weight[0].detach(), start["head.weight"][0])
    assert differ({0: model.encoder.weight}, {0: start["encoder.weight"]})


def test_another_factor_cannot_reach_that_copy_and_says_so():
    model = Net()
    with pytest.warns(SurgeryWarning, match=r"rule 'r': Averaging keeps a copy of the weights \('z'"):
        train(
            model,
            one_rule(kind="scale_update", parameter="head", factor=0.5),
            optimizer=Averaging(model.parameters(), 0.05),
        )


def test_master_weights_in_an_optimizer_inside_are_reported():
    class Masters(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.pairs = [(weight, weight.detach().clone()) for weight in self.param_groups[0]["params"]]
            self.inner = SGD([master for _, master in self.pairs], 0.1)

        def step(self):
            for weight, master in self.pairs:
                master.grad = weight.grad
            self.inner.step()
            for weight, master in self.pairs:
                weight.data.copy_(master)

    model = Net()
    train(model, one_rule(kind="freeze", parameter="head"), optimizer=Masters(model.parameters()))
    with pytest.warns(SurgeryWarning, match="Masters keeps a copy of the weights .in an optimizer inside"):
        train(model, one_rule(kind="scale_update", parameter="head", factor=0), optimizer=Masters(model.parameters()))


def test_momentum_is_not_taken_for_such_a_copy():
    class Own(torch.optim.Adam):
        pass

    model, twin = Net(), Net()
    found, _ = train(
        model, one_rule(kind="scale_update", parameter="head", factor=0.5), optimizer=Own(model.parameters(), 0.1)
    )
    assert_same(found, train(twin, optimizer=with_rates(twin, torch.optim.Adam, 0.1, 0.05))[0])


@pytest.mark.parametrize("is_new_gradient", [False, True])
def test_after_a_step_that_raised_each_gradient_is_ruled_and_logged_once(is_new_gradient):
    model, twin = Net(), Net()
    optimizer = Failing(model.parameters(), 0.1)
    with attach(model, DOUBLE | LOGGED, optimizer=optimizer) as surgery:
        backward(model, 0)
        optimizer.fails = True
        with pytest.raises(torch.OutOfMemoryError):
            optimizer.step()
        backward(model, 1) if is_new_gradient else torch.nn.utils.clip_grad_norm_(model.parameters(), 1e6)
        optimizer.step()
    backward(twin, int(is_new_gradient))
    assert surgery.metrics["rules/r/before"] == pytest.approx(norm_of([twin.head.weight.grad, twin.head.bias.grad]))
    assert surgery.metrics["grad_norm/total"] == pytest.approx(norm_of(gradients(model).values()))
    with_rates(twin, SGD, 0.1, 0.2).step()
    assert_same(weights(model), weights(twin))


@pytest.mark.parametrize("keys", [{"kind": "freeze"}, {"kind": "scale_update", "factor": 0.5}], ids=str)
def test_a_step_that_raised_half_way_is_undone_or_reported(keys):
    model = Net()
    start, optimizer = weights(model), Failing(model.parameters(), 0.1)
    reported = pytest.warns(SurgeryWarning, match="a step raised") if "factor" in keys else contextlib.nullcontext()
    with attach(model, one_rule(parameter="head", **keys), optimizer=optimizer), reported:
        backward(model)
        optimizer.fails = "late"
        with pytest.raises(torch.OutOfMemoryError):
            optimizer.step()
        optimizer.step()
    assert torch.equal(model.head.weight, start["head.weight"]) == ("factor" not in keys)


def test_an_optimizer_that_is_made_again_takes_over_rules_and_clock_and_is_not_kept_alive():
    model, twin = Net(), Net()
    before = traces(model)
    rules = one_rule(kind="scale", parameter="head", factor={"from": 0, "to": 4, "over": 4}) | LOGGED
    with attach(model, rules, optimizer=SGD(model.parameters(), 0.1)) as surgery:
        for step in range(4):
            optimizer = SGD(model.parameters(), 0.1)
            backward(model, step), optimizer.step()
            backward(twin, step), with_rates(twin, SGD, 0.1, 0.1 * step).step()
            assert surgery.metrics["rules/r/factor"] == step
        gone = weakref.ref(optimizer)
        del optimizer
        gc.collect()
        assert gone() is None
    assert_same(weights(model), weights(twin))
    assert traces(model) == before


def test_if_the_given_one_goes_on_too_a_timed_rule_says_so():
    model = Net()
    given, other = SGD(model.parameters(), 0), SGD(model.parameters(), 0)
    with attach(model, one_rule(kind="freeze", parameter="head", until_step=9), optimizer=given):
        backward(model), other.step(), backward(model)
        with pytest.warns(SurgeryWarning, match="rule 'r'.*was not given has stepped the same parameters"):
            given.step()


def test_the_optimizer_of_another_attachment_is_left_to_that_one():
    model = Net()
    first, second = SGD(model.encoder.parameters(), 0), SGD(model.head.parameters(), 0)
    rules = [{"rules": {name: {"kind": "scale", "parameter": ".", "factor": 2}}} for name in "ab"]
    with pytest.warns(SurgeryWarning, match="never acted"), contextlib.ExitStack() as stack:  # noqa: PT031
        stack.enter_context(attach(model, rules[0], optimizer=first))
        stack.enter_context(attach(model, rules[1], optimizer=second))
        backward(model)
        plain = gradients(model)
        first.step(), second.step()
    assert_identical(gradients(model), {name: 2 * grad for name, grad in plain.items()})


def test_the_optimizers_inside_a_combined_one_do_not_act_again():
    class Both(torch.optim.Optimizer):
        def __init__(self, model):
            super().__init__(model.parameters(), {})
            self.parts = [SGD(part.parameters(), 0.1) for part in (model.encoder, model.head)]

        def step(self):
            for part in self.parts:
                part.step()

    model, twin = Net(), Net()
    found, _ = train(model, one_rule(kind="scale_update", parameter="head", factor=2), optimizer=Both(model))
    assert_same(found, train(twin, optimizer=with_rates(twin, SGD, 0.1, 0.2))[0])


class Hooked(Net):
    def __init__(self, change):
        super().__init__(lr=1)
        self.change = change

    def on_before_optimizer_step(self, optimizer):
        self.change(self)


def add_to_head(model):
    model.head.weight.grad.add_(100)


def run_with_hook(host, change, rules):
    """How far the head moved in one step at a rate of 1, and the logged norm of its gradient."""
    model = Hooked(change)
    start = weights(model)
    if host == "lightning":
        logged = fit(model, GradSurgery(rules), max_steps=1).logger.curves["module_grad_norm/head"][0]
    else:
        optimizer = model.configure_optimizers()
        with attach(model, rules | LOGGED, optimizer=optimizer) as surgery:
            optimizer.register_step_pre_hook(lambda *args: change(model))
            backward(model), optimizer.step()
        logged = surgery.metrics["module_grad_norm/head"]
    return norm_of([start[name] - weight for name, weight in weights(model).items() if "head" in name]), logged


@pytest.mark.parametrize("host", ["attach", "lightning"])
class TestAGradientThatChangesAfterTheRules:
    def test_a_limit_holds(self, host):
        assert run_with_hook(host, add_to_head, LIMIT) == pytest.approx((0.01, 0.01), rel=1e-3)

    def test_also_where_it_is_written_through_data(self, host):
        def unseen(model):
            model.head.weight.grad.data.add_(100)

        assert run_with_hook(host, unseen, LIMIT)[0] == pytest.approx(0.01, rel=1e-3)
        with pytest.warns(SurgeryWarning, match="was added to or replaced"):
            run_with_hook(host, unseen, DOUBLE)

    def test_the_log_is_of_what_the_step_used(self, host):
        moved, logged = run_with_hook(host, add_to_head, {})
        assert logged == pytest.approx(moved) == pytest.approx(100 * 32**0.5, rel=0.01)

    def test_any_other_rule_reports_it(self, host):
        with pytest.warns(SurgeryWarning, match="rule 'r'.*'head.weight' was added to or replaced after this rule"):
            run_with_hook(host, add_to_head, DOUBLE)

    def test_clipping_and_reading_draw_no_warning(self, host):
        seen = []

        def clip(model):
            seen.append(float(torch.nn.utils.clip_grad_norm_(model.head.parameters(), 0.01)))

        assert run_with_hook(host, clip, DOUBLE)[0] == pytest.approx(0.01, rel=1e-3)
        run_with_hook(host, clip, {})
        assert seen[0] == pytest.approx(2 * seen[1])


def test_a_run_that_only_logs_goes_on_under_a_scaler_that_it_was_not_given():
    model, scaler = Net(), torch.amp.GradScaler("cpu")
    optimizer = model.configure_optimizers()
    with attach(model, LOGGED, optimizer=optimizer) as surgery:
        scaler.scale(loss_on(model, 0)).backward()
        with pytest.warns(SurgeryWarning, match="Pass `scaler=`"):
            scaler.step(optimizer)
    assert surgery.metrics["grad_norm/total"] == pytest.approx(norm_of(gradients(model).values()))
