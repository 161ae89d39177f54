import weakref
from collections import OrderedDict, UserDict, defaultdict
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from gradsurgery import RuleError, SurgeryWarning, attach
from tests.support import by_hand, zoo
from tests.support.checks import assert_identical, assert_same, backward, one_rule, traces
from tests.support.zoo import Calling


class Three(nn.Module):
    def forward(self, a, b=None, *, c=None):
        return a + b + c


def leaves(count, **options):
    return [torch.ones(2, requires_grad=True, **options) for _ in range(count)]


def grads(tensors):
    return [float(one.grad[0]) for one in tensors]


def scaling(module, **keys):
    return attach(module, one_rule(kind="scale", **{"factor": 5} | keys))


@pytest.mark.parametrize(
    ("pick", "expected"),
    [
        (0, [5, 1, 1]),
        ("a", [5, 1, 1]),
        (1, [1, 5, 1]),
        ("b", [1, 5, 1]),
        ("c", [1, 1, 5]),
        ("*", [5, 5, 5]),
        (["a", "c"], [5, 1, 5]),
    ],
)
@pytest.mark.parametrize("positional", [0, 1, 2])
def test_pick_finds_an_argument_however_it_was_passed(pick, expected, positional):
    module, tensors = Three(), leaves(3)
    with scaling(module, input=".", pick=pick):
        module(
            *tensors[:positional], **dict(reversed(list(zip("abc", tensors, strict=True))[positional:]))
        ).sum().backward()
    assert grads(tensors) == expected


@pytest.mark.parametrize(
    ("pick", "expected"),
    [
        ("pair.value", [5, 1, 1]),
        ("pair.1", [5, 1, 1]),
        ("more.-1.x", [1, 1, 5]),
        ("more.*.x", [1, 5, 5]),
        ("pair", [5, 1, 1]),
    ],
)
def test_pick_goes_into_outputs(pick, expected):
    module = Calling(lambda a, b, c: {"pair": zoo.Pair(torch.tensor(1), a * 1), "more": [{"x": b * 1}, {"x": c * 1}]})
    tensors = leaves(3)
    with scaling(module, output=".", pick=pick):
        output = module(*tensors)
    (output["pair"].value + output["more"][0]["x"] + output["more"][1]["x"]).sum().backward()
    assert grads(tensors) == expected


def model_output(x):
    from transformers.modeling_outputs import CausalLMOutput

    return CausalLMOutput(logits=x)


@pytest.mark.parametrize(
    ("make", "take"),
    [
        (lambda x: OrderedDict(a=x), lambda out: out["a"]),
        (lambda x: defaultdict(list, a=x), lambda out: out["a"]),
        (lambda x: UserDict(a=x), lambda out: out["a"]),
        (lambda x: SimpleNamespace(a=x), lambda out: out.a),
        (lambda x: x.view(2, 1).max(1), lambda out: out.values),
        (lambda x: pack_sequence([x]), lambda out: out.data),
        (model_output, lambda out: (out.logits + out[0] + out["logits"]) / 3),
    ],
)
def test_containers_keep_their_type(make, take):
    module, (x,) = Calling(lambda x: make(x * 1)), leaves(1)
    with scaling(module, output="."):
        output = module(x)
    take(output).sum().backward()
    assert type(output) is type(module(x))
    assert grads([x]) == [pytest.approx(5)]


def test_a_packed_sequence_through_an_lstm():
    lstm, x = nn.LSTM(2, 3), torch.randn(4, 2, requires_grad=True)
    (expected,) = torch.autograd.grad(lstm(pack_sequence([x]))[0].data.sum(), x)
    with scaling(lstm, input="."):
        output = lstm(pack_sequence([x]))[0]
    assert isinstance(output, PackedSequence)
    assert_same(torch.autograd.grad(output.data.sum(), x)[0], 5 * expected)


@pytest.mark.parametrize(
    ("pick", "message"),
    [
        ("logit", "lacks. Did you mean 'logits'"),
        ("count", "torch.int64 tensor, which has no gradient"),
        ("logits.0", "single tensor"),
    ],
)
def test_a_wrong_pick_stops_the_forward(pick, message):
    module = Calling(lambda x: {"logits": x * 1, "count": torch.tensor(1)})
    with (
        pytest.raises(RuleError, match=f"rule 'r', at the output of '.': .*{message}"),
        scaling(module, output=".", pick=pick),
    ):
        module(*leaves(1))


