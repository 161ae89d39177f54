import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData

from tests.attach import test_objects as objects
from tests.attach.test_objects import Calling, leaves, scaling

test_input = objects.test_an_input_rule_acts_and_the_caller_keeps_its_own
test_output = objects.test_an_output_rule_acts_on_the_returned_object_only
test_writes = objects.test_what_the_module_writes_reaches_the_caller
test_two_rules = objects.test_two_rules_that_name_one_tensor_differently_both_act_and_its_twin_is_apart


def batch(**fields):
    return Batch.from_data_list([Data(x=torch.ones(2))]).update(fields)


@pytest.fixture(params=[Data, batch])
def make(request):
    return request.param


def test_forward_factor():
    objects.test_values_change_only_on_request_and_the_suggested_pick_works(Data)


def test_a_heterogeneous_graph():
    graph, (x, y, weight) = HeteroData(), leaves(3)
    graph["paper"].x, graph["author"].x, graph["author", "of", "paper"].weight = x, y, weight
    module = Calling(lambda graph: sum(graph.x_dict.values()) + graph["of"].weight + graph.num_nodes)
    for pick, expected in [
        (None, [5, 5, 5]),
        ("graph.paper.x", [5, 1, 1]),
        ("graph.x_dict", [5, 5, 1]),
        ("graph.author__of__paper.weight", [1, 1, 5]),
    ]:
        with scaling(module, input=".", pick=pick):
            assert [grad[0] for grad in torch.autograd.grad(module(graph).sum(), [x, y, weight])] == expected
