import pytest
import torch
from torch import nn

from gradsurgery import GradSurgery, RuleError, attach, explain
from tests.support.by_hand import edited, norm_of
from tests.support.checks import assert_identical, assert_same, differ, one_rule
from tests.support.fits import Net, batches, fit, weights
from tests.support.loops import after_rules, loss_on, overflowing_at, train


def transform(with_, **keys):
    place = {} if {"input", "output"} & keys.keys() else {"parameter": "."}
    return one_rule(kind="transform", with_=with_, **place | keys)


def grokfast(alpha=0.98, gain=2):
    averages = []

    def change(g):
        averages.append(alpha * averages[-1] + (1 - alpha) * g if averages else g.clone())
        return g + gain * averages[-1]

    return change


def centralize():
    return lambda g: torch.stack([row - row.mean() for row in g]) if g.dim() > 1 else g


def with_previous(g, context):
    """Keeps the very tensor that it gets."""
    previous = context.state.get("previous", g)
    context.state["previous"] = g
    return (g + previous) / 2


def with_previous_by_hand():
    seen = []
    return lambda g: seen.append(g.clone()) or (g + seen[-2:][0]) / 2


def summing(g, context):
    """Works in place, and returns the very tensor that it keeps."""
    return context.state.setdefault("sum", torch.zeros_like(g)).add_(g.mul_(0.5))


def summing_by_hand():
    seen = []
    return lambda g: seen.append(g / 2) or sum(seen)


FORMULAS = {
    "centralize": ("centralize", {}, centralize),
    "normalize": ("normalize", {}, lambda: lambda g: g / g.norm()),
    "grokfast": ("grokfast", {}, grokfast),
    "grokfast with args": ("grokfast", {"alpha": 0.5, "gain": 3}, lambda: grokfast(0.5, 3)),
    "with_previous": (with_previous, {}, with_previous_by_hand),
    "summing": (summing, {}, summing_by_hand),
}
each_formula = pytest.mark.parametrize(("callee", "args", "formula"), FORMULAS.values(), ids=FORMULAS)


@each_formula
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_parameters_follow_the_formula(callee, args, formula, dtype):
    shapes = [(), (5,), (4, 3), (3, 2, 2, 2)]
    steps = [[torch.randn(shape).to(dtype) for shape in shapes] for _ in range(3)]
    handed, metrics = after_rules(transform(callee, args=args), steps[0], *steps)
    changes = [formula() for _ in shapes]
    expected = [[change(g.double()).to(dtype) for change, g in zip(changes, grads, strict=True)] for grads in steps]
    assert_same(handed, expected, rtol=4 * torch.finfo(dtype).eps, atol=4 * torch.finfo(dtype).eps)
    assert metrics[-1]["rules/r/before"] == pytest.approx(norm_of(steps[-1]))
    assert metrics[-1]["rules/r/after"] == pytest.approx(norm_of(handed[-1]))


@each_formula
def test_activations_follow_the_formula_and_a_skip_keeps_its_gradient(callee, args, formula):
    model, plain, change = Net(), Net(), formula()
    model.forward = lambda x: model.head(model.act(h := model.encoder(x)) + h)
    plain.forward = lambda x: plain.head(edited(plain.act(h := plain.encoder(x)), change) + h)
    actual, _ = train(model, transform(callee, args=args, output="act"))
    assert_same(actual, train(plain)[0])


@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_normalize_at_the_ends_of_the_range(size):
    (handed,), _ = after_rules(transform("normalize"), [torch.ones(2)], [torch.tensor([3.0, -4]) * size])
    assert_same(handed[0], torch.tensor([0.6, -0.8]) * bool(size))


def test_grokfast_does_not_stall_in_bf16():
    ones = torch.ones(1, dtype=torch.bfloat16)
    handed, _ = after_rules(transform("grokfast", args={"alpha": 0.999}), [ones], [ones], *[[ones * 2]] * 100)
    assert handed[-1][0].item() == pytest.approx(2 + 2 * (2 - 0.999**100), abs=0.02)


def noise_of(steps=1, **args):
    zeros = [torch.zeros(20_000)] * 2
    return after_rules(transform("noise", args=args), zeros, *[zeros] * steps)[0]


