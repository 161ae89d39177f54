"""A model that runs backward passes of its own."""

import pytest
import torch
from torch import func, nn
from torch.utils.checkpoint import checkpoint

from gradsurgery import GradSurgery, RuleError, SurgeryWarning, attach, explain
from tests.support import by_hand
from tests.support.checks import assert_identical, assert_same, differ, gradients, one_rule, traces
from tests.support.fits import Net, batches, dataset, fit, weights
from tests.support.loops import LOGGED, loss_on, train
from tests.support.zoo import Calling

X = dataset()[:8][0]
WATCHED = {"log": {"every_n_steps": 1, "activations": "act"}}


def penalised(run, is_inner=None):
    """A loss with a gradient penalty. `is_inner` is a list that is not empty during the inner pass."""
    x, is_inner = X.clone().requires_grad_(), [] if is_inner is None else is_inner
    y = run(x).square().mean()
    is_inner.append(True)
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    is_inner.clear()
    return y + slope.square().sum()


CHANGES = {
    "scale": ({"kind": "scale", "factor": 0.1}, lambda grad: 0.1 * grad),
    "clip": ({"kind": "clip", "value": 0.001}, lambda grad: grad.clamp(-0.001, 0.001)),
}


def by_hand_in(passes, change):
    model, is_inner = Net(), []

    def chosen(grad):
        return grad if is_inner and passes == "backward" else change(grad)

    penalised(lambda x: model.head(by_hand.edited(model.act(model.encoder(x)), chosen)), is_inner).backward()
    return gradients(model)


@pytest.mark.parametrize("passes", ["all", "backward"])
@pytest.mark.parametrize(("keys", "change"), CHANGES.values(), ids=CHANGES)
def test_a_rule_acts_in_the_passes_that_it_names(keys, change, passes):
    model = Net()
    before = traces(model)
    with attach(model, one_rule(output="act", passes=passes, **keys)):
        for _ in range(2):  # The second call takes the shortcut.
            model.zero_grad(), penalised(model).backward()
            assert_same(gradients(model), by_hand_in(passes, change))
    assert differ(by_hand_in("all", change), by_hand_in("backward", change))
    assert traces(model) == before


def test_under_the_compiler():
    model = Net()
    with attach(model, one_rule(kind="scale", output="act", factor=0.1, passes="backward")):
        compiled = torch.compile(model, backend="aot_eager")
        (slope,) = torch.autograd.grad(compiled(X).sum(), model.encoder.bias)
        compiled(X).sum().backward()
    assert_same(model.encoder.bias.grad, 0.1 * slope)


def test_the_true_gradient_includes_a_forward_factor():
    x = torch.ones(1, requires_grad=True)
    with attach(model := nn.Identity(), one_rule(kind="scale", output=".", forward_factor=3, passes="backward")):
        model(x).backward()
        assert (torch.autograd.grad(model(x), x)[0], x.grad) == (3, 1)


@pytest.mark.parametrize(
    "keys",
    [
        {"kind": "scale", "output": "act", "factor": 2},
        {"kind": "transfer", "module": "act"},
        {"kind": "replace_saved", "module": ".", "with": "bf16"},
    ],
    ids=lambda keys: keys["kind"],
)
def test_left_out_it_acts_in_all_with_one_warning(keys):
    class Penalised(Net):
        def training_step(self, batch, index):
            return penalised(self)

    model, told = Penalised(), Penalised()
    with pytest.warns(SurgeryWarning, match="rule 'r'.*`passes: all`.*`passes: backward`") as caught:
        fit(model, GradSurgery(one_rule(**keys)))
    fit(told, GradSurgery(one_rule(passes="all", **keys)))
    assert sum(warning.category is SurgeryWarning for warning in caught) == 1
    assert_identical(weights(model), weights(told))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"kind": "transfer", "module": "act"}, "the true gradient is gone"),
        ({"kind": "replace_saved", "module": "act", "with": "int8"}, "the true gradient is gone"),
        ({"kind": "scale", "parameter": ".", "factor": 2}, "means nothing for 'parameter'"),
    ],
)
def test_where_backward_is_refused(keys, message):
    with pytest.raises(RuleError, match=message):
        explain(Net(), one_rule(passes="backward", **keys))


@pytest.mark.parametrize("name", ["grokfast", "noise"])
def test_logs_and_state_leave_out_a_pass_that_trains_nothing(name):
    def with_saliency(model, step):
        torch.autograd.grad(1000 * model(X).sum(), model.encoder.bias)
        return loss_on(model, step)

    args = {"std": 0.01} if name == "noise" else {}
    rules = one_rule(kind="transform", output="act", passes="all", with_=name, args=args) | WATCHED
    assert_identical(train(Net(), rules, loss=with_saliency), train(Net(), rules))