def test_an_object_that_hides_tensors_needs_a_pick():
    module, tensors = Calling(lambda a, b: torch.distributions.Normal(a * 1, b * 1)), leaves(2)
    with pytest.raises(RuleError, match=r"Normal holds tensors.*'loc', 'scale'"), scaling(module, output="."):
        module(*tensors)
    with scaling(module, output=".", pick="loc"):
        normal = module(*tensors)
    (normal.mean + normal.stddev).sum().backward()
    assert grads(tensors) == [5, 1]


def test_what_a_module_writes_into_its_arguments_reaches_the_caller():
    def extend(features, state):
        features.append(features[0] * 1)
        state["y"] = state.pop("x") * 1

    module, (a, b) = Calling(extend), leaves(2)
    features, state = [a], {"x": b}
    with scaling(module, input="."):
        module(features, state=state)
    assert features[0] is a
    assert list(state) == ["y"]
    (features[1] + state["y"]).sum().backward()
    assert grads([a, b]) == [5, 5]


def test_forward_and_backward_factors_are_apart():
    module, (x,), constant = nn.Identity(), leaves(1), torch.ones(2)
    with scaling(module, input=".", forward_factor=3):
        y = module(x)
        assert module(constant).tolist() == [3, 3]
        with torch.inference_mode():
            assert module(torch.ones(1)).item() == 3
    y.sum().backward()
    assert (y.tolist(), grads([x]), constant.tolist()) == ([3, 3], [5], [1, 1])


def test_zero_gives_exact_zeros_and_a_small_factor_survives_half_precision():
    for factor, incoming, expected in [(0, torch.inf, 0), (1e-8, 60000, 6e-4)]:
        module, (x,) = nn.Identity(), leaves(1, dtype=torch.float16)
        with scaling(module, output=".", factor=factor):
            module(x).backward(torch.full_like(x, incoming))
        assert grads([x]) == [pytest.approx(expected, rel=1e-3)]


def test_rules_on_one_site_act_in_file_order():
    module, (x,) = nn.Identity(), leaves(1)
    optimizer = torch.optim.SGD([x], 0)
    rules = {
        name: {"kind": "scale", side: ".", "factor": factor}
        for name, side, factor in [("c", "input", 5), ("a", "output", 2), ("b", "output", 3)]
    }
    with attach(module, {"rules": rules, "log": {"every_n_steps": 1}}, optimizer=optimizer) as surgery:
        module(x)[0].backward()
        optimizer.step()
    assert [surgery.metrics[f"rules/{name}/{tag}"] for name in "abc" for tag in ("before", "after")] == [
        1,
        2,
        2,
        6,
        6,
        30,
    ]


@pytest.mark.parametrize("side", ["input", "output"])
def test_no_copy_is_made_and_nothing_is_held(side):
    module, seen = Calling(lambda x: seen.append(x.data_ptr()) or x), []
    h = torch.ones(1000, requires_grad=True) * 2
    memory = StorageWeakRef(h.untyped_storage())
    with scaling(module, **{side: "."}):
        y = module(h)
        assert seen == [h.data_ptr()] == [y.data_ptr()]
        loss = y.sum()
        del h, y
        assert memory.expired()
        loss.backward()


def test_a_graph_that_is_dropped_is_freed_at_once():
    model = zoo.build(zoo.PassThrough)
    with scaling(model, output="mid"):
        node = weakref.ref(model.mid(model.first(zoo.batch())).grad_fn)
        assert node() is None
        model(zoo.batch()).sum().backward()


def test_an_input_that_is_changed_in_place_and_read_again():
    class Rereading(zoo.InPlaceModule):
        def middle(self, h):
            return self.mid(h[:, 1:]).sum(1, keepdim=True) + h

    class ByHand(zoo.InPlaceModule):
        def middle(self, h):
            changed = nn.functional.elu(by_hand.scaled(h[:, 1:], 5))
            return changed.sum(1, keepdim=True) + torch.cat([h[:, :1], changed], 1)

    model = zoo.build(Rereading)
    with scaling(model, input="mid"):
        assert_same(backward(model, zoo.batch()), backward(zoo.build(ByHand), zoo.batch()))


class Aliasing(zoo.PassThrough):
    def middle(self, h):
        return self.mid(h).relu_() + h


