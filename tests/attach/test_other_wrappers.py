"""Others copy, wrap, unwrap, replace and trace a module that has rules."""

import copy
import functools
import gc
import inspect
import io
import pickle
import types

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from gradsurgery import GradSurgery, RuleError, SurgeryWarning, attach
from tests.support.checks import assert_identical, differ, one_rule, traces
from tests.support.fits import Net, fit, weights

X = torch.ones(2)
TRIPLE = one_rule(kind="scale", input="0", factor=3)


class Layer(nn.Linear):
    def encode(self, x):
        return x * 1


def made():
    model = nn.Sequential(Layer(2, 2, bias=False))
    nn.init.eye_(model[0].weight)
    return model


def slope(run):
    x = X.clone().requires_grad_()
    run(x).sum().backward()
    return x.grad[0].item()


def cloned_by(read):
    def clone(module):
        twin = object.__new__(type(module))
        vars(twin).update(read(vars(module)))
        twin._parameters = {
            name: None if value is None else value.clone() for name, value in module._parameters.items()
        }
        twin._modules = {name: clone(child) for name, child in module._modules.items()}
        return twin

    return clone


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {
    "copy": cloned_by(lambda attributes: attributes.copy()),
    "items": cloned_by(lambda attributes: list(attributes.items())),
    "unpacked": cloned_by(lambda attributes: {**attributes}),
    "union": cloned_by(lambda attributes: attributes | {}),
    "copy.copy": cloned_by(copy.copy),
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": saved_and_loaded,
}


@pytest.mark.parametrize("make", COPIES.values(), ids=COPIES)
def test_a_copy_runs_its_own_weights_without_rules(make):
    model = made()
    before = traces(model)
    with attach(model, TRIPLE):
        twin = make(model)
        twin[0].weight.data.mul_(7)
        assert (twin(X)[0].item(), slope(twin), slope(model)) == (7, 7, 3)
    assert traces(model) == before


def closing_over(module, name):
    inner = getattr(module, name)
    setattr(module, name, functools.wraps(inner)(lambda x: inner(x)))
    return lambda: setattr(module, name, inner)


def rebinding(module, name):
    inner = getattr(module, name)
    function = inner.__func__
    setattr(module, name, types.MethodType(lambda self, x: function(self, x), module))
    return lambda: setattr(module, name, inner)


def replacing(module, name):
    setattr(module, name, types.MethodType(getattr(type(module), name), module))
    return lambda: delattr(module, name)


@pytest.mark.parametrize("method", [None, "forward"])
@pytest.mark.parametrize("wrap", [closing_over, rebinding, replacing])
@pytest.mark.parametrize("is_earlier", [False, True])
def test_a_rule_acts_once_while_another_wrapper_comes_and_goes(is_earlier, wrap, method):
    model = made()
    unwrap = wrap(model[0], "forward") if is_earlier else None
    with attach(model, one_rule(kind="scale", input="0", factor=3, method=method)):
        found = [slope(model)]
        for _ in range(3):
            unwrap = unwrap or wrap(model[0], "forward")
            found.append(slope(model))
            unwrap = unwrap()
            found.append(slope(model))
    assert (set(found), slope(model)) == ({3}, 1)


def test_wrapping_on_every_step_piles_nothing_up():
    model = made()
    with attach(model, TRIPLE):
        for _ in range(50):
            unwrap = closing_over(model[0], "forward")
            assert slope(model) == 3
            unwrap()
        assert len(vars(model[0]).patches) <= 3


def test_a_copy_of_a_model_whose_forward_was_bound_again_runs_its_own_weights():
    model = made()
    with attach(model, TRIPLE):
        rebinding(model[0], "forward")
        assert (slope(model), str(inspect.signature(model.forward))) == (3, str(inspect.signature(made().forward)))
        twin = copy.deepcopy(model)
        twin[0].weight.data.mul_(7)
        assert slope(twin) == 7


@pytest.mark.parametrize("is_earlier", [False, True])
def test_the_compiler_meets_the_rule_beside_another_wrapper(is_earlier):
    model = made()
    is_earlier and closing_over(model[0], "forward")
    with attach(model, TRIPLE):
        is_earlier or closing_over(model[0], "forward")
        assert slope(torch.compile(model, backend="aot_eager", fullgraph=True)) == 3


def test_a_method_that_was_wrapped_goes_on_and_one_that_was_replaced_is_reported_and_put_back():
    model = made()
    optimizer = torch.optim.SGD(model.parameters(), 0)

    def step():
        found = slope(lambda x: model[0].encode(x))
        optimizer.step()
        return found

    with attach(model, one_rule(kind="scale", input="0", method="encode", factor=3), optimizer=optimizer):
        assert step() == 3
        closing_over(model[0], "encode")
        assert [step(), step()] == [3, 3]
        replacing(model[0], "encode")
        with pytest.warns(SurgeryWarning, match="rule 'r'.*replaced the module's `encode`, and calls went past"):
            step()
        assert step() == 3


def test_logging_the_graph_changes_nothing():
    rules = one_rule(kind="scale", output="encoder", factor=2, forward_factor=3) | {"log": {"activations": "*"}}
    traced, untraced, plain = Net(), Net(), Net()
    traced.example_input_array = torch.ones(1, 6)
    fit(traced, GradSurgery(rules), logger=TensorBoardLogger(".", log_graph=True))
    fit(untraced, GradSurgery(rules)), fit(plain)
    assert_identical(weights(traced), weights(untraced))
    assert differ(weights(traced), weights(plain))


def test_a_trace_keeps_what_changes_values_and_can_be_saved():
    model = made()
    with attach(model, one_rule(kind="scale", output="0", factor=3, forward_factor=5)):
        trace = torch.jit.trace(model, X)
    trace.save("trace.pt")
    assert torch.jit.load("trace.pt")(X).tolist() == [5, 5]


def test_attaching_again_takes_the_place_of_an_attachment_whose_handle_is_gone():
    model = made()
    before = traces(model)
    attach(model, TRIPLE), gc.collect()
    assert slope(model) == 3
    with attach(model, one_rule(kind="scale", input="0", factor=5)):
        assert slope(model) == 5
        with pytest.raises(RuleError, match="attached to this model already"):
            attach(model, TRIPLE)
    assert (slope(model), traces(model)) == (1, before)


def test_a_change_of_the_class_takes_effect():
    class Doubling(Layer):
        def forward(self, x):
            return 2 * super().forward(x)

    model = made()
    with attach(model, TRIPLE):
        model[0].__class__ = Doubling
        assert slope(model) == 6


@pytest.mark.parametrize("method", ["forward", "encode"])
def test_a_method_whose_first_call_is_compiled(method):
    model = made()
    with attach(model, one_rule(kind="scale", input="0", method=method, factor=3)):
        assert slope(torch.compile(lambda x: getattr(model[0], method)(x), backend="aot_eager", fullgraph=True)) == 3