def test_in_a_step_without_a_backward_they_count_the_others():
    model, metrics = Net(), []
    optimizer, rules = (
        model.configure_optimizers(),
        one_rule(kind="transform", output="act", with_="grokfast") | WATCHED,
    )
    with attach(model, rules, optimizer=optimizer) as surgery:
        for step in range(4):
            for weight, grad in zip(
                model.parameters(), torch.autograd.grad(loss_on(model, step), model.parameters()), strict=True
            ):
                weight.grad = grad
            optimizer.step()
            metrics.append(surgery.metrics)
    expected, logged = train(Net(), rules)
    assert_identical((weights(model), metrics), (expected[-1], logged))


class Tiled(torch.autograd.Function):
    """Computes a module again in backward, in two tiles, with `autograd.grad`."""

    @staticmethod
    def forward(ctx, x, module):
        ctx.save_for_backward(x)
        ctx.module = module
        return module(x)

    @staticmethod
    def backward(ctx, grad):
        tiles = [tile.requires_grad_() for tile in ctx.saved_tensors[0].detach().chunk(2)]
        with torch.enable_grad():
            pairs = zip(tiles, grad.chunk(2), strict=True)
            return torch.cat([torch.autograd.grad(ctx.module(tile), tile, part)[0] for tile, part in pairs]), None


@pytest.mark.parametrize("passes", [None, "backward"])
@pytest.mark.parametrize("way", ["tiled", "reentrant", "inputs"])
def test_passes_that_are_the_training_gradient_count(way, passes):
    def run(way):
        model = Net()
        optimizer = model.configure_optimizers()
        with attach(
            model, one_rule(kind="scale", output="act", factor=2, passes=passes) | WATCHED, optimizer=optimizer
        ) as surgery:
            h = model.encoder(X)
            h = (
                Tiled.apply(h, model.act)
                if way == "tiled"
                else checkpoint(model.act, h, use_reentrant=way == "reentrant")
            )
            model.head(h).sum().backward(inputs=list(model.parameters()) if way == "inputs" else None)
            optimizer.step()
        return gradients(model), surgery.metrics

    assert_same(run(way), run("plain"), rtol=1e-5, atol=1e-6)


def test_combine_leaves_an_inner_pass_alone():
    model = nn.ModuleDict({"trunk": nn.Identity(), "a": Calling(lambda h: 2 * h), "b": Calling(lambda h: 4 * h)})
    x = torch.ones(1, requires_grad=True)
    with attach(model, one_rule(kind="combine", output="trunk", heads=["a", "b"], with_="mean", passes="backward")):
        loss = model.a(h := model.trunk(x)) + model.b(h)
        (slope,) = torch.autograd.grad(loss, x, retain_graph=True)
        loss.backward()
    assert (slope, x.grad) == (6, 3)


def jacobian(run):
    return torch.autograd.functional.jacobian(run, X[0])


