"""Attributions between training steps. They are `autograd.grad` passes through the model that is being trained."""

import pytest
from captum.attr import IntegratedGradients, LayerGradCam, Saliency

from gradsurgery import GradSurgery, SurgeryWarning
from tests.stacks.kit import ON_ACTIVATIONS, RULES, Ruled, compare, config, plain_steps, sgd
from tests.support.checks import assert_identical, assert_same
from tests.support.fits import Net, dataset, fit, weights

METHODS = {"saliency": Saliency, "integrated": IntegratedGradients, "cam": lambda net: LayerGradCam(net, net.encoder)}
EVERY_METHOD = pytest.mark.parametrize("method", METHODS)


def attribution(method, model):
    return METHODS[method](model).attribute(dataset()[:4][0].clone().requires_grad_(), target=0).detach()


def without_rules(model):
    twin = Net()
    twin.load_state_dict(model.state_dict())
    return twin


def loop_with(method):
    def loop(side):
        model, found = Net(), {"seen": [], "true": []}
        optimizer = sgd(side.groups(model))
        side.start(model, optimizer)
        for step in range(5):
            plain_steps(side, model, optimizer, [step])
            if method:
                found["seen"].append(attribution(method, model))
                found["true"].append(attribution(method, without_rules(model)))
        return found

    return loop


def assert_logs_as_without_captum(ruled):
    assert ruled.metrics == Ruled(ruled.case, **ruled.keys).run(loop_with(None)).metrics


@EVERY_METHOD
@pytest.mark.parametrize("case", RULES)
def test_attributions_are_true_and_leave_no_mark(method, case):
    ruled, _ = compare(loop_with(method), case, **{"passes": "backward"} if case in ON_ACTIVATIONS else {})
    assert_identical(ruled.result["seen"], ruled.result["true"])
    assert_logs_as_without_captum(ruled)


@EVERY_METHOD
@pytest.mark.parametrize("case", ON_ACTIVATIONS)
def test_with_passes_all_attributions_meet_the_rule(method, case):
    ruled, hand = compare(loop_with(method), case, passes="all")
    assert_same(ruled.result["seen"], hand.result["seen"])
    assert_logs_as_without_captum(ruled)


@EVERY_METHOD
def test_without_passes_they_do_too_with_one_warning(method):
    with pytest.warns(SurgeryWarning, match="passes") as caught:
        ruled, hand = compare(loop_with(method), "scale_output")
    assert sum(one.category is SurgeryWarning for one in caught) == 1
    assert_same(ruled.result["seen"], hand.result["seen"])
    assert_logs_as_without_captum(ruled)


@EVERY_METHOD
@pytest.mark.parametrize("case", ["logging", *ON_ACTIVATIONS, "clip"])
def test_under_lightning(method, case):
    class Explained(Net):
        def on_train_batch_end(self, *_):
            assert_identical(attribution(method, self), attribution(method, without_rules(self)))

    rules = config(case, **{"passes": "backward"} if case in ON_ACTIVATIONS else {})
    models = Explained(), Net()
    explained, plain = (fit(model, GradSurgery(rules), max_steps=3).logger.curves for model in models)
    assert explained == plain
    assert_identical(*map(weights, models))
