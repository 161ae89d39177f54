"""MAML. The inner loop runs on a functional clone, which has no rules on activations."""

import higher
import pytest
import torch

from gradsurgery import SurgeryWarning
from tests.stacks.kit import ON_ACTIVATIONS, RULES, ByHand, Ruled, compare, compare_fit, mse, sgd
from tests.support.checks import assert_identical
from tests.support.fits import Net, batches

ON_PARAMETERS = pytest.mark.parametrize("case", [case for case in RULES if case not in ON_ACTIVATIONS])


def adapted_loss(model, batch):
    support, query = [one[:4] for one in batch], [one[4:] for one in batch]
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    with higher.innerloop_ctx(model, inner, copy_initial_weights=False) as (clone, differentiable):
        for _ in range(2):
            differentiable.step(mse(clone, support))
        return mse(clone, query)


def maml(side, loss=adapted_loss):
    model = Net()
    optimizer = sgd(side.groups(model))
    side.start(model, optimizer)
    for batch in batches():
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
        side.stepped()


@ON_PARAMETERS
def test_logging_and_rules_on_the_outer_step(case):
    compare(maml, case)


@ON_PARAMETERS
def test_under_lightning(case):
    class Meta(Net):
        def training_step(self, batch, index):
            return adapted_loss(self, batch)

    compare_fit(Meta(sgd), maml, case)


@pytest.mark.parametrize("case", ON_ACTIVATIONS)
def test_a_rule_on_activations_that_only_clones_would_meet_says_that_it_never_acted(case):
    with pytest.warns(SurgeryWarning, match="never|not act"):
        ruled = Ruled(case).run(maml)
    assert_identical(ruled.history, ByHand("logging").run(maml).history)


@pytest.mark.parametrize("case", ON_ACTIVATIONS)
def test_a_rule_on_activations_acts_on_the_model_and_not_on_its_clone(case):
    def loop(side):
        def loss(model, batch):
            twin = Net()  # Without the hooks of the edit by hand, which a clone would share.
            twin.encoder.weight, twin.encoder.bias = model.encoder.parameters()
            twin.head.weight, twin.head.bias = model.head.parameters()
            return mse(model, batch) + adapted_loss(twin if isinstance(side, ByHand) else model, batch)

        maml(side, loss)

    compare(loop, case)
