"""The narrowing `op`: every spelling, nested scopes, checkpoints, and calls that cannot be seen."""

import copy
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradsurgery import RuleError, SurgeryWarning, attach, custom_gradient
from tests.support.by_hand import edited, scaled, transferred
from tests.support.checks import assert_identical, assert_same, backward, differ, one_rule, traces


class Around(nn.Module):
    """Runs `body` between two layers. Bodies of the same model get the same weights."""

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(1)
        self.first, self.body, self.last = nn.Linear(4, 4), Body(body), nn.Linear(4, 2)

    def forward(self, x):
        return self.last(self.body(self.first(x)))


class Body(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


X = 3 * torch.randn(5, 4, generator=torch.Generator().manual_seed(0))


def check(body, rules, by_hand):
    model = Around(body)
    before = traces(model)
    with attach(model, rules):
        actual = backward(model, X)
    assert traces(model) == before
    expected = backward(Around(by_hand), X)
    assert_identical(actual[0], expected[0])
    assert_same(actual[1], expected[1])
    assert differ(expected[1], backward(model, X)[1])


def ignoring_result(write):
    def body(x):
        x = x.clone()
        write(x)
        return x

    return body


def on_a_view(x):
    x = x.clone()
    x[:2].round_()
    x[2:].round_()
    return x


ROUNDS = {
    "torch.round": torch.round,
    "keyword": lambda x: torch.round(input=x),
    "decimals": lambda x: torch.round(x, decimals=0),
    "method": lambda x: x.round(),
    "special": torch.special.round,
    "aten": torch.ops.aten.round.default,
    "round_": lambda x: x.round_(),
    "torch.round_": torch.round_,
    "result ignored": ignoring_result(torch.Tensor.round_),
    "views": on_a_view,
}


@pytest.mark.parametrize("spelled", ROUNDS.values(), ids=list(ROUNDS))
def test_quantisation_aware_training_matches_fake_quantisation(spelled):
    def train(model, optimizer):
        for _ in range(5):
            optimizer.zero_grad()
            model(X).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    # Bounds that lie between two levels, since conventions for a gradient right on a bound differ.
    def quantise(x):
        levels = spelled(x / 0.25)
        return torch.where(levels.abs() < 7.5, levels, levels.detach().clamp(-7, 7)) * 0.25

    model, peer = Around(quantise), Around(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.25, 0, -7, 7))
    start, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), lr=0.05)
    with attach(model, one_rule(kind="transfer", module="body", op="round"), optimizer=optimizer):
        trained = train(model, optimizer)
    assert_same(trained, train(peer, torch.optim.SGD(peer.parameters(), lr=0.05)))
    assert not torch.allclose(trained["first.weight"], start["first.weight"])


@pytest.mark.parametrize("name", ["relu", "relu_", "F.relu", "torch.relu", "torch.nn.functional.relu", "Tensor.relu"])
def test_any_name_covers_all_spellings(name):
    def body(x):
        return F.relu(x - 1) + torch.relu(x + 1) + (-x).relu_()

    check(body, one_rule(kind="scale", output="body", op=name, factor=3), lambda x: scaled(body(x), 3))


ONE_OPERAND = [
    ("relu", F.relu),
    ("relu", lambda x: F.relu(x, True)),
    ("relu", nn.ReLU(inplace=True)),
    ("relu", ignoring_result(lambda x: F.relu(x, inplace=True))),
    ("leaky_relu", nn.LeakyReLU(0.3, inplace=True)),
    ("hardswish", nn.Hardswish()),
    ("threshold", nn.Threshold(0.1, 2.0)),
    ("dropout", nn.Dropout(0.5, inplace=True)),
    ("dropout", lambda x: F.dropout(x.relu(), 0.0, inplace=True)),
    ("dropout", lambda x: F.dropout(x.relu(), training=False, inplace=True)),
    ("logsigmoid", F.logsigmoid),
    ("softmax", nn.Softmax(-1)),
    ("clip", lambda x: x.clamp_(min=0)),
    ("abs", abs),
    ("neg", operator.neg),
    ("add", lambda x: 1 + x),
    ("add", lambda x: operator.iadd(x, 1)),
    ("sub", lambda x: 1 - x),
    ("sub", lambda x: torch.rsub(x, other=1)),
    ("mul", lambda x: operator.imul(x, x)),
    ("div", lambda x: 2 / x),
    ("div", lambda x: operator.itruediv(x, 2)),
    ("pow", lambda x: 2**x),
    ("pow", lambda x: operator.ipow(x, 2)),
    ("remainder", lambda x: x % 2),
    ("matmul", lambda x: x @ torch.ones(4, 4).triu()),
    ("getitem", lambda x: x[:, [3, 2, 1, 0]]),
    ("cat", lambda x: torch.concat([x[:2], x[2:]])),
    ("max_pool1d", lambda x: F.max_pool1d(x, 3, 1, 1, return_indices=True)[0]),
]


