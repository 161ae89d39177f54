"""A rule file runs no code that the program did not allow, and reading it is bounded."""

import sys
import tracemalloc
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from benchmarks.loading import PAST_LIMITS, rules_text
from gradsurgery._spec.load import Recorded, load
from tests.support.checks import one_rule
from tests.support.rule_files import loaded, problems, rule_file, saved, spec_from

PACKAGE = """
import json
from json import dumps
open("imported", "w").close()
def halve(grad, context): return grad / 2
class Tools:
    halve = staticmethod(halve)
"""


@pytest.fixture(autouse=True)
def _own_package(monkeypatch):
    Path("own_code").mkdir()
    Path("own_code/__init__.py").write_text(PACKAGE)
    Path("own_code/script.py").write_text("raise SystemExit(2)")
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("own_code", None)


def naming(name, *more):
    return rule_file("input: a", f"with: {name}", *more, kind="transform")


@pytest.mark.parametrize("allowed", [(), ("own",), ("own_code.script",), ("own_code_2",)])
def test_nothing_is_imported_unless_its_package_is_allowed(allowed):
    (message,) = problems(naming("own_code:halve"), allowed=allowed)
    assert "add 'own_code' to `allow_imports`" in message
    assert not Path("imported").exists()


def test_the_same_holds_for_dicts_and_recorded_rules():
    rules = one_rule(kind="transform", input="a", with_="own_code:halve")
    assert "allow_imports" in problems(rules)[0]
    assert "allow_imports" in load(Recorded("checkpoint", rules)).document.problems[0][1]
    assert not Path("imported").exists()


@pytest.mark.parametrize("off", ["false", "'no'", "0", "Off"])
def test_a_disabled_rule_imports_nothing(off):
    assert not spec_from(naming("own_code:halve", f"enabled: {off}"), ("own_code",)).rules["r"].enabled
    assert not Path("imported").exists()


@pytest.mark.parametrize("name", ["halve", "Tools.halve"])
def test_an_allowed_object_is_found(name):
    assert spec_from(naming(f"own_code:{name}"), ("own_code",)).rules["r"].callee.target(4, None) == 2


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("own_code:dumps", "defined in 'json'"),
        ("own_code:json.dumps", "defined in 'json'"),
        ("own_code:halve.__globals__", "has no"),
        ("own_code:halv", "Did you mean 'halve'?"),
        ("own_code.gone:halve", "ModuleNotFoundError"),
        ("own_code.script:halve", "SystemExit"),
    ],
)
def test_only_what_the_package_defines(name, words):
    (message,) = problems(naming(name), allowed=("own_code",))
    assert words in message


@pytest.mark.filterwarnings("ignore:register_new_resolver")  # The only name that OmegaConf 2.3 has for it.
@pytest.mark.parametrize("text", ["${noted:1}", "${oc.decode:'${noted:1}'}", "${oc.decode:${oc.env:TEXT}}"])
def test_registered_resolvers_are_not_called(text, monkeypatch):
    calls = []
    monkeypatch.setenv("TEXT", "${noted:1}")
    OmegaConf.register_new_resolver("noted", calls.append, replace=True)
    try:
        content = rule_file("input: a", f"factor: {text}")
        for source in (content, OmegaConf.create(content)):
            assert "the resolver 'noted' is not allowed" in problems(source)[0]
    finally:
        OmegaConf.clear_resolver("noted")
    assert calls == []


def test_yaml_tags_build_no_objects():
    assert "takes no YAML tag" in problems(rule_file("factor: !!python/name:own_code.halve"))[0]
    assert not Path("imported").exists()


@pytest.mark.parametrize("name", PAST_LIMITS)
def test_input_past_a_limit_is_refused(name):
    assert "limit" in problems(PAST_LIMITS[name]())[-1]


@pytest.mark.parametrize("name", [name for name in PAST_LIMITS if "10^12" in name or "MB" in name])
def test_a_refusal_takes_little_memory(name):
    path = Path(saved(PAST_LIMITS[name]()))
    tracemalloc.start()
    try:
        lines = problems(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "limit" in lines[-1]
    assert peak < 10 * 2**20


def test_input_at_the_limits_loads():
    assert len(loaded(rules_text(500))["rules"]) == 500
    assert loaded("rules: {}\n#".ljust(2**20, "x")) == {"rules": {}}
    assert loaded("vars: " + "[" * 19 + "]" * 19) == {"rules": {}}
    assert "20 levels" in problems("vars: " + "[" * 20 + "]" * 20)[0]


def test_a_dict_that_holds_itself_is_refused():
    rules = one_rule(kind="transform", input="a", with_="noise", args={})
    rules["rules"]["r"]["args"]["again"] = rules
    assert "20 levels" in problems(rules)[0]


def test_references_cannot_build_deep_nesting():
    args = ["a0: 1", *(f"a{n + 1}: [[[[['${{rules.r.args.a{n}}}']]]]]" for n in range(6))]
    assert "20 levels" in problems(naming("m:f", "enabled: no", f"args: {{{', '.join(args)}}}"))[0]


def test_a_variable_that_decodes_itself_is_refused(monkeypatch):
    monkeypatch.setenv("AGAIN", "${oc.decode:${oc.env:AGAIN}}")
    assert "limit" in problems(rule_file("input: a", "factor: ${oc.decode:${oc.env:AGAIN}}"))[0]


def test_the_error_stays_short():
    lines = problems(f"rules:\n  ? {'n' * 5000}\n  : {{kind: freeze, {', '.join(f'k{n}: 1' for n in range(500))}}}")
    assert lines[100:] == ["rules.yaml: stopped after 100 problems."]
    assert max(map(len, lines)) < 500
