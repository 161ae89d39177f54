"""Rules on parameters see the private gradient: clipped for each sample, summed and noised."""

import pytest
import torch
from opacus import PrivacyEngine
from opacus.utils.batch_memory_manager import BatchMemoryManager

from gradsurgery import RuleError, attach
from tests.stacks import kit
from tests.stacks.kit import EVERY_CASE, compare, compare_fit, mse, sgd
from tests.support.fits import Net, batches

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG turned off", "ignore:Full backward hook is firing")


def private(model, optimizer, **options):
    return PrivacyEngine().make_private(
        module=model,
        optimizer=optimizer,
        data_loader=batches(),
        noise_multiplier=0.5,
        max_grad_norm=1.0,
        poisson_sampling=False,
        noise_generator=torch.Generator().manual_seed(5),
        **options,
    )


def loop_with(attached="after", physical=8):
    def loop(side):
        model = Net()
        inner = sgd(side.groups(model))
        if attached == "before":
            side.start(model, inner)
        wrapped, optimizer, data = private(model, inner)
        if attached == "after":
            side.start(model, optimizer, inner)
        with BatchMemoryManager(data_loader=data, max_physical_batch_size=physical, optimizer=optimizer) as parts:
            for at, batch in enumerate(parts, 1):
                optimizer.zero_grad()
                mse(wrapped, batch).backward()
                optimizer.step()
                if at * physical % 8 == 0:
                    side.stepped()

    return loop


ORDERS = pytest.mark.parametrize("attached", ["before", "after"])


@EVERY_CASE
@ORDERS
@pytest.mark.parametrize("physical", [8, 4], ids=["whole", "virtual"])
def test_make_private(case, attached, physical):
    compare(loop_with(attached, physical), case)


class Private(Net):
    def __init__(self, physical=8):
        super().__init__()
        self.physical = physical

    def configure_optimizers(self):
        _, optimizer, _ = private(self, sgd(self.parameters()))
        return optimizer

    def on_train_batch_start(self, batch, index):
        """What BatchMemoryManager's sampler does."""
        self.trainer.optimizers[0].signal_skip_step((index + 1) * self.physical % 8 != 0)


# Lightning counts virtual steps too, so there `from_step` is not the loop's.
@pytest.mark.parametrize(
    ("case", "physical"), [(case, size) for case in kit.RULES for size in (8, 4) if (case, size) != ("freeze_later", 4)]
)
def test_under_lightning(case, physical):
    compare_fit(Private(physical), loop_with(physical=physical), case, data=batches(batch_size=physical))


def test_rules_attached_to_the_wrapper_are_told_its_names():
    model = Net()
    wrapped, optimizer, _ = private(model, sgd(model.parameters()))
    with pytest.raises(RuleError, match=r"_module\.encoder"):
        attach(wrapped, kit.config("freeze"), optimizer=optimizer)


@ORDERS
def test_a_rule_on_the_output_of_a_layer_with_parameters_is_refused(attached, monkeypatch):
    """Opacus makes a layer's gradient from what its backward hook sees."""
    monkeypatch.setitem(kit.RULES, "layer", {"kind": "scale", "output": "encoder", "factor": 0.25})
    monkeypatch.setitem(kit.ON_ACTIVATIONS, "layer", ("act", lambda grad: grad * 0.25))
    with pytest.raises(RuleError, match=r"per-sample gradients.*`input` of the next module"):
        compare(loop_with(attached), "layer")


@ORDERS
def test_a_rule_on_the_input_of_a_layer_with_parameters(attached, monkeypatch):
    monkeypatch.setitem(kit.RULES, "scale_output", {"kind": "scale", "input": "head", "factor": 0.25})
    compare(loop_with(attached), "scale_output")
