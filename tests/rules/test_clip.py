import io

import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from gradsurgery import GradSurgery, RuleError, SurgeryWarning, attach, explain
from gradsurgery._rules.percentile import add_and_find
from gradsurgery._session.rule_states import storable
from tests.support.by_hand import edited, norm_of
from tests.support.checks import assert_identical, assert_same, backward, differ, one_rule
from tests.support.fits import Net, fit, weights
from tests.support.loops import LOGGED, after_rules, loss_on, overflowing_at, train

LIMITS = [{"norm": 0.1}, {"value": 0.01}, {"adaptive": 0.02}, {"percentile": 20}]
each_limit = pytest.mark.parametrize("limit", LIMITS, ids=lambda limit: next(iter(limit)))


def clip(**keys):
    return one_rule(kind="clip", **keys if {"input", "output"} & keys.keys() else {"parameter": "."} | keys)


def adaptively(parameter, ratio, dim=0):
    pairs = [(parameter.grad, parameter)]
    if parameter.dim() > 1:
        pairs = zip(parameter.grad.unbind(dim), parameter.unbind(dim), strict=True)
    for grad, weight in pairs:
        most = ratio * max(norm_of([weight]), 1e-3)
        if norm_of([grad]) > most:
            grad.mul_(most / norm_of([grad]))


def oracle(parameters, norm=None, value=None, adaptive=None, percentile=None):
    parameters, seen = list(parameters), []

    def by_hand(step):
        seen.append(norm_of(one.grad for one in parameters))
        if value:
            clip_grad_value_(parameters, value)
        elif adaptive:
            for one in parameters:
                adaptively(one, adaptive)
        else:
            clip_grad_norm_(parameters, norm or np.percentile(seen, percentile))

    return by_hand


@each_limit
def test_parameters_train_as_by_hand(limit):
    plain = Net()
    expected, _ = train(plain, by_hand=oracle(plain.encoder.parameters(), **limit), steps=8)
    assert_same(train(Net(), clip(parameter="encoder", **limit), steps=8)[0], expected, rtol=1e-6, atol=1e-7)
    assert differ(expected[-1], train(Net(), steps=8)[0][-1])


@each_limit
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_and_odd_shapes(limit, dtype):
    shapes = [(), (0, 3), (5,), (4, 3, 2)]
    values = [torch.randn(shape).to(dtype) for shape in shapes]
    steps = [[(torch.randn(shape) * size).to(dtype) for shape in shapes] for size in (1e3, 1e4)]
    handed, _ = after_rules(clip(**limit), values, *steps)
    wide = [nn.Parameter(value.double()) for value in values]
    by_hand = oracle(wide, **limit)
    for actual, grads in zip(handed, steps, strict=True):
        for one, grad in zip(wide, grads, strict=True):
            one.grad = grad.to(torch.float64, copy=True)
        by_hand(0)
        assert_same(actual, [one.grad.to(dtype) for one in wide])


@each_limit
def test_a_sparse_gradient_is_clipped_like_its_dense_form(limit):
    values, parts = [torch.randn(5, 3), torch.randn(2)], torch.randn(3, 3)
    steps = [
        [torch.sparse_coo_tensor([[1, 4, 1]], parts * size, (5, 3), check_invariants=True), torch.ones(2)]
        for size in (1, 5)
    ]
    (_, actual), _ = after_rules(clip(**limit), values, *steps)
    (_, expected), _ = after_rules(clip(**limit), values, *([one.to_dense() for one in grads] for grads in steps))
    assert actual[0].is_sparse
    assert_same([one.to_dense() for one in actual], expected)
    assert not torch.allclose(expected[0], steps[1][0].to_dense())


@pytest.mark.parametrize("dim", [1, -1])
def test_adaptive_along_another_dimension_and_for_zero_weights(dim):
    expected = nn.Parameter(torch.randn(3, 4, 2))
    expected.data[:, 0] = expected.data[..., 0] = 0
    expected.grad = torch.randn(3, 4, 2)
    (actual,), _ = after_rules(clip(adaptive=0.5, dim=dim), [expected.data], [expected.grad])
    adaptively(expected, 0.5, dim)
    assert_same(actual[0], expected.grad, rtol=1e-5, atol=0)


def test_a_tied_parameter_counts_once():
    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Linear(6, 6, bias=False), nn.Linear(6, 2))
    model[1].weight = model[0].weight
    train(model, clip(parameter=["0", "1"], norm=0.01), optimizer=torch.optim.SGD(model.parameters()), steps=1)
    assert norm_of([model[0].weight.grad]) == pytest.approx(0.01)


@each_limit
def test_zeros_stay_zeros_and_none_stays_none(limit):
    steps = [[torch.zeros(2, 2), None], [torch.zeros(2, 2)] * 2]
    handed, metrics = after_rules(clip(**limit), [torch.ones(2, 2)] * 2, *steps)
    assert_identical(handed, steps)
    assert set(metrics[-1].values()) == {0}


