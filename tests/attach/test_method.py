"""The narrowing `method`: a method or callable attribute stands in for the module's call."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradsurgery import RuleError, SurgeryWarning, attach, custom_gradient
from tests.support.by_hand import edited, scaled, transferred
from tests.support.checks import assert_identical, assert_same, backward, differ, one_rule, traces

X = torch.randn(6, 3, 4, generator=torch.Generator().manual_seed(0))


class Recurrent(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(1)
        self.read, self.cell, self.squash, self.reentrant = nn.Linear(4, 4), nn.Linear(4, 4), torch.tanh, reentrant

    def step(self, x, state):
        state = self.squash(self.cell(state) + x)
        return state.sin(), state, len(x)

    @staticmethod
    def finish(outputs):
        return outputs.tanh()

    @property
    def lookup(self):
        raise AssertionError("a property was read")

    def forward(self, steps):
        state, outputs = torch.zeros(3, 4), []
        for x in self.read(steps):
            if self.reentrant is None:
                output, state, _ = self.step(x, state=state)
            else:
                output, state, _ = checkpoint(self.step, x, state, use_reentrant=self.reentrant)
            outputs.append(output)
        return self.finish(torch.stack(outputs))


def check(rules, by_hand, model=None):
    model = model or Recurrent()
    before, plain = traces(model), backward(model, X)
    with attach(model, rules):
        actual = backward(model, X)
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert_identical(backward(other, X), plain)
    assert traces(model) == before
    assert_identical(backward(model, X), plain)
    assert_same(actual, backward(by_hand, X))
    assert differ(actual[1], plain[1])


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_one_element_of_a_tuple_in_every_call(reentrant):
    class ByHand(Recurrent):
        def step(self, x, state):
            output, state, count = super().step(x, state)
            return output, scaled(state, 0.5), count

    check(one_rule(kind="scale", output=".", method="step", pick=1, factor=0.5), ByHand(), Recurrent(reentrant))


@pytest.mark.parametrize("pick", ["state", 1, -1])
def test_an_argument_however_it_is_passed(pick):
    class ByHand(Recurrent):
        def step(self, x, state):
            return super().step(x, scaled(state, 0))

    check(one_rule(kind="scale", input=".", method="step", pick=pick, factor=0), ByHand())


def test_an_op_only_within_the_method():
    by_hand = Recurrent()
    by_hand.squash = lambda x: scaled(x.tanh(), 2)
    check(one_rule(kind="scale", output=".", method="step", op="tanh", factor=2), by_hand)


@custom_gradient
def sign(x):
    return x.sign(), None


@sign.backward
def sign_backward(saved, grad):
    return grad


@pytest.mark.filterwarnings("ignore:.*it adds memory:gradsurgery.SurgeryWarning")  # Others save the result too.
@pytest.mark.parametrize("method", ["squash", "finish"])
@pytest.mark.parametrize(
    ("keys", "edit"),
    [
        ({"kind": "function", "module": ".", "with_": sign}, lambda x: transferred(x, x.sign())),
        ({"kind": "transfer", "module": "."}, lambda x: transferred(x, x.tanh())),
        ({"kind": "clip", "output": ".", "value": 0.1}, lambda x: edited(x.tanh(), lambda g: g.clamp(-0.1, 0.1))),
        ({"kind": "transform", "input": ".", "with_": "normalize"}, lambda x: edited(x, lambda g: g / g.norm()).tanh()),
        (
            {"kind": "replace_saved", "module": ".", "with_": lambda saved: saved / 2},
            lambda x: transferred(x * (1 - (x.tanh().detach() / 2) ** 2), x.tanh()),
        ),
    ],
)
def test_every_kind_on_an_attribute_and_a_static_method(method, keys, edit):
    by_hand = Recurrent()
    setattr(by_hand, method, edit)
    check(one_rule(method=method, **keys), by_hand)


def test_a_transfer_between_two_methods():
    class ByHand(Recurrent):
        def step(self, x, state):
            excess = self.cell(state) + x
            return transferred(excess, excess.tanh().sin()), excess.tanh(), len(x)

    source, target = {"input": ".", "method": "squash"}, {"output": ".", "method": "step", "pick": 0}
    check(one_rule(kind="transfer", source=source, target=target), ByHand())


@pytest.mark.parametrize("narrowing", [{"method": "finish"}, {"op": "tanh"}])
def test_combine_on_the_output_of_a_method_or_op(narrowing):
    class TwoHeads(nn.Module):
        finish = staticmethod(torch.tanh)

        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(4, 1), nn.Linear(4, 1)

        def forward(self, x):
            shared = self.finish(x)
            return self.left(shared) + self.right(shared)

    model, x = TwoHeads(), X.clone().requires_grad_()
    rules = one_rule(kind="combine", output=".", heads=["left", "right"], with_=lambda rows: rows[0], **narrowing)
    with attach(model, rules):
        actual = torch.autograd.grad(model(x).sum(), x)
    assert_same(actual, torch.autograd.grad(model.left(x.tanh()).sum(), x))


@pytest.mark.parametrize(("narrowing", "direct"), [({}, 1), ({"method": "forward"}, 3)])
def test_only_method_forward_catches_direct_calls(narrowing, direct):
    model, x = nn.Identity(), torch.ones((), requires_grad=True)
    with attach(model, one_rule(kind="scale", output=".", factor=3, **narrowing)):
        assert [torch.autograd.grad(call(x), x)[0] for call in (model, model.forward)] == [3, direct]


def test_a_method_that_is_never_called_draws_a_warning():
    model = Recurrent()
    model.unused = torch.sin
    rules = one_rule(kind="scale", output=".", method="unused", factor=2)
    with pytest.warns(SurgeryWarning, match="never acted"), attach(model, rules):
        backward(model, X)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"output": ".", "method": "stepp"}, "no method or callable attribute 'stepp'. Did you mean 'step'"),
        ({"output": ".", "method": "reentrant"}, "no method or callable attribute"),
        ({"output": ".", "method": "lookup"}, "no method or callable attribute"),
        ({"output": ".", "method": "cell"}, "is a module. Put it in the pattern"),
        ({"input": ".", "method": "step", "pick": "stat"}, "Did you mean 'state'"),
        ({"parameter": ".", "method": "step"}, "means nothing for 'parameter'"),
    ],
)
def test_mistakes(keys, message):
    with pytest.raises(RuleError, match=f"rule 'r'.*{message}"):
        attach(Recurrent(), one_rule(kind="scale", factor=2, **keys))
