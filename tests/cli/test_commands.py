"""The command line, in this process and as users start it."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator
from torch import nn

from gradsurgery import explain
from gradsurgery._cli.main import main
from gradsurgery._cli.starter import starter
from gradsurgery._plan.index import ModelIndex
from gradsurgery._spec.schema import json_schema
from tests.support.children import child_environment
from tests.support.rule_files import rule_file, saved

ROOT = Path(__file__).parent.parent.parent
MODELS = """
from torch import nn
print("chatter")

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(2, 3, bias=False)])
        self.lazy, self.again = nn.LazyLinear(1, bias=False), self.blocks[0]
        self.again.requires_grad_(False)

def halve(grad, context): return grad / 2
def sized(width): return nn.Linear(width, 1)
def broken(): return 1 / 0
def accented(): return nn.ModuleDict({"t\\u00eate": nn.Linear(1, 1)})
built, number = Net(), 3
"""
VALIDATOR = Draft7Validator(json_schema())


@pytest.fixture(autouse=True)
def _own_models(monkeypatch):
    Path("own_models.py").write_text(MODELS)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("own_models", "net"):
        sys.modules.pop(name, None)


@pytest.fixture
def run(capsys):
    def run(line):
        try:
            code = main(shlex.split(line))
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


def test_check_with_a_model_prints_the_plan_and_nothing_else(run):
    saved(rule_file("input: lazy", "with: own_models:halve", kind="transform"))
    code, out, err = run("check rules.yaml --model own_models:Net --allow-import other --allow-import own_models")
    plan = explain(sys.modules["own_models"].Net(), "rules.yaml", allow_imports=["own_models"])
    assert (code, out, err) == (0, f"{plan}\n", "chatter\n")


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["input: a", "with: nosie"], "Did you mean 'noise'?"),
        (["input: a", "with: own_models:halve"], "add 'own_models' to `--allow-import`"),
        (["with: normalize", "input: a.[3-1]"], "empty range"),
        (["with: normalize", "op: rleu", "input: a"], "Did you mean 'relu'"),
    ],
)
def test_problems_that_need_no_model_exit_with_1(run, lines, words):
    saved(rule_file(*lines, kind="transform"))
    code, out, err = run("check rules.yaml")
    assert (code, out) == (1, "")
    assert err.startswith("rules.yaml:5:5: rule 'r': ")
    assert words in err


def test_a_missing_file_exits_with_1(run):
    code, _, err = run("check gone.yaml")
    assert code == 1
    assert "no such file" in err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "required"),
        ("chekc", "invalid choice"),
        ("names", "--model"),
        ("check rules.yaml --allow-import a/b", "not the name of a package"),
        ("init --model own_models.Net", "package.module:name"),
        ("init --model own_models.py:Net", "package.module:name"),
        ("init --model gone.models:Net", "there is no module 'gone'"),
        ("init --model own_models:Nte", "Did you mean 'Net'?"),
        ("init --model own_models:sized", "missing a required argument: 'width'"),
        ("init --model own_models:broken", "ZeroDivisionError: division by zero ("),
        ("init --model own_models:number", "of type int"),
    ],
)
def test_wrong_usage_exits_with_2(run, line, words):
    code, out, err = run(line)
    assert (code, out) == (2, "")
    assert words in err


def test_names(run):
    code, out, _ = run("names --model own_models:built")
    assert code == 0
    assert [re.split("  +", line) for line in out.splitlines()] == [
        [".", "Net", "6 parameters, no forward"],
        ["blocks", "ModuleList", "6 parameters, no forward"],
        ["blocks.0", "Linear", "6 parameters"],
        ["blocks.0.weight", "parameter", "(3, 2), frozen"],
        ["lazy", "LazyLinear"],
        ["lazy.weight", "parameter", "lazy"],
        ["again", "Linear", "6 parameters, same as blocks.0"],
        ["again.weight", "parameter", "(3, 2), frozen, same as blocks.0.weight"],
    ]
    assert run("names --model own_models:Net 'l*.*'")[1].split() == ["lazy.weight", "parameter", "lazy"]


@pytest.mark.parametrize("pattern", ["lzay", "", "["])
def test_names_with_a_pattern_that_matches_nothing_exits_with_1(run, pattern):
    code, out, err = run(f"names --model own_models:Net '{pattern}'")
    assert (code, out) == (1, "")
    assert repr(pattern) in err


ODD_NAMES = ["0", "on", "null", "False", "a b", " a ", "#a", "a: b", "*", "[0]", "${x}", "\\${x}", "???", "\"'", "a\nb"]
SHAPES = [nn.ReLU(), nn.Linear(1, 1), nn.Module(), nn.ParameterList([nn.Linear(1, 1).bias]), nn.LazyLinear(1)]
SHAPES.append(nn.Sequential(*(nn.ModuleList([nn.Linear(1, 1)]) for _ in range(30))))


@pytest.mark.parametrize(
    "model",
    SHAPES
    + [nn.ModuleDict({name: nn.Linear(1, 1)}) for name in [*ODD_NAMES, "\u5c42\U0001f600", "\u201ca", "a" * 2000]],
)
def test_the_starter_is_valid_as_it_stands_and_with_all_switched_on(model):
    text = starter(ModelIndex(model), "models:Net")
    assert explain(model, saved(text)).startswith("gradsurgery: no rules")
    assert VALIDATOR.is_valid(yaml.safe_load(text))
    switched_on = re.sub(r"  # (?=activations:|modules:)", "  ", text.replace("enabled: false", "enabled: true"))
    assert "disabled" not in explain(model, saved(switched_on))


def test_schema(run):
    code, out, _ = run("schema")
    assert (code, json.loads(out)) == (0, json_schema())


def test_the_manual_shows_real_output(run):
    page = (ROOT / "docs" / "command-line.md").read_text()
    for name, content in re.findall(r"```\w+\n(?=# (\w+\.\w+)\n)(.*?)```", page, re.DOTALL):
        Path(name).write_text(content)
    sessions = re.findall(r"^\$ gradsurgery (.*)\n((?:[^$`].*\n)+)", page, re.MULTILINE)
    assert len(sessions) >= 3
    for line, printed in sessions:
        assert "".join(run(line)[1:]) == printed


def start(*command, **environment):
    """A real process, and the top-level packages that it imported."""
    environment = child_environment(PYTHONPROFILEIMPORTTIME="1", **environment)
    done = subprocess.run(command, capture_output=True, env=environment)
    return done, set(re.findall(r"\| +(\w+)$", done.stderr.decode(), re.MULTILINE))


@pytest.mark.parametrize(("option", "printed"), [("--help", rb"usage: gradsurgery"), ("--version", rb"gradsurgery \d")])
def test_help_and_version_do_not_wait_for_torch(option, printed):
    done, imported = start(sys.executable, "-m", "gradsurgery", option)
    assert done.returncode == 0
    assert re.match(printed, done.stdout)
    assert imported & {"argparse", "torch"} == {"argparse"}


def test_check_without_a_model_does_not_import_lightning():
    done, imported = start(sys.executable, "-m", "gradsurgery", "check", saved(rule_file("input: a", "factor: 2")))
    assert done.returncode == 0
    assert done.stdout.startswith(b"rules.yaml: valid, 1 rule.")
    assert imported & {"torch", "lightning", "pytorch_lightning"} == {"torch"}


def test_the_installed_script_finds_a_model_in_the_current_folder_and_writes_utf8():
    script = Path(sys.executable).with_name("gradsurgery")
    done, _ = start(script, "init", "--model", "own_models:accented", PYTHONIOENCODING="ascii")
    assert done.returncode == 0
    assert "modules: t\u00eate" in explain(nn.ModuleDict({"t\u00eate": nn.Linear(1, 1)}), saved(done.stdout))