TRANSFORMS = {
    "grad": lambda run: func.grad(lambda x: run(x)[0])(X[0]),
    "jacrev": lambda run: func.jacrev(run)(X[0])[0],
    "jacfwd": lambda run: func.jacfwd(run)(X[0])[0],
    "vjp": lambda run: func.vjp(run, X[0])[1](torch.tensor([1.0, 0]))[0],
    "vmap of grad": lambda run: func.vmap(func.grad(lambda x: run(x)[0]))(X)[0],
    "vmap, then backward": lambda run: (x := X.clone().requires_grad_(), func.vmap(run)(x)[0, 0].backward())[0].grad[0],
    "batched gradients": lambda run: torch.autograd.functional.jacobian(run, X[0], vectorize=True)[0],
}
RULES = {
    "input": {"kind": "scale", "input": "act", "factor": 0.3},
    "slice": {"kind": "scale", "output": "act", "factor": -2, "slice": {"dim": -1, "stop": 5}},
    "transfer": {"kind": "transfer", "module": "act"},
    **{
        name: {"kind": "transfer", "module": "act", "through": name}
        for name in ("clip", "atan", "fast_sigmoid", "gelu")
    },
    "pair": {"kind": "transfer", "source": "encoder", "target": "act"},
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("keys", RULES.values(), ids=RULES)
def test_under_torch_func_a_rule_gives_what_it_gives_in_plain_autograd(keys, transform):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with attach(model, one_rule(passes="all", **keys) | WATCHED, optimizer=optimizer):
        found, expected = transform(model), jacobian(model)[0]
        assert_identical(func.vmap(model)(X), Net()(X))
        model(X).sum().backward(), optimizer.step()
    assert_same(found, expected)
    assert differ({0: found}, {0: jacobian(model)[0]})


@pytest.mark.parametrize("transform", [*TRANSFORMS.values(), lambda run: func.hessian(run)(X[0])])
def test_logging_changes_nothing_there(transform):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with attach(model, WATCHED, optimizer=optimizer):
        assert_identical(transform(model), transform(Net()))
        optimizer.step()


def test_an_ensemble_under_vmap_is_logged_as_one_batch():
    def run(wrap):
        return train(
            Net(),
            one_rule(kind="scale", output="act", factor=2) | WATCHED,
            loss=lambda model, step: wrap(model)(X).sum(),
            steps=1,
        )

    assert_same(run(func.vmap), run(lambda model: model), rtol=1e-5, atol=1e-6)


def test_a_module_that_works_in_place_still_reaches_its_callers_tensor_there():
    def run(x):
        h = x * 1
        model(h)
        return h.sum()

    with attach(model := nn.ReLU(inplace=True), one_rule(kind="scale", input=".", factor=3)):
        slope, value = func.grad_and_value(run)(torch.tensor([-1.0, 2.0]))
    assert (slope.tolist(), value) == ([0, 3], 2)


def test_other_kinds_need_passes_backward_there():
    model, keys = Net(), {"kind": "clip", "output": "act", "norm": 0.001}
    with pytest.raises(RuleError, match=r"rule 'r'.*Add `passes: backward`"), attach(model, one_rule(**keys)):
        TRANSFORMS["vmap of grad"](model)
    with attach(model, one_rule(passes="backward", **keys) | LOGGED, optimizer=model.configure_optimizers()):
        assert_same(TRANSFORMS["vmap of grad"](model), TRANSFORMS["vmap of grad"](Net()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_inner_pass_in_a_checkpoint_is_no_training_pass_although_it_makes_no_graph(reentrant):
    def block(x):
        with torch.enable_grad():
            (slope,) = torch.autograd.grad(model(probe := x.detach().requires_grad_()), probe)
        return x * slope + 0 * model(x)

    x = torch.zeros(1, requires_grad=True)
    with attach(model := nn.Tanh(), one_rule(kind="scale", input=".", factor=0.1, passes="backward")):
        checkpoint(block, x, use_reentrant=reentrant).backward()
    assert x.grad == 1


def test_a_function_whose_backward_uses_torch_func_is_part_of_the_training_pass():
    class Own(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(torch.enable_grad()(lambda ctx, grad: func.vjp(model, torch.zeros(1))[1](grad)[0]))

    x = torch.zeros(1, requires_grad=True)
    with attach(model := nn.Tanh(), one_rule(kind="scale", input=".", factor=0.5, passes="backward")):
        Own.apply(x).backward()
    assert x.grad == 0.5


@pytest.mark.parametrize("name", ["grokfast", "noise"])
def test_gradients_in_validation_and_the_sanity_check_leave_the_state_alone(name):
    class Validated(Net):
        @torch.enable_grad()
        def validation_step(self, batch, index):
            torch.autograd.grad(self(batch[0]).sum(), self.encoder.bias)
            self(x := batch[0].clone().requires_grad_()).sum().backward(inputs=[x])

        def val_dataloader(self):
            return batches(8)

    rules = one_rule(kind="transform", output="act", with_=name, args={"std": 0.01} if name == "noise" else {})
    fit(validated := Validated(), GradSurgery(rules), max_epochs=2)
    fit(plain := Net(), GradSurgery(rules), max_epochs=2)
    assert_identical(weights(validated), weights(plain))


def test_what_combine_cannot_follow_is_refused():
    model = nn.ModuleDict({"trunk": nn.Identity(), "a": Calling(lambda h: 2 * h), "b": Calling(lambda h: 4 * h)})
    x, rules = (
        torch.ones(1, requires_grad=True),
        one_rule(kind="combine", output="trunk", heads=["a", "b"], with_="mean", passes="backward"),
    )

    def both(x):
        return (model.a(h := model.trunk(x)) + model.b(h)).sum()

    with attach(model, rules):
        both(x).backward()
        assert func.grad(both)(x) == 6
        with pytest.raises(RuleError, match="cannot act on what was computed under"):
            func.vmap(both)(x).backward()
        with pytest.raises(RuleError, match="would miss what the heads send"):
            torch.autograd.grad(model.a(h := model.trunk(x)) + h, h)
