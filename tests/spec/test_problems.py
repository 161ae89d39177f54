"""What is wrong with rules, before any model is seen."""

import pickle
from pathlib import Path

import pytest

from gradsurgery import RuleError
from gradsurgery._spec.load import allowed_packages, source_of
from tests.support.checks import one_rule
from tests.support.rule_files import loaded, problems, rule_file, saved


def test_a_problem_has_its_file_line_column_rule_and_suggestion():
    text = "version: 1\n\nrules:\n  reverse:\n    kind: scale\n    input: head\n    factr: -1\n"
    assert problems(text) == ["rules.yaml:7:5: rule 'reverse': unknown key 'factr'. Did you mean 'factor'?"]


def test_all_problems_come_in_one_error_in_the_order_of_the_file():
    lines = problems(
        "log: {flow: maybe}\n"
        "rules:\n"
        "  a: {kind: scael, input: x}\n"
        "  b: {kind: clip, input: x, norm: -1, from_step: soon}\n"
        "  c: {kind: freeze, parameter: '${vars.gone}'}\n"
        "  c: 3\n"
        "rule: {}\n"
    )
    assert [int(line.split(":")[1]) for line in lines] == [1, 3, 4, 4, 5, 6, 7]


ONE_PROBLEM = [
    ("scael", "input: a", "unknown kind 'scael'. Did you mean 'scale'?"),
    ("scale", "factor: 2", "does not say where to act"),
    ("scale", "input: a", "it has no factor"),
    ("scale", "inptu: a; factor: 2", "Did you mean 'input'?"),
    ("scale", "input: a; output: b; factor: 2", "Keep one"),
    ("scale", "module: a; factor: 2", "has no site 'module'"),
    ("scale", "input: []; factor: 2", "empty list"),
    ("scale", "input: {a: b}; factor: 2", "must be a name"),
    ("scale", "input: a; factor: [1]", "must be a number, not a list"),
    ("scale", "input: a; factor: 2; enabled: maybe", "true or false"),
    ("scale", "input: a; factor: 2; enabled:", "true or false"),
    ("scale", "input: a; factor: 2; norm: 1", "belongs to other kinds (clip)"),
    ("scale", "input: a; factor: {form: 0, to: 1, over: 5}", "unknown key 'form'. Did you mean 'from'?"),
    ("scale", "input: a; factor: {from: 0, to: 1}", "'factor.over' is missing"),
    ("scale", "input: a; factor: {from: 0, to: 1, over: 0%}", "more than 0"),
    ("scale", "input: a; factor: {from: 0, to: 1, over: 5, shape: cos}", "'cosine'"),
    ("scale", "input: a; factor: 2; from_step: 0.25", "a percentage like 25%"),
    ("scale", "input: a; factor: 2; from_step: 10k", "a count of steps"),
    ("scale", "input: a; factor: 2; from_step: -5%", "a percentage like 25%"),
    ("scale", "input: a; factor: 2; from_step: 5; until_step: 5", "would never hold"),
    ("scale", "input: a; factor: 2; slice: {start: 3, stop: 3}", "is empty"),
    ("scale", "input: a; factor: 2; slice: {indices: 3}", "must be a list"),
    ("scale", "input: a; factor: 2; slice: 3", "must be a block of keys"),
    ("scale", "parameter: a; factor: 2; pick: 0", "means nothing for 'parameter'"),
    ("scale", "input: [a, '${vars.x}']; factor: 2", "there is no 'vars'"),
    ("scale", "input: ???; factor: 2", "still to be given"),
    ("clip", "input: a; norm: 1; slice: {stop: 1}", "(scale, scale_update, freeze)"),
    ("clip", "input: a; norm: 1; value: 1", "Keep one"),
    ("transfer", "source: a", "it has no 'target'"),
    ("transfer", "source: {outptu: a}; target: b", "Did you mean 'output'?"),
    ("transfer", "module: a; through: sigmod", "Did you mean 'sigmoid'?"),
    ("transfer", "module: a; through: atan; args: {alpah: 1}", "Did you mean 'alpha'?"),
    ("transform", "input: a; wiht: noise", "Did you mean 'with'?"),
    ("transform", "input: a; with: noise", "'args.std' is missing"),
    ("transform", "input: a; with: noise; args: {std: '0,1'}", "has a comma"),
    ("transform", "input: a; with: noise; args: {std: '${x}'}", "there is no 'x'"),
    ("transform", "input: a; with: my.function", "with a colon"),
]


@pytest.mark.parametrize(("kind", "keys", "words"), ONE_PROBLEM)
def test_one_mistake_gives_one_line(kind, keys, words):
    (message,) = problems(rule_file(*keys.split("; "), kind=kind))
    assert "rule 'r'" in message
    assert words in message


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "the file is empty"),
        ("- a", "expected keys such as `rules:`"),
        ("version: 2\nrules: {r: {kind: future}}", "reads version 1, not '2'. Upgrade"),
        ("rule: {}", "Did you mean 'rules'?"),
        ("damp: {kind: scale}", "Put a rule under `rules:`"),
        ("rules: {r: scale}", "a rule is a block of keys"),
        ("rules: {r: {Kind: scale}}", "Did you mean 'kind'?"),
        ("rules: {r: {input: a}}", "it has no 'kind'"),
        ("rules: {'': {kind: freeze, parameter: a}}", "its name is empty"),
        ("log: 5", "'log' must be a block of keys"),
        ("log: {activation: a}", "log: unknown key 'activation'. Did you mean 'activations'?"),
        ("log: {parameters: true}", 'write "**"'),
        ("log: {every_n_steps: -1}", "cannot be negative"),
        (one_rule(kind="scale", input=0.1, factor=2), "<rules>: rule 'r': 'input' must be a name, not 0.1. Put it in"),
        (one_rule(kind="scale", input="a", factor=True), "must be a number, not True"),
        ({"rules": {key: {"kind": "freeze", "parameter": "a"} for key in (1, "1")}}, "duplicate rule name '1'"),
    ],
)
def test_problems_of_the_whole_file(content, words):
    (message,) = problems(content)
    assert words in message


def test_a_missing_file_is_told_from_its_neighbours():
    saved("rules: {}")
    assert "Did you mean 'rules.yaml'?" in problems(Path("rules.yml"))[0]
    assert "no such file" in problems(Path("gone/rules.yaml"))[0]
    assert "not a file" in problems(Path())[0]


@pytest.mark.parametrize("rules", [3, b"rules.yaml", [{"kind": "scale"}], "rules:\n  r: {}"])
def test_what_is_no_source_of_rules(rules):
    with pytest.raises(RuleError, match="Pass"):
        source_of(rules)


@pytest.mark.parametrize("allowed", [None, True, [pickle], [""], ["mine:f"], "a, b"])
def test_allow_imports_takes_names_of_packages(allowed):
    with pytest.raises(RuleError, match="names of packages"):
        allowed_packages(allowed)


def test_null_switches_an_optional_key_off():
    rule = loaded(rule_file("parameter: a", "input:", "value: 1", "norm: null", "from_step: ~", kind="clip"))
    assert {key for key, value in rule["rules"]["r"].items() if value is not None} == {"kind", "parameter", "value"}


def test_the_error_crosses_processes():
    error = pickle.loads(pickle.dumps(RuleError("text")))
    assert isinstance(error, ValueError)
    assert str(error) == "text"
