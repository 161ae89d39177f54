"""From YAML text to a tree that knows its lines, with scalars left as they were typed."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from gradsurgery._errors import shortened
from gradsurgery._spec import limits
from gradsurgery._spec.document import Block, Document, Items, Position, Unquoted
from gradsurgery._spec.text import UNDECODED

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = ("", "~", "null", "Null", "NULL")
_CORE_TAG = re.compile(r"!|tag:yaml.org,2002:(str|int|float|bool|null|map|seq)")
# The first that matches the offending line explains a syntax error.
_HINTS = [
    (r"^ *\t", "It is indented with a tab, which YAML forbids. Indent with spaces."),
    (r"^\s*[\w-]+(:[^\s:]|\s*=|\uff1a)", "A key ends with a colon and a space, as in `factor: 0.5`."),
    (r"^```", "It has the fence of a Markdown block. Remove the lines with backticks."),
    (r"^(<{7}|={7}|>{7})", "It has the markers of a merge conflict. Resolve the conflict."),
    (
        r"(^|[:\-\[,] *)\*(?![\w-]+ *([,\]}#]|$))",
        "An unquoted `*` starts an alias. Put the pattern in quotes.",
    ),
    (
        r"[{\[].*(\$\{|[\w.]\[)|: *\[[\d-]+\]\S",
        "Put a value with `${...}` or a range like `[0-3]` in quotes here.",
    ),
]


class _Stop(Exception):
    def __init__(self, event: Any, message: str) -> None:
        super().__init__(message)
        self.mark = _mark(event.start_mark)


def parse(text: str, document: Document, *, most_values: int = limits.VALUES, extra_depth: int = 0) -> bool:
    """Fill `document.tree`, and say whether that worked."""
    try:
        document.tree = _Builder(yaml.parse(text, _LOADER), document, most_values, limits.DEPTH + extra_depth).stream()
    except _Stop as stop:
        document.report_at(stop.mark, str(stop))
    except yaml.MarkedYAMLError as error:
        _report_syntax(error, text.split("\n"), document)
    except (yaml.YAMLError, ValueError) as error:
        document.report((), f"this is not valid YAML: {error}")
    else:
        return True
    return False


def _mark(mark: Any) -> Position:
    return Position(1, 1) if mark is None else Position(mark.line + 1, mark.column + 1)


def _report_syntax(error: yaml.MarkedYAMLError, lines: list[str], document: Document) -> None:
    mark = _mark(error.problem_mark)
    if "nesting depth" in str(error.problem):  # The scanner looks ahead, and has a limit of its own.
        document.report_at(mark, limits.TOO_DEEP)
        return
    start = _mark(error.context_mark) if error.context_mark else mark
    if "expected ':'" in str(error.problem):  # Noticed only at the next key.
        mark = start
    line = lines[min(mark.line, len(lines)) - 1][:1000]
    hint = next((hint for pattern, hint in _HINTS if re.search(pattern, line)), None)
    if hint is None:
        span = "this line and the one above" if start.line == mark.line else f"lines {start.line} to {mark.line}"
        hint = f"Check the indentation, the space after each colon, and the brackets and quotes of {span}."
    document.report_at(mark, f"this is not valid YAML: {error.problem}. {hint}")


class _Builder:
    def __init__(self, events: Iterator[Any], document: Document, most_values: int, deepest: int) -> None:
        self._deepest = deepest
        self._events, self._document, self._most_values = events, document, most_values
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # Each one's value, size and levels of nesting.
        self._count = self._reached = 0

    def stream(self) -> Any:
        tree = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                content = self._node(next(self._events), ())
                if tree is not None and content is not None:
                    raise _Stop(event, "a second YAML document starts here. Remove this `---`, and merge the two.")
                tree = content if tree is None else tree
        return tree

    def _node(self, event: Any, path: tuple[str, ...]) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, path)
        if event.anchor is None:
            return self._content(event, path)
        count, reached, self._reached = self._count, self._reached, len(path)
        value = self._content(event, path)
        self._anchors[event.anchor] = (value, self._count - count, self._reached - len(path))
        self._reached = max(reached, self._reached)
        return value

    def _alias(self, event: Any, path: tuple[str, ...]) -> Any:
        if event.anchor not in self._anchors:
            raise _Stop(
                event,
                f"`*{shortened(event.anchor)}` is an alias, and no anchor of that name is complete before it. "
                "If it is a pattern, put it in quotes.",
            )
        value, size, levels = self._anchors[event.anchor]
        self._grow(event, size, len(path) + levels)
        return value

    def _content(self, event: Any, path: tuple[str, ...]) -> Any:
        if event.tag is not None and not _CORE_TAG.fullmatch(event.tag):
            tag = shortened(event.tag)
            raise _Stop(event, f"a rule file is plain data, and takes no YAML tag like {tag!r}. Remove it.")
        if isinstance(event, yaml.ScalarEvent):
            self._grow(event, 1, len(path))
            return self._scalar(event)
        self._grow(event, 1, len(path) + 1)
        return self._block(path) if isinstance(event, yaml.MappingStartEvent) else self._items(path)

    def _grow(self, event: Any, size: int, depth: int) -> None:
        self._count += size
        self._reached = max(self._reached, depth)
        if depth > self._deepest:
            raise _Stop(event, limits.TOO_DEEP)
        if self._count > self._most_values:
            message = f"with its aliases expanded, the file is past the limit of {self._most_values:,} values."
            raise _Stop(event, f"{message} Shorten it, or let fewer aliases repeat each other.")

    def _scalar(self, event: Any) -> Any:
        if UNDECODED in event.value:
            raise _Stop(event, "this text has a character that is not valid UTF-8. Save the file as UTF-8.")
        if event.style or (event.tag or "").endswith("str"):
            return event.value
        return None if event.value in _NULLS else Unquoted(event.value)

    def _items(self, path: tuple[str, ...]) -> Items:
        items = Items()
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.marks[len(items)] = _mark(event.start_mark)
            items.append(self._node(event, (*path, "")))
        return items

    def _block(self, path: tuple[str, ...]) -> Block:
        block = Block()
        merged: set[str] = set()
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            typed, mark = self._node(event, (*path, "")), _mark(event.start_mark)
            if isinstance(typed, (Block, Items)):
                raise _Stop(event, "a key must be a plain name. Put it in quotes.")
            key = getattr(event, "value", "null") if typed is None else str(typed)
            value = self._node(next(self._events), (*path, key))
            if key == "<<" and isinstance(typed, Unquoted):
                self._merge(event, block, value, merged)
            elif key in block and key not in merged:
                what = "rule name" if path == ("rules",) else "key"
                first = block.marks[key].line
                self._document.report_at(
                    mark, f"duplicate {what} {shortened(key)!r}, first on line {first}. Rename or remove one."
                )
            else:
                merged.discard(key)
                block[key], block.marks[key] = value, mark
        return block

    def _merge(self, event: Any, block: Block, value: Any, merged: set[str]) -> None:
        for other in value if isinstance(value, Items) else [value]:
            if not isinstance(other, Block):
                raise _Stop(event, "`<<` merges blocks of keys, and this is none. Write `<<: *anchor`.")
            for key in other:
                if key not in block:
                    merged.add(key)
                    block[key], block.marks[key] = other[key], other.marks[key]
