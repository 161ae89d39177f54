"""Which modules or parameters a site's patterns, `exclude` and `type` choose."""

from collections.abc import Callable, Iterable

from torch import nn

from gradsurgery._errors import Misfit, listed, suggest
from gradsurgery._plan.index import Entry, ModelIndex, once_each, with_all_below
from gradsurgery._plan.patterns import LONGEST, matches
from gradsurgery._rules.base import Place

Report = Callable[[Misfit], None]


class Selector:
    """Chooses for one rule or setting, and reports each pattern that is at fault."""

    def __init__(self, index: ModelIndex, report: Report, warn: Report, *, suggests: bool = True) -> None:
        self.index, self.report, self.warn = index, report, warn
        self._suggests = suggests

    def chosen(self, place: Place, *path: str) -> list[Entry]:
        site = str(place.site)
        of_parameters = site == "parameter"
        found = self.matched(place.patterns, (*path, site), parameters=of_parameters)
        if place.exclude:
            left_out = with_all_below(self._all(place.exclude, (*path, "exclude"), lambda entry: True, "name"))
            things = {id(entry.thing) for entry in left_out}
            kept = {entry for entry in found if id(entry.thing) not in things}
            if found and not kept:
                self.report(Misfit("'exclude' leaves nothing of what the patterns match. Narrow it.", *path, "exclude"))
            found = kept
        if place.types is not None and found:
            found = self._of_types(found, place.types, (*path, "type"))
        return once_each(found)

    def matched(self, patterns: Iterable[str], path: tuple[str, ...], *, parameters: bool) -> set[Entry]:
        """Modules or, with `parameters`, the parameters that are named or lie below a named module."""
        if not parameters:
            return self._all(patterns, path, lambda entry: entry.is_module, "module")
        found: set[Entry] = set()
        for at, pattern in enumerate(patterns):
            named = self._one(pattern, (*path, at), lambda entry: True, "parameter")
            below = {entry for entry in with_all_below(named) if not entry.is_module}
            if named and not below:
                self.report(Misfit(f"{pattern!r} matches only modules without parameters. Name others.", *path, at))
            if (
                below
                and pattern.startswith("*.")
                and len(pattern) < LONGEST
                and not any(entry.is_module for entry in named)
            ):
                self._warn_of_shallow(pattern, below, (*path, at))
            found |= below
        return found

    def _all(
        self, patterns: Iterable[str], path: tuple[str, ...], fits: Callable[[Entry], bool], what: str
    ) -> set[Entry]:
        return {entry for at, pattern in enumerate(patterns) for entry in self._one(pattern, (*path, at), fits, what)}

    def _one(self, pattern: str, path: tuple[str | int, ...], fits: Callable[[Entry], bool], what: str) -> list[Entry]:
        try:
            everything = list(matches(pattern, self.index.root))
        except Misfit as misfit:
            self.report(Misfit(f"the pattern {pattern[:80]!r} {misfit}", *path))
            return []
        found = [entry for entry in everything if fits(entry)]
        if not found:
            hint = "It names a parameter; name its module." if everything else self._close_names(pattern, fits)
            self.report(Misfit(f"{pattern!r} matches no {what} of the model. {hint}", *path))
        return found

    def _close_names(self, pattern: str, fits: Callable[[Entry], bool]) -> str:
        if not self._suggests:
            return ""
        deeper = f"**.{pattern.removeprefix('*.')}"
        candidates = matches(deeper, self.index.root) if len(deeper) <= LONGEST else ()
        found = once_each(entry for entry in candidates if fits(entry))
        if found:
            return f"Did you mean {found[0].name if len(found) == 1 else deeper!r}?"
        names = [entry.name for entry in self.index.entries if fits(entry)]
        # Comparing is slow, so of a large model take the names that share most segments with the pattern.
        parts = set(pattern.split("."))
        names = sorted(names, key=lambda name: len(parts.symmetric_difference(name.split("."))))[:300]
        return suggest(pattern, names, otherwise=f"Its top level has {listed(self.index.root.children, 12)}.")

    def _warn_of_shallow(self, pattern: str, found: set[Entry], path: tuple[str | int, ...]) -> None:
        deeper = {entry for entry in matches(f"*{pattern}", self.index.root) if not entry.is_module}
        chosen = {id(entry.thing) for entry in found}
        missed = [entry.name for entry in once_each(deeper) if id(entry.thing) not in chosen]
        if missed:
            message = f"{pattern!r} looks one level down only, and misses {listed(missed)}."
            self.warn(Misfit(f"{message} For those too, write '*{pattern}'.", *path))

    def _of_types(self, found: set[Entry], types: tuple[str, ...], path: tuple[str, ...]) -> set[Entry]:
        classes = {
            entry: type(entry.thing if entry.is_module or not entry.parent else entry.parent.thing) for entry in found
        }
        names = {one: {base.__name__ for base in one.__mro__} for one in set(classes.values())}
        wanted = {name.rpartition(".")[2] for name in types}
        kept = {entry for entry, one in classes.items() if names[one] & wanted}
        present = sorted({one.__name__ for one in names})
        anywhere = {
            base.__name__ for one in {type(entry.thing) for entry in self.index.entries} for base in one.__mro__
        }
        unknown = [name for name in sorted(wanted) if name not in anywhere and not hasattr(nn, name)]
        for name in unknown:
            self.report(Misfit(f"the model has no class {name!r}. {suggest(name, present)}", *path))
        if not kept and not unknown:
            message = f"none of the matched modules is a {listed(types)}: they are {listed(present)}."
            self.report(Misfit(f"{message} To look below a module, end its pattern in `.**`.", *path))
        return kept
