"""What commit 2831f19 stored must open whole and train alike. `fixtures/run_v1` must never be written again.

That run took 8 steps with an edit at step 3, and was then resumed with twice the length.
"""

import pytest
import torch

from gradsurgery import GradSurgery
from tests.lightning.kit import ALLOWED, Resumable
from tests.support.checks import assert_same, differ
from tests.support.fits import fit, weights
from tests.support.rule_files import FIXTURES

RUN = FIXTURES / "run_v1"


def trained(callback, **options):
    model = Resumable()
    fit(model, callback, max_epochs=2, limit_val_batches=0, **options)
    return weights(model)


@pytest.fixture
def recorded():
    return torch.load(RUN / "weights_at_step_16.pt", weights_only=True)


def test_its_checkpoint_resumes_to_the_same_weights(recorded):
    callback = GradSurgery(RUN / "rules.yaml", allow_imports=ALLOWED)
    assert_same(trained(callback, ckpt_path=RUN / "step_8.ckpt"), recorded)


def test_those_weights_depend_on_the_states_in_the_checkpoint(recorded):
    checkpoint = torch.load(RUN / "step_8.ckpt", weights_only=True)
    checkpoint["callbacks"]["GradSurgery"]["states"] = {}
    torch.save(checkpoint, "stateless.ckpt")
    callback = GradSurgery(RUN / "rules.yaml", allow_imports=ALLOWED)
    assert differ(trained(callback, ckpt_path="stateless.ckpt"), recorded)


def test_its_history_replays_to_the_same_weights(recorded):
    assert_same(trained(GradSurgery.replay(RUN / "history.yaml", allow_imports=ALLOWED)), recorded)
