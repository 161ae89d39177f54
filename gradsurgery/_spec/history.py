"""The rules of a run over time, as `history.yaml` holds them."""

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
_DUMPER: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


class Revision(NamedTuple):
    step: int
    source: Recorded
    total_steps: int | None  # What 100% was, where the run was later given another length.


class History(NamedTuple):
    path: str
    revisions: list[Revision]

    def at(self, step: int) -> Revision:
        """The first revision also holds before its step."""
        return next((one for one in reversed(self.revisions) if one.step <= step), self.revisions[0])


class _Dumper(_DUMPER):  # type: ignore[misc]
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: Any, value: str) -> Any:
    """Quoted wherever our reader would take it for a number, which PyYAML does not for `1e-3`."""
    style = '"' if "\n" in value else None if Unquoted(value).guessed() == value else "'"
    return dumper.represent_scalar("tag:yaml.org,2002:str", value, style)


_Dumper.add_representer(str, _text)


def _content(revisions: list[dict[str, Any]]) -> bytes:
    """In ASCII and without folded lines, since our reader tidies odd spaces and indents, as editors leave them."""
    return yaml.dump(
        {"version": VERSION, "revisions": revisions}, Dumper=_Dumper, sort_keys=False, width=2**30
    ).encode()


def keep_other_history(path: str, revisions: list[dict[str, Any]]) -> None:
    """Some loggers give all runs one folder. Edits that these revisions do not continue are nowhere else."""
    system, path = fsspec.core.url_to_fs(path)
    found = system.cat_file(path) if system.isfile(path) else b""
    if found.count(b"\n- step:") > 1 and not _content(revisions).startswith(found):
        names = (f"{path.removesuffix('.yaml')}.{number}.yaml" for number in itertools.count(1))
        system.mv(path, next(name for name in names if not system.exists(name)))


def write_history(path: str, revisions: list[dict[str, Any]]) -> None:
    """A kill leaves the old file or the new one, never half of either."""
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
    """Raises every problem that shows without a model, such as an object that cannot be imported."""
    document = Document(os.fspath(path))
    try:
        content = text.decode(text.read_bytes(os.path.expanduser(path), _MOST_BYTES))
    except text.Unreadable as error:
        document.report((), str(error))
    else:
        if parse(content, document, most_values=_MOST_VALUES, extra_depth=3):
            _check(document)
    document.raise_problems()
    revisions = [
        Revision(
            int(one["step"]),
            Recorded(document.name, _typed(one["config"]), f" (from step {one['step']})"),
            _typed(one.get("total_steps")),
        )
        for one in document.tree["revisions"]
    ]
    for revision in revisions:
        document.problems += load(revision.source, allowed).document.problems
    document.raise_problems()
    return History(os.path.realpath(os.path.expanduser(path)), revisions)


def _typed(node: Any) -> Any:
    """In place, to keep the lines. A history has quotes on all text that could be taken for anything else."""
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
    for at, revision in enumerate(revisions):
        step = str(revision.get("step")) if isinstance(revision, dict) else ""
        if not (step.isascii() and step.isdigit() and len(step) < 19) or not isinstance(revision.get("config"), dict):
            document.report(("revisions", at), "a revision needs a `step` and a `config`. Restore the original file.")
        elif not re.fullmatch("[1-9][0-9]{0,17}", str(revision.get("total_steps", 1))):
            document.report(("revisions", at), "`total_steps` must be a count of steps. Restore the original file.")
        elif int(step) < last:
            document.report(("revisions", at), f"step {step} comes after step {last}. Put the revisions in order.")
        elif UNRECORDED in repr(revision["config"]):
            message = (
                "a rule's `args` held an object, or a key that is not text, which a file cannot store. "
                "Give plain values, or rerun the program."
            )
            document.report(("revisions", at), message)
        else:
            last = int(step)