@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize(("op", "body"), ONE_OPERAND)
def test_scale_in_every_spelling(side, op, body):
    def seeded(x):
        torch.manual_seed(3)
        return body(x)

    def by_hand(x):
        torch.manual_seed(3)
        is_squared_in_place = op == "mul"  # Autograd itself cannot differentiate that.
        return scaled(x * x if is_squared_in_place else body(x), -2)

    model = Around(seeded)
    with attach(model, one_rule(kind="scale", op=op, factor=-2, **{side: "body"})):
        actual = backward(model, X)
    assert_same(actual, backward(Around(by_hand), X))


@pytest.mark.parametrize(
    ("op", "pick", "body", "by_hand"),
    [
        ("sub", 1, lambda x: 1 - x - x.sin(), lambda x: 1 - scaled(x, 3) - scaled(x.sin(), 3)),
        ("pow", "exponent", lambda x: 2**x + x**2, lambda x: 2 ** scaled(x, 3) + x**2),
        ("add", "other", lambda x: operator.iadd(x.sin(), x), lambda x: x.sin() + scaled(x, 3)),
        ("add", 1, lambda x: torch.add(input=x.sin(), other=x), lambda x: x.sin() + scaled(x, 3)),
        ("where", 1, lambda x: x.where(x > 0, x.sin()), lambda x: torch.where(x > 0, scaled(x, 3), x.sin())),
    ],
)
def test_pick_follows_the_operands_of_the_op(op, pick, body, by_hand):
    check(body, one_rule(kind="scale", input="body", op=op, pick=pick, factor=3), by_hand)


@custom_gradient
def soft_sign(x):
    return x.sign(), {"x": x}


@soft_sign.backward
def soft_sign_backward(saved, grad):
    return grad / (1 + saved["x"] ** 2)


@pytest.mark.parametrize("body", [torch.tanh, ignoring_result(torch.tanh_)])
@pytest.mark.parametrize(
    ("keys", "by_hand"),
    [
        ({"kind": "function", "module": "body", "with_": soft_sign}, lambda x: transferred(x.atan(), x.sign())),
        ({"kind": "transfer", "module": "body", "through": "gelu"}, lambda x: transferred(F.gelu(x), x.tanh())),
        ({"kind": "scale", "output": "body", "forward_factor": 2}, lambda x: transferred(x.tanh(), 2 * x.tanh())),
        ({"kind": "scale", "input": "body", "forward_factor": 2}, lambda x: transferred(x, 2 * x).tanh()),
        ({"kind": "clip", "output": "body", "value": 0.1}, lambda x: edited(x.tanh(), lambda g: g.clamp(-0.1, 0.1))),
        (
            {"kind": "transform", "input": "body", "with_": "normalize"},
            lambda x: edited(x, lambda g: g / g.norm()).tanh(),
        ),
        (
            {"kind": "scale", "output": "body", "factor": 0, "slice": {"dim": 1, "indices": [1]}},
            lambda x: scaled(x.tanh(), torch.tensor([1, 0, 1, 1])),
        ),
    ],
)
def test_every_kind_on_an_op(body, keys, by_hand):
    check(body, one_rule(op="tanh", **keys), by_hand)


@pytest.mark.parametrize("body", [torch.tanh, ignoring_result(torch.tanh_)])
def test_replace_saved_on_an_op(body):
    def by_hand(x):
        return transferred(x * (1 - (x.tanh().detach() / 2) ** 2), x.tanh())

    check(body, one_rule(kind="replace_saved", module="body", op="tanh", with_=lambda saved: saved / 2), by_hand)


@pytest.mark.parametrize("size", [(0,), (5, 4)])
def test_out_receives_the_result(size):
    def body(x):
        out = torch.empty(size)
        assert torch.floor(x.detach(), out=out) is out
        return out

    rules = one_rule(kind="transfer", source={"input": "body"}, target={"output": "body", "op": "floor"})
    check(body, rules, lambda x: transferred(x, x.floor()))


