"""Random programs with skips, views and in-place ops, under random rules: right, or a clear error.

The oracle rewrites a program without any in-place op or alias, and edits that by hand.
"""

import warnings

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from gradsurgery import RuleError, SurgeryWarning, attach
from tests.support import by_hand
from tests.support.checks import assert_identical, assert_same, backward
from tests.support.zoo import Calling

SIZE = 4


# By name: the module, and whether its result is new memory, another name for its input, or its changed input.
MODULES = {
    "linear": (lambda: nn.Linear(SIZE, SIZE), "new"),
    "sin": (lambda: Calling(torch.sin), "new"),
    "double": (lambda: Calling(lambda x: x * 2), "new"),
    "identity": (nn.Identity, "alias"),
    "view": (lambda: Calling(lambda x: x.view(-1).view(x.shape)), "alias"),
    "relu_": (lambda: nn.ReLU(inplace=True), "changed"),
    "triple_": (lambda: Calling(lambda x: x.mul_(3)), "changed"),
}
names = st.integers(0, 30)
calls = st.tuples(st.sampled_from(list(MODULES)), names, names)
inline = st.tuples(st.sampled_from(["add", "mul", "add_", "halve_", "drop"]), names, names)
factors = st.sampled_from([-1.5, 0.0, 0.5, 2.0])
edits = st.fixed_dictionaries({}, optional={"input": factors, "output": factors, "transfer": st.just(True)})
programs = st.lists(st.tuples(st.one_of(calls, inline), edits), min_size=1, max_size=8)


