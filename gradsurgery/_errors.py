"""The exception and the warning that users see, and the wording that their messages share."""

import difflib
import heapq
import unicodedata
from collections.abc import Iterable

_LONGEST_COMPARED = 120


class RuleError(ValueError):
    """A rule cannot give the gradient it promises. Each line names a place, a cause and a fix."""

    __module__ = "gradsurgery"


class SurgeryWarning(UserWarning):
    """The run is legal, but probably does not do what its rules were meant to."""

    __module__ = "gradsurgery"


class Problem(Exception):
    """A cause and its fix, from code that does not know its rule. `path` leads from the rule to the value at fault."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path


def shortened(text: str, most: int = 120) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def listed(names: Iterable[object], most: int = 6) -> str:
    """Quote names for a message, and count those that do not fit."""
    every = list(names)
    rest = f" and {len(every) - most} more" if len(every) > most else ""
    return ", ".join(shortened(repr(name), 200) for name in every[:most]) + rest


def closest(word: object, known: Iterable[str]) -> list[str]:
    """Up to three names that look like `word`, the best first."""
    typed = unicodedata.normalize("NFKC", str(word)[:_LONGEST_COMPARED]).lower()
    pairs = _pairs(typed)
    # difflib is slow, so it gets only the names that share most pairs of letters with the word.
    likely = heapq.nsmallest(12, known, key=lambda name: _distance(pairs, _pairs(name[:_LONGEST_COMPARED].lower())))
    scores = {name: difflib.SequenceMatcher(None, typed, name[:_LONGEST_COMPARED].lower()).ratio() for name in likely}
    least = max(0.6, max(scores.values(), default=0) - 0.05)
    return sorted((name for name in scores if scores[name] >= least), key=lambda name: -scores[name])[:3]


def _pairs(text: str) -> set[tuple[str, str]]:
    return set(zip(f" {text}", f"{text} ", strict=True))


def _distance(first: set[tuple[str, str]], second: set[tuple[str, str]]) -> float:
    return len(first ^ second) / (len(first) + len(second))


def suggest(word: object, known: Iterable[str], *, otherwise: str | None = None) -> str:
    """A sentence that offers the closest known names, or else lists them."""
    names = list(known)
    if close := closest(word, names):
        return f"Did you mean {' or '.join(repr(shortened(name, 200)) for name in close)}?"
    return otherwise if otherwise is not None else f"Choose from {listed(names, 20)}."
