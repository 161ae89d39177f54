"""Awkward gradients are logged as they are, and measuring costs nothing where it is not asked for."""

import copy
import math
import warnings

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from gradsurgery import GradSurgery, SurgeryWarning, attach
from gradsurgery._attach.checks.nonfinite import BackwardOrder
from tests.support.boards import board, written
from tests.support.by_hand import edited, norm_of
from tests.support.checks import assert_identical, gradients
from tests.support.fits import Net, batches, event_curves, fit

ALL = {"parameters": "**", "updates": "**", "histograms": "**"}


def metrics_of(model, loss, log, steps=1, lr=0.0, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    with attach(model, {"log": {"every_n_steps": 1} | log}, optimizer=optimizer, **options) as surgery:
        for _ in range(steps):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    return surgery.metrics


class Awkward(Net):
    """The gradient of each of these is known."""

    def __init__(self, bad=1.0):
        super().__init__()
        self.zero, self.table, self.bad = nn.Linear(2, 2), nn.Embedding(10, 2, sparse=True), bad
        self.small = nn.Parameter(torch.ones(100, dtype=torch.float16))
        self.mixed, self.empty = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(0))
        self.encoder.requires_grad_(False)

    def training_step(self, batch, index):
        sparse = self.table(torch.tensor([1, 1, 4])).sum()
        mixed = (self.mixed * torch.tensor([self.bad, -2, 5])).sum()
        return 0 * self.zero(batch[1]).sum() + sparse + 60_000 * self.small.float().sum() + mixed + self.empty.sum()


def test_missing_zero_sparse_and_half_gradients():
    logger = fit(Awkward(), GradSurgery({"log": ALL}), logger=board(), max_steps=1).logger
    scalars = {tag: curve[0] for tag, curve in event_curves(logger.log_dir).items()}
    expected = {"zero.weight": 0, "zero.bias": 0, "table.weight": 10**0.5, "small": 6e5, "mixed": 30**0.5, "empty": 0}
    norms = {tag.split("/")[1]: norm for tag, norm in scalars.items() if tag.startswith("parameter_")}
    assert norms == pytest.approx(expected)
    assert scalars["grad_norm/total"] == pytest.approx(math.hypot(*expected.values()))
    assert scalars["update_ratio/head.weight"] == 0
    assert not {"module_grad_norm/head", "module_grad_norm/encoder", "update_ratio/empty"} & scalars.keys()
    histograms = {tag.split("/")[1]: steps[0] for tag, steps in written(logger, "histo").items()}
    assert {name: (one.min, one.max, [n for n in one.bucket if n]) for name, one in histograms.items()} == {
        "zero.weight": (0, 0, [4]),
        "zero.bias": (0, 0, [2]),
        "table.weight": (0, 2, [16, 2, 2]),
        "small": (60_000, 60_000, [100]),
        "mixed": (-2, 5, [1, 1, 1]),
    }
    assert list(written(logger, "image")) == ["gradient_flow"]


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_a_non_finite_gradient_is_logged_and_spoils_no_other_number(bad):
    with pytest.warns(SurgeryWarning, match="step 0. Nearest the loss it is in the model's own parameters\\."):
        logger = fit(Awkward(bad), GradSurgery({"log": ALL}), logger=board(), max_steps=1).logger
    curves = event_curves(logger.log_dir)
    assert str(curves["grad_norm/total"][0]) == str(curves["parameter_grad_norm/mixed"][0]) == str(abs(bad))
    assert curves["module_grad_norm/table"][0] == pytest.approx(10**0.5)
    histogram = written(logger, "histo")["gradient_histogram/mixed"][0]
    assert (histogram.min, histogram.max, histogram.num, histogram.sum) == (-2, 5, 2, 3)
    assert list(written(logger, "image")) == ["gradient_flow"]


