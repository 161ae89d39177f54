"""Patterns for dotted names. Matching tracks sets of positions, so no pattern takes exponential time."""

import functools
import itertools
import re
from collections.abc import Iterator

from gradsurgery._errors import Problem
from gradsurgery._plan.index import Entry, ModelIndex

ANY_DEPTH = "**"
LONGEST = 1000
_TOKEN = re.compile(r"\[([0-9]{1,18})(?:-([0-9]{1,18}))?\]|\*+|.", re.DOTALL)
_NUMBER = re.compile(r"0(?![0-9])|[1-9][0-9]{0,17}(?![0-9])")
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"


class Segment:
    """The part of a pattern between two dots: letters, `*`, `?` and ranges of numbers."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._tokens: list[str | range] = []
        for token in _TOKEN.finditer(text):
            if token[0] in ("[", "]"):
                raise Problem("has a bracket that is no range. Write one like `[6-11]`, or give a list of patterns.")
            if token[1] is not None and int(token[1]) > int(token[2] or token[1]):
                raise Problem(f"has the empty range {token[0]}. Put the smaller number first.")
            if token[0].startswith(ANY_DEPTH) and text != ANY_DEPTH:
                raise Problem("has `**` inside a segment. Put dots around it, as in `**.bias`, or use `*`.")
            self._tokens.append(token[0] if token[1] is None else range(int(token[1]), int(token[2] or token[1]) + 1))
        self._letters = re.split(r"\[.*\]|[*?]", text)  # A name must hold each of these, which is quick to see.
        self.is_literal = all(isinstance(token, str) and token not in "*?" for token in self._tokens)

    def matches(self, name: str) -> bool:
        if self.is_literal or self.text == "*":
            return self.text in (name, "*")
        if not all(letters in name for letters in self._letters):
            return False
        ends = {0}
        for previous, token in itertools.pairwise([None, *self._tokens]):
            if token == "*":
                ends = set(range(min(ends), len(name) + 1))
            elif isinstance(token, range):
                after_star = previous == "*"  # It must not eat the number's first digits.
                starts = (end for end in ends if not (after_star and name[max(end - 1, 0) : end].isdigit()))
                numbers = (_NUMBER.match(name, start) for start in starts)
                ends = {number.end() for number in numbers if number and int(number[0]) in token}
            else:
                ends = {end + 1 for end in ends if end < len(name) and token in ("?", name[end])}
            if not ends:
                return False
        return len(name) in ends


@functools.lru_cache(maxsize=4096)
def segments(pattern: str) -> tuple[Segment, ...]:
    if pattern == ".":
        return ()
    if len(pattern) > LONGEST:
        raise Problem(f"is longer than the limit of {LONGEST} characters. Give a list of shorter patterns.")
    if pattern.startswith(tuple(_CURLY_QUOTES)):
        raise Problem("has curly quotes, which YAML takes for letters. Use straight ones.")
    texts = pattern.split(".")
    if "" in texts:
        raise Problem("has an empty segment. Remove the stray dot. The root alone is `.`, and any name is `**`.")
    if texts[-1] == ANY_DEPTH:
        texts.append("*")  # At the end it spans at least one segment.
    return tuple(Segment(text) for text, after in itertools.pairwise([*texts, ""]) if {text, after} != {ANY_DEPTH})


def matches(pattern: str, index: ModelIndex) -> list[Entry]:
    """The entries whose whole name the pattern matches, in no set order."""
    found, at_any_depth = [index.root], False
    for segment in segments(pattern):
        if segment.text != ANY_DEPTH:
            key = segment.text if segment.is_literal else None
            if at_any_depth:
                found = [entry for top in _outermost(found) for entry in index.below(top, key)]
            elif key is None:
                found = [child for entry in found for child in entry.children.values()]
            else:
                found = [entry.children[key] for entry in found if key in entry.children]
            keys = set(filter(segment.matches, {entry.key for entry in found}))  # Models repeat a few many times.
            found = [entry for entry in found if entry.key in keys]
        at_any_depth = segment.text == ANY_DEPTH
    return found


def pattern_for(entry: Entry) -> str:
    """A pattern that a rule file can hold and that matches this name, with `?` for each letter that has a meaning."""
    name = "".join(letter if letter.isprintable() else "?" for letter in entry.name)
    pattern = re.sub(rf"[*\[\]\ufffd{_CURLY_QUOTES}]|\$(?=\{{)|^ | $", "?", name)
    if len(pattern) > LONGEST:
        return ".".join(key if len(key) < 20 else f"{key[:19]}*" for key in pattern.split("."))
    return f"{pattern}*" if pattern.lower() in ("???", "true", "false") else pattern  # These have other meanings.


def _outermost(entries: list[Entry]) -> Iterator[Entry]:
    end = 0
    for entry in sorted(entries, key=lambda entry: entry.position):
        if entry.position >= end:
            end = entry.end
            yield entry
