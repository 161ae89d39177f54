"""A stale alias is reported wherever it is read, also by a backward that meets no rule."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradsurgery import RuleError, attach
from tests.support.by_hand import scaled


class Tiled(torch.autograd.Function):
    """Runs a backward of its own for each tile."""

    @staticmethod
    def forward(ctx, x, function):
        ctx.x, ctx.function = x, function
        return torch.stack([function(tile) for tile in x])

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            for index in range(len(x)):
                ctx.function(x[index]).backward(grad[index], retain_graph=True)
        return x.grad, None


def weight():
    return torch.full((2,), 2.0, requires_grad=True)


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def reentrant(function):
    return checkpoint(function, weight(), use_reentrant=True)


READERS = {
    "plainly": lambda h: (h + weight()).sum(),
    "as the root": lambda h: h,
    "in a closure": lambda h: reentrant(lambda w: (w + h).sum()),
    "in a closure twice nested": lambda h: reentrant(lambda v: v.sum() + reentrant(lambda w: (w + h).sum())),
    "in tiles": lambda h: Tiled.apply(weight(), lambda w: w + h).sum(),
    "on another thread": lambda h: elsewhere(lambda: (h + weight()).sum()),
}


def rule(side):
    return {"rules": {"r": {"kind": "scale", side: "0", "factor": 0.5}}}


@pytest.mark.parametrize("others", [0, 100])
@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize("reader", READERS)
def test_a_read_after_the_edit_is_refused(reader, side, others):
    model, x = nn.Sequential(nn.Identity()), weight()
    with attach(model, rule(side)):
        h = x.sum()
        alias = model[0](h)
        kept = [(tensor, model(tensor)) for tensor in (x * 1 for _ in range(others))]
        alias.mul_(3)
        with pytest.raises(RuleError, match="shares its memory"):
            READERS[reader](h).backward()
    assert len(kept) == others


@pytest.mark.parametrize("reader", READERS)
def test_without_an_edit_each_reader_gets_its_gradient(reader):
    def gradient(site):
        x = weight()
        h = x.sum()
        alias = site(h)
        READERS[reader](h).backward(retain_graph=True)
        alias.backward()
        return x.grad

    model = nn.Sequential(nn.Identity())
    with attach(model, rule("output")):
        assert torch.equal(gradient(model), gradient(lambda h: scaled(h, 0.5)))


def test_a_review_on_another_thread_does_not_move_the_time_of_an_edit():
    model, x = nn.Sequential(nn.Identity()), weight()
    with attach(model, rule("output")):
        h = x * 1
        early = h + 1
        alias = model(h)
        elsewhere(lambda: model(weight() * 1).sum().backward())
        alias.mul_(3)
        late = alias + 1
        del alias
        (early + late).sum().backward()
    assert x.grad.tolist() == [2.5, 2.5]
