"""The exception and the warning that users see, and the wording that their messages share."""

import difflib
from collections.abc import Iterable


class RuleError(ValueError):
    """A rule cannot give the gradient it promises. Each line names a place, a cause and a fix."""

    __module__ = "gradsurgery"


class SurgeryWarning(UserWarning):
    """The run is legal, but probably does not do what its rules were meant to."""

    __module__ = "gradsurgery"


class Misfit(Exception):
    """A cause and its fix, from code that does not know which rule it serves.

    `path` holds the keys, below the rule, of the value at fault.
    """

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path


def listed(names: Iterable[object], most: int = 6) -> str:
    """Quote names for a message, and count those that do not fit."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def suggest(word: object, known: Iterable[str], *, otherwise: str | None = None) -> str:
    """A sentence that offers the closest known names, or else lists them."""
    names = list(known)
    close = difflib.get_close_matches(str(word)[:200], names, n=3)
    if close:
        return f"Did you mean {' or '.join(map(repr, close))}?"
    return otherwise if otherwise is not None else f"Choose from {listed(names, 20)}."