def test_several_outs_receive_changed_values():
    values, indices = torch.empty(0), torch.empty(0, dtype=torch.long)
    model = Body(lambda x: torch.max(x, 1, out=(values, indices)))
    with attach(model, one_rule(kind="scale", output=".", op="max", forward_factor=2)):
        assert model(X).values is values
    assert_identical((values, indices), (2 * X.amax(1), X.argmax(1)))


def test_an_in_place_target_loses_its_old_graph():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), Body(torch.round_))
    rules = one_rule(kind="transfer", source="0", target={"output": "2", "op": "round"})
    with pytest.warns(SurgeryWarning, match="cuts off .*1.weight"), attach(model, rules):
        model(X).sum().backward()
    assert model[1].weight.grad is None
    assert_same(model[0].bias.grad, torch.full((4,), 5.0))


def test_a_replacement_of_an_in_place_op_must_keep_the_shape():
    total = custom_gradient(lambda x: (x.sum(0), None))
    total.backward(lambda saved, grad: None)
    model = Around(torch.tanh_)
    rules = one_rule(kind="function", module="body", op="tanh", with_=total)
    with pytest.raises(RuleError, match=r"rule 'r'.*Keep the shape"), attach(model, rules):
        model(X)


def test_the_ops_of_rules_are_not_the_models():
    rules = {
        "double": {"kind": "scale", "output": ".", "op": "mul", "forward_factor": 2},
        "triple": {"kind": "scale", "output": "body", "forward_factor": 3},
    }
    model = Around(lambda x: x * 5)
    with attach(model, {"rules": rules}):
        assert_same(model(X), Around(lambda x: x * 30)(X))


def test_only_the_named_module_is_watched_and_only_while_it_runs():
    depths = []

    def body(x):
        depths.append(len(torch.overrides._get_current_function_mode_stack()))
        if len(x) == 1:
            raise KeyboardInterrupt
        return x.sin()

    model = Around(body)
    before = traces(model)["modes"]
    with attach(model, one_rule(kind="scale", output="body", factor=2)):
        backward(model, X)
    with attach(model, one_rule(kind="scale", output="last", op="linear", factor=2)):
        backward(model, X)
    with attach(model, one_rule(kind="scale", output="body", op="sin", factor=2)):
        backward(model, X)
        with pytest.raises(KeyboardInterrupt):
            model(X[:1])
        assert traces(model)["modes"] == before
    assert depths == [0, 0, 1, 1]


@pytest.mark.parametrize("scopes", [(".", "body"), ("body", "."), ("body", "body")])
def test_nested_scopes_keep_the_order_of_rules(scopes):
    clip = {"kind": "clip", "output": scopes[0], "op": "sin", "value": 0.1}
    scale = {"kind": "scale", "output": scopes[1], "op": "sin", "factor": 3}
    rules = {"rules": {"clip": clip, "scale": scale}}
    check(torch.sin, rules, lambda x: edited(x.sin(), lambda grad: 3 * grad.clamp(-0.1, 0.1)))


@pytest.mark.parametrize("scopes", [(".", "body"), ("body", ".")])
@pytest.mark.parametrize("side", ["input", "output"])
def test_a_transfer_in_one_scope_keeps_the_scale_of_another(scopes, side):
    transfer = {"kind": "transfer", "module": scopes[0], "op": "round"}
    scale = {"kind": "scale", side: scopes[1], "op": "round", "factor": 3}
    check(torch.round_, {"rules": {"a": transfer, "b": scale}}, lambda x: scaled(transferred(x, x.round()), 3))


def test_a_module_that_calls_itself_counts_each_op_once():
    class Recursive(nn.Module):
        def forward(self, x, depth=2):
            return (self(x, depth - 1) if depth else x).sin()

    model, x = Recursive(), X.clone().requires_grad_()
    (plain,) = torch.autograd.grad(model(x).sum(), x)
    with attach(model, one_rule(kind="scale", output=".", op="sin", factor=2)):
        assert_same(torch.autograd.grad(model(x).sum(), x)[0], 8 * plain)


def rounded(x):
    return (x.sin() * 3).round_().cos() * x


def region(reentrant, function):
    return function if reentrant is None else lambda x: checkpoint(function, x, use_reentrant=reentrant)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("around", [None, False, True])
