"""The pattern matcher, against a regular expression that says the same."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from gradsurgery._errors import Problem
from gradsurgery._plan.index import ModelIndex
from gradsurgery._plan.patterns import matches, pattern_for


def index_of(names):
    model = nn.Module()
    for name in names:
        module = model
        for key in name.split("."):
            module = module._modules.setdefault(key, nn.Module())
    return ModelIndex(model)


def matched(pattern, index):
    return sorted(entry.name for entry in matches(pattern, index))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (".", "."),
        ("h", "h"),
        ("*", "h head layer10 layer2"),
        ("h*", "h head"),
        ("h.?", "h.1 h.6"),
        ("h.[6-11]", "h.11 h.6"),
        ("h.[1]", "h.1"),
        ("layer[1-2]", "layer2"),
        ("*[0-2]", "layer2"),
        ("head.**", "head.up"),
        ("**.up", "h.6.up head.up"),
        ("**.head", "head"),
        ("h.**.**.up", "h.6.up"),
        ("up", ""),
    ],
)
def test_examples(pattern, expected):
    index = index_of(["h.1", "h.6.up", "h.11", "h.12", "head.up", "layer2", "layer10"])
    assert matched(pattern, index) == expected.split()


TOKENS = {"a": "a", "b": "b", "1": "1", "*": "[^.]*", "?": "[^.]", "[1-11]": r"(?:[1-9]|1[01])(?!\d)"}
SEGMENTS = st.just(["**"]) | st.lists(st.sampled_from(list(TOKENS)), min_size=1, max_size=3).filter(
    lambda tokens: "**" not in "".join(tokens)
)
KEYS = st.sampled_from(["a", "b", "ab", "0", "1", "11", "12", "a1", "a21", "1b"])


def as_regex(segments):
    """For a name with a dot after each segment."""
    regex = ""
    for at, tokens in enumerate(segments):
        if tokens == ["**"]:
            regex += r"([^.]+\.)" + ("+" if at == len(segments) - 1 else "*")
            continue
        for before, token in zip(["", *tokens], tokens, strict=False):
            regex += (r"(?<!\d)" if (before, token) == ("*", "[1-11]") else "") + TOKENS[token]
        regex += r"\."
    return regex


@given(st.lists(SEGMENTS, min_size=1, max_size=4), st.lists(st.lists(KEYS, min_size=1, max_size=4), min_size=8))
@settings(max_examples=200)
def test_agrees_with_a_regular_expression(segments, names):
    index = index_of(map(".".join, names))
    expected = [one.name for one in index.entries[1:] if re.fullmatch(as_regex(segments), f"{one.name}.")]
    assert matched(".".join(map("".join, segments)), index) == sorted(expected)


@given(st.text("a1.*?[]-", min_size=1, max_size=10))
def test_any_text_matches_each_name_at_most_once_or_is_refused(pattern):
    try:
        found = matched(pattern, index_of(["a.a.a", "a.1", "1.a1"]))
    except Problem:
        assert re.search(r"[\[\]]|\*\*|^\.|\.\.|\.$", pattern)
    else:
        assert len(set(found)) == len(found)


@given(st.text(st.characters(exclude_characters="."), min_size=1, max_size=5))
def test_each_name_has_a_pattern(name):
    index = index_of([name])
    assert matched(pattern_for(index.entries[1]), index) == [name]


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("*a" * 200 + "?" * 200, "a" * 399),
        ("**.a." * 100 + "b", ".".join("a" * 200)),
        ("*[0-9]a" * 100 + "?", "1a" * 100),
    ],
    ids=["stars", "double stars", "ranges"],
)
def test_patterns_that_would_never_end_under_backtracking(pattern, name):
    assert matched(pattern, index_of([name])) == []


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("h.[3-1]", "smaller number first"),
        ("h.[0,1]", "no range"),
        ("h**", "inside a segment"),
        (".*", "empty segment"),
        ("\u201chead\u201d", "curly quotes"),
        ("a" * 1001, "limit"),
    ],
)
def test_malformed_patterns(pattern, words):
    with pytest.raises(Problem, match=words):
        matches(pattern, index_of([]))