def test_noise_is_normal_decays_and_is_fresh_for_each_site_and_step():
    drawn = noise_of(4, std=0.5, decay=0.55)
    units = torch.stack([one / (0.5 / (1 + step) ** 0.55) for step, pair in enumerate(drawn) for one in pair])
    assert_same(units @ units.T / 20_000, torch.eye(8), rtol=0, atol=0.04)
    assert (units.abs() < 1).float().mean() == pytest.approx(0.683, abs=0.01)


def test_noise_has_a_stream_of_its_own():
    before = torch.get_rng_state()
    first = noise_of(std=1)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(5)
    assert_identical(noise_of(std=1), first)
    assert not torch.equal(noise_of(std=1, seed=1)[0][0], first[0][0])


def test_noise_is_added_to_an_activation_afresh_in_each_call():
    model, inputs = nn.Sequential(nn.Identity()), [torch.zeros(5_000, requires_grad=True) for _ in range(2)]
    with attach(model, transform("noise", input="0", args={"std": 2})):
        sum(model(x).sum() * 10 for x in inputs).backward()
    assert inputs[0].grad.mean() == pytest.approx(10, abs=0.1)
    assert (inputs[0].grad - inputs[1].grad).std() == pytest.approx(8**0.5, abs=0.1)


@pytest.mark.parametrize(
    "callee", ["centralize", "normalize", lambda g, context: g * 2, lambda g, context: g.to_dense() * 2]
)
@pytest.mark.parametrize("sparse_dims", [1, 2])
def test_sparse_gradients_stay_sparse(callee, sparse_dims):
    dense = torch.tensor([[0.0, 0, 0], [1, 0, 5], [2, 3, 4]])
    halves = torch.cat([dense[None] / 2] * 2).to_sparse(sparse_dims + 1)
    grad = torch.sparse_coo_tensor(halves.indices()[1:], halves.values(), dense.shape, check_invariants=True)
    ((actual,),), _ = after_rules(transform(callee), [dense], [grad])
    assert actual.is_sparse
    assert_same([[actual.to_dense()]], after_rules(transform(callee), [dense], [dense])[0])


@pytest.mark.parametrize(("callee", "args"), [("noise", {"std": 1}), ("grokfast", {})])
def test_what_would_fill_a_sparse_gradient_is_refused(callee, args):
    with pytest.raises(RuleError, match=r"rule 'r'.*sparse gradient of '0' dense. Exclude"):
        after_rules(transform(callee, args=args), [torch.eye(2)], [torch.eye(2).to_sparse(1)])


@pytest.mark.parametrize("place", [{"parameter": "head.weight"}, {"input": "head"}, {"output": "act"}], ids=str)
def test_the_context_under_a_trainer(place):
    seen, values = [], []

    def look(g, context, *, label):
        context.state["calls"] = context.state.get("calls", 0) + 1
        seen.append((context.name, context.step, context.state["calls"], label))
        assert_identical(context.value, values[-1])
        assert_identical(context.batch, list(batches())[context.step])
        return g

    model = Net()
    model.head.register_forward_pre_hook(
        lambda head, args: values.append((head.weight if "parameter" in place else args[0]).detach().clone())
    )
    fit(model, GradSurgery(transform(look, args={"label": "x"}, **place)), max_steps=3)
    assert seen == [(*place.values(), step, step + 1, "x") for step in range(3)]


def test_under_attach_there_is_no_batch_and_each_site_has_its_state():
    contexts = []
    train(Net(), transform(lambda g, context: contexts.append(context) or g, output=["act", "head"]), steps=2)
    assert [(one.name, one.batch) for one in contexts] == [("head", None), ("act", None)] * 2
    assert contexts[0].state is contexts[2].state is not contexts[1].state


def test_a_value_that_was_overwritten_is_not_handed_out():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True))
    rules = transform(lambda g, context: g * context.value, output="0")
    with attach(model, rules), pytest.raises(RuleError, match="changed in place"):
        model(torch.ones(2)).sum().backward()


STATEFUL = [("grokfast", {"alpha": 0.5}), (with_previous, {}), ("normalize", {})]


