"""A site's later calls take a shorter way than its first. They must give the same, and refuse the same."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from gradsurgery import RuleError, attach
from tests.support import by_hand
from tests.support.checks import assert_identical, one_rule
from tests.support.loops import LOGGED
from tests.support.saving import Program
from tests.support.zoo import Calling

TRANSFER = one_rule(kind="transfer", module="0")
RULES = {
    "input": one_rule(kind="scale", input="0", factor=0.3),
    "output": one_rule(kind="scale", output="0", factor=0.3),
    "transfer": TRANSFER,
}


def leaf(dtype=torch.float32):
    return torch.linspace(-2, 2, 6, dtype=dtype).view(2, 3).requires_grad_()


def settled(function, rules, **options):
    """A model around `function` whose rule has acted once."""
    model = nn.Sequential(Calling(torch.sin))
    surgery = attach(model, rules, **options)
    model(leaf()).sum().backward()
    model[0].function = function
    return model, surgery


def edited(how, function, x):
    if how == "input":
        return function(by_hand.scaled(x, 0.3))
    return by_hand.scaled(function(x), 0.3) if how == "output" else by_hand.transferred(x, function(x))


def two_derivatives(run, x):
    y = run(x)
    (first,) = torch.autograd.grad(y.pow(3).sum(), x, create_graph=True)
    return y.detach(), first.detach(), torch.autograd.grad(first.sum(), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("function", [torch.sin, torch.tanh, lambda x: x.t().sin().contiguous().t()])
@pytest.mark.parametrize("how", RULES)
def test_later_calls_equal_the_model_edited_by_hand(how, function, dtype):
    model, _ = settled(function, RULES[how])
    expected = two_derivatives(lambda x: edited(how, function, x), leaf(dtype))
    assert_identical(two_derivatives(model, leaf(dtype)), expected)


@pytest.mark.parametrize("side", ["input", "output"])
def test_a_schedule_that_reaches_zero_discards_an_infinite_gradient(side):
    optimizer = torch.optim.SGD([leaf()])
    rules = one_rule(kind="scale", passes="all", factor={"from": 1, "to": 0, "over": 2}, **{side: "0"})
    model, _ = settled(torch.clone, rules, optimizer=optimizer)
    found = []
    for size in (4.0, 4.0, torch.inf):
        x = leaf()
        found.append(torch.autograd.grad(model(x), x, torch.full_like(x, size))[0].unique().item())
        optimizer.step()
    assert found == [4, 2, 0]


@pytest.mark.parametrize("how", RULES)
def test_a_logged_step_among_unlogged_ones_has_its_norms(how):
    optimizer = torch.optim.SGD([leaf()])
    model, surgery = settled(torch.clone, RULES[how] | {"log": {"every_n_steps": 3}}, optimizer=optimizer)
    for _ in range(3):
        model(leaf()).sum().backward()
        optimizer.step()
    assert surgery.metrics["rules/r/before"] == pytest.approx(6**0.5)
    assert surgery.metrics["rules/r/after"] == pytest.approx(6**0.5 * (1 if how == "transfer" else 0.3))


@pytest.mark.parametrize("how", RULES)
def test_attributes_on_a_tensor_pass(how):
    def marking(x):
        y = x.sin()
        y.mark = x.mark + 1
        return y

    model, _ = settled(marking, RULES[how])
    x = leaf() * 1
    x.mark = 1
    assert model(x).mark == 2


@pytest.mark.parametrize("how", RULES)
def test_forward_mode_is_still_refused(how):
    model, _ = settled(torch.sin, RULES[how])
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        model(forward_ad.make_dual(leaf(), torch.ones(2, 3)))


def test_a_transfer_needs_one_node_and_leaves_its_input_alone():
    model, _ = settled(torch.round, TRANSFER)
    x = leaf()
    h = x * 1
    y = model(h)
    assert y.grad_fn.next_functions[0][0] is h.grad_fn
    y.mul_(3)
    assert_identical((y.detach(), h.detach()), (x.detach().round() * 3, x.detach()))
    assert_identical(torch.autograd.grad((y + h).sum(), x)[0], torch.full_like(x, 4))


def test_a_transfer_that_is_logged_on_each_step_gives_the_same():
    model, _ = settled(
        torch.round, one_rule(kind="transfer", module="0", passes="all") | LOGGED, optimizer=torch.optim.SGD([leaf()])
    )
    expected = two_derivatives(lambda x: by_hand.transferred(x, x.round()), leaf())
    assert_identical(two_derivatives(model, leaf()), expected)


@pytest.mark.parametrize("keep", [lambda y: y, lambda y: y.detach(), lambda y: y[0]], ids=["itself", "alias", "view"])
@pytest.mark.parametrize("how", ["output", "transfer"])
def test_an_output_that_another_op_saved_is_still_protected_from_in_place_ops(how, keep):
    weight, side = leaf(), []

    def saving(x):
        y = x + 1
        side.append((weight * keep(y)).sum())
        return y

    model, _ = settled(saving, RULES[how])
    model(leaf()).mul_(2)
    with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
        side[0].backward()


@pytest.mark.parametrize("how", ["output", "transfer"])
def test_a_stale_read_outside_the_model_is_still_refused(how):
    kept = []
    model, _ = settled(lambda x: kept.append(x + 1) or kept[0], RULES[how])
    y = model(leaf()).mul_(2)
    with pytest.raises(RuleError, match="changed in place"):
        (y + kept[0]).sum().backward()


def test_a_target_from_inference_mode_gets_its_gradient_in_first_and_later_calls():
    model, x = nn.Sequential(Calling(torch.inference_mode()(torch.round))), leaf()
    with attach(model, TRANSFER):
        for _ in range(2):
            assert torch.autograd.grad((model(x).neg() + 3 * x).sum(), x)[0].unique().item() == 2


@pytest.mark.filterwarnings("ignore:.*adds memory")
@pytest.mark.parametrize("how", RULES)
def test_replace_saved_tells_weights_from_activations_alike_in_first_and_later_calls(how):
    edit = Calling(torch.round if how == "transfer" else lambda weight: weight)
    model = Program(lambda self, x: x @ getattr(self, "0")(self.weight[:]), weight=torch.randn(3, 3) * 3, **{"0": edit})
    zeroing = {"kind": "replace_saved", "module": ".", "with": torch.zeros_like}
    found = []
    with attach(model, {"rules": RULES[how]["rules"] | {"zeroing": zeroing}}):
        for _ in range(2):
            x = leaf()
            model(x).sum().backward()
            found.append(x.grad)
    exact = model.weight.detach().sum(1).expand(2, 3)
    torch.testing.assert_close(found, [exact * (how != "transfer")] * 2)


WATCHED = {"log": {"every_n_steps": 1, "activations": "0"}}


@pytest.mark.parametrize("log", [{}, WATCHED], ids=["unlogged", "logged"])
@pytest.mark.parametrize("how", RULES)
def test_two_parameters_do_not_come_to_share_a_gradient(how, log):
    model, _ = settled(lambda x: x + 1, RULES[how] | log, optimizer=torch.optim.SGD([leaf()]))
    one, other = leaf(), leaf()
    for _ in range(2):
        ((model(one + 0.5) + model(other + 0.5)) * 2).sum().backward()
    expected = torch.full_like(one, 4 if how == "transfer" else 1.2)
    torch.testing.assert_close([one.grad, other.grad], [expected, expected])


@pytest.mark.parametrize("log", [{}, WATCHED], ids=["unlogged", "logged"])
@pytest.mark.parametrize("how", RULES)
def test_a_sparse_gradient_passes(how, log):
    model, _ = settled(lambda x: x + 1, RULES[how] | log, optimizer=torch.optim.SGD([leaf()]))
    table = leaf()
    nn.functional.embedding(torch.tensor([1]), model(table), sparse=True).sum().backward()
    assert table.grad.to_dense()[:, 0].tolist() == pytest.approx([0, 1 if how == "transfer" else 0.3])


@pytest.mark.parametrize("how", RULES)
def test_a_selective_checkpoint_may_be_recomputed_the_short_way(how):
    def run(site):
        x, contexts = leaf(), lambda: create_selective_checkpoint_contexts([torch.ops.aten.mul.Tensor])
        y = x
        for _ in range(2):
            y = checkpoint(lambda h: site(h * h).sin(), y, use_reentrant=False, context_fn=contexts)
        return torch.autograd.grad(y.sum(), x)

    model = nn.Sequential(Calling(torch.tanh))
    with attach(model, RULES[how]):
        assert_identical(run(model), run(lambda x: edited(how, torch.tanh, x)))
