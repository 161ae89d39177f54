"""Files as people save and type them."""

import json

import pytest

from tests.support.rule_files import loaded, problems, rule_file

CLEAN = "rules:\n  r:\n    kind: scale\n    input: head\n    factor: -0.5\n"
MEANING = {"rules": {"r": {"kind": "scale", "input": "head", "factor": -0.5}}}
ALIKE = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    **{name: CLEAN.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")},
    "big-endian with a bom": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "bom in mid-file": CLEAN.replace("    input", "\ufeff    input"),
    "ctrl-z": f"{CLEAN}\x1a",
    "crcrlf": CLEAN.replace("\n", "\r\r\n"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "document marks": f"---\n{CLEAN}...\n",
    "trailing ---": f"{CLEAN}---\n",
    "no last newline": CLEAN.rstrip(),
    "latin-1": f"# gr\u00f6\u00dfer\n{CLEAN}".encode("latin-1"),
    "cp1252": f"# wait\u2026 factor: 3\n{CLEAN}".encode("cp1252"),
    "cp1251": f"{CLEAN}# \u0433\u0440\u0430\u0434\u0438\u0435\u043d\u0442\n".encode("cp1251"),
    "shift-jis": CLEAN.replace("head", "head # \u52fe\u914d\u8868").encode("shift-jis"),
    "gbk": f"# \u68af\u5ea6\n{CLEAN}".encode("gbk"),
    "line separator in a comment": f"{CLEAN}    # was\u2028    enabled: false\n",
    "no-break spaces": CLEAN.replace(" ", "\u00a0"),
    "no-break spaces in a list": "vars:\n-\u00a0[a,\u00a0head]\n" + CLEAN.replace("head", "${vars.0.1}"),
    "no-break space before a comment": CLEAN.replace("head", "head\u00a0# note\n\u00a0\t# more"),
    "no-break spaces around quotes": CLEAN.replace(" head", "\u00a0'head'\u00a0"),
    "no-break spaces between apostrophes": f"# it's\n{CLEAN}# it's\n".replace(" ", "\u00a0"),
    "tab before a comment": CLEAN.replace("    input", "\t# note\n    input"),
    "capital": CLEAN.replace("scale", "Scale"),
    **{number: CLEAN.replace("-0.5", number) for number in ("-.5", "-5e-1", "-5E-1", "'-0.5'", "\u22120.5")},
    "environment": CLEAN.replace("-0.5", "${oc.env:FACTOR}"),
    "decoded environment": CLEAN.replace("-0.5", "${oc.decode:${oc.env:FACTOR}}"),
    "anchor": "vars:\n  f: &f -0.5\n" + CLEAN.replace("-0.5", "*f"),
    "merge": "vars: [&base {kind: scale, factor: 3}]\nrules:\n  r:\n    <<: *base\n    input: head\n    factor: -.5",
    "merge of two": "vars: [&a {factor: -.5}, &b {kind: scale, factor: 3}]\nrules: {r: {input: head, <<: [*a, *b]}}",
    "json": json.dumps(MEANING, separators=(",", ":")),
    "json with tabs": json.dumps(MEANING, indent="\t"),
}


@pytest.mark.parametrize("content", ALIKE.values(), ids=ALIKE)
def test_reads_like_the_clean_file(content, monkeypatch):
    monkeypatch.setenv("FACTOR", "-0.5")
    assert loaded(content) == MEANING


@pytest.mark.parametrize("name", ["0.10", "on", "no", "10:20", "1e3", "007", "2024-01-02", "1_0"])
def test_a_name_stays_as_it_was_typed(name):
    text = f"vars:\n  n: {name}\nrules:\n  {name}:\n    kind: freeze\n    parameter: {name}\n    exclude: ${{vars.n}}\n"
    assert loaded(text) == {"rules": {name: {"kind": "freeze", "parameter": name, "exclude": name}}}


def test_arguments_of_a_function_get_types():
    lines = "input: a", "enabled: no", "with: mine:f", "args: {a: 1, b: 1e-3, c: on, d: '1', e: [-.5, x], f: null}"
    arguments = loaded(rule_file(*lines, kind="transform"))["rules"]["r"]["args"]
    assert repr(arguments) == repr({"a": 1, "b": 0.001, "c": True, "d": "1", "e": [-0.5, "x"], "f": None})


# Each `~` stands for a no-break space.
SPACED = {
    "'a~b'": "a~b",
    '"~a~"': "~a~",
    "'it''s~é😀~b'": "it's~é😀~b",
    "[it's~a,~'b~c',~it's~d]": ["it's a", "b~c", "it's d"],
    "&a~!!str~# it's\n~~~~~~~'a~b'": "a~b",
    "'a~b\n~~~~~~~c\n~~\n~~~~~~~d'": "a~b c\nd",
    r'"a\~b\\~c"': r"a~b\~c",
    r"'a\~b'": r"a\~b",
    "|\n~~~~~~~~'a~b'": "'a b'\n",
    '"a~${oc.env:NOT_SET,~b}~c"': "a~b~c",
    "{'a~b':~'c~d'}": {"a b": "c~d"},
}


@pytest.mark.parametrize(("typed", "value"), SPACED.items())
def test_a_no_break_space_is_kept_only_in_a_quoted_value(typed, value):
    lines = "input:~a~# 😀 it's", "enabled: no", "with: mine:f", "args:", f"~~text:~{typed}"
    arguments = loaded(rule_file(*lines, kind="transform").replace("~", "\u00a0"))["rules"]["r"]["args"]
    assert json.dumps(arguments["text"]) == json.dumps(value).replace("~", r"\u00a0")


def test_a_quoted_percentage_may_have_a_no_break_space():
    assert loaded(f"{CLEAN}    until_step: '25\u00a0%'")["rules"]["r"]["until_step"] == "25%"


REFUSED = {
    "comma": (CLEAN.replace("-0.5", "0,5"), 5, "has a comma"),
    "comma in braces": ("rules:\n  r: {kind: scale, input: a, factor: 0,5}", 2, "number with a comma"),
    "thousands": (CLEAN + "    until_step: 1.000", 6, "could be 1 or 1000"),
    "nan": (CLEAN.replace("-0.5", ".nan"), 5, "finite number"),
    "inf": (CLEAN.replace("-0.5", "1e999"), 5, "finite number"),
    "yes": (CLEAN.replace("-0.5", "yes"), 5, "must be a number, not 'yes'"),
    "duplicate key": (CLEAN + "    factor: 2\n", 6, "duplicate key 'factor', first on line 5"),
    "duplicate rule": (CLEAN + "  r: {kind: freeze, parameter: a}\n", 6, "duplicate rule name 'r', first on line 2"),
    "tab": (CLEAN.replace("    input", "\tinput"), 4, "indented with a tab"),
    "star": (CLEAN.replace("head", "*.weight"), 4, "Put the pattern in quotes"),
    "star after a no-break space": (CLEAN.replace(" head", "\u00a0*.weight"), 4, "Put the pattern in quotes"),
    "stars": (CLEAN.replace("head", "**.weight"), 4, "Put the pattern in quotes"),
    "star in a list": (CLEAN.replace("head", "[a, *.b]"), 4, "Put the pattern in quotes"),
    "star and a word": (CLEAN.replace("head", "*norm"), 4, "put it in quotes"),
    "range in braces": ("rules:\n  r: {kind: freeze, parameter: h.[0-3]}", 2, "in quotes"),
    "reference in braces": ("rules:\n  r: {kind: freeze, parameter: ${vars.a}}", 2, "in quotes"),
    "list": ("rules:\n  - kind: freeze\n    parameter: a\n", 1, "keyed by name"),
    "no name": ("rules:\n  kind: freeze\n  parameter: a\n", 1, "a rule needs a name"),
    "no space": (CLEAN.replace("input: head", "input:head"), 4, "a colon and a space"),
    "equals": (CLEAN.replace("factor:", "factor ="), 5, "a colon and a space"),
    "latin-1 in a name": (CLEAN.replace("head", "t\u00eate").encode("latin-1"), 4, "Save the file as UTF-8"),
    "two documents": (f"{CLEAN}---\n{CLEAN}", 6, "second YAML document"),
    "conflict": (f"{CLEAN}<<<<<<< HEAD\nlog: {{}}\n", 6, "merge conflict"),
    "fence": (f"```yaml\n{CLEAN}```\n", 1, "Markdown"),
    "wide letters": (CLEAN.replace("scale", "\uff53\uff43\uff41\uff4c\uff45"), 3, "Did you mean 'scale'?"),
    "half written": ("rules:\n", 1, "'rules' holds nothing"),
}


@pytest.mark.parametrize(("content", "line", "cause"), REFUSED.values(), ids=REFUSED)
def test_gets_a_message_with_the_line_and_the_cause(content, line, cause):
    (message,) = problems(content)
    assert message.startswith(f"rules.yaml:{line}:")
    assert cause in message
