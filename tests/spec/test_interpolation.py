"""`${...}`, and rules that come as dicts and DictConfigs."""

import collections
import copy
import pickle
import types

import numpy as np
import pytest
import torch
import yaml
from omegaconf import OmegaConf

from gradsurgery._spec.load import Recorded, load
from tests.support.checks import one_rule
from tests.support.rule_files import loaded, problems, rule_file, spec_from

VARS = """
vars:
  half: 0.5
  n: 3
  key: half
  with-dash: 7
  same: ${.half}
  names: [a, b]
  ramp: {from: 0, to: "${vars.half}", over: "${vars.n}"}
  other: ${vars.ramp}
"""


def own(grad, context, **args):
    return grad


@pytest.mark.parametrize(
    "text",
    [
        "${vars.half}",
        "${ vars.half }",
        "${vars.same}",
        "${vars.with-dash}",
        "${vars.${vars.key}}",
        "${vars.names}",
        "${vars.names.1}",
        "${vars.names[0]}",
        "${vars.ramp}",
        "${vars.other.to}",
        "${..input}",
        "blocks.[0-${vars.n}].${vars.names.0}",
        "$${vars.n}%",
        "\\${vars.n}",
        "${oc.env:SET}",
        "${oc.env:UNSET,x}",
        "${oc.env:UNSET,null}",
        "${oc.env:UNSET,${vars.key}}",
        "${oc.decode:'[1, {a: 2.5}, true]'}",
    ],
)
def test_resolves_as_omegaconf_does(text, monkeypatch):
    monkeypatch.setenv("SET", "word")
    monkeypatch.delenv("UNSET", raising=False)
    content = VARS + yaml.dump(one_rule(kind="transform", input="a", enabled=False, with_="m:f", args={"x": text}))
    config = OmegaConf.create(content)
    expected = OmegaConf.to_container(config.rules.r.args, resolve=True)
    assert loaded(content)["rules"]["r"]["args"] == expected
    assert loaded(config)["rules"]["r"]["args"] == expected


def test_the_default_of_a_variable_stays_as_typed():
    assert loaded(rule_file("parameter: ${oc.env:UNSET,0.10}", kind="freeze"))["rules"]["r"]["parameter"] == "0.10"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("${vars.hlaf}", "Did you mean 'half'?"),
        ("${half}", "`${vars.name}`"),
        ("${vars.names.2}", "there is no 'vars.names.2'"),
        ("${.factor}", "circle"),
        ("${rules}", "circle"),
        ("${.....half}", "above the top"),
        ("${oc.env:UNSET}", "UNSET is not set"),
        ("${vars.half", "Check the braces"),
    ],
)
def test_what_cannot_be_resolved(text, words):
    (message,) = problems(rule_file("input: a", f"factor: {text}") + VARS)
    assert message.startswith("rules.yaml:5:5: rule 'r'")
    assert words in message


def test_vars_are_not_recorded_and_unused_ones_not_resolved():
    assert loaded("vars: {token: '${oc.env:UNSET}', a: '???'}\nrules: {}") == {"rules": {}}


def test_recorded_rules_are_not_resolved_again():
    spec = load(Recorded("history", one_rule(kind="freeze", parameter="${oc.env:HOME}")))
    assert spec.rules["r"].parameter == ("${oc.env:HOME}",)


@pytest.fixture
def app():
    """A program's configuration, as Hydra composes one."""
    rules = {"r": {"kind": "scale", "input": "${model.names}", "factor": "${vars.own}", "from_step": "${...vars.n}"}}
    surgery = {"vars": {"own": 2, "n": 4}, "rules": rules}
    config = OmegaConf.create({"model": {"names": ["head"], "dir": "${hydra:run.dir}"}, "callbacks": [surgery]})
    OmegaConf.set_struct(config, True)
    return config


APP_RULE = {"kind": "scale", "input": "head", "from_step": 4, "factor": 2}


def test_a_part_of_a_larger_configuration(app):
    assert loaded(app.callbacks[0]) == {"rules": {"r": APP_RULE}}
    assert loaded(pickle.loads(pickle.dumps(app.callbacks[0]))) == {"rules": {"r": APP_RULE}}


def test_a_changed_copy_of_a_part_is_read_and_not_its_original(app):
    merged = OmegaConf.merge(app.callbacks[0], {"rules": {"r": {"factor": 5}}})
    copied = copy.deepcopy(app.callbacks[0])
    copied.vars.own = 5
    assert loaded(merged) == loaded(copied) == {"rules": {"r": APP_RULE | {"factor": 5}}}


def test_parts_of_a_configuration_inside_a_dict():
    app = OmegaConf.create({"name": "head", "names": ["${name}"], "rules": {"r": {"kind": "freeze"}}})
    assert loaded(one_rule(kind="freeze", parameter=app.names))["rules"]["r"]["parameter"] == "head"
    app.rules.r.parameter = "${nmae}"
    assert problems({"rules": app.rules})[0].startswith("<rules>: rule 'r': '${nmae}' cannot be resolved")


def test_any_mapping_and_numpy_numbers():
    rule = collections.OrderedDict(kind="scale", input=(np.int64(0), "a"), factor=np.float32(0.5))
    rules = types.MappingProxyType({"rules": types.MappingProxyType({"r": rule})})
    assert loaded(rules) == {"rules": {"r": {"kind": "scale", "input": ["0", "a"], "factor": 0.5}}}


def test_objects_in_a_dict_arrive_as_they_are():
    args = {"mask": torch.ones(3), "seen": [], "shape": torch.Size([2]), "counts": collections.Counter(), "at": (1, 2)}
    rule = spec_from(one_rule(kind="transform", input="a", with_=own, args=args)).rules["r"]
    assert rule.callee.target is own
    assert [key for key in args if rule.args[key] is not args[key]] == []


@pytest.mark.parametrize(
    ("target", "name"),
    [
        (torch.tanh, "torch:tanh"),
        (torch.Tensor.tanh, "torch._C:TensorBase.tanh"),
        (torch.nn.Tanh(), "torch.nn.modules.activation:Tanh()"),
    ],
)
def test_an_object_is_recorded_by_its_name(target, name):
    assert loaded(one_rule(kind="transfer", module="a", through=target))["rules"]["r"]["through"] == name
