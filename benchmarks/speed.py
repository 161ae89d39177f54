"""`scale` and `transfer` beside the plain model, and beside the two usual ways to write them by hand.

A step is forward, backward and AdamW. The GPT takes a batch of 8 x 128 bytes; the MLP has 8 Linears of width 512
and a batch of 256. Each Linear has its output's gradient scaled. A tiny site is one tanh on 4 numbers, inside a
model. A lone one also pays for the tap on the model itself; 20 in a row share that.
Bytes are those that autograd saves, each storage once.
"""

import copy
import warnings

import torch
from torch import nn

from benchmarks.harness import Row, paired, ratio
from benchmarks.models import GPT, loss_of, text_batches
from gradsurgery import SurgeryWarning, attach
from gradsurgery._torch.functions import call_backward_directly, unchecked_apply

FACTOR = 0.9
EVERY_LINEAR = {"rules": {"r": {"kind": "scale", "output": "**", "type": "Linear", "factor": FACTOR}}}


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


class Bare(torch.autograd.Function):
    """The least that a node in Python can cost: no check, no argument, and none of torch's own Python around it."""

    factor = torch.tensor(FACTOR)

    @staticmethod
    def forward(ctx, x):
        return x.detach()

    @staticmethod
    def backward(ctx, grad):
        return grad.mul(Bare.factor)


call_backward_directly(Bare)


def by_function(x):
    return ScaleGradient.apply(x, FACTOR)


def by_clone_and_hook(x):
    x = x.clone()
    x.register_hook(lambda grad: grad * FACTOR)
    return x


def edited(model, kind, edit):
    """A copy in which each module of class `kind` has `edit` written into its forward."""

    class Edited(kind):
        def forward(self, x):
            return edit(kind.forward(self, x))

    model = copy.deepcopy(model)
    for module in model.modules():
        if type(module) is kind:
            module.__class__ = Edited
    return model


def with_rules(model, rules):
    model = copy.deepcopy(model)
    attach(model, rules)
    return model


def stepper(model, loss, compiled=False):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    forward = torch.compile(lambda: loss(model), fullgraph=True) if compiled else lambda: loss(model)

    def step():
        optimizer.zero_grad()
        forward().backward()
        optimizer.step()

    return step


def saved_bytes(run):
    storages = {}

    def count(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        run()
    return sum(storage.nbytes() for storage in storages.values())


def variants(model, kind, rules):
    return {
        "plain": model,
        "`scale`": with_rules(model, rules),
        "hand-written Function": edited(model, kind, by_function),
        "clone + hook": edited(model, kind, by_clone_and_hook),
    }


def whole_model(name, model, loss, target, rounds):
    models = variants(model, nn.Linear, EVERY_LINEAR)
    times = paired({key: stepper(one, loss) for key, one in models.items()}, rounds)
    for key in list(models)[1:]:
        yield ratio(
            f"{name}: {key} / plain", times[key], times["plain"], at_most=target if key == "`scale`" else None, digits=3
        )
    added = saved_bytes(lambda: loss(models["`scale`"])) - saved_bytes(lambda: loss(model))
    yield Row(f"{name}: bytes that `scale` adds for backward", added, "", at_most=0, digits=0)


def tiny_sites(what, count, target):
    x, ones = torch.ones(4, requires_grad=True), torch.ones(4)
    model = nn.Sequential(*(nn.Tanh() for _ in range(count)))
    models = variants(model, nn.Tanh, {"rules": {"r": {"kind": "scale", "output": "*", "factor": FACTOR}}})
    models["`scale` on the input"] = with_rules(
        model, {"rules": {"r": {"kind": "scale", "input": "*", "factor": FACTOR}}}
    )
    models["a bare node in Python"] = edited(model, nn.Tanh, unchecked_apply(Bare))
    times = paired({key: lambda one=one: one(x).backward(ones) for key, one in models.items()}, 180, 100 // count)
    for key in list(models)[1:]:
        more = [(one - plain) * 1e6 / count for one, plain in zip(times[key], times["plain"], strict=True)]
        yield Row.of(f"{what}: {key} adds", more, unit=" µs", at_most=target if "scale" in key else None, digits=1)
    for key in ("`scale`", "`scale` on the input") if target else ():
        yield ratio(f"{what}: {key} / hand-written Function", times[key], times["hand-written Function"], at_most=1)


class Round(nn.Module):
    def forward(self, x):
        return x.round()


class RoundByDetach(nn.Module):
    def forward(self, x):
        return x + (x.round() - x).detach()


def transfer():
    ours = with_rules(nn.Sequential(Round()), {"rules": {"r": {"kind": "transfer", "module": "0"}}})
    models = {"ours": ours, "detach": nn.Sequential(RoundByDetach())}
    for shape, calls in [((8, 128, 256), 20), ((4,), 300)]:
        x = torch.randn(shape, requires_grad=True)
        ones = torch.ones(shape)
        times = paired(
            {key: lambda one=one, x=x, ones=ones: torch.autograd.grad(one(x), x, ones) for key, one in models.items()},
            40,
            calls,
        )
        yield ratio(
            f"`transfer` / `x + (y - x).detach()`, {x.numel():,} elements", times["ours"], times["detach"], at_most=1
        )
    yield Row("bytes that `transfer` saves for backward", saved_bytes(lambda: ours(x)), "", at_most=0, digits=0)


def compiled(model, loss):
    """`fullgraph=True`, so a graph break would raise."""
    models = {key: edited(model, nn.Linear, by_function) for key in ("by hand", "a second copy of it")}
    models["`scale`"] = with_rules(model, EVERY_LINEAR)
    times = paired({key: stepper(one, loss, compiled=True) for key, one in models.items()}, 150)
    for key, target in (("`scale`", 1), ("a second copy of it", None)):
        what = f"GPT, compiled as one graph, over the hand-edited one: {key}"
        yield ratio(what, times[key], times["by hand"], at_most=target, digits=3)


def run():
    warnings.simplefilter("ignore", SurgeryWarning)
    torch.manual_seed(0)
    batch, x = next(text_batches()), torch.randn(256, 512)
    mlp = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(512, 512), nn.ReLU())))
    yield from whole_model("GPT", GPT(), lambda model: loss_of(model, batch), 1.03, 60)
    yield from whole_model("MLP", mlp, lambda model: model(x).square().mean(), 1.05, 200)
    yield from tiny_sites("one tiny site", 1, 30)
    yield from tiny_sites("each of 20 tiny sites", 20, None)
    yield from transfer()
    yield from compiled(GPT(), lambda model: loss_of(model, batch))