@pytest.mark.parametrize("size", [1e-30, 1e25])
def test_a_gradient_whose_square_leaves_float32_is_neither_zero_nor_infinite(size):
    model = nn.Linear(4, 1, bias=False)
    metrics = metrics_of(model, lambda: model(torch.full((4,), size)).sum(), {"peaks": True})
    assert (metrics["grad_norm/total"], metrics["grad_norm/peak"]) == pytest.approx(
        (2 * size, 2 * size), abs=0, rel=1e-6
    )


class Spoiled(nn.Module):
    """Defined in another order than it runs: first, second, third, spoil, last."""

    def __init__(self):
        super().__init__()
        self.third, self.last, self.first, self.second = (nn.Linear(2, 2) for _ in range(4))
        self.calls, self.spoiled_calls = 0, ()

    def forward(self):
        factor = math.nan if self.calls in self.spoiled_calls else 1
        self.calls += 1
        x = self.third(self.second(self.first(torch.ones(2))))
        return self.last(edited(x, lambda grad: grad * factor)).sum()


def complaints(spoiled_calls, log, steps):
    model = Spoiled()
    model.spoiled_calls = spoiled_calls
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with warnings.catch_warnings(record=True) as caught, attach(model, {"log": log}, optimizer=optimizer):
        warnings.simplefilter("always")
        for _ in range(steps):
            state = copy.deepcopy(model.state_dict())
            optimizer.zero_grad()
            model().backward()
            optimizer.step()
            model.load_state_dict(state)
    return [str(one.message) for one in caught if one.category is SurgeryWarning]


def test_the_warning_comes_once_and_names_the_places_nearest_the_loss():
    [message] = complaints((2, 3), {"every_n_steps": 1}, 4)
    assert "step 2. " in message
    assert "in the parameters of 'third', the parameters of 'second', the parameters of 'first'. " in message
    [message] = complaints((1,), {"every_n_steps": 2, "activations": "*"}, 2)
    assert "in the output of 'third', the parameters of 'third', the output of 'second', and 3 more. " in message


def test_the_warning_says_only_what_is_known_of_the_start():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with (
        warnings.catch_warnings(record=True) as caught,
        attach(model, {"log": {"every_n_steps": 5}}, optimizer=optimizer),
    ):
        warnings.simplefilter("always")
        for step in range(5):
            optimizer.zero_grad()
            model(torch.tensor([math.nan if step == 1 else 1.0])).square().backward()
            optimizer.step()
    message = str(caught[0].message)
    assert "seen at step 4. It is in all 2 measured places" in message
    assert "any step since the last logged one" in message
    assert "parameters of" not in message
    assert "any step" not in BackwardOrder(None).complaint(4, ["here"], ["grad_norm/total"], every_n_steps=1)


def test_a_step_that_is_not_logged_warns_only_with_peaks():
    assert complaints((0,), {"every_n_steps": 2}, 2) == []
    [message] = complaints((0,), {"every_n_steps": 2, "peaks": True}, 2)
    assert "before step 1. It shows in grad_norm/peak" in message


def test_weights_that_overflow_are_not_called_a_non_finite_gradient():
    model = nn.Linear(1, 1, bias=False)
    metrics = metrics_of(model, lambda: model(torch.full((1,), 1e10)).sum(), {"updates": "**"}, lr=1e30)
    assert (metrics["update_ratio/weight"], metrics["grad_norm/total"]) == (math.inf, 1e10)


def scaled_metrics(scale, gradient):
    model, scaler = nn.Linear(1, 1, bias=False), torch.amp.GradScaler("cpu", init_scale=scale)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    log = {"every_n_steps": 1, "activations": "."}
    with attach(model, {"log": log}, optimizer=optimizer, scaler=scaler) as surgery:
        scaler.scale(gradient * model(torch.ones(1)).sum()).backward()
        scaler.step(optimizer)
    return surgery.metrics["grad_norm/total"], surgery.metrics["activation_grad_norm/."]