@pytest.mark.parametrize(("outer", "inner"), [(None, None), (None, False), (None, True), (True, False), (False, True)])
@pytest.mark.parametrize("kind", ["transfer", "function", "nested"])
def test_inside_and_around_checkpoints(around, outer, inner, kind):
    transfer = {"kind": "transfer", "module": "body.function", "op": "round"}
    rules, stand_in = {
        "transfer": ({"r": transfer}, lambda x: transferred(x, x.round())),
        "function": ({"r": transfer | {"kind": "function", "with": soft_sign}}, soft_sign),
        "nested": (
            {"r": transfer, "s": {"kind": "scale", "output": "body", "op": "round", "factor": 3}},
            lambda x: scaled(transferred(x, x.round()), 3),
        ),
    }[kind]

    class Checkpointed(Body):
        def forward(self, x):
            return region(around, self.function)(x)

    model = Around(None)
    model.body = Checkpointed(Body(region(outer, region(inner, rounded))))
    with attach(model, {"rules": rules}):
        actual = backward(model, X)
    assert_same(actual, backward(Around(lambda x: stand_in(x.sin() * 3).cos() * x), X))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_outlives_the_rule_is_loud(reentrant):
    model = Around(region(reentrant, rounded))
    with attach(model, one_rule(kind="function", module="body", op="round", with_=soft_sign)):
        loss = model(X).sum()
    with pytest.raises(RuleError, match="removed between forward and backward"):
        loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_backward_inside_the_watched_method(reentrant):
    class Trains(Around):
        def step(self):
            return backward(self, X)

    model = Trains(region(reentrant, torch.sin))
    with attach(model, one_rule(kind="scale", output=".", method="step", op="sin", factor=3)):
        assert_same(model.step(), backward(Around(lambda x: scaled(x.sin(), 3)), X))


def test_under_the_compiler():
    model = Around(rounded)
    model.body.compile(backend="aot_eager")
    with attach(model, one_rule(kind="transfer", module="body", op="round")):
        actual = backward(torch.compile(model, backend="aot_eager"), X)[0], model.first.weight.grad.clone()
    loss, grads = backward(Around(lambda x: transferred(x.sin() * 3, (x.sin() * 3).round()).cos() * x), X)
    assert_same(actual, (loss, grads["first.weight"]))


@torch.jit.script
def scripted_sine(x):
    return x.sin()


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad


@pytest.mark.parametrize(
    ("op", "body", "message"),
    [
        ("sin", lambda x: Sine.apply(x).sin(), "inside the forward of an `autograd.Function`.*kind: function"),
        ("softmax", lambda x: nn.MultiheadAttention(4, 1)(x, x, x)[0].softmax(0), "inside `multi_head_attention"),
        ("t", lambda x: x.clone().t_().t(), "written `t_`. Use the out-of-place `t`"),
        ("sin", lambda x: scripted_sine(x).sin(), "inside the TorchScript function `scripted_sine`"),
        ("sin", lambda x: torch.vmap(torch.sin)(x).sin(), "under `torch.func`"),
        ("softmax", F.gumbel_softmax, "never acted.*inside another torch function"),
        ("round", torch.sin, "never acted.*no call of 'round'"),
    ],
)
def test_an_op_that_cannot_be_seen_is_reported(op, body, message):
    model = Around(body)
    rules = one_rule(kind="scale", output="body", op=op, factor=2)
    with pytest.warns(SurgeryWarning, match=f"rule 'r'.*{message}"), attach(model, rules):
        backward(model, X)


def test_torchscript_is_reported():
    model = Around(torch.sin)
    model.first = torch.jit.script(model.first)
    with pytest.warns(SurgeryWarning, match="TorchScript"):
        attach(model, one_rule(kind="scale", output=".", op="linear", factor=2)).remove()


def test_a_value_changed_inside_a_function_is_the_same_in_training_and_evaluation():
    model = Around(Sine.apply)
    with attach(model, one_rule(kind="scale", output="body", op="sin", forward_factor=2)):
        with pytest.warns(SurgeryWarning, match="cannot reach the gradient"):
            trained = model(X)
        with torch.inference_mode():
            assert_identical(model(X), trained)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_gradient_rule_leaves_the_fused_encoder_as_it_is():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    padding = torch.tensor([[False, False, False, True, True]])
    with torch.no_grad():
        plain = model(X[None], src_key_padding_mask=padding)
        with attach(model, one_rule(kind="scale", output=".", op="relu", factor=2)):
            assert_identical(model(X[None], src_key_padding_mask=padding), plain)


@pytest.mark.parametrize(
    ("op", "hint"), [("rund", "Did you mean .*'round'"), ("Linear", "'linear'"), ("__setitem__", "")]
)
def test_an_unknown_op(op, hint):
    with pytest.raises(RuleError, match=f"rule 'r': '{op}' is no torch function.*{hint}"):
        attach(Around(torch.sin), one_rule(kind="transfer", module="body", op=op))
