"""Patterns for dotted names. Matching tracks sets of positions, so no pattern takes exponential time."""

import functools
import re
from collections.abc import Iterator
from typing import Protocol, TypeVar

from gradsurgery._errors import Misfit

ANY_DEPTH = "**"
LONGEST = 1000
_TOKEN = re.compile(r"\[([0-9]{1,18})(?:-([0-9]{1,18}))?\]|\*+|.", re.DOTALL)
_NUMBER = re.compile(r"0(?![0-9])|[1-9][0-9]{0,17}(?![0-9])")

N = TypeVar("N", bound="Tree")


class Tree(Protocol):
    @property
    def children(self: N) -> dict[str, N]: ...


class Segment:
    def __init__(self, text: str) -> None:
        self.text = text
        self._tokens: list[str | range] = []
        for token in _TOKEN.finditer(text):
            if token[0] in ("[", "]"):
                raise Misfit("has a bracket that is no range. Write one like `[6-11]`, or give a list of patterns.")
            if token[1] is not None and int(token[1]) > int(token[2] or token[1]):
                raise Misfit(f"has the empty range {token[0]}. Put the smaller number first.")
            if token[0].startswith(ANY_DEPTH) and text != ANY_DEPTH:
                raise Misfit("has `**` inside a segment. Put dots around it, as in `**.bias`, or use `*`.")
            self._tokens.append(token[0] if token[1] is None else range(int(token[1]), int(token[2] or token[1]) + 1))
        self.is_literal = all(isinstance(token, str) and token not in "*?" for token in self._tokens)

    def matches(self, name: str) -> bool:
        if self.is_literal or self.text == "*":
            return self.text in (name, "*")
        ends = {0}
        for at, token in enumerate(self._tokens):
            if token == "*":
                ends = set(range(min(ends), len(name) + 1))
            elif isinstance(token, range):
                after_star = at > 0 and self._tokens[at - 1] == "*"  # It must not eat the number's first digits.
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
        raise Misfit(f"is longer than the limit of {LONGEST} characters. Give a list of shorter patterns.")
    texts = pattern.split(".")
    if "" in texts:
        raise Misfit("has an empty segment. Remove the stray dot; the root alone is `.`.")
    if texts[-1] == ANY_DEPTH:
        texts.append("*")  # At the end it spans at least one segment.
    return tuple(Segment(text) for at, text in enumerate(texts) if texts[at : at + 2] != [ANY_DEPTH, ANY_DEPTH])


def matches(pattern: str, root: N) -> Iterator[N]:
    """Each node below `root`, or `root` itself, whose path the pattern matches."""
    parts = segments(pattern)
    verdicts: dict[tuple[int, str], bool] = {}  # Models repeat a few names many times.
    waiting, seen = [(root, 0)], set()
    while waiting:
        node, at = waiting.pop()
        if (id(node), at) in seen:
            continue
        seen.add((id(node), at))
        if at == len(parts):
            yield node
        elif parts[at].text == ANY_DEPTH:
            waiting += [(node, at + 1), *((child, at) for child in node.children.values())]
        elif parts[at].is_literal:
            waiting += [(node.children[parts[at].text], at + 1)] if parts[at].text in node.children else []
        else:
            for name, child in node.children.items():
                if (at, name) not in verdicts:
                    verdicts[at, name] = parts[at].matches(name)
                if verdicts[at, name]:
                    waiting.append((child, at + 1))