@pytest.mark.parametrize("limit", LIMITS[:3], ids=str)
def test_a_finite_gradient_whose_squares_overflow_is_clipped(limit):
    (huge,), (metrics,) = after_rules(clip(**limit), [torch.ones(2, 2)], [torch.full((2, 2), 1e25)])
    (large,), _ = after_rules(clip(**limit), [torch.ones(2, 2)], [torch.full((2, 2), 10.0)])
    assert_same(huge, large)
    assert metrics["rules/r/max_norm"] == pytest.approx(2e25)


@each_limit
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_gradient_that_is_not_finite_passes_untouched(limit, bad):
    grads = [torch.tensor([[bad, 3], [4, 5]]), torch.tensor([[6.0, 7]])]
    with pytest.warns(SurgeryWarning, match="finite"):
        (handed,), (metrics,) = after_rules(clip(**limit), [torch.ones(2, 2), torch.ones(1, 2)], grads)
    assert_identical(handed[0], grads[0])
    is_joint = "norm" in limit or "percentile" in limit
    assert torch.equal(handed[1], grads[1]) == is_joint
    assert metrics["rules/r/clipped_share"] == (not is_joint)


def test_nonfinite_zero():
    rules = clip(norm=1, nonfinite="zero") | {"log": {}}
    (handed,), _ = after_rules(rules, [torch.ones(4)], [torch.tensor([torch.nan, -torch.inf, 3, 4])])
    assert_same(handed, [torch.tensor([0, 0, 0.6, 0.8])])
    model, x = nn.Sequential(nn.Identity()), torch.ones(3, requires_grad=True)
    with attach(model, clip(output="0", value=2, nonfinite="zero")):
        model(x).backward(torch.tensor([torch.inf, 1, -4]))
    assert x.grad.tolist() == [0, 1, -2]


def test_tags_and_a_schedule():
    rules = clip(norm={"from": 8, "to": 2, "over": 2})
    _, metrics = after_rules(rules, [torch.ones(1)] * 2, *[[torch.tensor([3.0]), torch.tensor([4.0])]] * 3)
    tags = [[one[f"rules/r/{tag}"] for tag in ("before", "after", "max_norm", "clipped_share")] for one in metrics]
    assert np.allclose(tags, [[5, 5, 5, 0], [5, 5, 5, 0], [5, 2, 5, 1]])


def shortened(grad):
    return grad * min(1, 0.5 / grad.norm())


@pytest.mark.parametrize("site", [{"input": "act"}, {"output": "encoder"}], ids=str)
@pytest.mark.parametrize(
    ("limit", "change"), [({"norm": 0.5}, shortened), ({"value": 0.1}, lambda g: g.clamp(-0.1, 0.1))]
)
def test_activations_as_by_hand(site, limit, change):
    model, plain, x = Net(), Net(), torch.randn(8, 6)
    plain.forward = lambda x: plain.head(plain.act(edited(plain.encoder(x), change)))
    with attach(model, clip(**site, **limit)):
        actual = backward(model, x)
    assert_same(actual, backward(plain, x))
    assert differ(actual[1], backward(model, x)[1])


@pytest.mark.parametrize("limit", [{"norm": 2}, {"value": 2}], ids=str)
@pytest.mark.parametrize("scale", [None, 1024.0])
def test_an_activation_is_judged_call_by_call_without_the_loss_scale(limit, scale):
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    _, (metrics,) = train(
        model,
        clip(output="0", **limit),
        steps=1,
        optimizer=torch.optim.SGD(model.parameters()),
        loss=lambda model, step: sum(model(torch.ones(1)).sum() * size for size in (1, 1, 1, 5)),
        scaler=scale and torch.amp.GradScaler("cpu", init_scale=scale),
    )
    assert model[0].weight.grad.item() == pytest.approx(5)
    tags = [metrics[f"rules/r/{tag}"] for tag in ("before", "after", "max_norm", "clipped_share")]
    assert tags == pytest.approx([28**0.5, 7**0.5, 5, 0.25])


def test_a_limit_beyond_half_precision_clips_nothing():
    model, x = nn.Sequential(nn.Identity()), torch.ones(2, dtype=torch.float16, requires_grad=True)
    with attach(model, clip(output="0", value=1e6)):
        model(x).backward(torch.full_like(x, 6e4))
    assert x.grad.tolist() == [6e4, 6e4]


SCALED = [*LIMITS, {"norm": 0.1, "nonfinite": "zero"}, {"output": "act", "value": 0.01, "nonfinite": "zero"}]


