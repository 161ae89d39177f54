import pytest
import tensordict
import torch

from tests.attach import test_objects as objects
from tests.attach.test_objects import Calling, grads, leaves, scaling

test_input = objects.test_an_input_rule_acts_and_the_caller_keeps_its_own
test_output = objects.test_an_output_rule_acts_on_the_returned_object_only
test_writes = objects.test_what_the_module_writes_reaches_the_caller
test_two_rules = objects.test_two_rules_that_name_one_tensor_differently_both_act_and_its_twin_is_apart


@tensordict.tensorclass
class Fields:
    x: torch.Tensor
    y: torch.Tensor


@pytest.fixture
def make():
    return lambda **fields: Fields(**fields, batch_size=[2])


@pytest.mark.parametrize("form", ["locked", "open", "lazy"])
def test_a_tensordict(form):
    x, y = leaves()
    fields = tensordict.TensorDict({"x": x, "inner": {"y": y}, "notes": {}}, [2])
    if form == "lazy":
        fields = tensordict.lazy_stack(list(fields.unbind(0)))

    def run(fields):
        if form == "open":
            fields["notes", "z"] = fields["x"] * 1
        return (fields * 2)["x"] + fields["inner", "y"]

    if form == "locked":
        fields.lock_() * 2
    module = Calling(run)
    with scaling(module, input="."):
        (module(fields) + fields["x"]).sum().backward()
    assert grads(x, y) == [11, 5]
    assert form != "open" or "z" in fields["notes"]