@pytest.mark.parametrize(("callee", "args"), STATEFUL)
@pytest.mark.parametrize("place", [{}, {"output": "act"}], ids=["parameter", "output"])
@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scaler_sees_an_overflow_and_the_rule_forgets_it(callee, args, place, fused):
    scaler, rules = torch.amp.GradScaler("cpu", init_scale=1024), transform(callee, args=args, **place)
    actual, _ = train(Net(fused=fused), rules, scaler=scaler, loss=overflowing_at(1))
    assert scaler.get_scale() == 512
    assert_same(actual[1:], train(Net(), rules, steps=3)[0])


def test_a_function_cannot_hide_an_overflow():
    model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer = torch.optim.SGD(model.encoder.parameters())
    rules = transform(lambda g, context: torch.ones_like(g), output="act")
    train(model, rules, optimizer=optimizer, scaler=scaler, loss=overflowing_at(0), steps=1)
    assert scaler.get_scale() == 512


def test_an_overflow_that_a_later_rule_discards_stays_out_of_the_state():
    model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=1024)
    rules = transform("grokfast", output="act")
    rules["rules"]["stop"] = {"kind": "scale", "output": "encoder", "factor": 0, "until_step": 1}
    optimizer = torch.optim.SGD(model.encoder.parameters(), lr=0.1)
    history, _ = train(model, rules, optimizer=optimizer, scaler=scaler, loss=overflowing_at(0))
    assert scaler.get_scale() == 1024
    assert differ(history[0], history[-1])


@pytest.mark.parametrize("place", [{"parameter": "head.bias"}, {"output": "act"}], ids=str)
def test_under_lbfgs_the_state_takes_the_first_closure_call(place):
    seen = {}

    def count(g, context):
        seen.setdefault(context.step, []).append(context.state.get("calls", 0))
        context.state["calls"] = seen[context.step][-1] + 1
        return g

    fit(Net(torch.optim.LBFGS, max_iter=3), GradSurgery(transform(count, **place)), max_steps=3)
    assert [(counts[0], len(counts)) for counts in seen.values()] == [(0, 3), (1, 3), (2, 3)]


@pytest.mark.parametrize(("callee", "args"), [*STATEFUL[:2], ("noise", {"std": 0.1})])
def test_a_resumed_run_equals_an_unbroken_one(callee, args):
    rules, whole, resumed = transform(callee, args=args), Net(), Net()
    fit(whole, GradSurgery(rules), max_epochs=2, data=batches(16))
    fit(Net(), GradSurgery(rules), data=batches(16)).save_checkpoint("half.ckpt")
    fit(resumed, GradSurgery(rules), max_epochs=2, data=batches(16), ckpt_path="half.ckpt")
    assert_identical(weights(resumed), weights(whole))


@pytest.mark.parametrize("place", [{"parameter": "encoder.weight"}, {"output": "encoder"}], ids=str)
@pytest.mark.parametrize(
    ("callee", "message"),
    [
        (lambda g, context: g[0], "gave shape .*encoder.*Return a tensor of that shape"),
        (lambda g, context: None, "gave a NoneType.*Return a tensor"),
        (lambda g, context: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_bad_function_is_named(place, callee, message):
    with pytest.raises(RuleError, match=f"rule 'r'.*{message}"):
        train(Net(), transform(callee, **place))


def test_grokfast_refuses_an_activation_that_changes_shape():
    def loss(model, step):
        return loss_on(model, 0) if step else model(torch.ones(1, 6)).sum()

    with pytest.raises(RuleError, match=r"rule 'r'.*shape went from \(1, 16\) to \(8, 16\)"):
        train(Net(), transform("grokfast", output="act"), loss=loss)


@pytest.mark.parametrize(
    ("callee", "args", "message"),
    [
        ("normalise", {}, "Did you mean 'normalize'"),
        ("noise", {}, "std"),
        ("noise", {"std": -1}, "std"),
        ("grokfast", {"alpha": 2}, "alpha"),
        ("grokfast", {"gian": 2}, "Did you mean 'gain'"),
        (lambda g: g, {}, "cannot be called with 2"),
        ("elsewhere:function", {}, "allow_imports"),
    ],
)
def test_bad_input(callee, args, message):
    with pytest.raises(RuleError, match=f"rule 'r'.*{message}"):
        explain(Net(), transform(callee, args=args))