def test_the_loss_scale_is_taken_out_and_only_an_overflow_that_it_cannot_cure_warns():
    assert scaled_metrics(1024.0, 3) == (3, 3)
    assert scaled_metrics(1e30, 1e10) == (math.inf, math.inf)
    with pytest.warns(SurgeryWarning, match="non-finite"):
        scaled_metrics(0.5, math.inf)


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(str(func))
        return func(*args, **kwargs or {})


class Transfers(TorchFunctionMode):
    """Lets tensors leave the meta device by `.cpu()`. Any other wait for their values raises."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.cpu:
            self.names.append("cpu")
            return torch.ones_like(args[0], device="cpu")
        return func(*args, **kwargs or {})


def watched_steps(watcher, rules, device="cpu"):
    """What the watcher sees on each of four steps."""
    model, seen = Net().to(device), []
    optimizer = model.configure_optimizers()
    surgery = rules and attach(model, rules, optimizer=optimizer)
    for x, y in batches(32):
        with watcher() as mode:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
        seen.append(mode.names)
    if surgery:
        surgery.remove()
    return seen


def test_a_step_that_is_not_logged_runs_no_more_ops():
    plain, logged = (
        watched_steps(Ops, None),
        watched_steps(Ops, {"log": ALL | {"activations": "*", "every_n_steps": 2}}),
    )
    assert [one == other for one, other in zip(plain, logged, strict=True)] == [True, False, True, False]


def test_a_logged_step_has_one_transfer_to_the_host_and_peaks_add_none():
    rules = {"r": {"kind": "scale", "output": "act", "factor": 2}, "c": {"kind": "clip", "parameter": ".", "norm": 1}}
    log = ALL | {"activations": "*", "peaks": True, "every_n_steps": 2}
    assert watched_steps(Transfers, {"rules": rules, "log": log}, "meta") == [[], ["cpu"], [], ["cpu"]]


class Window(nn.Module):
    def forward(self, x):
        return x[1:, :, ::2]


USES = {
    "plain": lambda y, x: y.sin(),
    "in place": lambda y, x: y.relu_().sin(),
    "twice in place": lambda y, x: y.mul_(3).tanh_(),
    "part in place": lambda y, x: (y[0].mul_(5), y.sin())[1],
    "read, then in place": lambda y, x: (2 * y).cos() + y.relu_(),
    "through a view": lambda y, x: y.transpose(0, 1).mul_(3).sin(),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("with_rule", [False, True])
@pytest.mark.parametrize("layer", [lambda: nn.Linear(4, 4), nn.Flatten, Window], ids=["linear", "flatten", "slice"])
def test_the_activation_norm_of_a_view_survives_in_place_ops(layer, with_rule, use):
    model, x = nn.Sequential(nn.Linear(4, 4), layer()), torch.randn(3, 2, 4)
    plain, factor = copy.deepcopy(model), 0.5 if with_rule else 1
    output = plain(x)
    output.retain_grad()
    USES[use](edited(output, lambda grad: grad * factor), x).sum().backward()
    rules = {"r": {"kind": "scale", "output": "1", "factor": factor}} if with_rule else {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with attach(
        model, {"rules": rules, "log": {"every_n_steps": 1, "activations": "1"}}, optimizer=optimizer
    ) as surgery:
        USES[use](model(x), x).sum().backward()
        optimizer.step()
    assert surgery.metrics["activation_grad_norm/1"] == pytest.approx(norm_of([output.grad]), rel=1e-5)
    assert_identical(gradients(model), gradients(plain))


def test_the_activation_norm_joins_calls_and_nested_outputs():
    class Pair(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return {"y": y, "rest": (y, 2 * x, torch.ones(1))}

    model, x = nn.Sequential(Pair(2, 2)), torch.ones(2, requires_grad=True)

    def loss():
        first, second = model(x), model(x)
        return (3 * first["y"] + first["rest"][0] + 2 * second["y"] + 5 * second["rest"][1]).sum()

    norm = metrics_of(model, loss, {"activations": "0"})["activation_grad_norm/0"]
    assert norm == pytest.approx(math.sqrt(2 * (4**2 + 2**2 + 5**2)))
