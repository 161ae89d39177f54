"""The narrowing `slice`. The oracle is a mask made by plain indexing."""

import math

import pytest
import torch
from torch import nn

from gradsurgery import RuleError, attach
from tests.support.by_hand import scaled, transferred
from tests.support.checks import assert_identical, assert_same, one_rule

SLICES = [
    ({"start": 1, "stop": 3}, (slice(1, 3),)),
    ({"stop": -1}, (slice(None, -1),)),
    ({"dim": -1, "start": -2}, (..., slice(-2, None))),
    ({"dim": 1, "start": -4, "stop": 5}, (..., slice(2, 5))),
    ({"dim": 1, "indices": [4, 0, -1, 5]}, (..., [0, 4, 5])),
]
each_slice = pytest.mark.parametrize(("keys", "index"), SLICES)
each_way = pytest.mark.parametrize("invert", [False, True])


def mask(index, invert):
    chosen = torch.zeros(5, 6, dtype=torch.bool)
    chosen[index] = True
    return ~chosen if invert else chosen


@each_slice
@each_way
@pytest.mark.parametrize("side", ["input", "output"])
def test_scale_on_an_activation(keys, index, invert, side):
    model, x = nn.Sequential(nn.Linear(6, 6), nn.Tanh()), torch.randn(5, 6)
    chosen = mask(index, invert)

    def changed(value):
        return scaled(transferred(value, torch.where(chosen, value * 2, value)), torch.where(chosen, -3, 1))

    hidden = model[0](x)
    expected = changed(hidden).tanh() if side == "input" else changed(hidden.tanh())
    rules = one_rule(kind="scale", factor=-3, forward_factor=2, slice=keys | {"invert": invert}, **{side: "1"})
    with attach(model, rules):
        with torch.inference_mode():
            assert_identical(model(x), expected)
        actual = torch.autograd.grad(model(x).square().sum(), model[0].weight)
    assert_same(actual, torch.autograd.grad(expected.square().sum(), model[0].weight))


@each_slice
@each_way
@pytest.mark.parametrize(
    ("kind", "sparse"),
    [("scale", False), ("scale", True), ("scale_update", False), ("freeze", False), ("freeze", True)],
)
def test_on_a_parameter(keys, index, invert, kind, sparse):
    def step(rules):
        torch.manual_seed(1)
        model = nn.Embedding(5, 6, sparse=sparse)
        start = model.weight.detach().clone()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0 if sparse or kind == "scale" else 0.5)
        with attach(model, rules, optimizer=optimizer):
            model(torch.tensor([0, 1, 1, 2, 4])).square().sum().backward()
            optimizer.step()
        return model.weight.detach() - start

    factor = {} if kind == "freeze" else {"factor": 0.25}
    moved = step(one_rule(kind=kind, parameter="weight", slice=keys | {"invert": invert}, **factor))
    assert_same(moved, step({"rules": {}}) * torch.where(mask(index, invert), factor.get("factor", 0), 1))


def test_zero_discards_an_overflow_in_the_slice_alone():
    model, x = nn.Identity(), torch.ones(3, requires_grad=True)
    with attach(model, one_rule(kind="scale", output=".", factor=0, slice={"stop": 1})):
        model(x).backward(torch.tensor([math.inf, math.inf, 2]))
    assert x.grad.tolist() == [0, math.inf, 2]


def test_under_the_compiler():
    model, x = nn.Sequential(nn.Linear(6, 6), nn.Tanh()), torch.randn(5, 6)
    with attach(model, one_rule(kind="scale", output="0", factor=-3, slice={"dim": 1, "indices": [0, 4]})):
        compiled = torch.compile(lambda x: model(x), backend="aot_eager", fullgraph=True)
        actual = torch.autograd.grad(compiled(x).sum(), model[0].bias)[0]
    assert_same(actual, torch.autograd.grad(model(x).sum(), model[0].bias)[0] * torch.tensor([-3, 1, 1, 1, -3, 1]))


@pytest.mark.parametrize("site", ["parameter", "output"])
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dim": 1}, "needs either `indices`, or `start` and `stop`"),
        ({"start": 0, "indices": [1]}, "needs either"),
        ({"start": 2, "stop": 2}, "is empty"),
        ({"indices": []}, "is empty"),
        ({"start": 4, "stop": -3}, "is empty"),
        ({"start": 4, "stop": -3, "invert": True}, "is empty"),
        ({"start": 0, "invert": True}, "is empty"),
        ({"stop": 6}, "out of range: 6"),
        ({"indices": [5]}, "out of range: 5"),
        ({"indices": [-6]}, "out of range: -6"),
        ({"dim": 2, "stop": 1}, r"has dim 2, but the shape is \(5, 6\)"),
    ],
)
def test_mistakes(site, keys, message):
    model = nn.Embedding(5, 6)
    rules, optimizer = one_rule(kind="scale", factor=2, slice=keys, **{site: "."}), torch.optim.SGD(model.parameters())
    with pytest.raises(RuleError, match=f"rule 'r'.*{message}"), attach(model, rules, optimizer=optimizer):
        model(torch.arange(5))


def test_other_kinds_refuse_it():
    with pytest.raises(RuleError, match=r"rule 'r'.*'slice'"):
        attach(nn.Linear(2, 2), one_rule(kind="clip", output=".", norm=1, slice={"stop": 1}))
