import gc

import pytest
from torch import nn

from gradsurgery import RuleError, attach, explain
from tests.support.checks import one_rule


@pytest.mark.parametrize("enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(enabled):
    rules = one_rule(kind="scale", output="0", factor=2)
    (gc.enable if enabled else gc.disable)()
    try:
        attach(nn.Sequential(nn.Tanh()), rules).remove()
        with pytest.raises(RuleError):
            explain("no model", rules)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
