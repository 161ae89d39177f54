"""Evaluation outside a fit goes by the last trained step or the checkpoint's."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from gradsurgery import GradSurgery, RuleError, SurgeryWarning
from tests.lightning.kit import Saves, TwoOptimizers, quick_watch, save
from tests.support.checks import one_rule
from tests.support.fits import Net, batches, fit, trainer_with


class Probe(Net):
    def predict_step(self, batch, index):
        return round(float((self(batch[0]) / self.head.forward(self.act(self.encoder(batch[0])))).mean()), 3)


def by_step(start=(0, 3, 4, 7), end=(3, 4, 7, 8)):
    """The forward factor tells the step: 2 before step 3, 3 at it, 4 up to step 6, and 5 at step 7."""
    rules = {
        f"r{factor}": {"kind": "scale", "output": "head", "forward_factor": factor, "from_step": a, "until_step": b}
        for factor, (a, b) in enumerate(zip(start, end, strict=True), 2)
    }
    return {"rules": rules}


def factor_in(trainer, model, **options):
    return trainer.predict(model, batches(8), **options)[0]


def trained(*callbacks, weights_only=False, **options):
    model = Probe(lr=0.001)
    saver = ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=4, save_weights_only=weights_only)
    return fit(model, *callbacks, saver, enable_checkpointing=True, **options), model


IN_PERCENT = by_step(("0%", "37.5%", "50%", "87.5%"), ("37.5%", "50%", "87.5%", "100%"))


@pytest.mark.parametrize("rules", [by_step(), IN_PERCENT], ids=["steps", "percent"])
def test_step_0_then_the_last_trained_step_then_the_checkpoints(rules):
    callback = GradSurgery(rules)
    assert factor_in(trainer_with(callback), Probe()) == 2
    trainer, model = trained(callback)
    assert factor_in(trainer, model) == 5
    assert factor_in(trainer_with(callback), model) == 5
    assert factor_in(trainer, model, ckpt_path="step=4.ckpt") == 3
    assert factor_in(trainer, model) == 3, "the model still has the checkpoint's weights"
    assert factor_in(trainer_with(GradSurgery(rules)), Probe(), ckpt_path="step=4.ckpt") == 3


def test_after_resuming_a_run_that_had_ended():
    trained(GradSurgery(by_step()))
    trainer, model = trained(GradSurgery(by_step()), ckpt_path="step=8.ckpt", max_steps=8)
    assert factor_in(trainer, model) == 5


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_without_our_state(weights_only):
    trained(weights_only=weights_only)
    assert factor_in(trainer_with(GradSurgery(by_step())), Probe(), ckpt_path="step=4.ckpt") == 3
    with pytest.raises(RuleError, match=r"length of the run is unknown\. Set the Trainer's `max_steps`"):
        factor_in(trainer_with(GradSurgery(IN_PERCENT)), Probe(), ckpt_path="step=4.ckpt")
    assert factor_in(trainer_with(GradSurgery(IN_PERCENT), max_steps=8), Probe(), ckpt_path="step=4.ckpt") == 3


class ManualProbe(TwoOptimizers, Probe):
    pass


def test_a_checkpoint_without_our_state_from_two_optimizers():
    trainer = fit(ManualProbe(), limit_train_batches=4)
    trainer.save_checkpoint("last.ckpt", weights_only=True)
    assert trainer.global_step == 8
    assert factor_in(trainer_with(GradSurgery(by_step())), ManualProbe(), ckpt_path="last.ckpt") == 3


def test_the_rules_are_those_that_were_trained_with_whatever_the_file_holds_now():
    def times(factor):
        return one_rule(kind="scale", output="head", forward_factor=factor)

    with quick_watch():
        trainer, model = trained(GradSurgery(save(times(2)), watch=True), Saves({5: times(3)}))
    save(times(9))
    assert factor_in(trainer, model) == 3
    assert factor_in(trainer, model, ckpt_path="step=4.ckpt") == 2
    replay = GradSurgery.replay("gradsurgery/history.yaml")
    assert factor_in(trainer_with(replay), Probe(), ckpt_path="step=8.ckpt") == 3
    with pytest.warns(SurgeryWarning, match="trained with other rules that change forward values.*changed 'r'"):
        assert factor_in(trainer_with(GradSurgery("rules.yaml")), Probe(), ckpt_path="step=8.ckpt") == 9


def test_rules_that_change_no_values_may_differ_from_the_checkpoints():
    trained(GradSurgery(one_rule(kind="scale", input="head", factor=2)))
    assert factor_in(trainer_with(GradSurgery()), Probe(), ckpt_path="step=8.ckpt") == 1


def test_newer_state_is_refused():
    trained(GradSurgery())
    checkpoint = torch.load("step=4.ckpt", weights_only=True)
    checkpoint["callbacks"]["GradSurgery"]["version"] = 2
    torch.save(checkpoint, "newer.ckpt")
    model = Probe()
    with pytest.raises(RuleError, match="Upgrade gradsurgery"):
        factor_in(trainer_with(GradSurgery()), model, ckpt_path="newer.ckpt")
    assert "on_load_checkpoint" not in vars(model)
