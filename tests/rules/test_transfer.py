import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from gradsurgery import RuleError, SurgeryWarning, attach
from tests.support import by_hand
from tests.support.checks import assert_identical, assert_same, backward, one_rule, traces
from tests.support.zoo import Calling


class Quantiser(nn.Module):
    """Returns its codes, their positions, and a loss that trains the codebook."""

    def __init__(self):
        super().__init__()
        self.codebook = nn.Parameter(torch.randn(5, 4))

    def forward(self, x):
        positions = torch.cdist(x, self.codebook).argmin(1)
        codes = self.codebook[positions]
        return positions, codes, (codes - x.detach()).square().mean()


class Model(nn.Module):
    def __init__(self, mid, middle=lambda self, h: self.mid(h)):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.mid, self.last, self.middle = nn.Linear(4, 4), mid, nn.Linear(4, 2), middle

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


def transferring(model, **keys):
    return attach(model, one_rule(kind="transfer", **keys))


def straight_through(self, h):
    return by_hand.transferred(h, self.mid(h))


@pytest.mark.parametrize("function", [torch.round, lambda x: (x > 0).float(), lambda x: x.sign() * 1e30])
@pytest.mark.parametrize(
    "keys",
    [
        {"module": "mid"},
        {"source": "first", "target": "mid"},
        {"source": {"input": "mid"}, "target": {"output": "mid"}},
        {"source": {"module": "first"}, "target": {"input": "last"}},
    ],
)
def test_straight_through(function, keys):
    model = Model(Calling(function))
    with transferring(model, **keys):
        assert_identical(backward(model, X), backward(Model(Calling(function), straight_through), X))


def test_the_value_is_exact_even_for_an_infinite_source():
    module, x = Calling(torch.tanh), torch.tensor([torch.inf, 1e8, 0.1], requires_grad=True)
    with transferring(module, module="."):
        y = module(x)
    y.sum().backward()
    assert_identical((y, x.grad), (x.tanh(), torch.ones(3)))


def test_an_infinite_slope_on_the_skipped_path_does_not_reach_the_source():
    module, x = Calling(torch.sqrt), torch.zeros(2, requires_grad=True)
    with transferring(module, module="."):
        module(x).sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_other_outputs_keep_their_paths():
    def middle(self, h, edit=lambda h, codes: codes):
        _, codes, loss = self.mid(h)
        return edit(h, codes) + loss

    model = Model(Quantiser(), middle)
    expected = backward(Model(model.mid, lambda self, h: middle(self, h, by_hand.transferred)), X)
    with transferring(model, module="mid"):
        assert_same(backward(model, X), expected)
    assert expected[1]["mid.codebook"].any()


@pytest.mark.parametrize("keys", [{"module": "mid"}, {"source": "first", "target": "mid"}])
def test_the_skipped_graph_is_freed_and_the_source_is_not_held(keys):
    memory = []

    def expensive(x):
        wide = (x + 1).repeat(1, 100).exp()
        memory.extend(StorageWeakRef(one.untyped_storage()) for one in (wide, x))
        return wide.sin()[:, :4].clone()

    model = Model(Calling(expensive))
    plain = model(X)
    assert not memory[0].expired()
    with transferring(model, **keys):
        output = model(X)
        assert [one.expired() for one in memory[2:]] == [True, True]
        assert_identical(output, plain)
        output.sum().backward()


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_parameters_that_are_cut_off_keep_none_and_are_named_once(with_optimizer):
    model = Model(nn.Linear(4, 4))
    optimizer = torch.optim.AdamW(model.parameters())

    def train():
        with attach(model, one_rule(kind="transfer", module="mid"), optimizer=optimizer if with_optimizer else None):
            for _ in range(3):
                backward(model, X)
                optimizer.step()

    with pytest.warns(
        SurgeryWarning, match="rule 'r'.*cuts off the parameters 'mid.(weight|bias)', 'mid.(weight|bias)' "
    ) as caught:
        train()
    assert len(caught) == 1
    assert model.mid.weight.grad is None


