"""What `replace_saved` refuses, and what it warns of."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradsurgery import RuleError, SurgeryWarning, attach
from tests.support.checks import assert_identical, backward, one_rule, traces
from tests.support.saving import Program, held_by, relative_error, saving

SITES = [("module", "1"), ("input", "2"), ("output", "1")]


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))


def flattened(x):
    return x.flatten()


def forgetful(x):
    pass


def in_place(x):
    return x.mul_(2)


def broken(x):
    raise KeyError("oops")


class BrokenUnpack:
    pack, unpack = staticmethod(torch.clone), staticmethod(broken)


class WrongUnpack:
    pack, unpack = staticmethod(torch.clone), staticmethod(flattened)


@pytest.mark.filterwarnings("ignore:.*adds memory")
@pytest.mark.parametrize("site", SITES, ids=str)
@pytest.mark.parametrize(
    ("own", "cause"),
    [
        (flattened, r"gave shape \(2048,\) for a saved tensor of shape \(32, 64\)"),
        (forgetful, "gave a NoneType"),
        (in_place, "changed the tensor in place"),
        (broken, "raised KeyError while packing"),
        (BrokenUnpack, "raised KeyError while unpacking"),
        (WrongUnpack, r"gave shape \(2048,\)"),
    ],
)
def test_a_faulty_replacement_names_the_rule_and_the_module(site, own, cause):
    model, x = mlp(), torch.randn(32, 64)
    plain, before = backward(model, x), traces(model)
    with pytest.raises(RuleError, match=f"rule 'r0'.*'{site[1]}'.*{cause}"), saving(model, (*site, own)):
        backward(model, x)
    assert traces(model) == before
    assert_identical(backward(model, x), plain)


@pytest.mark.filterwarnings("ignore:.*adds memory")
@pytest.mark.parametrize("site", SITES, ids=str)
@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_interrupted_forward_leaves_no_hook_while_the_rule_stays_on(site, error):
    def stop(*_):
        raise error

    model, x = mlp(), torch.randn(32, 64)
    with saving(model, ("module", ".", "int8"), (*site, "bf16")):
        handle = model[2].register_forward_hook(stop)
        with pytest.raises(error):
            model(x)
        assert traces(model)["saved"] is None
        handle.remove()
        assert held_by(model, x) < 2 * x.nbytes


def test_an_error_that_the_model_catches_does_not_drop_the_rule():
    def run(self, x):
        h = self.body[:2](x)
        with pytest.raises(RuntimeError):
            self.body[2](h[:, :3])
        return self.body[2](h)

    model, x = Program(run, body=mlp()), torch.randn(32, 64)
    with saving(model, ("output", "body.1", "bf16")):
        assert held_by(model, x) == x.nbytes / 2


def test_a_class_without_both_methods_is_refused():
    class Half:
        def pack(self, tensor): ...

    with pytest.raises(RuleError, match=r"without `pack\(tensor\)` and `unpack\(packed\)`"):
        attach(mlp(), one_rule(kind="replace_saved", module=".", with_=Half))


def test_warns_when_the_original_stays_alive():
    model, x = mlp(), torch.randn(32, 64)
    warns = pytest.warns(SurgeryWarning, match="adds memory: it holds 4,096 bytes and frees 0")
    with warns as caught, saving(model, ("input", "2", "bf16")):
        assert [held_by(model, x) for _ in range(2)] == [1.5 * x.nbytes] * 2
    assert len(caught) == 1


def test_a_function_that_returns_the_original_adds_nothing():
    model, x = mlp(), torch.randn(32, 64)
    with saving(model, ("input", "2", torch.detach)):
        assert held_by(model, x) == x.nbytes


def test_warns_when_all_is_too_small():
    model, x = mlp(), torch.randn(2, 64)
    plain, optimizer = backward(model, x), torch.optim.SGD(model.parameters(), lr=0)
    warns = pytest.warns(SurgeryWarning, match="never acted.*too small")
    with warns, saving(model, ("module", ".", "int4"), optimizer=optimizer):
        assert_identical(backward(model, x), plain)
        optimizer.step()


def checkpointed(reentrant):
    def run(self, x):
        return checkpoint(self.body, self.first(x), use_reentrant=reentrant)

    return Program(run, first=nn.Linear(64, 64), body=mlp())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("site", [("module", "body"), ("input", "body.2"), ("output", "body.1")], ids=str)
def test_inside_a_checkpoint_it_does_nothing_and_warns(site, reentrant):
    model, x = checkpointed(reentrant), torch.randn(32, 64)
    plain, held = backward(model, x), held_by(model, x)
    with pytest.warns(SurgeryWarning, match="inside a checkpointed region"), saving(model, (*site, "int4")):
        found = backward(model, x), held_by(model, x)
    assert_identical(found, (plain, held))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_rule_on_the_very_input_of_a_checkpoint_leaves_it_exact_and_warns(reentrant):
    model, x = checkpointed(reentrant), torch.randn(32, 64)
    plain = backward(model, x)
    with pytest.warns(SurgeryWarning, match="inputs of a checkpointed"), saving(model, ("output", "first", "int8")):
        grads = backward(model, x)[1]
    assert relative_error(grads, plain[1]) == 0


def test_warns_when_other_hooks_hide_the_users_of_an_output():
    model = mlp()
    warns = pytest.warns(SurgeryWarning, match="other saved-tensor hooks")
    with warns, saving(model, ("output", "2", "bf16")), torch.autograd.graph.save_on_cpu():
        model(torch.randn(32, 64))
    assert traces(model)["saved"] is None