def test_an_alias_that_is_changed_in_place_stops_the_forward():
    model = zoo.build(Aliasing)
    before = traces(model)
    with (
        pytest.raises(RuleError, match=r"rule 'r', at the output of 'mid'.*changed in place.*out-of-place"),
        scaling(model, output="mid"),
    ):
        model(zoo.batch())
    assert traces(model) == before


def test_an_alias_outside_the_models_forward_stops_the_backward():
    model = zoo.build(Aliasing)
    with scaling(model, output="mid"):
        losses = [model.middle(model.first(zoo.batch())).sum() for _ in range(2)]
        for loss in losses:
            with pytest.raises(RuleError, match="changed in place"):
                loss.backward()


def test_torchs_own_in_place_check_still_fires():
    module = nn.Sigmoid()
    with scaling(module, output="."):
        y = module(*leaves(1)).mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_double_backward():
    def penalty(model):
        x = zoo.batch().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model.first.weight)

    model, edited = zoo.build(zoo.Skip), zoo.build(zoo.Skip)
    edited.hand.enter = lambda x: by_hand.scaled(x, 5)
    with scaling(model, input="mid"):
        assert_same(penalty(model), penalty(edited))


def test_the_users_own_hook_counts_as_a_user_of_the_output():
    module, (x,), features = nn.Tanh(), leaves(1), []
    module.register_forward_hook(lambda module, args, output: features.append(output))
    with scaling(module, output=".", factor=0):
        module(x)
    features[0].sum().backward()
    assert grads([x]) == [0]


def test_attention_keeps_its_values_in_evaluation():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 5, 8)
    with torch.no_grad():
        plain = layer(x)
        with scaling(layer, input="self_attn"):
            assert_identical(layer(x), plain)


@pytest.mark.parametrize(
    ("optimizer", "factor", "warns"),
    [
        ("Adam", 0.1, True),
        ("AdamW", 3, True),
        ("RMSprop", 3, True),
        ("SGD", 0.1, False),
        ("Adam", -1, False),
        ("Adam", 0, False),
        ("Adam", {"from": 1, "to": 2, "over": 2}, False),
    ],
)
def test_a_factor_that_the_optimizer_cancels_draws_one_warning(optimizer, factor, warns, recwarn):
    model = nn.Linear(2, 2)
    stepper = getattr(torch.optim, optimizer)(model.parameters(), 0.1)
    with attach(model, one_rule(kind="scale", parameter=".", factor=factor), optimizer=stepper):
        for _ in range(2):
            backward(model, torch.ones(2))
            stepper.step()
    assert ["scale_update" in str(one.message) for one in recwarn if one.category is SurgeryWarning] == [True] * warns


class Stage(nn.Linear):
    def forward(self, state):
        state["x"] = super().forward(state["x"])
        return state


@pytest.mark.parametrize(
    "rule",
    [
        {"kind": "scale", "input": "0", "factor": 1},
        {"kind": "scale", "output": "0", "factor": 1},
        {"kind": "transfer", "source": {"input": "0"}, "target": "0"},
    ],
)
@pytest.mark.filterwarnings("ignore:.*cuts off")
def test_a_dict_that_is_passed_from_stage_to_stage_stays_one_dict(rule):
    model, (x,) = nn.Sequential(Stage(2, 2), Stage(2, 2)), leaves(1)
    expected, state = model({"x": x})["x"], {"x": x}
    with attach(model, one_rule(**rule)):
        assert model(state) is state
        state["x"].sum().backward()
    assert_identical(state["x"], expected)


def test_an_entry_that_a_module_leaves_in_its_dict_keeps_its_gradient():
    module, (x,) = Calling(lambda state: state.update(y=state["x"] * 1) or state), leaves(1)
    with scaling(module, input="."):
        state = module({"x": x})
    (state["y"] + state["x"]).sum().backward()
    assert grads([x]) == [6]


@pytest.mark.parametrize("side", ["input", "output"])
def test_attributes_of_a_tensor_pass_a_site(side):
    module, h = nn.Identity(), leaves(1)[0] * 1
    h.gain = 3
    with scaling(module, **{side: "."}):
        assert [module(h).gain for _ in range(2)] == [3, 3]


@pytest.mark.parametrize("side", ["input", "output"])
def test_a_container_that_only_passes_through_keeps_its_other_users(side):
    module, (x,) = nn.Identity(), leaves(1)
    state = {"x": x}
    with scaling(module, **{side: "."}):
        (module(state)["x"] + state["x"]).sum().backward()
    assert grads([x]) == [6]