def test_parameters_between_source_and_target_are_named_too():
    model = Model(nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh()))
    with (
        pytest.warns(SurgeryWarning, match="parameters 'mid.0.weight' from"),
        transferring(model, source="first", target="mid.1"),
    ):
        backward(model, X)


def test_a_target_takes_the_latest_call_of_its_source():
    def twice(edit):
        def middle(self, h):
            again = self.first(h)
            return edit(again, self.mid(again + h))

        return middle

    model = Model(nn.Tanh(), twice(lambda source, target: target))
    with transferring(model, source="first", target="mid"):
        assert_same(backward(model, X), backward(Model(nn.Tanh(), twice(by_hand.transferred)), X))


def test_a_source_that_is_changed_in_place_gives_its_gradient_as_it_was():
    model = Model(nn.Tanh(), lambda self, h: self.mid(h.mul_(3)))
    edited = Model(nn.Tanh(), lambda self, h: by_hand.transferred(h, self.mid(h * 3)))
    with transferring(model, source="first", target="mid"):
        assert_same(backward(model, X), backward(edited, X))


def test_a_source_from_an_earlier_forward_is_not_used():
    model = Model(nn.Sequential(nn.Identity(), nn.Tanh()))
    with transferring(model, source="mid.0", target="mid.1"):
        model(X)
        model.middle = lambda self, h: self.mid[1](h)
        with pytest.raises(RuleError, match=r"rule 'r'.*its source, the output of 'mid.0', has not run"):
            model(X)


def test_a_target_outside_the_models_forward():
    model = Model(nn.Identity())
    model.criterion = Calling(torch.round)
    expected = backward(Model(nn.Identity()), X)[1]
    with transferring(model, source="last", target="criterion"):
        (model.criterion(model(X)) * torch.linspace(-1, 2, 12).view(6, 2)).sum().backward()
    assert_same(model.first.weight.grad, expected["first.weight"])


def test_a_gradient_meets_output_rules_then_the_transfer_then_input_rules():
    module, x = Calling(torch.round), torch.ones(1, requires_grad=True)
    rules = {
        "in": {"kind": "clip", "input": ".", "value": 4},
        "across": {"kind": "transfer", "module": "."},
        "out": {"kind": "scale", "output": ".", "factor": 10},
    }
    with attach(module, {"rules": rules}):
        module(x).backward()
    assert x.grad.item() == 4


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.mean(0, keepdim=True), r"source has shape \(6, 4\) and the target \(1, 4\).*must be equal"),
        (lambda x: x > 0, "integer and bool tensors have no gradient"),
    ],
)
def test_what_shows_in_forward_stops_there(function, message):
    model = Model(Calling(function))
    before = traces(model)
    with (
        pytest.raises(RuleError, match=f"rule 'r', at the call of 'mid': .*{message}"),
        transferring(model, module="mid"),
    ):
        model(X)
    assert traces(model) == before


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:.*never acted")
def test_rules_that_end_before_a_checkpoint_is_recomputed_are_loud(reentrant):
    model = Model(
        Calling(torch.sin), lambda self, h: checkpoint(lambda h: self.mid(h).exp(), h, use_reentrant=reentrant)
    )
    with transferring(model, module="mid"):
        loss = model(X).sum()
    with pytest.raises(RuleError, match=r"rule 'r'.*removed between forward and backward"):
        loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_backward_that_fills_only_some_gradients_cuts_nothing_off(reentrant):
    def middle(self, h):
        return checkpoint(self.mid, h, use_reentrant=True) if reentrant else self.mid(h)

    model, x = Model(nn.Tanh(), middle), X.clone().requires_grad_()
    with transferring(model, module="mid", passes="all"):
        loss = model(x).sum()
        if not reentrant:
            torch.autograd.grad(loss, x, retain_graph=True)
        loss.backward()
    assert_same(model.first.bias.grad, 6 * model.last.weight.sum(0))
