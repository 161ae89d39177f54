"""`transfer`'s `through`, against formulas and against the libraries that people use for the same tricks."""

import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad

from gradsurgery import RuleError, attach
from tests.support.by_hand import transferred
from tests.support.checks import assert_identical, assert_same, backward, one_rule


class Sign(nn.Module):
    def forward(self, x):
        return x.sign()


def through(name, x, incoming, **args):
    model, x = Sign(), x.clone().requires_grad_()
    with attach(model, one_rule(kind="transfer", module=".", through=name, args=args)):
        y = model(x)
        assert_identical(y, x.sign())
        return grad(y, x, incoming)[0]


POINTS = torch.tensor([-300, -2, -1, -0.5, 0, 0.125, 1, 1.5, 300], dtype=torch.float64)
SLOPES = [
    ("identity", {}, torch.ones_like),
    ("clip", {}, lambda x: x.abs() <= 1),
    ("clip", {"min": 0, "max": 1.5}, lambda x: (x >= 0) & (x <= 1.5)),
    ("sigmoid", {}, lambda x: x.sigmoid() * (1 - x.sigmoid())),
    ("tanh", {}, lambda x: 1 - x.tanh() ** 2),
    ("silu", {}, lambda x: x.sigmoid() * (1 + x * (1 - x.sigmoid()))),
    ("gelu", {}, lambda x: (1 + (x / 2**0.5).erf()) / 2 + x * (-x * x / 2).exp() / (2 * math.pi) ** 0.5),
    ("fast_sigmoid", {}, lambda x: (1 + 25 * x.abs()) ** -2),
    ("fast_sigmoid", {"slope": 3}, lambda x: (1 + 3 * x.abs()) ** -2),
    ("atan", {}, lambda x: 1 / (1 + (math.pi * x) ** 2)),
    ("atan", {"alpha": 5}, lambda x: 2.5 / (1 + (math.pi * 2.5 * x) ** 2)),
    (lambda x, power: x**power, {"power": 3}, lambda x: 3 * x**2),
    (nn.ReLU(inplace=True), {}, lambda x: x > 0),
]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
@pytest.mark.parametrize(("name", "args", "slope"), SLOPES)
def test_slopes(name, args, slope, dtype):
    incoming = torch.linspace(-2, 3, len(POINTS), dtype=dtype)
    loose = {"rtol": 5e-3, "atol": 2e-3} if dtype is torch.float16 else {}
    assert_same(through(name, POINTS.to(dtype), incoming, **args), (incoming * slope(POINTS)).to(dtype), **loose)


def test_clip_gives_exact_zeros_outside():
    assert through("clip", torch.tensor([2.0, -math.inf]), torch.tensor([math.inf, math.nan])).tolist() == [0, 0]


@pytest.mark.parametrize("name", ["clip", "fast_sigmoid", "atan", "tanh", "rotation"])
def test_under_the_compiler(name):
    x, incoming, model = torch.randn(3, 4, requires_grad=True), torch.randn(3, 4), Sign()
    with attach(model, one_rule(kind="transfer", module=".", through=name)):
        y = torch.compile(model, backend="aot_eager", fullgraph=True)(x)
        actual = grad(y, x, incoming)[0]
    assert_same(actual, through(name, x.detach(), incoming))


class Loss(nn.Module):
    def forward(self, y, labels):
        delta = abs(y - labels)
        self.delta = weakref.ref(delta.untyped_storage())
        return (delta**2).sum()


@pytest.mark.parametrize(
    "where",
    [{"module": ".", "op": "pow"}, {"source": {"output": ".", "op": "abs"}, "target": {"output": ".", "op": "pow"}}],
)
def test_a_square_keeps_its_value_and_saves_nothing(where):
    model, y, labels = Loss(), torch.randn(6, requires_grad=True), torch.randn(6)
    plain = model(y, labels)
    assert model.delta() is not None
    with attach(model, one_rule(kind="transfer", **where)):
        loss = model(y, labels)
        assert model.delta() is None
        assert_identical((loss, grad(loss, y)[0]), (plain, (y - labels).sign()))


class Spike(nn.Module):
    def forward(self, excess):
        return (excess > 0).float()


