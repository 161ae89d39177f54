"""Awkward models. Each has the modules `first` and `mid`, and shows a `Hand` where it would edit `mid`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 8


class Hand:
    """The unedited model. Subclasses edit what `mid` receives and returns."""

    def enter(self, x):
        return x

    def leave(self, x, y):
        return y

    def call(self, module, x):
        x = self.enter(x)
        return self.leave(x, module(x))


class Calling(nn.Module):
    """Any function as a module."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mid, self.last = nn.Linear(WIDTH, WIDTH), self.make_mid(), nn.Linear(WIDTH, 3)
        self.hand = Hand()

    def make_mid(self):
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())

    def forward(self, x):
        return self.last(self.middle(self.first(x)))

    def middle(self, h):
        return self.hand.call(self.mid, h)


class Skip(Chain):
    def middle(self, h):
        return h.sin() + self.hand.call(self.mid, h) * h


class Reused(Chain):
    def middle(self, h):
        for _ in range(3):
            h = h + self.hand.call(self.mid, h)
        return h


class InPlaceAfterView(Chain):
    """On three dimensions a Linear returns a view, and a hook on that is lost to the in-place op."""

    def make_mid(self):
        return nn.Linear(WIDTH, WIDTH)

    def middle(self, h):
        out = self.hand.call(self.mid, h)
        out += h
        return out.relu_()


class InPlaceModule(Chain):
    def make_mid(self):
        return nn.ELU(inplace=True)


class PassThrough(Chain):
    def make_mid(self):
        return nn.Identity()

    def middle(self, h):
        return self.hand.call(self.mid, h * 2).relu_() + h


class WithDropout(Chain):
    def make_mid(self):
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3))


class Tied(Chain):
    def __init__(self):
        super().__init__()
        self.mid[0].weight = self.first.weight


class Frozen(Chain):
    def __init__(self):
        super().__init__()
        self.mid.requires_grad_(False)


class Parametrised(Chain):
    def make_mid(self):
        return nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))


class Checkpointed(Chain):
    def middle(self, h):
        return checkpoint(self.hand.call, self.mid, h, use_reentrant=False)


class Reentrant(Chain):
    def middle(self, h):
        return checkpoint(self.hand.call, self.mid, h, use_reentrant=True)


class Gated(nn.Module):
    def forward(self, mask=None, hidden=None, *, gain=1.0):
        return (hidden * gain).tanh() * mask


class Keywords(Chain):
    def make_mid(self):
        return Gated()

    def middle(self, h):
        x = self.hand.enter(h)
        return self.hand.leave(x, self.mid(gain=2.0, hidden=x, mask=h > -1)) + h


class Pair(NamedTuple):
    count: torch.Tensor
    value: torch.Tensor


@dataclass(frozen=True)
class Report:
    pair: Pair
    note: str


class Nesting(nn.Module):
    def forward(self, inputs):
        return {"reports": [Report(Pair(torch.tensor(3), inputs["x"][0].sin()), "text")], "nothing": None}


class Nested(Chain):
    def make_mid(self):
        return Nesting()

    def middle(self, h):
        x = self.hand.enter(h)
        return self.hand.leave(x, self.mid({"x": [x], "steps": 2})["reports"][0].pair.value) + h


class Attention(Chain):
    def make_mid(self):
        return nn.MultiheadAttention(WIDTH, 2, batch_first=True)

    def middle(self, h):
        x = self.hand.enter(h)
        return h + self.hand.leave(x, self.mid(x, x, value=x, need_weights=False)[0])


ZOO = [
    Chain, Skip, Reused, InPlaceAfterView, InPlaceModule, PassThrough, WithDropout, Tied, Frozen, Parametrised,
    Checkpointed, Reentrant, Keywords, Nested, Attention,
]  # fmt: skip


def build(kind):
    torch.manual_seed(3)
    return kind().double()


def batch():
    return torch.randn(4, 5, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(4))
