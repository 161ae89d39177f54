"""The audit notices a rule that has stopped acting, and nothing else."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from gradsurgery import GradSurgery, SurgeryWarning, attach
from tests.support.checks import one_rule
from tests.support.fits import Net, batches, fit
from tests.support.loops import LOGGED, loss_on

FREEZE = one_rule(kind="freeze", parameter="head")


def step(model, optimizer):
    model.zero_grad(), loss_on(model, 0).backward(), optimizer.step()


def update_by_hand(model):
    for weight in model.parameters():
        weight.data -= 0.01 * weight.grad
    model.zero_grad()


@pytest.mark.parametrize(("rules", "consequence"), [(FREEZE, "the rule does not act"), (LOGGED, "step stands still")])
@pytest.mark.parametrize("steps", [3, 5, 60])
def test_weights_that_move_without_a_step(steps, rules, consequence):
    model, passes = Net(), []
    optimizer = model.configure_optimizers()

    def run():
        with attach(model, rules, optimizer=optimizer):
            steps == 3 or step(model, optimizer)
            for _ in range(steps):
                passes.append(loss_on(model, 0).backward()), update_by_hand(model)

    with pytest.raises(SurgeryWarning, match=f"'head.bias' keeps changing.*{consequence}"):
        run()
    assert len(passes) == min(steps, 49)


def test_the_same_under_lightning():
    class ByHand(Net):
        def training_step(self, batch, index):
            self.manual_backward(super().training_step(batch, index))
            self.optimizers().step() if index < 2 else update_by_hand(self)

    model = ByHand()
    model.automatic_optimization = False
    with pytest.warns(SurgeryWarning, match="rule 'r'.*no `step` of an optimizer was seen"):
        fit(model, GradSurgery(FREEZE), data=batches(48))


def test_long_accumulation_a_shift_for_one_pass_and_a_reload_draw_no_warning(recwarn):
    model = Net()
    optimizer = model.configure_optimizers()
    with attach(model, FREEZE | LOGGED, optimizer=optimizer):
        for _ in range(70):
            loss_on(model, 0).backward()
        optimizer.step()
        for _ in range(60):
            loss_on(model, 0).backward(), update_by_hand(model), step(model, optimizer)
        for turn in range(4):
            loss_on(model, 0).backward()
            if turn == 1:
                model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})
    assert not recwarn


@pytest.mark.parametrize("keys", [{"parameter": "head.bias"}, {"output": "head"}], ids=str)
def test_what_is_taken_out_of_the_model(keys):
    model = Net()
    optimizer = model.configure_optimizers()
    with attach(model, one_rule(kind="scale", factor=2, **keys), optimizer=optimizer):
        step(model, optimizer)
        model.head = nn.Linear(16, 2)
        with pytest.warns(SurgeryWarning, match="rule 'r': the model no longer holds the 'head"):
            step(model, optimizer)


def test_what_is_only_wrapped_or_moved_is_still_there():
    model = Net()
    optimizer, rules = (
        model.configure_optimizers(),
        FREEZE["rules"] | {"o": {"kind": "scale", "output": "act", "factor": 0}},
    )
    with attach(model, {"rules": rules}, optimizer=optimizer):
        step(model, optimizer)
        model.act = nn.Sequential(model.act)
        parametrizations.spectral_norm(model.head)
        step(model, optimizer)
    assert (model.encoder.bias.grad.abs().sum(), model.head.parametrizations.weight.original.grad) == (0, None)


def test_a_compiled_call_that_went_past_a_rule():
    model = Net()
    optimizer, compiled = model.configure_optimizers(), torch.compile(model, backend="aot_eager")
    with attach(model, one_rule(kind="scale", output="act", factor=0), optimizer=optimizer):
        step(compiled, optimizer)
        model.act.forward = torch.sin
        with pytest.warns(SurgeryWarning, match="rule 'r'.*calls went past the rule"):
            step(compiled, optimizer)
        step(compiled, optimizer)
    assert model.encoder.bias.grad.abs().sum() == 0


def test_new_parameters_with_an_optimizer_of_their_own():
    model = Net()
    with attach(model, FREEZE, optimizer=(optimizer := model.configure_optimizers())):
        step(model, optimizer)
        model.load_state_dict({name: value.clone() for name, value in model.state_dict().items()}, assign=True)
        with pytest.warns(SurgeryWarning, match="rule 'r': the model no longer holds the 'head"):
            step(model, model.configure_optimizers())


@pytest.mark.parametrize("is_given", [False, True])
def test_a_second_phase_in_which_no_step_ends(is_given):
    model = Net()
    first, second = (torch.optim.SGD(part.parameters(), 0.01) for part in (model.head, model.encoder))
    rules = one_rule(kind="scale", output="act", factor=0, until_step=10)
    with attach(model, rules, optimizer=[second, first] if is_given else first):
        step(model, first)
        for _ in range(49):
            step(model, second)
        with pytest.warns(SurgeryWarning, match="rule 'r'.*has stood at 1 for 50 steps of another optimizer"):
            step(model, second)