@pytest.mark.parametrize("keys", SCALED, ids=str)
@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scaler_sees_an_overflow_and_the_rule_forgets_it(keys, fused):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    actual, metrics = train(Net(fused=fused), clip(**keys), scaler=scaler, loss=overflowing_at(2), steps=6)
    expected, expected_metrics = train(Net(), clip(**keys), steps=5)
    assert scaler.get_scale() == 512
    assert_same(actual[:2] + actual[3:], expected)
    assert metrics[-1] == pytest.approx(expected_metrics[-1], rel=1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_under_a_trainer_with_a_loss_scaler(fused):
    model, plain = Net(fused=fused), Net()
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))
    fit(model, GradSurgery(clip(percentile=20)), plugins=precision)
    train(plain, by_hand=oracle(plain.parameters(), percentile=20), steps=8)
    assert_same(weights(model), weights(plain), rtol=0, atol=2e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_a_freeze_does_not_let_a_step_slip_past_a_rule_with_state(fused):
    model, scaler = Net(fused=fused), torch.amp.GradScaler("cpu", init_scale=1024)
    model.head.bias.register_hook(lambda grad: grad * torch.inf)
    rules = clip(parameter="encoder", percentile=20)
    rules["rules"]["hold"] = {"kind": "freeze", "parameter": "head"}
    fit(model, GradSurgery(rules), plugins=MixedPrecision("16-mixed", "cpu", scaler), max_steps=1)
    assert scaler.get_scale() == 512
    assert_identical(weights(model), weights(Net()))


@pytest.mark.parametrize("limit", LIMITS[:3], ids=str)
def test_off_the_cpu_no_number_is_read(limit):
    """Meta tensors have none, so reading one raises."""
    tensors = [torch.ones(3, 2, device="meta"), torch.ones(2, device="meta")]
    (handed,), _ = after_rules(clip(**limit) | {"log": {}}, tensors, tensors)
    assert [one.shape for one in handed] == [one.shape for one in tensors]


def test_lbfgs_clips_each_closure_call_and_remembers_the_first():
    model = Net(torch.optim.LBFGS, max_iter=3, lr=1)
    optimizer, calls, firsts = model.configure_optimizers(), [], []

    def closure():
        optimizer.zero_grad()
        loss = loss_on(model, len(firsts)) * (1 + 10 * len(calls)) * (1 + len(firsts))
        loss.backward()
        calls.append(norm_of(one.grad for one in model.parameters()))
        return loss

    with attach(model, LOGGED | clip(percentile=50), optimizer=optimizer) as surgery:
        for _ in range(4):
            calls.clear()
            optimizer.step(closure)
            firsts.append(calls[0])
            assert len(calls) > 1
            assert surgery.metrics["rules/r/max_norm"] == pytest.approx(calls[0])
            assert surgery.metrics["rules/r/after"] == pytest.approx(min(calls[0], np.median(firsts)))
            assert norm_of(one.grad for one in model.parameters()) < calls[-1] * 0.9


@pytest.mark.parametrize("percentile", [0, 10, 33.3, 50, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_running_percentile_is_numpys_also_across_checkpoints(percentile, dtype):
    values = torch.cat([torch.rand(300), torch.linspace(1, 0, 300), torch.randint(3, (200,))]).to(dtype) / 3
    state = {}
    for count, value in enumerate(values, 1):
        expected = np.percentile(values[:count].double().numpy(), percentile)
        assert add_and_find(state, value, percentile) == pytest.approx(expected, rel=1e-12, abs=1e-15)
        if count % 150 == 0:
            assert add_and_find(state, value * torch.nan, percentile) == np.inf
            torch.save(storable(state), file := io.BytesIO())
            state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "no limit. Add one of"),
        ({"norm": 1, "value": 1}, "Keep one"),
        ({"norm": 0}, "norm.*(positive|than 0)"),
        ({"value": -1}, "value.*(positive|than 0)"),
        ({"adaptive": 0}, "adaptive.*(positive|than 0)"),
        ({"norm": {"from": 1, "to": 0, "over": 5}}, "(positive|than 0)"),
        ({"percentile": 101}, "between 0 and 100"),
        ({"output": "act", "percentile": 10}, "parameters only.*use 'norm' or 'value'"),
        ({"input": "act", "adaptive": 1}, "parameters only"),
        ({"norm": 1, "dim": 1}, "belongs to 'adaptive'"),
        ({"adaptive": 1, "dim": 2}, "encoder.weight.*Choose one of its dimensions"),
        ({"norm": 1, "nonfinite": "skip"}, "zero"),
    ],
    ids=str,
)
def test_bad_input(keys, message):
    with pytest.raises(RuleError, match=f"rule 'r'.*{message}"):
        explain(Net(), clip(**keys))


def test_complex_gradients():
    grad = torch.tensor([3 + 4j])
    assert_same(after_rules(clip(norm=1), [grad], [grad])[0], [[grad / 5]])
    with pytest.raises(RuleError, match=r"complex.*Use 'norm'"):
        after_rules(clip(value=1), [grad], [grad])
