"""An `op` that is called outside the method that its rule watches."""

import warnings

import pytest

from gradsurgery import GradSurgery, SurgeryWarning
from tests.support.by_hand import scaled
from tests.support.checks import assert_same, one_rule
from tests.support.fits import Net, fit, weights


class Absolute(Net):
    def __init__(self, factor=1):
        super().__init__()
        self.factor = factor

    def training_step(self, batch, index):
        return scaled((self(batch[0]) - batch[1]).abs(), self.factor).mean()


def surgery(**keys):
    return GradSurgery(one_rule(kind="scale", op="abs", factor=3, **{"output": "."} | keys))


def test_the_warning_names_training_step_and_that_fix_works():
    with pytest.warns(SurgeryWarning, match="never acted.*set `method: training_step`"):
        fit(Absolute(), surgery())
    model, by_hand = Absolute(), Absolute(factor=3)
    with warnings.catch_warnings():
        warnings.simplefilter("error", SurgeryWarning)
        fit(model, surgery(method="training_step"))
    fit(by_hand)
    assert_same(weights(model), weights(by_hand))


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"output": "head"}, r"gradients on\. An op inside"), ({"output": "act"}, r"another method \('distance'\)")],
)
def test_other_methods_are_named_where_there_are_some(keys, message):
    model = Absolute()
    model.act = type("Act", (type(model.act),), {"distance": lambda self, x: x.abs(), "__module__": __name__})()
    with pytest.warns(SurgeryWarning, match=message):
        fit(model, surgery(**keys))
