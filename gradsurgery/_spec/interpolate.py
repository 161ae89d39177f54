"""Resolves `${...}` with OmegaConf's grammar, but not with its global resolvers, which run arbitrary code."""

import itertools
import os
import re
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf, grammar_parser
from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor

from gradsurgery._errors import Misfit, suggest
from gradsurgery._spec import limits
from gradsurgery._spec.document import Document, Path, Unquoted
from gradsurgery._spec.limits import PastLimit

_PLAIN_REFERENCE = re.compile(r"\$\{([\w.]+)\}")
_RUNAWAY = "`${...}` expands past the limit. Does it repeat other references, level on level?"


class _Failed:
    """Stands for a value whose problem is already reported."""

    def __reduce__(self) -> str:
        return "FAILED"


FAILED = _Failed()


def unresolved(config: DictConfig) -> tuple[Any, Path]:
    """The whole configuration that `config` is a part of, as Hydra passes one, and its path there."""
    path: list[Any] = []
    node: Any = config
    while (parent := node._get_parent()) is not None:
        path.insert(0, node._key())
        node = parent
    return OmegaConf.to_container(node, resolve=False), tuple(path)


class Resolver:
    def __init__(self, root: Any, home: Path, document: Document) -> None:
        """The rules stand at `home` in `root`."""
        self._root, self._home, self._document = root, home, document
        self._resolved: dict[Path, tuple[Any, int]] = {}
        self._open: list[Path] = []
        self._trees: dict[tuple[str, str], Any] = {}
        self._size = self._parsed = 0

    def resolve(self, value: Any, path: Path, depth: int = 0) -> Any:
        """A plain copy of the value at `path`, with FAILED where a problem was reported."""
        self._grow(1 + len(value) // 10 if isinstance(value, str) else 1)
        if isinstance(value, (Mapping, list, tuple)) and depth >= limits.DEPTH:
            raise PastLimit(f"the nesting is deeper than the limit of {limits.DEPTH} levels. Flatten it.")
        if isinstance(value, DictConfig):
            root, home = unresolved(value)
            return Resolver(root, home, self._document).at(home)
        if OmegaConf.is_list(value):
            value = OmegaConf.to_container(value, resolve=False)
        if isinstance(value, Mapping):
            return {key: self.resolve(item, (*path, key), depth + 1) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            items = [self.resolve(item, (*path, at), depth + 1) for at, item in enumerate(value)]
            return tuple(items) if type(value) is tuple else items
        if not isinstance(value, str) or "${" not in value:
            return value
        try:
            return self._interpolated(value, path, depth)
        except Misfit as misfit:
            if self._open:
                raise
            self._document.report(path[len(self._home) :], f"{str(value)[:80]!r} cannot be resolved: {misfit}")
            return FAILED

    def at(self, path: Path) -> Any:
        value = self._root
        for key in path:
            value = value[key]
        return self.resolve(value, path)

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > 2 * limits.VALUES:
            raise PastLimit(_RUNAWAY if self._resolved else f"it is past the limit of {limits.VALUES:,} values.")

    def _interpolated(self, text: str, path: Path, depth: int) -> Any:
        if path in self._resolved:
            value, size = self._resolved[path]
            self._grow(size)
            return value
        if path in self._open:
            raise Misfit("it refers to itself, in a circle. Give one of these keys a value.")
        if len(self._open) >= limits.REFERENCE_CHAIN:
            raise PastLimit(_RUNAWAY)
        before = self._size
        self._open.append(path)
        try:
            plain = _PLAIN_REFERENCE.fullmatch(text)
            value = self._look_up(plain[1], path, depth) if plain else self._evaluate(text, path, depth)
        except RecursionError:
            raise PastLimit(_RUNAWAY) from None
        finally:
            self._open.pop()
        self._resolved[path] = value, self._size - before
        return value

    def _evaluate(self, text: str, path: Path, depth: int, rule: str = "configValue") -> Any:
        def on_reference(key: Any, memo: Any) -> Any:
            return self._look_up(getattr(key, "raw", key), path, depth)  # A string before OmegaConf 2.4.

        def on_resolver(name: str, args: tuple[Any, ...], args_str: Any) -> Any:
            if name == "oc.env" and len(args) in (1, 2):
                return self._environment(*args)
            if name == "oc.decode" and len(args) == 1:
                text = args[0]
                return self._evaluate(text, path, depth, "singleElement") if isinstance(text, str) else text
            raise Misfit(
                f"the resolver {name!r} is not allowed in this form. A rule file takes only references, "
                "`${oc.env:NAME}`, `${oc.env:NAME,default}` and `${oc.decode:text}`."
            )

        try:
            return GrammarVisitor(on_reference, on_resolver, None).visit(self._tree(text, rule))
        except (OmegaConfBaseException, AssertionError, ValueError, TypeError) as error:
            raise Misfit(
                f"{str(error).splitlines()[0][:200] if str(error) else 'bad syntax'}. Check the braces."
            ) from None

    def _tree(self, text: str, rule: str) -> Any:
        if (text, rule) not in self._trees:
            self._parsed += len(text)
            if self._parsed > limits.INTERPOLATED_CHARACTERS or _deepest_bracket(text) > limits.DEPTH:
                raise PastLimit(_RUNAWAY)
            mode = "DEFAULT_MODE" if rule == "configValue" else "VALUE_MODE"
            self._trees[text, rule] = grammar_parser.parse(str(text), rule, mode)
        self._grow(len(text) // 10)
        return self._trees[text, rule]

    def _environment(self, name: Any, *default: Any) -> Any:
        value = os.environ.get(str(name), default[0] if default else FAILED)
        if value is FAILED:
            raise Misfit(f"the environment variable {name} is not set. Set it, or write `${{oc.env:{name},default}}`.")
        self._grow(len(str(value)) // 10)
        return None if value is None else Unquoted(value)

    def _look_up(self, key: str, path: Path, depth: int) -> Any:
        dots = len(key) - len(key.lstrip("."))
        names = re.findall(r"[^.\[\]]+", key)
        # In a larger configuration a reference starts at its root, or else at the rules' own top.
        own = bool(names) and not dots and isinstance(self._root, Mapping) and names[0] not in self._root
        found: Path = path[:-dots] if dots else self._home if own else ()
        value = self._root
        for step in found:
            value = value[step]
        resolved = False
        for name in names:
            if not resolved and isinstance(value, str) and "${" in value:
                value, resolved = self.resolve(value, found, depth), True
            keys: Any = value if isinstance(value, Mapping) else _positions(value)
            step = int(name) if name not in keys and name.isdecimal() and len(name) < 10 else name
            if step not in keys:
                known = [] if self._document.is_full else map(str, itertools.islice(keys, 200))
                hint = suggest(name, known, otherwise="Define it under `vars`.")
                raise Misfit(f"there is no {'.'.join(map(str, (*found, name)))!r}. {hint}")
            value, found = value[step], (*found, step)
        return value if resolved else self.resolve(value, found, depth)


def _positions(value: Any) -> range:
    return range(len(value) if isinstance(value, (list, tuple)) else 0)


def _deepest_bracket(text: str) -> int:
    depth = deepest = 0
    for character in text:
        depth = max(0, depth + (character in "{[") - (character in "}]"))
        deepest = max(deepest, depth)
    return deepest
