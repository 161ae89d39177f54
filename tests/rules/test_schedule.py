"""Windows, schedules and percentages, through both doors."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from gradsurgery import GradSurgery, RuleError, SurgeryWarning, attach
from tests.lightning.kit import TwoOptimizers
from tests.support import by_hand
from tests.support.checks import assert_identical, assert_same, one_rule, traces
from tests.support.fits import Net, batches, dataset, fit, weights

SHAPES = {
    "linear": lambda p: p,
    "cosine": lambda p: math.sin(math.pi * p / 2) ** 2,
    "dann": lambda p: math.tanh(5 * p),
}
WHOLE_RUN = one_rule(kind="scale", input="head", factor={"from": 0, "to": 1, "over": "100%"})


class ScaledByHand(Net):
    def __init__(self, factor_at):
        super().__init__()
        self.factor_at = factor_at

    def forward(self, x):
        return self.head(by_hand.scaled(self.act(self.encoder(x)), self.factor_at(self.global_step)))


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_schedule_in_a_window(shape, accumulation):
    def factor_at(step):
        return 3 - 5 * SHAPES[shape](min((step - 2) / 3, 1)) if 2 <= step < 7 else 1

    factor = {"from": 3, "to": -2, "over": 3, "shape": shape}
    rules = one_rule(kind="scale", input="head", factor=factor, from_step=2, until_step=7)
    model, twin = Net(), ScaledByHand(factor_at)
    options = {"accumulate_grad_batches": accumulation, "max_epochs": accumulation}
    curves = fit(model, GradSurgery(rules), **options).logger.curves
    fit(twin, **options)
    assert_same(weights(model), weights(twin))
    assert curves["rules/r/factor"] == pytest.approx({step: factor_at(step) for step in range(2, 7)})


@pytest.mark.parametrize("key", ["norm", "value"])
def test_a_schedule_for_clip(key):
    class Clipped(Net):
        def on_before_optimizer_step(self, optimizer):
            clip = nn.utils.clip_grad_norm_ if key == "norm" else nn.utils.clip_grad_value_
            clip(self.parameters(), 0.2 - 0.19 * min(self.global_step / 4, 1))

    model, twin = Net(), Clipped()
    fit(model, GradSurgery(one_rule(kind="clip", parameter=".", **{key: {"from": 0.2, "to": 0.01, "over": "50%"}})))
    fit(twin)
    assert_same(weights(model), weights(twin))


def test_outside_its_window_a_rule_is_absent():
    class Looks(Net):
        marks = ()

        def on_after_backward(self):
            self.marks += ("forward" in vars(self.head),)

    model = Looks()
    fit(model, GradSurgery(one_rule(kind="scale", input="head", factor=2, from_step="25%", until_step="55%")))
    assert model.marks == (False, False, True, True, True, False, False, False)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(dataset())


class WithBatchNorm(Net):
    def __init__(self):
        super().__init__()
        self.act = nn.BatchNorm1d(16)


LENGTHS = {
    "epochs": (Net, {"max_epochs": 2}, 16),
    "max_steps": (Net, {"max_epochs": -1, "max_steps": 11}, 11),
    "the nearer of both": (Net, {"max_steps": 100}, 8),
    "a share of the batches": (Net, {"max_epochs": 2, "limit_train_batches": 0.5}, 8),
    "a short last window": (Net, {"max_epochs": 2, "accumulate_grad_batches": 3}, 6),
    "an accumulation scheduler": (Net, {"max_epochs": 3, "also": GradientAccumulationScheduler({1: 3, 2: 8})}, 12),
    "two optimizers": (TwoOptimizers, {}, 8),
    "two optimizers and max_steps": (TwoOptimizers, {"max_epochs": -1, "max_steps": 9}, 5),
    "a stream and max_steps": (Net, {"max_epochs": -1, "max_steps": 10, "data": DataLoader(Stream(), 8)}, 10),
    "a stream and a limit": (Net, {"limit_train_batches": 5, "data": DataLoader(Stream(), 8)}, 5),
}


@pytest.mark.parametrize(("model", "options", "length"), LENGTHS.values(), ids=LENGTHS)
def test_100_percent_is_the_steps_that_the_run_takes(model, options, length):
    options = dict(options)
    also = [options.pop("also")] if "also" in options else []
    curves = fit(model(), GradSurgery(WHOLE_RUN), *also, **options).logger.curves
    assert list(curves["loss"]) == list(range(length))
    assert curves["rules/r/factor"] == pytest.approx({step: step / length for step in range(length)})


def test_the_epoch_that_weight_averaging_adds_for_batch_norms_does_not_count():
    trainer = fit(WithBatchNorm(), GradSurgery(WHOLE_RUN), StochasticWeightAveraging(0.01, 1), max_epochs=2)
    assert trainer.logger.curves["rules/r/factor"][8] == 0.5


@pytest.mark.parametrize("options", [{"max_epochs": -1}, {"data": DataLoader(Stream(), 8)}], ids=["endless", "stream"])
def test_a_percentage_of_an_unknown_length_is_refused(options):
    model = Net()
    with pytest.raises(RuleError, match=r"rule 'r': 'over' is a percentage.*unknown\. Set the Trainer's `max_steps`"):
        fit(model, GradSurgery(WHOLE_RUN), **options)
    assert_identical(weights(model), weights(Net()))
    assert traces(model) == traces(Net())


def test_optimizers_that_take_turns_make_max_steps_a_guess():
    class Turns(TwoOptimizers):
        def due(self, index):
            return [self.optimizers()[index % 2]]

    with pytest.warns(SurgeryWarning, match="percentage is of 3 steps.*`max_epochs` alone"):
        fit(Turns(), GradSurgery(WHOLE_RUN), max_steps=6)
    assert fit(Turns(), GradSurgery(WHOLE_RUN)).logger.curves["rules/r/factor"][4] == 0.5


def test_a_window_that_the_length_makes_empty_is_refused():
    with pytest.raises(RuleError, match="in a run of 8 steps, 'until_step' is not after 'from_step'"):
        fit(Net(), GradSurgery(one_rule(kind="freeze", parameter="head", from_step="50%", until_step=4)))


def test_a_window_after_the_end_draws_a_warning():
    with pytest.warns(SurgeryWarning, match="never acted.*ended at step 7"):
        fit(Net(), GradSurgery(one_rule(kind="freeze", parameter="head", from_step=8)))


def test_attach_counts_steps_as_the_trainer_does():
    factor = {"from": 1, "to": -1, "over": "50%", "shape": "dann"}
    rules = one_rule(kind="scale", input="head", factor=factor, from_step="25%", until_step=7)
    model, twin = Net(), Net()
    optimizer = model.configure_optimizers()
    with attach(model, rules, optimizer=optimizer, total_steps=8):
        for x, y in batches():
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    fit(twin, GradSurgery(rules))
    assert_identical(weights(model), weights(twin))


def test_attach_asks_for_what_it_lacks():
    model = Net()
    with pytest.raises(RuleError, match="Pass `total_steps=`"):
        attach(model, WHOLE_RUN, optimizer=model.configure_optimizers())
    with pytest.raises(RuleError, match="Pass `optimizer=`"):
        attach(model, one_rule(kind="scale", input="head", factor=2, from_step=3))


def test_a_changing_factor_causes_no_recompile():
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model, twin = Net(), ScaledByHand(lambda step: step / 8)
    model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    fit(model, GradSurgery(WHOLE_RUN), log_every_n_steps=3)
    fit(twin)
    assert len(graphs) == 1
    assert_same(weights(model), weights(twin))
