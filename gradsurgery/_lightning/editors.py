"""Where a fit's rules come from: at its start, and between its steps."""

import contextlib
import dataclasses
from typing import Any

from gradsurgery._attach.surgery import Prepared, Surgery
from gradsurgery._errors import RuleError
from gradsurgery._lightning.watch import FileWatch
from gradsurgery._measure.ranks import Ranks
from gradsurgery._spec.document import Document
from gradsurgery._spec.history import Revision
from gradsurgery._spec.load import RuleFile, Source, Spec, load, read, spec_of
from gradsurgery._spec.record import recorded
from gradsurgery._spec.text import Unreadable, read_bytes


class Fixed:
    """The rules stay as they are at the start."""

    def __init__(self, source: Source, allowed: tuple[str, ...], ranks: Ranks) -> None:
        self._source, self._allowed, self._ranks = source, allowed, ranks

    def first(self, step: int) -> Spec:
        if isinstance(self._source, RuleFile):
            # Ranks with different rules would average them, so one reads and resolves for all.
            document, values = self._ranks.from_first(read(self._source) if self._ranks.rank == 0 else None)
            return spec_of(document, values, self._allowed)
        spec = load(self._source, self._allowed)
        if len(set(self._ranks.gathered(repr(recorded(spec))))) > 1:
            spec.document.report((), "the ranks were given different rules, and would average them. Pass all the same.")
        return spec

    def check_all(self, surgery: Surgery) -> None:
        """Refuse now what is known to fail later."""

    def edit(self, step: int, surgery: Surgery) -> Prepared | None:
        return None

    def close(self) -> None:
        pass


class Replayed(Fixed):
    def __init__(self, revisions: list[Revision], allowed: tuple[str, ...], ranks: Ranks) -> None:
        super().__init__(revisions[0].source, allowed, ranks)
        self._revisions = revisions
        self._current = revisions[0]

    def first(self, step: int) -> Spec:
        self._current = self._at(step)
        return load(self._current.source, self._allowed)

    def check_all(self, surgery: Surgery) -> None:
        for revision in self._revisions:
            surgery.prepare(load(revision.source, self._allowed))

    def edit(self, step: int, surgery: Surgery) -> Prepared | None:
        return None if self._at(step) is self._current else surgery.prepare(self.first(step))

    def _at(self, step: int) -> Revision:
        return next((one for one in reversed(self._revisions) if one.step <= step), self._revisions[0])


class Watched(Fixed):
    """Rank 0 watches the file. All ranks take an edit on the same step, or none does."""

    def __init__(self, file: RuleFile, allowed: tuple[str, ...], ranks: Ranks) -> None:
        self._watch: FileWatch | None = None
        if ranks.rank == 0:
            with contextlib.suppress(Unreadable):  # `first` reports it.
                file = dataclasses.replace(file, data=read_bytes(file.path))
        super().__init__(file, allowed, ranks.on_host())
        self._file = file
        if ranks.rank == 0:
            self._watch = FileWatch(file.path, file.data)

    def edit(self, step: int, surgery: Surgery) -> Prepared | None:
        content = None if self._watch is None else self._watch.take()
        if not self._ranks.flag_from_first(content is not None):
            return None
        document, values = self._ranks.from_first(None if content is None else self._read(content, surgery))
        document.occasion = f" (edited at step {step})"
        prepared, problem = None, None
        try:
            prepared = surgery.prepare(spec_of(document, values, self._allowed), is_edit=True)
        except RuleError as error:
            problem = str(error)
        except Exception as error:  # Whatever the file holds, it must not stop the run.
            problem = f"{document.name}: {type(error).__name__}: {error}"
        problem = next(filter(None, self._ranks.gathered(problem)), None)
        if problem is None:
            return prepared
        surgery.context.warn(
            (step, problem), f"the edit at step {step} was ignored, and the last good rules hold.\n{problem}"
        )
        return None

    def close(self) -> None:
        if self._watch is not None:
            self._watch.close()

    def _read(self, content: bytes | str, surgery: Surgery) -> tuple[Document, dict[str, Any]]:
        if isinstance(content, str):
            document = Document(self._file.name)
            document.report((), content)
            return document, {}
        document, values = read(dataclasses.replace(self._file, data=content))
        if "rules" not in values and not document.problems and surgery.rules:
            document.report(
                (), "it has no `rules:`, as if it were half written. To remove all rules, write `rules: {}`."
            )
        return document, values