class Neuron(nn.Module):
    """Leaky integrate-and-fire over time, reset by subtraction."""

    def __init__(self, peer=None):
        super().__init__()
        torch.manual_seed(1)
        self.synapse, self.spike, self.peer = nn.Linear(4, 8), Spike(), peer

    def forward(self, steps):
        voltage, spikes = torch.zeros(3, 8), []
        for x in steps:
            if self.peer is None:
                voltage = 0.9 * voltage + self.synapse(x) - (voltage > 1).float()
                spike = self.spike(voltage - 1)
            else:
                spike, voltage = self.peer(self.synapse(x), voltage)
            spikes.append(spike)
        return torch.stack(spikes)


@pytest.mark.parametrize(
    "where",
    [{"module": "spike"}, {"source": {"input": "spike", "op": "gt"}, "target": {"output": "spike", "op": "float"}}],
)
@pytest.mark.parametrize(
    ("name", "args"), [("fast_sigmoid", {}), ("fast_sigmoid", {"slope": 5}), ("atan", {}), ("atan", {"alpha": 4})]
)
def test_a_spiking_unit_matches_snntorch(name, args, where):
    snn, surrogate = pytest.importorskip("snntorch"), pytest.importorskip("snntorch.surrogate")
    model, steps = Neuron(), 2 * torch.randn(12, 3, 4)
    with attach(model, one_rule(kind="transfer", through=name, args=args, **where)):
        actual = backward(model, steps)
    assert 0.05 < model(steps).mean() < 0.95
    assert_same(actual, backward(Neuron(snn.Leaky(0.9, spike_grad=getattr(surrogate, name)(**args))), steps))


class Quantiser(nn.Module):
    def __init__(self, codebook):
        super().__init__()
        self.register_buffer("codebook", codebook)

    def forward(self, x):
        indices = (x.unsqueeze(-2) - self.codebook).norm(dim=-1).argmin(-1)
        return self.codebook[indices], indices


@pytest.mark.parametrize("name", ["identity", "rotation"])
def test_a_vector_quantiser_matches_vector_quantize_pytorch(name):
    library = pytest.importorskip("vector_quantize_pytorch")
    peer = library.VectorQuantize(dim=6, codebook_size=16, rotation_trick=name == "rotation", freeze_codebook=True)
    model, x, incoming = (
        Quantiser(peer.codebook.clone()),
        torch.randn(2, 9, 6, requires_grad=True),
        torch.randn(2, 9, 6),
    )
    expected = peer(x)
    with attach(model, one_rule(kind="transfer", module=".", through=name)):
        actual = model(x)
        assert_same(actual, expected[:2])
        assert_same(grad(actual[0], x, incoming), grad(expected[0], x, incoming))


def test_rotation_along_the_channels_of_images():
    library = pytest.importorskip("vector_quantize_pytorch.vector_quantize_pytorch")
    x, incoming = torch.randn(2, 5, 3, 3), torch.randn(2, 5, 3, 3)
    x[0, :, 0, 0] = 0
    last = x.movedim(1, -1).requires_grad_()
    (expected,) = grad(library.rotate_to(last, last.detach().sign()), last, incoming.movedim(1, -1))
    assert_same(through("rotation", x, incoming, dim=1), expected.movedim(-1, 1))


def test_a_function_of_ones_own_may_have_parameters():
    gain, x, model = nn.Parameter(torch.tensor(2.0)), torch.randn(5, requires_grad=True), Sign()
    with attach(model, one_rule(kind="transfer", module=".", through=lambda x: F.softplus(gain * x))):
        actual = grad(model(x).exp().sum(), (x, gain))
    assert_same(actual, grad(transferred(F.softplus(gain * x), x.sign()).exp().sum(), (x, gain)))


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("sigmiod", {}, "Did you mean 'sigmoid'"),
        ("atan", {"alhpa": 1}, "Did you mean 'alpha'"),
        ("tanh", {"slope": 1}, "It takes none"),
        ("clip", {"min": 2}, "'min' above 'max'"),
        ("fast_sigmoid", {"slope": -1}, "slope"),
        ("rotation", {}, "which of 4 dimensions"),
        ("rotation", {"dim": 4}, "has dim 4, but the tensor has 4 dimensions"),
        (lambda x: x.sum(), {}, "Keep the shape"),
        (lambda x: x.detach(), {}, "has no gradient"),
        (lambda x: x.missing, {}, "raised AttributeError"),
        (lambda x, power: x, {}, "missing a required argument: 'power'"),
    ],
)
def test_mistakes(name, args, message):
    with pytest.raises(RuleError, match=f"rule 'r'.*{message}"):
        through(name, torch.ones(1, 1, 2, 2), torch.ones(1, 1, 2, 2), **args)