class Program(nn.Module):
    def __init__(self, steps):
        super().__init__()
        torch.manual_seed(0)
        self.steps = steps
        self.start = nn.Linear(SIZE, SIZE)
        self.at = nn.ModuleDict(
            {str(at): MODULES[op][0]() for at, ((op, _, _), _) in enumerate(steps) if op in MODULES}
        )
        self.double()

    def forward(self, x):
        live = [self.start(x)]
        for at, ((op, one, other), _) in enumerate(self.steps):
            one, other = one % len(live), other % len(live)
            if op in MODULES:
                live.append(self.at[str(at)](live[one]))
            elif op in ("add", "mul"):
                live.append(getattr(live[one], op)(live[other]))
            elif op == "add_":
                live[one].add_(live[other] * 1)
            elif op == "halve_":
                live[one].mul_(0.5)
            elif len(live) > 1:
                del live[one]
        return live[-1] + live[len(live) // 2] * 0.7

    @property
    def rules(self):
        rules = {}
        for at, ((op, _, _), edit) in enumerate(self.steps):
            for key, factor in edit.items() if op in MODULES else ():
                site = {"kind": "transfer", "module": f"at.{at}"}
                rules[f"{key}{at}"] = (
                    site if key == "transfer" else {"kind": "scale", key: f"at.{at}", "factor": factor}
                )
        return {"rules": rules}


class Ambiguous(Exception):
    """A name was read after its memory changed through a name on the other side of a rule."""


class Name:
    """Names with one history share a cell. Names with one memory share a family of cells."""

    def __init__(self, value, family=None):
        self.value, self.is_stale = value, False
        self.family = [] if family is None else family
        self.family.append(self)

    def read(self):
        if self.is_stale:
            raise Ambiguous
        return self.value

    def write(self, value, stale=False):
        for other in self.family:
            other.is_stale = True
        self.value, self.is_stale = value, stale


class ByHand(Program):
    def forward(self, x):
        live = [Name(self.start(x))]
        for at, ((op, one, other), edit) in enumerate(self.steps):
            one, other = one % len(live), other % len(live)
            if op in MODULES:
                live.append(self.call(self.at[str(at)], MODULES[op][1], live[one], edit))
            elif op in ("add", "mul"):
                live.append(Name(getattr(live[one].read(), op)(live[other].read())))
            elif op == "add_":
                live[one].write(live[one].read() + live[other].read())
            elif op == "halve_":
                live[one].write(live[one].read() * 0.5)
            elif len(live) > 1:
                del live[one]
        return live[-1].read() + live[len(live) // 2].read() * 0.7

    def call(self, module, result, name, edit):
        x = by_hand.scaled(name.read(), edit.get("input", 1))
        y = module(x.clone())
        if result == "changed":
            name.write(y)
        if result != "new" and not (edit.keys() - ({"input"} if result == "changed" else set())):
            return name
        y = by_hand.transferred(x, y) if "transfer" in edit else y
        return Name(by_hand.scaled(y, edit.get("output", 1)), None if result == "new" else name.family)


class Unambiguous(ByHand):
    """Goes on past a stale read, with a value that spoils any gradient which depends on it."""

    def forward(self, x):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Name, "read", lambda name: name.value + torch.nan if name.is_stale else name.value)
            return super().forward(x)


def run(model):
    return backward(model, torch.randn(2, 3, SIZE, dtype=torch.float64, generator=torch.Generator().manual_seed(1)))


@settings(max_examples=1500)
@given(programs)
def test_right_or_loud(steps):
    warnings.simplefilter("ignore", SurgeryWarning)
    try:
        plain_loss, _ = run(Program(steps))
    except RuntimeError:
        assume(False)  # PyTorch itself refuses this program.
    expected_loss, expected = run(Unambiguous(steps))
    model = Program(steps)
    try:
        with attach(model, model.rules):
            loss, actual = run(model)
            assert_identical(run(model), (loss, actual))  # A site's later calls take a shorter way.
    except RuleError as error:
        message = str(error)
    else:
        assert_identical(loss, plain_loss)
        assert expected_loss.isfinite() or not needs_gradient_of_stale(steps)
        if expected_loss.isfinite():
            assert_same(zeros_for_none(actual, model), zeros_for_none(expected, model))
        return
    assert "in place" in message
    assert "rule '" in message
    with pytest.raises(Ambiguous):  # No false alarm: the program really has no defined gradient.
        run(ByHand(steps))


def needs_gradient_of_stale(steps):
    """A stale value does no harm where its gradient is thrown away, as behind a transfer."""
    marker = torch.ones((), dtype=torch.float64, requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Name, "read", lambda name: name.value * marker if name.is_stale else name.value)
        run(ByHand(steps))
    return marker.grad is not None


def zeros_for_none(gradients, model):
    return {
        name: torch.zeros_like(one) if gradients[name] is None else gradients[name]
        for name, one in model.named_parameters()
    }


layers = st.sampled_from(
    [
        lambda: nn.Linear(SIZE, SIZE),
        lambda: nn.Sequential(nn.Linear(SIZE, SIZE), nn.ReLU(inplace=True)),
        lambda: nn.Sequential(nn.LayerNorm(SIZE), nn.Identity(), nn.Dropout(0.0), nn.SiLU(inplace=True)),
        lambda: nn.Sequential(nn.Linear(SIZE, SIZE), nn.Flatten(0, 1), nn.ReLU(inplace=True), nn.Unflatten(0, (2, 3))),
        lambda: Residual(),
    ]
)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm, self.drop, self.act = (
            nn.Linear(SIZE, SIZE),
            nn.LayerNorm(SIZE),
            nn.Identity(),
            nn.ReLU(True),
        )

    def forward(self, x):
        normed = self.norm(self.inner(x))
        out = self.drop(normed)
        out += x
        return self.act(out)


@settings(max_examples=150)
@given(st.lists(layers, min_size=1, max_size=4), st.data())
def test_ordinary_models_are_not_refused(makers, data):
    warnings.simplefilter("ignore", SurgeryWarning)
    model = nn.Sequential(nn.Linear(SIZE, SIZE), *(make() for make in makers)).double()
    sites = st.tuples(
        st.sampled_from(["input", "output"]), st.sampled_from([name for name, _ in model.named_modules()][1:])
    )
    chosen = data.draw(st.sets(sites, min_size=1))
    rules = {f"{side} {name}": {"kind": "scale", side: name, "factor": 1} for side, name in sorted(chosen)}
    plain = run(model)
    with attach(model, {"rules": rules}):
        assert_same([run(model), run(model)], [plain, plain])
