"""The rules of a run over time, as `history.yaml` holds them."""

import bisect
import contextlib
import itertools
import os
import re
from typing import Any, NamedTuple

import fsspec
import yaml

from gradsurgery._rules.fields import shown
from gradsurgery._spec import text
from gradsurgery._spec.document import Document, Unquoted
from gradsurgery._spec.load import Recorded, load
from gradsurgery._spec.parse import parse
from gradsurgery._spec.record import UNRECORDED

VERSION = 1
_MOST_BYTES, _MOST_VALUES = 32 * 2**20, 3_000_000


class Revision(NamedTuple):
    """The rules that hold from one step on."""

    step: int
    source: Recorded
    total_steps: int | None  # What 100% was, where the run was later given another length.


class History(NamedTuple):
    """A history file and its revisions, in the order of their steps."""

    path: str
    revisions: list[Revision]

    def at(self, step: int) -> Revision:
        """The revision that holds at `step`. The first also holds before its own step."""
        return self.revisions[max(bisect.bisect_right(self.revisions, step, key=lambda found: found.step) - 1, 0)]


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    """A YAML writer that repeats a value where PyYAML would write an alias."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: Any, value: str) -> Any:
    """A string's YAML node, quoted wherever our reader would take it for a number, as PyYAML does not for `1e-3`."""
    style = '"' if "\n" in value else None if Unquoted(value).guessed() == value else "'"
    return dumper.represent_scalar("tag:yaml.org,2002:str", value, style)


_Dumper.add_representer(str, _text)


def dumped(value: Any) -> bytes:
    """YAML in ASCII and without folded lines, since our reader tidies odd spaces and indents."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, width=2**30).encode()


def _content(revisions: list[dict[str, Any]]) -> bytes:
    return dumped({"version": VERSION, "revisions": revisions})


def keep_other_history(path: str, revisions: list[dict[str, Any]]) -> None:
    """Move aside a history whose edits these revisions do not continue. Some loggers give all runs one folder."""
    system, path = fsspec.core.url_to_fs(path)
    found = system.cat_file(path) if system.isfile(path) else b""
    if found.count(b"\n- step:") > 1 and not _content(revisions).startswith(found):
        names = (f"{path.removesuffix('.yaml')}.{number}.yaml" for number in itertools.count(1))
        system.mv(path, next(name for name in names if not system.exists(name)))


def write_history(path: str, revisions: list[dict[str, Any]]) -> None:
    """Write the file so that a kill leaves the old one or the new one, never half of either."""
    content = _content(revisions)
    system, path = fsspec.core.url_to_fs(path)
    system.makedirs(os.path.dirname(path), exist_ok=True)
    if "file" not in system.protocol:
        system.pipe_file(path, content)  # An object store replaces an object whole.
        return
    draft = f"{path}.{os.getpid()}.tmp"
    try:
        with open(draft, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)


def read_history(path: "str | os.PathLike[str]", allowed: tuple[str, ...] = ()) -> History:
    """The history in a file. Raises every problem that shows without a model, such as an import that fails."""
    document = Document(os.fspath(path))
    try:
        content = text.decode(text.read_bytes(os.path.expanduser(path), _MOST_BYTES))
    except text.Unreadable as error:
        document.report((), str(error))
    else:
        if parse(content, document, most_values=_MOST_VALUES, extra_depth=3):
            _check(document)
    document.raise_problems()
    revisions = []
    for entry in document.tree["revisions"]:
        source = Recorded(document.name, _typed(entry["config"]), f" (from step {entry['step']})")
        revisions.append(Revision(int(entry["step"]), source, _typed(entry.get("total_steps"))))
        document.problems += load(source, allowed).document.problems
    document.raise_problems()
    return History(os.path.realpath(os.path.expanduser(path)), revisions)


def _typed(node: Any) -> Any:
    """The tree with its unquoted scalars typed, in place to keep the lines. A history quotes all ambiguous text."""
    if isinstance(node, (dict, list)):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            node[key] = _typed(node[key])
    return node.guessed() if isinstance(node, Unquoted) else node


def _check(document: Document) -> None:
    tree = document.tree if isinstance(document.tree, dict) else {}
    version, revisions = tree.get("version"), tree.get("revisions")
    if version is not None and str(version) != str(VERSION):
        message = f"this gradsurgery reads histories of version {VERSION}, not {shown(version)}. Upgrade gradsurgery."
        document.report(("version",), message)
        return
    if version is None or not isinstance(revisions, list) or not revisions:
        message = "this is no history: it needs `version` and `revisions`. Pass a run's `gradsurgery/history.yaml`."
        document.report((), message)
        return
    last = 0
    for index, revision in enumerate(revisions):
        path = ("revisions", index)
        step = str(revision.get("step")) if isinstance(revision, dict) else ""
        if not (step.isascii() and step.isdigit() and len(step) < 19) or not isinstance(revision.get("config"), dict):
            document.report(path, "a revision needs a `step` and a `config`. Restore the original file.")
        elif not re.fullmatch("[1-9][0-9]{0,17}", str(revision.get("total_steps", 1))):
            document.report(path, "`total_steps` must be a count of steps. Restore the original file.")
        elif int(step) < last:
            document.report(path, f"step {step} comes after step {last}. Put the revisions in order.")
        elif UNRECORDED in repr(revision["config"]):
            cause = "a rule's `args` held an object, or a key that is not text, which a file cannot store."
            document.report(path, f"{cause} Give plain values, or rerun the program.")
        else:
            last = int(step)
