"""Keeps a run's `history.yaml` up to date, at a cost that does not grow with its length."""

import contextlib
import os
import shutil
import uuid
from typing import Any

import fsspec

from gradsurgery._spec.history import dumped, keep_other_history, write_history

Signature = tuple[int, ...]


class HistoryFile:
    """The history of one run.

    An append that a kill cuts short could read as another rule, `factor: 0.2` for `factor: 0.25`. So a revision is
    appended to a hidden spare, which then trades places with the file. Without hard links the file is written whole.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._is_ours = False
        self._last: dict[str, Any] | None = None  # The last revision in the file, while more can be appended.
        self._signature: Signature = ()
        self._spare: str | None = None
        self._spare_signature: Signature = ()
        self._spare_lacks = b""

    def write(self, revisions: list[dict[str, Any]]) -> None:
        """Make the file hold these. A revision that is the same object as before must have the same ones before it."""
        last, self._last = self._last, None  # After a failure, the next write starts over.
        system, local = fsspec.core.url_to_fs(self.path)
        is_intact = last is not None and _signature(local) == self._signature
        is_continued = is_intact and len(revisions) > 1 and revisions[-2] is last
        if not (is_continued and self._append(local, dumped(revisions[-1:]))):
            self.close()
            if not self._is_ours:
                keep_other_history(self.path, revisions)
            write_history(self.path, revisions)
            self._is_ours = True
        if "file" in system.protocol:
            self._last, self._signature = revisions[-1], _signature(local)

    def close(self) -> None:
        """Remove the spare."""
        spare, self._spare = self._spare, None
        for path in (spare, f"{spare}.next") if spare else ():
            with contextlib.suppress(OSError):
                os.remove(path)

    def _append(self, path: str, revision: bytes) -> bool:
        """Says whether that worked."""
        try:
            if self._spare is None or _signature(self._spare) != self._spare_signature:
                self.close()
                self._spare = os.path.join(os.path.dirname(path), f".history.{uuid.uuid4().hex}.spare")
                self._spare_lacks = b""
                shutil.copy(path, self._spare)
            with open(self._spare, "ab") as file:
                file.write(self._spare_lacks + revision)
                file.flush()
                os.fsync(file.fileno())
            os.link(path, f"{self._spare}.next")
            os.replace(self._spare, path)
            os.replace(f"{self._spare}.next", self._spare)
        except OSError:
            return False
        self._spare_signature, self._spare_lacks = self._signature, revision
        return True


def _signature(path: str) -> Signature:
    """Changes when someone else writes, links, replaces or deletes the file."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_nlink, status.st_size, status.st_mtime_ns
