"""Values that are not one dense tensor with one user."""

import pytest
import torch
from torch import nn

from gradsurgery import RuleError, SurgeryWarning, attach
from tests.support.checks import assert_identical, assert_same, differ, one_rule
from tests.support.zoo import Calling

VALUES = torch.linspace(-2, 2, 20).view(5, 4)
WEIGHTS = torch.linspace(-1, 3, 20).view(5, 4)
RULES = {
    "scale": {"kind": "scale", "input": "0", "factor": 3},
    "forward_factor": {"kind": "scale", "output": "0", "forward_factor": 3, "factor": 0},
    "slice": {"kind": "scale", "output": "0", "factor": 3, "slice": {"dim": -1, "stop": 2}},
    "transfer": {"kind": "transfer", "module": "0"},
    "through": {"kind": "transfer", "module": "0", "through": "fast_sigmoid"},
    "pair": {"kind": "transfer", "source": {"input": "0"}, "target": "0", "through": "clip"},
    "norm": {"kind": "clip", "output": "0", "norm": 0.1},
    "value": {"kind": "clip", "input": "0", "value": 0.1},
    "normalize": {"kind": "transform", "output": "0", "with": "normalize"},
    "noise": {"kind": "transform", "output": "0", "with": "noise", "args": {"std": 1}},
    "grokfast": {"kind": "transform", "output": "0", "with": "grokfast"},
    "combine": {"kind": "combine", "output": "0", "heads": ["1", "2"], "with": "balance"},
}


def run(rules, *, jagged):
    """Gradients and logs of two steps. A jagged batch is two sequences of rows, so its oracle is those rows."""
    model, found = nn.ModuleList([nn.Tanh(), Calling(lambda h: h * 2), Calling(torch.sin)]), []
    values = nn.Parameter(VALUES.clone())
    optimizer = torch.optim.SGD([values], 0)
    with attach(model, rules | {"log": {"every_n_steps": 1, "activations": "*"}}, optimizer=optimizer) as surgery:
        for _ in range(2):
            h = model[0](torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 5])) if jagged else values)
            y = model[1](h) + model[2](h)
            optimizer.zero_grad(), ((y.values() if jagged else y) * WEIGHTS).sum().backward(), optimizer.step()
            found.append((values.grad, surgery.metrics))
    return found


@pytest.mark.parametrize("keys", RULES.values(), ids=RULES)
def test_a_jagged_batch_is_treated_as_its_rows(keys):
    found = run(one_rule(**keys), jagged=True)
    assert_same(found, run(one_rule(**keys), jagged=False), rtol=1e-5, atol=1e-6)
    assert differ({0: found[0][0]}, {0: run({}, jagged=True)[0][0]})


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("module", [nn.Identity(), nn.Dropout(0.0), nn.Flatten()], ids=str)
def test_the_norm_at_a_module_that_returns_its_input_leaves_out_the_inputs_other_users(module, compiled):
    model, x = nn.ModuleDict({"same": module}), nn.Parameter(VALUES.clone())
    optimizer = torch.optim.SGD([x], 0)

    def loss(x):
        h = x * 1
        return (100 * h).sum() + (model.same(h) * WEIGHTS).sum()

    with attach(model, {"log": {"every_n_steps": 1, "activations": "same"}}, optimizer=optimizer) as surgery:
        (torch.compile(loss, backend="aot_eager") if compiled else loss)(x).backward()
        optimizer.step()
    assert surgery.metrics["activation_grad_norm/same"] == pytest.approx(float(WEIGHTS.norm()))
    assert_identical(x.grad, 100 + WEIGHTS)


def test_a_critic_that_also_sees_real_and_detached_data_and_at_first_nothing_else():
    model = nn.ModuleDict({"maker": nn.Identity(), "critic": nn.Linear(1, 1), "judge": Calling(lambda h: 4 * h)})
    nn.init.constant_(model.critic.weight, 2)
    with attach(model, one_rule(kind="combine", output="maker", heads=["critic", "judge"], with_="mean")):
        for is_warm, expected in [(False, 2), (True, 3)]:
            x, real = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
            fake = model.maker(x)
            (model.critic(fake.detach()) - model.critic(real * 1)).backward()
            (model.judge(fake) + (model.critic(fake) - model.critic(real) if is_warm else 0)).backward()
            assert (x.grad, real.grad) == (expected, -4 if is_warm else -2)


def test_a_critic_that_also_sees_a_mix_of_the_shared_tensor():
    model = nn.ModuleDict(
        {"maker": nn.Identity(), "critic": Calling(lambda h: 2 * h), "judge": Calling(lambda h: 4 * h)}
    )
    x = torch.ones(1, requires_grad=True)
    with attach(model, one_rule(kind="combine", output="maker", heads=["critic", "judge"], with_="mean")):
        fake = model.maker(x)
        (model.critic((fake + 1) / 2) + model.critic(fake) + model.judge(fake)).backward()
    assert x.grad == 1 + 3


def test_a_pass_that_asks_for_a_logged_output_which_is_also_an_input():
    model, x = nn.ModuleDict({"same": nn.Identity()}), nn.Parameter(torch.ones(1))

    def slope(other_user):
        y = model.same(h := x * 1)
        return torch.autograd.grad(2 * y + other_user(h), y)[0]

    with attach(model, {"log": {"every_n_steps": 1, "activations": "same"}}, optimizer=torch.optim.SGD([x])):
        assert slope(lambda h: 0) == 2
        with pytest.warns(SurgeryWarning, match="'same' returns its input"):
            slope(lambda h: h)
        assert slope(lambda h: h) == 3


@pytest.mark.parametrize("keys", [RULES["noise"], RULES["value"]], ids=["noise", "value"])
def test_what_cannot_act_on_a_sparse_activation_says_so(keys):
    model, x = nn.Sequential(Calling(lambda x: x * 2)), torch.eye(2).to_sparse_csr().requires_grad_()
    with pytest.raises(RuleError, match="sparse gradient"), attach(model, one_rule(**keys)):
        model(x).backward(x.detach())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_older_nested_layout_is_logged():
    model, x = nn.Sequential(nn.ReLU()), nn.Parameter(torch.ones(4, 4))
    optimizer = torch.optim.SGD([x])
    with attach(model, {"log": {"every_n_steps": 1, "activations": "0"}}, optimizer=optimizer) as surgery:
        torch.cat(model(torch.nested.as_nested_tensor([x[:1], x[1:]])).unbind()).sum().backward()
        optimizer.step()
    assert surgery.metrics["activation_grad_norm/0"] == 4
